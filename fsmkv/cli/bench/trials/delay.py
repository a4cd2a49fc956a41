"""Workload A over a link with a delay, beside what `iperf3` gets there. Each trial has a link of its own."""

import json
import shutil
import subprocess
from collections.abc import Generator
from multiprocessing.connection import Connection

import attrs

from fsmkv.cli.bench import workloads
from fsmkv.cli.bench.contenders import Entrant
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.reporting import figures
from fsmkv.cli.bench.trials import long_link, speed
from fsmkv.cli.bench.workloads import Workload

WORKLOAD = attrs.evolve(workloads.A, name="delay")


@attrs.frozen
class DelayTrial(speed.SpeedTrial):
    workload: Workload = WORKLOAD

    def prefill(self, decode: Connection) -> None:
        long_link.start()
        super().prefill(decode)


@attrs.frozen
class IperfTrial:
    """A turn yields the seconds that the workload's bytes would take at the rate of a stream in full flow."""

    contender: Entrant
    workload: Workload = WORKLOAD
    warm_up_seconds: int = 1
    pool_bytes: int = 0

    def prefill(self, decode: Connection) -> None:
        command = [_iperf3(), "--server", "--one-off", "--forceflush", "--bind", long_link.NEAR]
        long_link.start()
        while decode.recv():
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                if not any("listening" in line for line in server.stdout or ()):
                    raise TrialError("iperf3's server did not start")
                decode.send("listening")
                server.communicate()

    def decode(self, prefill: Connection) -> Generator[list[float], None, None]:
        streams = self.contender.name.partition("-")[2]
        options = f"--parallel {streams} --zerocopy --length 1M --omit {self.warm_up_seconds} --time 1"
        command = [_iperf3(), "--client", long_link.FAR, "--json", *options.split()]
        while True:
            prefill.send("listen")
            prefill.recv()
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
            if "error" in report:
                raise TrialError(f"iperf3 failed: {report['error']}")
            yield [8 * self.workload.nbytes / report["end"]["sum_received"]["bits_per_second"]]

    def summarise(self, samples: list[list[float]]) -> figures.Speed:
        return speed.summarise(self.contender, self.workload, samples)


def _iperf3() -> str:
    if path := shutil.which("iperf3"):
        return path
    raise UnavailableError("not installed; on Debian, get it with: apt-get install iperf3")
