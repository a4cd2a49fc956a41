"""The `fsmkv` command. Nothing else imports this package."""

import os

SECRET_VARIABLE = "FSMKV_SECRET"


def given_secret() -> bytes:
    """Empty if there is none. It is never an option, since `ps` shows those to everyone."""
    return os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
