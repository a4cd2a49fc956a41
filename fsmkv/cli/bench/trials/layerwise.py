"""How much of a transfer hides behind prefill, when each layer is sent as soon as it is computed."""

import contextlib
import time
from collections.abc import Generator
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import attrs

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.reporting import figures
from fsmkv.cli.bench.trials.exchange import TransferTrial, time_pull
from fsmkv.cli.bench.workloads import KIB, Transfer, Workload

GOAL = 0.1
# The bytes of workload A, with K and V as one layer. A turn moves them whole, then by layers.
WORKLOAD = Workload(name="layerwise", layers=32, blocks=128, piece_bytes=64 * KIB, transfers_per_turn=2)


class Seconds(NamedTuple):
    serial: float
    compute: float
    left: float


@attrs.frozen
class LayerwiseTrial(TransferTrial):
    """Compute is set to the pace of the link, the fastest that a transfer can be expected to keep up with."""

    workload: Workload = WORKLOAD

    def prefill(self, decode: Connection) -> None:
        with contextlib.closing(engine.Sender(self.workload, transport=self.contender.medium)) as sender:
            decode.send(sender.contact)
            pools.fill(sender.pool)
            while True:
                whole, by_layers = decode.recv()
                sender.offer([whole])
                decode.send("offered")
                sender.serve(decode)
                self._compute_and_offer(sender, by_layers, decode, decode.recv())

    def _compute_and_offer(
        self, sender: engine.Sender, transfer: Transfer, decode: Connection, layer_seconds: float
    ) -> None:
        # A word of each block stays blank until its layer is computed, so reading too early is caught.
        first_words = [layer[transfer.source, 0] for layer in sender.pool]
        for layer in sender.pool:
            layer[transfer.source, 0] = 0
        offer = sender.engine.offer(transfer.key, sender.cache, transfer.source.tolist(), ready=False)
        decode.send("offered")
        decode.recv()

        started = computed = time.monotonic()
        for count, (layer, words) in enumerate(zip(sender.pool, first_words, strict=True), start=1):
            # Like a GPU, it leaves the processor free, and goes on while the layer before is declared.
            time.sleep(max(0, computed + layer_seconds - time.monotonic()))
            layer[transfer.source, 0] = words
            computed = time.monotonic()
            offer.ready(layers=count if count < self.workload.layers else None)
        engine.require_success([offer.wait()])
        decode.send((started, computed))

    def decode(self, prefill: Connection) -> Generator[Seconds, None, None]:
        receiver = engine.Receiver(self.workload, prefill.recv(), transport=self.contender.medium)
        with contextlib.closing(receiver):
            pools.wipe(receiver.pool)
            for whole, by_layers in self.workload.turns():
                prefill.send((whole, by_layers))
                prefill.recv()
                serial = time_pull(receiver, whole)

                prefill.send(serial / self.workload.layers)
                prefill.recv()
                pull = receiver.start(by_layers)
                prefill.send("pulling")
                engine.require_success([pull.wait()])
                arrived = time.monotonic()  # One clock for every process of a host.
                started, computed = prefill.recv()
                pools.check_and_wipe(receiver.pool, by_layers)
                yield Seconds(serial=serial, compute=computed - started, left=arrived - computed)

    def summarise(self, samples: list[Seconds]) -> figures.Layerwise:
        typical = Seconds(*map(median, zip(*samples, strict=True)))
        share = typical.left / typical.serial
        return figures.Layerwise(
            contender=self.contender.name,
            layers=self.workload.layers,
            bytes=self.workload.nbytes,
            compute_seconds=typical.compute,
            serial_seconds=typical.serial,
            left_seconds=typical.left,
            share=share,
            goal=GOAL,
            met=share < GOAL,
        )
