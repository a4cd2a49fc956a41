"""What the two directions of a path have in common."""

from collections.abc import Callable

import attrs

from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.staging.depot import StagingPool
from fsmkv.transports.staging.jobs import Jobs
from fsmkv.transports.staging.library import Wire
from fsmkv.transports.staging.notes import ChunkHeaders


@attrs.frozen
class Parts:
    host: CopyEngine
    depot: StagingPool
    wire: Wire
    notes: ChunkHeaders
    jobs: Jobs
    is_checked: bool  # whether its parcels have checksums
    break_off: Callable[[str], object]  # the library has failed, or the peer has broken the protocol
    on_corruption: Callable[[], object]
    on_idle: Callable[[], object]
