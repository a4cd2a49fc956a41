"""Where everything lies in the segment, and how its words are packed."""

from fsmkv.entities.daemon import MAX_DEVICES, MAX_WORKERS, WorkerName

SEGMENT_BYTES = 8192


def _row(start: int, stride: int, count: int) -> range:
    return range(start, start + stride * count, stride)


# The documented structure.
POOL_SIZES = _row(0, 16, MAX_DEVICES)
POOL_HANDLES = _row(8, 16, MAX_DEVICES)
LOCKS = _row(256, 8, MAX_DEVICES)
MAILBOX = 384
REQUEST_TYPE = 392
REQUEST_TGID = 396
REQUEST_DEVICE = 400
RESPONSE = 408
BEATS = _row(448, 64, MAX_WORKERS)
OWNERS = _row(456, 64, MAX_WORKERS)  # the tgid, and as one word with it the ticket in the padding

# Ours, in the mailbox's padding and the slots'.
TICKETED_REQUEST = 416
TICKETED_REFUSAL = 424
DOORBELL = 432  # a futex, on which the daemon waits
REGISTERED_AT = _row(464, 64, MAX_WORKERS)
PROCESS_STARTS = _row(472, 64, MAX_WORKERS)
SLOT_DEVICES = _row(480, 64, MAX_WORKERS)

# Ours, in the tail.
SIGNATURE = 4288
DAEMON_PID = 4296
DAEMON_BEAT = 4304
TICKETS = 4352
ARRIVALS = 4360
STALLED_SLOTS = 4368
GATES = _row(4416, 8, MAX_DEVICES)  # each names the holder of a lock exactly, as a tgid cannot
HELD_SINCE = _row(4544, 8, MAX_DEVICES)
PLACES = _row(4672, 8, MAX_WORKERS)  # in the locks' queue
WORKER_DOORBELLS = _row(5184, 4, MAX_WORKERS)
CUDA_RECORDS = _row(5440, 128, MAX_DEVICES)

MAGIC = int.from_bytes(b"fsmkv\0", "little")
VERSION = 1
VERSION_SHIFT = 48
SIGNED = VERSION << VERSION_SHIFT | MAGIC

ALL_BITS = (1 << 64) - 1
LOW_HALF = (1 << 32) - 1
LOCK_HELD = 1 << 32
GATE_HELD = 1 << 63  # above a name, whose ticket has 31 bits
MOST_TICKETS = (1 << 31) - 1
DEVICE_BITS = (1 << MAX_DEVICES) - 1  # of a place in the queue, below its number of arrival

_TGID_BITS = 24  # in a ticketed request; Linux needs 22


def signed(word: int, bits: int) -> int:
    word &= (1 << bits) - 1
    return word - (word >> (bits - 1) << bits)


def pack_name(name: WorkerName) -> int:
    return name.ticket << 32 | name.tgid & LOW_HALF


def unpack_name(word: int) -> WorkerName:
    return WorkerName(signed(word, 32), word >> 32 & MOST_TICKETS)


def pack_request(name: WorkerName, device: int) -> int:
    return pack_name(name) | device << _TGID_BITS


def unpack_request(word: int) -> tuple[WorkerName, int]:
    device, tgid = divmod(word & LOW_HALF, 1 << _TGID_BITS)
    return WorkerName(tgid, word >> 32 & MOST_TICKETS), device


def idle_place(name: WorkerName) -> int:
    """No two workers' places are ever equal, so an evicted one cannot swap its successor's."""
    return name.ticket << MAX_DEVICES


def devices_in(mask: int) -> list[int]:
    return [device for device in range(mask.bit_length()) if mask >> device & 1]
