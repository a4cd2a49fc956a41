"""The releases of vLLM that the connector takes. Its interface changes a little with each."""

from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

import fsmkv

OLDEST, NEWEST_TESTED = Version("0.35"), Version("0.36")

logger = init_logger("vllm.fsmkv")


def check(version: str) -> None:
    """Refuse an older release, and warn of one that has not been tested."""
    series = _series(version)
    if series and series < OLDEST:
        raise fsmkv.Error(f"fsmkv's connector needs vLLM {OLDEST} or newer, and this is vLLM {version}")
    if not series or series > NEWEST_TESTED:
        tested = f"{OLDEST} to {NEWEST_TESTED}"
        logger.warning("fsmkv's connector has been tested with vLLM %s, and this is vLLM %s", tested, version)


def _series(version: str) -> Version | None:
    """A build from a clone without tags is `0.1.dev...`, and an unbuilt one is `dev`, whatever its age."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    is_untagged = parsed.is_devrelease and (parsed.major, parsed.minor) <= (0, 1)
    return None if is_untagged else Version(f"{parsed.major}.{parsed.minor}")
