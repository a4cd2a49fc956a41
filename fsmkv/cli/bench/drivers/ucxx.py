"""UCXX without asyncio, spinning on its worker."""

from typing import Any

from fsmkv.cli.bench.drivers import base, packed
from fsmkv.transports.staging.library import ucx_settings

_ADVICE = "get it with: pip install '.[ucx]'"


class Messenger(packed.Messenger):
    def __init__(self) -> None:
        self._ucxx = ucxx = base.load("ucxx._lib.libucxx", _ADVICE)
        self._array = base.load("ucxx._lib.arr", _ADVICE).Array
        # With UCX's defaults it would copy each message twice, where fsmkv copies once.
        context = ucxx.UCXContext(ucx_settings(on_loopback=True), (ucxx.Feature.TAG,))
        self._worker = ucxx.UCXWorker(context)
        self._tag = ucxx.UCXXTag(1)
        self.contact = bytes(self._worker.address.tobytes())

    def meet(self, contact: object) -> None:
        address = self._ucxx.UCXAddress.create_from_buffer(contact)
        self._endpoint = self._worker.create_endpoint_from_worker_address(address, True)

    def send(self, message: packed.Bytes) -> None:
        self._finish(self._endpoint.tag_send(self._array(message), self._tag))

    def receive(self, message: packed.Bytes) -> None:
        self._finish(self._endpoint.tag_recv(self._array(message), self._tag))

    def _finish(self, request: Any) -> None:
        while not request.completed:
            self._worker.progress()
        request.check_error()
