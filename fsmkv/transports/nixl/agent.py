"""One NIXL agent. Every object of the library's stays in here, so that the agent can really be destroyed."""

import contextlib
import gc
import itertools
import logging
import os
import re
import secrets
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.errors import Error, shown
from fsmkv.transports.lanes import Lanes, Ucx
from fsmkv.transports.library import default_variables, load
from fsmkv.transports.nixl.pieces import Area, grid_of, within_regions

BACKEND_VARIABLE = "FSMKV_NIXL_BACKEND"
MAX_PREPARED_LISTS = 4096

_BUILDS = "nixl_cu12", "nixl_cu13"
_SELF = ""  # in place of a peer's name

_Region = tuple[str, int, int, int]  # the kind of memory, an address, a length and a device


def chosen_backend() -> str:
    return os.environ.get(BACKEND_VARIABLE) or "UCX"


def new_name() -> str:
    return f"fsmkv-{secrets.token_hex(8)}"


def load_nixl() -> Any:
    """Two builds cannot share a process. So take the one that is loaded, or else the one that NIXL picks."""
    raises = logging.raiseExceptions
    try:
        return load("nixl", *filter(sys.modules.get, _BUILDS), "nixl", *_BUILDS)
    finally:
        logging.raiseExceptions = raises  # which its import clears


