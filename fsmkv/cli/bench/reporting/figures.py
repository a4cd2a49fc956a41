"""What a run finds."""

from msgspec import Struct

Spread = tuple[float, float]  # The 10th and 90th percentiles of a figure, taken round by round.


class Speed(Struct, frozen=True, kw_only=True):
    """One contender's times on one workload."""

    workload: str
    contender: str
    medium: str
    pieces: int
    bytes: int
    transfers: int
    bytes_per_second: float
    median_seconds: float
    min_seconds: float
    p99_seconds: float
    max_seconds: float
    round_seconds: list[float]  # Each round's median.


class Ratio(Struct, frozen=True, kw_only=True):
    """How many times as fast as a peer fsmkv was, median against median."""

    workload: str
    contender: str
    against: str
    ratio: float
    spread: Spread
    goal: float | None  # A floor.
    met: bool | None


class DeviceSpeed(Struct, frozen=True, kw_only=True):
    """One route's median time on a GPU, beside that of a contiguous copy of as many bytes, timed alike."""

    workload: str
    contender: str
    timing: str  # "kernel", "whole" or "in flight".
    bytes: int
    bytes_per_second: float
    median_seconds: float
    baseline_seconds: float
    ratio: float
    goal: float | None  # A floor.
    met: bool | None


class Layerwise(Struct, frozen=True, kw_only=True):
    """What is left of a transfer after the last layer is computed. The times are medians."""

    contender: str
    layers: int
    bytes: int
    compute_seconds: float
    serial_seconds: float
    left_seconds: float
    share: float
    goal: float  # A ceiling.
    met: bool


class Timing(Struct, frozen=True, kw_only=True):
    """One percentile of a time that was taken `count` times."""

    count: int
    percentile: int
    seconds: float
    round_seconds: list[float]


class Timings(Struct, frozen=True, kw_only=True):
    """The times that one contender gave towards the goals for what a scheduler feels."""

    workload: str
    contender: str
    medium: str
    times: dict[str, Timing]


class TimingGoal(Struct, frozen=True, kw_only=True):
    """One of those goals. Where it is a floor, the ratio is the other time over fsmkv's."""

    workload: str
    contender: str
    what: str
    seconds: float
    against_seconds: float
    ratio: float
    spread: Spread
    goal: float
    goal_is_a_floor: bool
    met: bool


class Replaying(Struct, frozen=True, kw_only=True):
    """How long traces take to replay, against the time in which they were recorded. The times are medians."""

    contender: str
    transfers: int
    in_flight: int
    events: int
    trace_bytes: int
    recording_seconds: float
    replay_seconds: float  # Of the slower trace.
    joined_seconds: float  # Of both, one core doing the work of two.
    idle_memory_bytes: int  # Resident in the replaying process before it began.
    peak_memory_bytes: int
    ratio: float
    goal: float  # A ceiling.
    met: bool


class Bounded(Struct, frozen=True, kw_only=True):
    """A median time, as a multiple of another."""

    seconds: float
    unit_seconds: float
    ratio: float
    goal: float  # A ceiling.
    met: bool


class Daemon(Struct, frozen=True, kw_only=True):
    """What taking turns under the node's daemon costs."""

    registration: Bounded  # In heartbeat periods.
    plain_registration: Bounded  # The same, through the mailbox and with no bell rung.
    lock: Bounded  # Taken and released, against flock.
    recovery: Bounded  # From killing a holder to having its lock, in heartbeat timeouts.
    idle: Bounded  # The daemon's processor time in a second.


class Absence(Struct, frozen=True, kw_only=True):
    """Why a contender has no figures for a workload."""

    workload: str
    contender: str
    reason: str


class Machine(Struct, frozen=True, kw_only=True):
    processor: str
    cores: int
    kernel: str
    python: str


Figures = Speed | Layerwise | Timings | Replaying | Daemon


class Report(Struct, frozen=True, kw_only=True):
    ok: bool  # Every transfer succeeded and every byte was right. Goals have no say in it.
    machine: Machine
    other_work: float  # Cores that other processes kept busy, on average.
    versions: dict[str, str]
    rounds: dict[str, int]  # By workload.
    speed: list[Speed]
    ratios: list[Ratio]
    timings: list[Timings]
    timing_goals: list[TimingGoal]
    layerwise: list[Layerwise]
    replay: list[Replaying]
    daemon: list[Daemon]
    skipped: list[Absence]
    failed: list[Absence]


class DeviceReport(Struct, frozen=True, kw_only=True):
    ok: bool
    machine: Machine
    gpu: str
    versions: dict[str, str]
    rounds: dict[str, int]  # By workload.
    speed: list[DeviceSpeed]
    failed: list[Absence]
