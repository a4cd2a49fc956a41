"""The kinds of core in `fsmkv.node`, apart from `kind.ENGINE` so that an engine does not load them."""

from fsmkv.entities import daemon, locking, signals
from fsmkv.handlers.sharing import daemon as daemon_handlers
from fsmkv.handlers.sharing import locking as locking_handlers
from fsmkv.handlers.signals import dispatch as relay_handlers
from fsmkv.machines.device_lock import DEVICE_LOCK
from fsmkv.machines.layer_signal import LAYER_SIGNAL
from fsmkv.machines.liveness import LIVENESS
from fsmkv.machines.mailbox import MAILBOX
from fsmkv.trace.format import OpenOperation
from fsmkv.trace.kinds import Kind


def _open_requests(core: signals.Core) -> tuple[OpenOperation, ...]:
    return tuple(
        OpenOperation(each.id, each.id, LAYER_SIGNAL.name, each.key, each.state, each.followed_at)
        for each in core.requests.values()
    )


DAEMON_KIND = Kind(
    name="daemon",
    revision=1,
    tables=(MAILBOX, LIVENESS),
    core=daemon.Core,
    settings=daemon.Settings,
    event=daemon.Event,
    effect=daemon.Effect,
    step=daemon_handlers.step,
)

WORKER_KIND = Kind(
    name="worker",
    revision=1,
    tables=(DEVICE_LOCK,),
    core=locking.Core,
    settings=locking.Settings,
    event=locking.Event,
    effect=locking.Effect,
    step=locking_handlers.step,
)

RELAY = Kind(
    name="relay",
    revision=relay_handlers.REVISION,
    tables=(LAYER_SIGNAL,),
    core=signals.Core,
    settings=signals.Settings,
    event=signals.Event,
    effect=signals.Effect,
    step=relay_handlers.step,
    open_operations=_open_requests,
)
