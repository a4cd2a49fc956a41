"""The method of timing the first token on real servers.

`first_token.py` in `tests/vllm_connector` and in `tests/sglang_backend` starts the servers of each backend,
and says what a request is. Those run in environments of their own, so this imports nothing of the benchmark.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Protocol

import msgspec

REQUESTS_A_ROUND = 4


class Server(Protocol):
    def send(self, number: int) -> None:
        """Signal all of its processes."""


Servers = Sequence[Server]
Case = Callable[[Servers, int], list[tuple[int, float]]]  # Makes so many requests: each one's token and time.


class FirstTokens(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    model: str
    seconds: dict[str, dict[str, list[list[float]]]]  # By case, backend, round and request.


@contextlib.contextmanager
def running(servers: Servers) -> Iterator[None]:
    """Outside this they are paused, since NIXL's threads spin when idle."""
    for server in servers:
        server.send(signal.SIGCONT)
    yield
    for server in servers:
        server.send(signal.SIGSTOP)


def compare(
    distribution: str, model: str, backends: Mapping[str, Servers], cases: Mapping[str, Case]
) -> None:
    """Let paused backends take turns. The command line gives the file for the times, and the rounds."""
    path, rounds = Path(sys.argv[1]), int(sys.argv[2])
    seconds: dict[str, dict[str, list[list[float]]]] = {}
    for name, case in cases.items():
        seconds[name], tokens = {backend: [] for backend in backends}, set()
        for number in range(1, rounds + 1):
            print(f"[{number}/{rounds}] {name}: {', '.join(backends)}", file=sys.stderr)
            for backend, servers in backends.items():
                with running(servers):
                    _warm_up, *answers = case(servers, 1 + REQUESTS_A_ROUND)
                tokens |= {token for token, _ in answers}
                seconds[name][backend].append([taken for _, taken in answers])
        if len(tokens) != 1:
            sys.exit(f"{name}: the same prompt gave different tokens, {sorted(tokens)}")
    found = FirstTokens(version=metadata.version(distribution), model=model, seconds=seconds)
    path.write_bytes(msgspec.json.encode(found))
