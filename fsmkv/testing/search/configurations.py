"""What the two callers may do in a search. Each may always cancel, and either clock may run out."""

import attrs


@attrs.frozen(kw_only=True)
class Configuration:
    streamed: bool = False  # else the receiver reads the source's memory in place
    push: bool = False
    keep: bool = False
    source_waits: bool = False  # it offers with ready=False, and declares a token at a time
    receiver_waits: bool = False
    backing_out: bool = False  # decline() and refuse(), at any time
    offers: int = 1  # attempts under the one key
    pulls: int = 1
    faults: int = 1  # crashes, cut links, failed copies and illegal messages, together

    @property
    def name(self) -> str:
        traits = {
            "streamed" if self.streamed else "in place": True,
            "push": self.push,
            "kept": self.keep,
            "source not ready": self.source_waits,
            "receiver not ready": self.receiver_waits,
            "decline and refuse": self.backing_out,
            f"{self.offers} offers": self.offers > 1,
            f"{self.pulls} pulls": self.pulls > 1,
            f"{self.faults or 'no'} faults": self.faults != 1,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)


def _both_ways(*variants: Configuration) -> tuple[Configuration, ...]:
    return tuple(attrs.evolve(variant, streamed=way) for variant in variants for way in (False, True))


QUICK = _both_ways(Configuration(), Configuration(source_waits=True, faults=0))
FULL = _both_ways(
    Configuration(faults=2),
    Configuration(push=True),
    Configuration(source_waits=True, receiver_waits=True),
    Configuration(push=True, source_waits=True, receiver_waits=True, faults=0),
    Configuration(source_waits=True),
    Configuration(receiver_waits=True),
    Configuration(backing_out=True, faults=0),
    Configuration(keep=True, pulls=2, faults=0),
    Configuration(offers=2, pulls=2, faults=0),
)
