"""The vLLM connector. `kv_connector_module_path` names this package, and `kv_connector` its one class."""

import contextlib

import vllm
from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

import fsmkv

_OLDEST, _NEWEST_TESTED = Version("0.35"), Version("0.36")

_logger = init_logger("vllm.fsmkv")


def _check_release(version: str) -> None:
    """Refuse an older release, and warn of one that has not been tested. The interface changes with each."""
    series = _series(version)
    if series and series < _OLDEST:
        raise fsmkv.Error(f"fsmkv's connector needs vLLM {_OLDEST} or newer, and this is vLLM {version}")
    if not series or series > _NEWEST_TESTED:
        tested = f"{_OLDEST} to {_NEWEST_TESTED}"
        _logger.warning(
            "fsmkv's connector has been tested with vLLM %s, and this is vLLM %s", tested, version
        )


def _series(version: str) -> Version | None:
    """A build from a clone without tags is `0.1.dev...`, and an unbuilt one is `dev`, whatever its age."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    is_untagged = parsed.is_devrelease and (parsed.major, parsed.minor) <= (0, 1)
    return None if is_untagged else Version(f"{parsed.major}.{parsed.minor}")


# Before anything is imported from vLLM's connector interface, of which an older release lacks parts.
_check_release(vllm.__version__)

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory  # noqa: E402

from fsmkv.integrations.vllm.connector import FsmkvConnector  # noqa: E402

__all__ = ["FsmkvConnector"]

# In the API server, `MultiConnector` looks its children up by name, to rebuild their statistics.
with contextlib.suppress(ValueError):  # a plugin has registered it already
    KVConnectorFactory.register_connector(FsmkvConnector.__name__, __name__, FsmkvConnector.__name__)
