"""What a router is made to do: in drills, and as Hypothesis chooses. Each step can be told in words."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import product
from typing import Any, get_args

import attrs
from hypothesis import strategies as st

from fsmkv.testing.schedulers.router import LASTING, Fault, Role, Router
from fsmkv.testing.seeded import Faults
from fsmkv.workload.requests import Request

MOST_ACTIONS = 10
_QUEUE = 4
_OUTLASTING = 5  # leases, after which a peer is taken for dead
_EARLIER = st.integers(0, _QUEUE - 1)  # counted back from the latest request
_SLOW_COPIES = Faults(slow_copy=1, longest_delay=0.05)


class Pause(StrEnum):
    NONE = ""
    STEP = "the schedulers take a step"
    COPYING = "they run until a copy is under way"
    MOMENT = "they run for a moment"
    LEASE = "they run for longer than a lease"


_RUNS = {
    Pause.STEP: Router.step,
    Pause.COPYING: Router.run_until_copying,
    Pause.MOMENT: Router.run_until_quiet,
    Pause.LEASE: Router.run_past_a_lease,
}


@attrs.frozen
class Arrivals:
    count: int  # Several at once make a queue.
    tokens: int | None  # or None, to repeat the earlier prompt
    shared: int = 0  # tokens, with an earlier request
    earlier: int = 0
    in_turn: bool = False
    is_slow: bool = False

    def play(self, router: Router, prompts: list[tuple[int, ...]]) -> Iterator[str]:
        other = max(0, len(prompts) - 1 - self.earlier)
        prefix = prompts[other][: self.tokens and min(self.shared, self.tokens)] if prompts else ()
        length = self.tokens or len(prefix) or 1
        details = {
            f"the first {len(prefix)} as in request-{other}": prefix,
            "at prefill first": self.in_turn,
            "and is slow to generate": self.is_slow,
        }
        for number in range(len(prompts), len(prompts) + self.count):
            prompts.append(prefix + (number,) * (length - len(prefix)))
            yield ", ".join([f"request-{number} arrives, of length {length}", *filter(details.get, details)])
            router.add(Request(0, length, prompts[-1], 1), in_turn=self.in_turn, is_slow=self.is_slow)


@attrs.frozen
class Abort:
    earlier: int
    only: Role | None

    def play(self, router: Router, prompts: list[tuple[int, ...]]) -> Iterator[str]:
        if router.requests:
            request = router.requests[max(0, len(prompts) - 1 - self.earlier)]
            yield f"{request.key} is aborted" + (f" at {self.only}" if self.only else "")
            router.abort(request, self.only)


@attrs.frozen
class Strike:
    fault: Fault
    role: Role
    leases: float

    def play(self, router: Router, _: object) -> Iterator[str]:
        length = f" for {self.leases:g} leases" if self.fault in LASTING else ""
        yield f"a fault strikes {self.role}: {self.fault}{length}"
        router.strike(self.fault, self.role, self.leases)


@attrs.frozen
class Script:
    actions: list[tuple[Arrivals | Abort | Strike, Pause]]
    has_slow_copies: bool = False
    transport: str = "tcp"

    def play(self, router: Router) -> Iterator[str]:
        """It tells of each step just before it takes it."""
        prompts: list[tuple[int, ...]] = []
        if self.has_slow_copies:
            yield "copies become slow"
            router.simulation.faults = _SLOW_COPIES
        for action, pause in self.actions:
            yield from action.play(router, prompts)
            if pause:
                yield pause
                _RUNS[pause](router)
        yield "they run until all should have ended"
        router.settle()


def drills(longest_prompt: int) -> Iterator[Script]:
    """Each kind of hit, abort and fault, for a request that is alone or in a queue. None is left to luck."""
    alone, queue = Arrivals(1, longest_prompt), Arrivals(_QUEUE, longest_prompt, is_slow=True)
    again = Arrivals(1, None), Pause.NONE  # which may hit what a failure has left behind
    aborted_at = None, *get_args(Role)
    for shared in longest_prompt, longest_prompt // 2:
        yield Script([(alone, Pause.MOMENT), (Arrivals(1, longest_prompt, shared), Pause.NONE)])
    yield Script([(queue, Pause.LEASE)])
    for pause, only in product(Pause, aborted_at):
        yield Script([(alone, pause), (Abort(0, only), Pause.MOMENT), again], pause is Pause.COPYING)
    for earlier, only in product(range(_QUEUE), aborted_at):
        yield Script([(queue, Pause.MOMENT), (Abort(earlier, only), Pause.MOMENT)])
    for fault, role in product(get_args(Fault), get_args(Role)):
        strike = Strike(fault, role, _OUTLASTING), Pause.LEASE
        yield Script([(alone, Pause.COPYING), strike, again], has_slow_copies=True)
        yield Script([(queue, Pause.MOMENT), strike])


def scripts(longest_prompt: int, block_tokens: int) -> st.SearchStrategy[Script]:
    """Half have no fault, as more is asked of those."""
    whole_blocks = st.integers(1, max(1, longest_prompt // block_tokens)).map(
        lambda blocks: min(blocks * block_tokens, longest_prompt)
    )
    lengths = st.just(longest_prompt) | whole_blocks | st.integers(1, longest_prompt)
    pauses = st.sampled_from(Pause)
    roles = st.sampled_from(get_args(Role))
    prefixes = st.integers(0, longest_prompt) | whole_blocks
    arrivals = st.builds(
        Arrivals,
        st.integers(1, _QUEUE),
        lengths | st.none(),
        prefixes,
        _EARLIER,
        st.booleans(),
        st.booleans(),
    )
    aborts = st.builds(Abort, _EARLIER, st.none() | roles)
    strikes = st.builds(Strike, st.sampled_from(get_args(Fault)), roles, st.sampled_from([0.25, _OUTLASTING]))

    def actions(kinds: st.SearchStrategy[Any]) -> st.SearchStrategy[list[Any]]:
        rest = st.lists(st.tuples(kinds, pauses), max_size=MOST_ACTIONS - 1)
        return st.builds(lambda first, rest: [first, *rest], st.tuples(arrivals, pauses), rest)

    return st.builds(
        Script,
        actions(arrivals | aborts) | actions(arrivals | aborts | strikes),
        st.booleans(),
        st.sampled_from(["shm", "tcp"]),
    )
