"""The processor time of two linked engines that have an offer open and nothing to do."""

import time
from multiprocessing.connection import Connection

import attrs

from fsmkv.cli.bench import workloads
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Turns
from fsmkv.cli.bench.workloads import MIB, Workload

_SETTLING_SECONDS = 0.05
WORKLOAD = attrs.evolve(workloads.B, pool_bytes=128 * MIB, transfers_per_turn=2)


@attrs.frozen
class IdleTrial(ResponsivenessTrial):
    """The wait falls between two transfers, so it shows a thread that goes on spinning after one."""

    name = "idle"
    workload: Workload = WORKLOAD
    seconds: float = 0.5

    def prefill(self, decode: Connection) -> None:
        with exchange.sender(self.contender, self.workload, decode) as sender:
            while True:
                sender.offer(decode.recv())
                decode.send("offered")
                decode.recv()
                exchange.serve(sender, decode, self._processor_seconds())

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for before, after in self.workload.turns():
                with exchange.served(prefill, [before, after]):
                    exchange.time_pull(receiver, before)
                    prefill.send("rest")
                    both = self._processor_seconds() + prefill.recv()
                    exchange.time_pull(receiver, after)
                yield {"processor": [both], "1% of the wait": [self.seconds / 100]}

    def _processor_seconds(self) -> float:
        """Of the engine's threads, while this one sleeps."""
        time.sleep(_SETTLING_SECONDS)
        started = time.process_time() - time.thread_time()
        time.sleep(self.seconds)
        return max(0.0, time.process_time() - time.thread_time() - started)
