"""The contract that every transport must keep, as a test suite.

The checks raise for themselves, so they run with or without pytest.
"""

import errno
import os
from contextlib import AbstractContextManager
from typing import ClassVar

import attrs
import numpy as np

from fsmkv.errors import Error
from fsmkv.jobs import Failure
from fsmkv.layout.extent import Extent
from fsmkv.layout.layout import Layout
from fsmkv.testing.contract.rig import REUSED, End, Specimen, joined, require
from fsmkv.transports import Transport

__all__ = ["TransportContract"]

SMALL = Layout(3, 2, 8, "bfloat16", 4)
LARGE = Layout(4, 8, 128, "bfloat16", 64)  # a block is 1 MiB
LARGE_BLOCKS = 8
# A long job moves the same blocks over and over, so that it outlasts socket buffers in little memory.
LAPS = 16
# An endless job is stopped long before its end, so that no result rests on how soon a thread is run.
DEEP = Layout(1, 8, 128, "bfloat16", 1024)  # a block is 4 MiB
ENDLESS_LAPS = 4096


class TransportContract:
    """The tests for a transport.

    Subclass this under a name that starts with `Test`, and set `transport` to your class. Set
    `shared_memory` for sources that peers can map, as under `maps_caches`, and `patience` to the
    seconds that a report may take. The suite makes the caches. A job's blocks are the transport's until it
    reports the job, and a test fails if it touches them later.
    """

    transport: ClassVar[type[Transport]]
    shared_memory: ClassVar[bool] = False
    patience: ClassVar[float] = 20.0
    _checksum = True  # as the negotiation says

    def _ends(self) -> AbstractContextManager[tuple[End, End]]:
        kind = getattr(self, "transport", None)
        if not (isinstance(kind, type) and issubclass(kind, Transport)):
            raise Error(f"{type(self).__name__}.transport must be a subclass of fsmkv.transports.Transport")
        return joined(
            kind,
            shared_memory=self.shared_memory,
            patience=self.patience,
            checksum=self._checksum,
        )

    def test_either_end_reads_exactly_a_range(self) -> None:
        with self._ends() as ends:
            for reader in ends:
                source = reader.peer.exposed_cache(SMALL, 8)
                target = reader.cache(attrs.evolve(SMALL, block_tokens=6), 8, "NHD")
                held, wanted = source.extent([5, 0, 7, 2]), target.extent([4, 1, 6], 3, 14)
                before = source.tokens(source.extent(), 0, 32)
                reader.complete(reader.read((held, wanted)))
                expected = source.tokens(held, 3, 14)
                require(np.array_equal(target.tokens(wanted, 3, 14), expected), "bytes were misplaced")
                require(target.written() == expected.size, "bytes were written outside the range")
                after = source.tokens(source.extent(), 0, 32)
                require(np.array_equal(before, after), "a read changed its source")

    def test_a_read_takes_only_the_tokens_that_are_dealt_to_it(self) -> None:
        with self._ends() as (reader, owner):
            source = owner.exposed_cache(SMALL, 8)
            for interleave in 1, 2:
                target = reader.cache(
                    attrs.evolve(SMALL, block_tokens=6, cp=3, cp_rank=1, interleave=interleave), 2
                )
                reader.complete(reader.read((source.extent(), target.extent([1, 0], 0, 30))))
                own = [token for token in range(30) if token // interleave % 3 == 1]
                expected = source.tokens(source.extent(), 0, 30)[:, own]
                require(
                    np.array_equal(target.tokens(target.extent([1, 0]), 0, 10), expected),
                    "bytes were misplaced",
                )
                require(target.written() == expected.size, "bytes were written outside the range")

    def test_one_job_takes_some_heads_and_layers_of_several_caches(self) -> None:
        with self._ends() as (reader, owner):
            share = Layout(3, 2, 8, "bfloat16", 2, tp=2, tp_rank=1, pp=2, pp_rank=1, own_layers=(2, 1))
            sources = owner.exposed_cache(SMALL, 2), owner.exposed_cache(SMALL, 2, "NHD")
            pairs = [(source, reader.cache(share, 4)) for source in sources]
            reader.complete(reader.read(*((source.extent(), target.extent()) for source, target in pairs)))
            for source, target in pairs:
                expected = source.tokens(source.extent(), 0, 8)[[2, 1], :, :, 1:]
                require(
                    np.array_equal(target.tokens(target.extent(), 0, 8), expected), "bytes were misplaced"
                )

    def test_many_jobs_run_at_once_in_both_directions(self) -> None:
        with self._ends() as ends:
            ways = [(end, end.peer.exposed_cache(SMALL, 200), end.cache(SMALL, 200)) for end in ends]
            reads = [
                (reader, reader.read((source.extent([block]), target.extent([block]))))
                for block in range(200)
                for reader, source, target in ways
            ]
            for reader, read in reads:
                reader.complete(read)
            require(all(source.equals(target) for _, source, target in ways), "bytes were misplaced")

    def test_a_send_is_reported_too(self) -> None:
        with self._ends() as (reader, owner):
            read = reader.ask((owner.exposed_cache(SMALL, 1).extent(), reader.cache(SMALL, 1).extent()))
            require(not read.needs_send or owner.end_of(owner.send(read)) == 0, "a send failed")
            reader.complete(read)

    def test_large_jobs_run_at_once(self) -> None:
        with self._ends() as (reader, _):
            source, target = large_caches(reader)
            for read in [reader.read(*laps(source, target)) for _ in range(4)]:
                reader.complete(read)
            require(source.equals(target), "bytes were misplaced")

    def test_a_small_job_overtakes_large_ones(self) -> None:
        with self._ends() as (reader, owner):
            deep = owner.exposed_cache(DEEP, 1), reader.cache(DEEP, 1)
            small = owner.exposed_cache(SMALL, 1).extent(), reader.cache(SMALL, 1).extent()
            endless = deep[0].extent([0] * ENDLESS_LAPS), deep[1].extent([0] * ENDLESS_LAPS)
            large = [reader.ask(endless) for _ in range(4)]
            jobs = [(owner, owner.send(read)) for read in large if read.needs_send]
            jobs += [(reader, read.job) for read in large]
            try:
                reader.complete(last := reader.read(small))
                require(next(iter(reader.ended)) == last.job, "a small job waited for a large one to end")
            finally:
                for end, job in jobs:
                    end.copy_engine.jobs.stop(job)
            for end, job in jobs:
                end.end_of(job)  # until then its blocks are the transport's, and must not be freed

    def test_a_stopped_read_writes_nothing_after_its_report_and_the_connection_goes_on(self) -> None:
        with self._ends() as (reader, _):
            source, target = large_caches(reader)
            _stop(reader, reader.read(*laps(source, target)).job)
            target.blank()
            _require_a_working_connection(reader, source)
            require(target.is_blank(), "a read wrote after its report")

    def test_a_read_stops_with_no_help_from_the_source_and_discards_what_comes_later(self) -> None:
        with self._ends() as (reader, owner):
            source, target = large_caches(reader)
            read = reader.ask(*laps(source, target))
            error = _stop(reader, read.job)
            require(error or not read.needs_send, "a read succeeded, though nothing was sent")
            target.blank()
            owner.answer(read)
            _require_a_working_connection(reader, source)
            require(target.is_blank(), "a read wrote after its report")

    def test_a_stopped_send_reads_nothing_after_its_report_and_the_connection_goes_on(self) -> None:
        with self._ends() as (reader, owner):
            source, target = large_caches(reader)
            other = owner.exposed_cache(LARGE, LARGE_BLOCKS)
            read = reader.ask(*laps(source, target))
            if read.needs_send:
                _stop(owner, owner.send(read))
                source.blank(REUSED)
            _require_a_working_connection(reader, other)
            _stop(reader, read.job)
            require(not target.count(REUSED), "a send read its blocks after its report")

    def test_stopping_a_job_that_has_ended_does_nothing(self) -> None:
        with self._ends() as (reader, owner):
            source = owner.exposed_cache(SMALL, 1)
            read = reader.read((source.extent(), reader.cache(SMALL, 1).extent()))
            reader.complete(read)
            reader.copy_engine.jobs.stop(read.job)
            _require_a_working_connection(reader, source)

    def test_closing_its_own_end_leaves_no_job_waiting(self) -> None:
        with self._ends() as (reader, _):
            _close_under_a_read(reader, closer=reader)

    def test_closing_the_other_end_leaves_no_job_waiting(self) -> None:
        with self._ends() as (reader, owner):
            _close_under_a_read(reader, closer=owner)

    def test_detaching_a_cache_leaves_the_others_readable(self) -> None:
        with self._ends() as (reader, owner):
            gone, kept = owner.exposed_cache(SMALL, 1), owner.exposed_cache(SMALL, 1)
            owner.remove_cache(gone)
            reader.connection.detach(gone.geometry.id)
            _require_a_working_connection(reader, kept)

    def test_no_descriptor_is_left_open(self) -> None:
        # A library may open some for good when it is first used, so the first round is not counted.
        counts = []
        for _ in range(2):
            with self._ends() as (reader, owner):
                _require_a_working_connection(reader, owner.exposed_cache(SMALL, 1))
                reader.read(*laps(*large_caches(reader)))
            counts.append(len(os.listdir("/proc/self/fd")))
        require(counts[1] <= counts[0], "descriptors were left open")


def check_transport(transport: type[Transport], *, shared_memory: bool = False) -> dict[str, str | None]:
    """Run the contract without pytest. Maps each check's name to what went wrong, or to None."""
    settings = {"transport": transport, "shared_memory": shared_memory}
    contract = type("Contract", (TransportContract,), settings)()
    results: dict[str, str | None] = {}
    for name in [name for name in vars(TransportContract) if name.startswith("test_")]:
        sentence = name.removeprefix("test_").replace("_", " ")
        results[sentence] = None
        try:
            getattr(contract, name)()
        except Exception as problem:
            results[sentence] = str(problem) if isinstance(problem, AssertionError) else repr(problem)
    return results


def large_caches(reader: End) -> tuple[Specimen, Specimen]:
    return reader.peer.exposed_cache(LARGE, LARGE_BLOCKS), reader.cache(LARGE, LARGE_BLOCKS)


def laps(source: Specimen, target: Specimen) -> list[tuple[Extent, Extent]]:
    return [(source.extent(), target.extent())] * LAPS


def _stop(end: End, job: int) -> Failure:
    end.copy_engine.jobs.stop(job)
    error = end.end_of(job)
    require(error in (errno.ECANCELED, 0), f"a stopped job was reported with errno {error}, not ECANCELED")
    return error


def _require_a_working_connection(reader: End, source: Specimen) -> None:
    """This takes as long as a long job, so that one that has not really stopped has time to show it."""
    target = reader.cache(source.geometry.layout, source.geometry.blocks)
    reader.complete(reader.read(*laps(source, target)))
    require(source.equals(target), "a later read got the wrong bytes")


def _close_under_a_read(reader: End, closer: End) -> None:
    source, target = large_caches(reader)
    read = reader.ask(*laps(source, target))
    closer.close_connection()
    require(reader.end_of(read.job) or source.equals(target), "a read succeeded without its bytes")
