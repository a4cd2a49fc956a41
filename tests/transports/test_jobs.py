"""Jobs in parts, and the pipeline of slots, with the test in place of the threads."""

import errno
import os

import pytest

from fsmkv import Error
from fsmkv.jobs import ChunkedJob, CompositeJob, JobQueue, SlotPipeline


class Threads:
    def __init__(self):
        self.running, self.stopped, self._ended = [], [], []

    def end(self, failure=0):
        self._ended.append((self.running.pop(0), failure))

    def stop(self, job):
        self.stopped.append(job)

    def finished(self):
        ended, self._ended = self._ended, []
        return ended


class Slots(list):
    def take(self, held, retry, *, on_device):
        if not self:
            raise Error("no memory is left")
        return self.pop()

    give_back = list.append


class Recorded(ChunkedJob):
    chunk_bytes = 4

    def __init__(self, queue, number, nbytes, drained):
        super().__init__(queue, number)
        self.nbytes, self._drained, self._threads = nbytes, drained, queue.runners[0]

    def fill(self, chunk, part):
        self._threads.running.append(part)

    def drain(self, chunk, release):
        self._drained.append((self.number, chunk.offset, chunk.length))
        release()


@pytest.fixture
def threads():
    return Threads()


@pytest.fixture
def queue(threads):
    descriptor = os.eventfd(0)
    made = JobQueue(lambda: descriptor)
    made.runners.append(threads)
    yield made
    os.close(descriptor)


def test_a_job_is_not_reported_while_more_parts_may_come(queue, threads):
    job = CompositeJob(queue, 1)
    job.start_part(threads.running.append)
    threads.end()
    assert queue.finished() == []
    job.seal()
    assert queue.finished() == [(1, 0)]


def test_a_failed_part_stops_the_others_and_is_reported_once_they_have_ended(queue, threads):
    queue.run_together(1, [threads.running.append] * 2)
    assert queue.finished() == []
    threads.end(errno.EIO)
    assert queue.finished() == []
    assert threads.running[0] in threads.stopped
    threads.end(errno.ECANCELED)
    assert queue.finished() == [(1, errno.EIO)]


def test_a_stopped_job_waits_for_a_part_that_cannot_be_stopped(queue):
    job = CompositeJob(queue, 1)
    job.enter("a read")
    queue.stop(1)
    assert queue.finished() == []
    job.leave("a read")
    job.halt(errno.EIO)
    assert queue.finished() == [(1, errno.ECANCELED)]


def test_jobs_take_turns_in_no_more_slots_than_the_pipeline_may_hold(queue, threads):
    slots, drained, reports = Slots("abc"), [], []
    pipeline = SlotPipeline(slots, max_slots=1)
    for number, nbytes in (1, 14), (3, 5):
        pipeline.add(Recorded(queue, number, nbytes, drained))
    while threads.running:
        assert len(slots) == 2
        threads.end()
        reports += queue.finished()
    assert drained == [(1, 0, 4), (1, 4, 4), (3, 0, 4), (1, 8, 4), (3, 4, 1), (1, 12, 2)]
    assert (reports, len(slots)) == ([(3, 0), (1, 0)], 3)


@pytest.mark.parametrize(("starts_alone", "filling"), [(False, [3, 2]), (True, [1, 2])])
def test_chunks_fill_side_by_side_once_one_drains(queue, threads, starts_alone, filling):
    job = Recorded(queue, 1, 100, [])
    job.starts_alone, job.drain = starts_alone, lambda chunk, release: None
    SlotPipeline(Slots("abc"), max_slots=3).add(job)
    at_first = len(threads.running)
    threads.end()
    queue.finished()
    assert [at_first, len(threads.running)] == filling


def test_a_stopped_job_drains_nothing_and_gives_its_slots_back(queue, threads):
    slots, drained = Slots("ab"), []
    SlotPipeline(slots, max_slots=2).add(Recorded(queue, 1, 100, drained))
    queue.stop(1)
    threads.end()
    assert queue.finished() == []
    threads.end()
    assert (queue.finished(), drained, len(slots)) == ([(1, errno.ECANCELED)], [], 2)


def test_a_job_that_can_get_no_slot_fails_with_the_reason(queue):
    SlotPipeline(Slots(), max_slots=1).add(Recorded(queue, 1, 1, []))
    assert queue.finished() == [(1, "no memory is left")]
