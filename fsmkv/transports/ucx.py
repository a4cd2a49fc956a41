"""UCX, through UCXX: each chunk is a tagged message, on whichever fabric UCX picks."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fsmkv.errors import Error
from fsmkv.gpu.memory import Buffer
from fsmkv.transports.base import TransportContext
from fsmkv.transports.lanes import Ucx
from fsmkv.transports.library import Endpoint, Request, SlotMemory, load, ucx_settings
from fsmkv.transports.staging import StagedTransport

_TAG_BYTES = 4

Tag = Callable[[int], object]  # of the chunk at a place


class UcxTransport(StagedTransport):
    name = "ucx"

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        # This is the layer under UCXX's asyncio interface, which has one worker for the whole process.
        self._ucxx = ucxx = _load_ucxx()
        self._array = load(self.name, "ucxx._lib.arr").Array
        settings = ucx_settings(on_loopback=context.loopback_only)
        self.is_kept_to_loopback = "NET_DEVICES" in settings
        ucp = _new_context(ucxx, settings)
        self._has_cuda = "cuda_cpy" in ucp.info  # `cuda_support` says only that no setting forbids it
        self._worker = ucxx.UCXWorker(ucp)
        self._address = bytes(self._worker.address.tobytes())
        self._tags = itertools.count()

    def new_address(self) -> bytes:
        """Each link has tags of its own, so that nothing left from one can reach another."""
        return next(self._tags).to_bytes(_TAG_BYTES, "little") + self._address

    async def open_endpoint(self, ours: bytes, theirs: bytes) -> Endpoint:
        address = self._ucxx.UCXAddress.create_from_buffer(theirs[_TAG_BYTES:])
        endpoint = self._worker.create_endpoint_from_worker_address(address, endpoint_error_handling=True)
        our_tags, their_tags = (partial(self._tag, each[:_TAG_BYTES]) for each in (ours, theirs))
        route = Ucx(self._ucxx.__file__).lanes_of(endpoint.handle).route("staged")
        return UcxEndpoint(endpoint, self._array, our_tags, their_tags, route)

    def takes_device_memory(self) -> bool:
        return self._has_cuda

    def progress(self) -> None:
        self._worker.progress()

    def stop_library(self) -> None:
        self._worker = None

    def _tag(self, link: bytes, place: int) -> object:
        return self._ucxx.UCXXTag(int.from_bytes(link + place.to_bytes(4, "little"), "little"))


class UcxEndpoint(Endpoint):
    def __init__(self, endpoint: Any, array: Any, our_tag: Tag, their_tag: Tag, route: str) -> None:
        self._endpoint, self._array, self.route = endpoint, array, route
        self._our_tag, self._their_tag = our_tag, their_tag

    def send(self, place: int, chunk: SlotMemory) -> Request:
        return partial(_has_ended, self._endpoint.tag_send(self._wrap(chunk), self._their_tag(place)))

    def receive(self, place: int, chunk: SlotMemory) -> Request:
        return partial(_has_ended, self._endpoint.tag_recv(self._wrap(chunk), self._our_tag(place)))

    def close(self) -> None:
        self._endpoint.close_blocking()
        self._endpoint = None

    def _wrap(self, chunk: SlotMemory) -> object:
        return self._array(chunk.memory if isinstance(chunk, Buffer) else chunk)


def _new_context(ucxx: Any, settings: dict[str, str]) -> Any:
    """Without a registration cache, UCX crashes as it aborts a rendezvous, so then it is allowed none.

    It cannot make the cache if another copy of UCX, such as NIXL's, has taken the hooks on memory.
    """
    features = (ucxx.Feature.TAG,)
    try:
        return ucxx.UCXContext(settings | {"RCACHE_ENABLE": "y"}, features)
    except ucxx.UCXError:
        return ucxx.UCXContext(settings | {"RNDV_THRESH": "inf"}, features)


def _has_ended(request: Any) -> bool:
    if not request.completed:
        return False
    request.check_error()
    return True


def _load_ucxx() -> Any:
    try:
        return load(UcxTransport.name, "ucxx._lib.libucxx")
    except Error as refusal:
        # The loader takes any library of the right name, such as the older one in MPICH's wheel.
        maps = Path("/proc/self/maps").read_text(errors="replace")
        others = [path for path in re.findall(r" (/.*)/libucs\.so", maps) if not path.endswith("/libucx/lib")]
        if not others or "undefined symbol" not in str(refusal):
            raise
        raise Error(
            f'transport="ucx" cannot start: this process has already loaded another UCX, from {others[0]}. '
            "Import ucxx first, before MPI or whatever else brings it"
        ) from None
