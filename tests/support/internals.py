"""The parts of a live engine that tests of the transports look into."""


def copy_engine(engine):
    return engine._service._copy_engine


def transport(engine):
    (only,) = engine._service._transports
    return only
