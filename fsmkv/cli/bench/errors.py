"""The three ways in which the benchmark can fail to give a figure."""

from fsmkv.errors import Error


class UnusableError(Error):
    """The run cannot start as it was asked for."""


class UnavailableError(Exception):
    """This host cannot run a trial. It is skipped, and the run is none the worse."""


class TrialError(Exception):
    """A transfer failed or delivered the wrong bytes."""
