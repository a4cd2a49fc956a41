"""The contract that every transport must keep, as a test suite.

It is for whoever adds a transport to `fsmkv/transports/`. An `Engine` takes only the transports that are
there, by name, so one that lives elsewhere can pass the suite and still not be used. The interface that a
transport is written to, in `fsmkv.transports.base`, is the package's own and may change in any release.
"""

from fsmkv.testing.contract.suite import TransportContract

__all__ = ["TransportContract"]
