"""All that one engine knows: its records, and the indexes by which events find them."""

import attrs

from fsmkv.entities import limits
from fsmkv.entities.records import NEVER, Ballot, Copy, Feed, Group, Invitation, Link, Offer, Operation, Pull
from fsmkv.entities.timers import Timers


@attrs.frozen
class Settings:
    lease: float
    timeout: float
    max_links: int = limits.MAX_LINKS


@attrs.define
class Core:
    settings: Settings
    closing: bool = False
    shut_down: bool = False

    operations: dict[int, Operation] = attrs.Factory(dict)
    jobs: dict[int, Offer | Feed | Copy] = attrs.Factory(dict)
    gates: dict[int, Offer | Pull | Copy] = attrs.Factory(dict)

    # By key. Sending, receiving and copying each have their own keys, so an engine can pull from itself.
    offers: dict[str, Offer] = attrs.Factory(dict)
    pulls: dict[str, Pull] = attrs.Factory(dict)
    copies: dict[str, Copy] = attrs.Factory(dict)
    invitations: dict[str, dict[int, Invitation]] = attrs.Factory(dict)  # then by rank
    remembered: dict[str, Offer] = attrs.Factory(dict)  # the offers that are only a memory, oldest first

    groups: dict[str, Group] = attrs.Factory(dict)
    ballots: dict[int, Ballot] = attrs.Factory(dict)  # by operation
    unclaimed: dict[int, Ballot] = attrs.Factory(dict)

    links: dict[int, Link] = attrs.Factory(dict)
    routes: dict[str, Link] = attrs.Factory(dict)  # by address
    peers: dict[str, list[Link]] = attrs.Factory(dict)  # the links that are up, by incarnation
    links_coming_up: int = 0
    readers: int = 0
    invited: int = 0

    timers: Timers = attrs.Factory(Timers)
    wake_at: float = NEVER
    last_number: int = -1

    def record_of(self, operation: int) -> Operation | Ballot | None:
        """A group's operation stays open after this rank's part in it has ended."""
        return self.operations.get(operation) or self.ballots.get(operation)

    def new_number(self) -> int:
        self.last_number += 2
        return self.last_number
