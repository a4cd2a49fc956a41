"""The markers that divide the tests between `make test` and CI's other targets."""

from support.libraries import skip_if_lacking


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(what): `make test` does not install it; see `make test-extras`")
    config.addinivalue_line("markers", "slow: it takes several seconds, and is left to `make test-slow`")


def pytest_runtest_setup(item):
    skip_if_lacking(item)
