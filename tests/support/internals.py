"""The parts of a live engine that tests of the transports look into."""

import contextlib
import threading


def copy_engine(engine):
    return engine._service._copy_engine


def transport(engine):
    (only,) = engine._service._transports
    return only


@contextlib.contextmanager
def progress_thread_held(engine):
    is_held, may_go = threading.Event(), threading.Event()
    engine._service.later(lambda: is_held.set() or may_go.wait())
    try:
        assert is_held.wait(10)
        yield
    finally:
        may_go.set()
