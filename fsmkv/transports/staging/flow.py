"""What the two directions of a path have in common."""

from collections.abc import Callable

import attrs

from fsmkv.transports.host import Host
from fsmkv.transports.staging.depot import Depot
from fsmkv.transports.staging.jobs import Jobs
from fsmkv.transports.staging.library import Wire
from fsmkv.transports.staging.notes import Notes


@attrs.frozen
class Parts:
    host: Host
    depot: Depot
    wire: Wire
    notes: Notes
    jobs: Jobs
    is_checked: bool  # whether its parcels have checksums
    break_off: Callable[[str], object]  # the library has failed, or the peer has broken the protocol
    on_corruption: Callable[[], object]
    on_idle: Callable[[], object]