class Agent:
    """Its methods raise whatever NIXL does. Reads go by number."""

    def __init__(self, nixl: Any, backend: str, ucx_settings: dict[str, str]) -> None:
        self.name, self._backend = new_name(), backend
        self.removed_peers = 0
        # Its own progress thread would spin for as long as the engine is idle.
        strict = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[], sync_mode=strict)
        # NIXL splits its option at every comma, so UCX must find a list in the environment.
        lists = {f"UCX_{name}": value for name, value in ucx_settings.items() if "," in value}
        settings = ",".join(f"{name}={value}" for name, value in ucx_settings.items() if "," not in value)
        options = {"ucx_error_handling_mode": "peer", "engine_config": settings} if backend == "UCX" else {}
        self._nixl = nixl.nixl_agent(self.name, config)
        if backend not in (known := self._nixl.get_plugin_list()):
            raise Error(f"{BACKEND_VARIABLE} is {shown(backend)}, and NIXL has only {', '.join(known)}")
        try:
            with default_variables(**lists):
                self._nixl.create_backend(backend, options)
        except nixl._bindings.nixlNotFoundError:
            cause = f"NIXL cannot load its {backend} back end: install the libraries that its plug-in needs"
            raise Error(cause) from None
        self._registered: Counter[_Region] = Counter()  # by how many areas
        self._prepared: dict[tuple[str, Area, int], tuple[bytes, Any]] = {}
        self._reads: dict[int, list[Any]] = {}
        self._new_number = itertools.count(1).__next__

    def takes_device_memory(self) -> bool:
        return any("VRAM" in kind for kind in self._nixl.get_backend_mem_types(self._backend))

    def register(self, area: Area) -> None:
        regions = _regions_of(area)
        if new := [region for region in regions if region not in self._registered]:
            self._nixl.register_memory(self._listed(new))
        self._registered.update(regions)

    def keys_to(self, area: Area) -> bytes:
        """All that a peer needs in order to connect, and to read that area and no other."""
        return bytes(self._nixl.get_partial_agent_metadata(self._listed(_regions_of(area)), True))

    def deregister(self, area: Area) -> None:
        self.drop_lists(area)
        self._registered -= Counter(regions := _regions_of(area))
        if unused := [region for region in regions if region not in self._registered]:
            self._nixl.deregister_memory(self._listed(unused))

    def add_peer(self, keys: bytes) -> str:
        """It also adds to what is known of one. Returns the peer's name."""
        name = self._nixl.add_remote_agent(keys)
        return name.decode() if isinstance(name, bytes) else str(name)

    def add_new_peer(self, keys: bytes) -> Lanes:
        """Only for an agent that no peer connects to, in which the one new endpoint is this peer's."""
        ucx = _its_ucx() if self._backend == "UCX" else None
        before = ucx.endpoints_of(self.name) if ucx else set()
        self.add_peer(keys)
        added = ucx.endpoints_of(self.name) - before if ucx else set()
        return ucx.lanes_of(*added) if ucx and len(added) == 1 else Lanes()

    def remove_peer(self, peer: str) -> None:
        """From then on, NIXL no longer says whether a read from it is still writing."""
        self._drop_lists([key for key in self._prepared if key[0] == peer])
        self.removed_peers += 1
        with contextlib.suppress(Exception):  # NIXL drops a failed peer by itself
            self._nixl.remove_remote_agent(peer)

    def drop_lists(self, area: Area) -> None:
        self._drop_lists([key for key in self._prepared if key[1] is area])

    def read(self, peer: str, source: Area, target: Area, pieces: bytes, whole: int = 0) -> int:
        """`whole` is the usual length of a piece. If this raises, some may have been posted."""
        requests = self._reads[read := self._new_number()] = []
        try:
            requests += self._requests(peer, source, target, pieces, whole)
            for request in requests:
                self._nixl.transfer(request)
        except Exception:
            self.give_up(read)
            raise
        return read

    def has_ended(self, read: int) -> bool:
        """If this raises, the read has failed, and may yet write."""
        states = {"ERR"}
        try:
            states = set(map(self._nixl.check_xfer_state, self._reads[read]))
        finally:
            if "ERR" in states or states == {"DONE"}:
                self.give_up(read)
        if "ERR" in states:
            raise ConnectionError("a READ failed")
        return states == {"DONE"}

    def give_up(self, read: int) -> None:
        """This stops nothing."""
        for request in self._reads.pop(read, ()):
            with contextlib.suppress(Exception):
                request.release()

    def progress(self) -> None:
        self._nixl.get_new_notifs()

    def destroy(self) -> bool:
        """The one way to stop a read. False if something, such as another thread's call, keeps it alive."""
        for read in list(self._reads):
            self.give_up(read)
        self._prepared.clear()
        survivor, self._nixl = weakref.ref(self._nixl.agent), None
        if survivor():
            gc.collect()  # an exception's frames may be in a cycle
        return survivor() is None

    def _requests(self, peer: str, source: Area, target: Area, pieces: bytes, whole: int) -> Iterator[Any]:
        """Whole pieces go by their numbers in prepared lists, and ragged ones by their addresses."""
        if whole:
            (far, far_list), (near, near_list) = (
                self._list(peer, source, whole),
                self._list(_SELF, target, whole),
            )
            there, here, pieces = native.number_pieces(pieces, whole, far, near)
            if here:
                read, written = np.frombuffer(there, np.int32), np.frombuffer(here, np.int32)
                yield self._nixl.make_prepped_xfer("READ", near_list, written, far_list, read)
        if pieces:
            sources, targets, lengths = within_regions(pieces, source, target).T
            sides = self._described(target, targets, lengths), self._described(source, sources, lengths)
            yield self._nixl.initialize_xfer("READ", *sides, peer)

    def _listed(self, regions: list[_Region]) -> object:
        return self._nixl.get_reg_descs([(*where, "") for _, *where in regions], regions[0][0])

    def _described(self, area: Area, addresses: NDArray[np.uint64], lengths: NDArray[np.uint64]) -> object:
        rows = np.empty((len(lengths), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = addresses, lengths, area.device
        return self._nixl.get_xfer_descs(rows, area.kind)

    def _list(self, owner: str, area: Area, length: int) -> tuple[bytes, Any]:
        if (key := (owner, area, length)) not in self._prepared:
            if len(self._prepared) >= MAX_PREPARED_LISTS:
                self._prepared.clear()
            descriptors, runs = grid_of(area, length)
            self._prepared[key] = runs, runs and self._nixl.prep_xfer_dlist(owner, descriptors, area.kind)
        return self._prepared[key]

    def _drop_lists(self, keys: list[tuple[str, Area, int]]) -> None:
        """Each is released as its last reference goes."""
        for key in keys:
            del self._prepared[key]


def _regions_of(area: Area) -> list[_Region]:
    return [(area.kind, *region, area.device) for region in area.regions]


def _its_ucx() -> Ucx | None:
    plugin = re.search(
        r" (/.*/libplugin_UCX\.so)$", Path("/proc/self/maps").read_text(errors="replace"), re.M
    )
    return Ucx(plugin[1]) if plugin else None
