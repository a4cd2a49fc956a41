"""Wider and narrower choices for the scenarios' `route` and `way` fixtures."""

import pytest

from support.libraries import CHOSEN

USUAL_ROUTES = CHOSEN or ["shm", "tcp"]
_ROUTES = CHOSEN or ["shm", "shm-registered", "shm-unreadable", "tcp"]

every_route = pytest.mark.parametrize("route", _ROUTES)
every_route_and_some_pushes = pytest.mark.parametrize(
    ("route", "way"), [*((route, "pull") for route in _ROUTES), *((route, "push") for route in USUAL_ROUTES)]
)
# For what the optional libraries cannot promise, or where one engine is left on "auto".
built_in_only = pytest.mark.parametrize("route", ["shm", "tcp"])
# The data connections of the other routes do not pass through a proxy.
tcp_only = pytest.mark.parametrize("route", ["tcp"])
# For tests of what comes after the match, where a push has become a pull.
pull_only = pytest.mark.parametrize("way", ["pull"])
push_only = pytest.mark.parametrize("way", ["push"])
