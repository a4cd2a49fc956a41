"""The vLLM connector. `kv_connector` names its one class.

P is the server that computes a prompt, and D the one that decodes it.
"""

import vllm
from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

import fsmkv

_OLDEST, _NEWEST_TESTED = Version("0.36"), Version("0.36")

_logger = init_logger("vllm.fsmkv")


def _check_release(version: str) -> None:
    """Refuse an older release, and warn of one that has not been tested. The interface changes with each."""
    series = _series(version)
    if series and series < _OLDEST:
        raise fsmkv.Error(f"fsmkv's connector needs vLLM {_OLDEST} or newer, and this is vLLM {version}")
    if not series or series > _NEWEST_TESTED:
        _logger.warning(
            "fsmkv's connector has been tested with vLLM %s, and this is vLLM %s", _NEWEST_TESTED, version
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

from fsmkv.integrations.vllm.connector import FsmkvConnector  # noqa: E402
from fsmkv.integrations.vllm_plugin import register  # noqa: E402

__all__ = ["FsmkvConnector"]

# `MultiConnector` looks its children up by name even if they have a module path, and plugins may be off.
register()
