"""Which of its transports UCX has chosen for an endpoint. Neither UCXX nor NIXL says, so UCX is asked."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

MAX_UCX_LANES = 64

# UCX's transports that read a peer's memory with no help from its processor.
_WITHIN_A_HOST = "cma", "knem", "xpmem"
_BETWEEN_HOSTS = "rc_", "dc_", "srd"
# The first of these that an endpoint has carries its payload. The later ones then only keep it alive.
_FABRICS = (
    ("shm", _WITHIN_A_HOST),
    ("shm", ("sysv", "posix", "self")),
    ("rdma", _BETWEEN_HOSTS),
    ("rdma", ("ud_",)),
    ("tcp", ("tcp",)),
)
_TRANSPORTS_FIELD = 1 << 3


class Lanes(NamedTuple):
    """Each is a transport and a device, as in `rc_verbs/mlx5_0:1`. With none, nothing is known."""

    names: tuple[str, ...] = ()

    def among(self, transports: tuple[str, ...]) -> list[str]:
        return [name for name in self.names if name.startswith(transports)]

    @property
    def reads_over_rdma(self) -> bool:
        return bool(self.among(_BETWEEN_HOSTS))

    @property
    def reads_within_a_host(self) -> bool:
        return bool(self.among(_WITHIN_A_HOST))

    @property
    def reads_between_gpus(self) -> bool:
        return bool(self.among(("cuda_ipc",)))

    @property
    def only_emulate_reads(self) -> bool:
        return bool(self.names) and not (
            self.reads_over_rdma or self.reads_within_a_host or self.reads_between_gpus
        )

    def route(self, way: str = "") -> str:
        for fabric, transports in _FABRICS:
            if used := self.among(transports):
                return f"{fabric}: {f'{way}, ' if way else ''}by {' and '.join(used)}"
        return f"unknown: {way}" if way else "unknown"


class _Entry(ctypes.Structure):
    _fields_ = ("transport", c_char_p), ("device", c_char_p)


class _Attributes(ctypes.Structure):
    """`ucp_ep_attr_t`, as far as its `transports`."""

    _fields_ = (
        ("field_mask", c_uint64),
        ("name", c_char * 32),
        ("socket_addresses", c_uint64 * 32),
        ("entries", POINTER(_Entry)),
        ("count", c_uint),
        ("entry_size", c_size_t),
    )


_ON_ENTRY = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)


class Ucx:
    """The copy of UCX on which some loaded library stands. A process may have several."""

    def __init__(self, library: str) -> None:
        # Its calls keep the GIL. Were a callback to wait for that, it would do so under a lock of UCX's.
        self._library = ctypes.PyDLL(library)

    def lanes_of(self, endpoint: int) -> Lanes:
        """The caller keeps the endpoint open, and other threads off its worker."""
        entries = (_Entry * MAX_UCX_LANES)()
        asked = _Attributes(
            _TRANSPORTS_FIELD, entries=entries, count=len(entries), entry_size=ctypes.sizeof(_Entry)
        )
        if self._library.ucp_ep_query(c_void_p(endpoint), ctypes.byref(asked)) & 0xFF:
            return Lanes()
        names = (b"%s/%s" % (entry.transport, entry.device) for entry in entries[: asked.count])
        return Lanes(tuple(dict.fromkeys(map(bytes.decode, names))))

    def endpoints_of(self, context: str) -> set[int]:
        """From the tree in which UCX lists its objects, for a library that keeps its endpoints to itself."""
        found: set[int] = set()
        for worker in self._list(workers := f"/ucp/context/{context}/worker"):
            if "ep" in self._list(f"{workers}/{worker}"):  # only this brings that folder up to date
                found.update(int(name, 16) for name in self._list(f"{workers}/{worker}/ep"))
        return found

    def _list(self, folder: str) -> list[str]:
        names: dict[bytes, None] = {}
        self._library.ucs_vfs_path_list_dir(folder.encode(), _ON_ENTRY(names.__setitem__), None)
        return [name.decode() for name in names]
