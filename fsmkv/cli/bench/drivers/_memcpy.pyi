from _typeshed import ReadableBuffer, WriteableBuffer

def copy_pieces(
    destination: WriteableBuffer,
    written: ReadableBuffer,
    source: ReadableBuffer,
    read: ReadableBuffer,
    piece_bytes: int,
    /,
) -> None: ...
