"""The transfer figures count the time that transfers took, and no other."""

import pytest

from fsmkv.cli.run.messages import Received, Sent
from fsmkv.cli.run.plan import Options, Plan
from fsmkv.cli.run.report import Totals, covered_seconds
from fsmkv.cli.run.router import Served
from fsmkv.workload.requests import Request

REQUEST = Request(0, 10)


def served(*, written=(0.0, 0.0), asked=0.0, landed=1.0, busy=1.0, failure=None):
    received = Received(0, None, 2, 4096, asked, landed, busy)
    return Served(REQUEST, 0.0, 1, Sent(0, failure, *written), received)


def summary_of(*reports, requests):
    totals = Totals(Plan(Options(model="tiny"), 1, 60.0), [REQUEST] * requests)
    for report in reports:
        totals.add(report)
    return totals.summary()


@pytest.mark.parametrize(
    ("starts", "ends", "expected"),
    [([], [], 0), ([5, 0], [6, 2], 3), ([0, 1], [2, 3], 3), ([0, 1, 3], [9, 2, 4], 9)],
)
def test_overlapping_transfers_count_their_time_once(starts, ends, expected):
    assert covered_seconds(starts, ends) == expected


def test_waiting_for_prefill_or_for_blocks_is_not_transfer_time():
    summary = summary_of(
        served(asked=0, written=(10, 10), landed=11),
        served(written=(10, 10), asked=20, landed=21),
        requests=2,
    )
    assert (summary.transfer_seconds, summary.bytes_per_second) == (2, 4096)
    assert (summary.latency_seconds.max, summary.end_to_end_seconds.max) == (1, 21)


def test_transfers_that_queue_behind_each_other_share_their_time():
    assert summary_of(served(landed=1, busy=1), served(landed=2, busy=2), requests=2).transfer_seconds == 2


def test_compute_between_the_pieces_of_a_stream_is_not_transfer_time():
    summary = summary_of(served(written=(1, 32), landed=32.25, busy=8), requests=1)
    assert (summary.transfer_seconds, summary.latency_seconds.max) == (8, 0.25)


def test_a_request_fails_if_either_side_says_so_or_it_was_never_served():
    summary = summary_of(served(), served(failure="EXPIRED on prefill"), requests=3)
    assert (summary.requests, summary.ok, summary.failed, summary.bytes) == (3, 1, 2, 4096)
    assert summary.failures == ["request 0: EXPIRED on prefill"]
