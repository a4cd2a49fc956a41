"""Each public format gives its own lengths, times and prefixes. The rows here are made up."""

import csv
import io
import json
import re

import pytest

from fsmkv.workload.contents import Prompt
from fsmkv.workload.files import read_workload
from fsmkv.workload.requests import Request, WorkloadError


def as_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_table(records):
    table = csv.DictWriter(text := io.StringIO(), list({name: None for it in records for name in it}))
    table.writeheader()
    table.writerows(records)
    return text.getvalue()


@pytest.fixture
def read_text(tmp_path):
    def read(text, *limit, **options):
        (tmp_path / "workload").write_text(text)
        return read_workload(tmp_path / "workload", *limit, **options)

    return read


@pytest.fixture(params=[as_table, as_json_lines])
def read(request, read_text):
    return lambda records, *limit, **options: read_text(request.param(records), *limit, **options)


def burst(time, tokens):
    return {"Timestamp": time, "Model": "a", "Request tokens": tokens, "Response tokens": 7, "Log Type": "b"}


def bailian(time, tokens, **more):
    return {"chat_id": 1, "parent_chat_id": -1, "timestamp": time, "input_length": tokens, "turn": 1} | more


def vidur(tokens, **time):
    return time | {"num_prefill_tokens": tokens, "num_decode_tokens": 3}


@pytest.mark.parametrize("start", [0, 45_000, 2e8])  # also where they could be taken for other units
def test_times_in_seconds_are_read_as_seconds(read, start):
    timed = [(start, 300), (start + 1.5, 20)]
    for records in (
        [burst(*each) for each in timed],
        [bailian(*each) for each in timed],
        [vidur(tokens, arrived_at=time) for time, tokens in timed],
    ):
        assert [(it.arrival, it.tokens) for it in read(records, needs_times=True)] == [(0, 300), (1.5, 20)]


@pytest.mark.parametrize(
    ("records", "field"),
    [([vidur(30), vidur(9.0)], "arrived_at"), ([{"input_length": 30}, {"input_length": 9}], "timestamp")],
)
def test_a_file_with_no_times_keeps_its_order_and_cannot_be_paced(read, records, field):
    notes = []
    assert read(records, note=notes.append) == [Request(0, 30), Request(0, 9)]
    assert notes == [f"It has no {field}, so all are taken to arrive at once."]
    with pytest.raises(WorkloadError, match=f"it has no {field}, so there are no times for --speed"):
        read(records, needs_times=True)


def test_burstgpts_failed_requests_are_left_out_with_a_note(read):
    notes = []
    records = [burst(1, 0), burst(2, 5), burst(3, 0), burst(4, 6), burst(5, 0), burst(6, 7)]
    assert read(records, 2, note=notes.append) == [Request(0, 5), Request(2, 6)]
    assert notes == ["Rows with a prompt of no tokens were left out: 2."]


def test_bailian_has_a_hash_for_each_sixteen_tokens(read):
    one, other = read([bailian(0, 70, hash_ids=[1, 2, 3, 4, 5]), bailian(1, 64, hash_ids=[1, 2, 3, 9])])
    names = [Prompt.of(request, number, 16).block_names() for number, request in enumerate([one, other])]
    assert [this == that for this, that in zip(*names, strict=False)] == [True, True, True, False]


@pytest.mark.parametrize("size", [16, 64, 256, 512])
@pytest.mark.parametrize("rounded", [int, lambda segments: int(segments) + 1])
def test_the_size_that_a_load_generator_hashed_is_found(read, size, rounded):
    lengths = [300, 1300, 2000 + 7]
    records = [{"input_length": n, "hash_ids": list(range(rounded(n / size)))} for n in lengths]
    assert {request.hash_tokens for request in read(records)} == {size}


def test_a_later_turn_comes_its_delay_after_the_last_one_of_its_session(read):
    records = [
        {"session_id": "a", "input_length": 1, "timestamp": 1000.0},
        {"session_id": "b", "input_length": 2, "timestamp": 1250.0},
        {"session_id": "a", "input_length": 3, "delay": 500.0},
        {"session_id": "a", "input_length": 4, "delay": 2000},
        {"session_id": "b", "input_length": 5},
    ]
    assert [(it.arrival, it.tokens) for it in read(records)] == [
        (0, 1),
        (0.25, 2),
        (0.25, 5),
        (0.5, 3),
        (2.5, 4),
    ]


def test_sessions_with_no_times_all_begin_at_once(read):
    records = [{"session_id": 7, "input_length": 1}, {"session_id": 7, "input_length": 2, "delay": 250}]
    assert read(records, needs_times=True) == [Request(0, 1), Request(0.25, 2)]


@pytest.mark.parametrize(
    ("separator", "times", "last"),
    [
        (",", ["5", '"1,239"', '"1,001,239.5"'], 1001234.5),
        (";", ["5", "1.239", "1.001.239,5"], 1001234.5),
        (",", ["5", "6.125"], 1.125),
        (";", ["5", "6,125"], 1.125),
        (";", ["0.5", "6.125"], 5.625),
        ("\t", ["0,5", "6,125"], 5.625),
        (",", ["1 000", "2 000"], 1000),
    ],
)
def test_seconds_may_have_thousands_or_either_decimal_mark(read_text, separator, times, last):
    rows = [("Timestamp", "Request tokens"), *((time, "9") for time in times)]
    assert read_text("".join(separator.join(row) + "\n" for row in rows))[-1].arrival == last


UNUSABLE = [
    (
        [{"text_input": "Hello"}],
        "line 1: input_length is missing: fsmkv has no tokenizer, so give the length",
    ),
    ([{"input_length": 5, "timestamp": 1}, {"input_length": 5}], "line 2: timestamp is missing"),
    ([{"input_length": 5}, {"input_length": 5, "timestamp": 1}], "line 1: timestamp is missing"),
    ([{"input_length": 5, "session_id": 1, "delay": -1}], "line 1: delay is '-1', which is negative"),
    (
        [{"input_length": 5, "session_id": 1, "delay": "long"}],
        "line 1: delay is 'long', which is not a number",
    ),
    ([{"input_length": 0}], "line 1: input_length is '0', but a prompt has at least 1 token"),
    ([vidur(5, arrived_at=1), vidur(5, arrived_at="")], "line 2: arrived_at is empty"),
    ([bailian(0, 20, hash_ids=[1, 2, 3])], "line 1: hash_ids has 3 ids, but at one id for 16 tokens"),
    ([burst(1, 0)], "there are no requests"),
]


@pytest.mark.parametrize(("records", "message"), UNUSABLE, ids=[message for _, message in UNUSABLE])
def test_what_cannot_be_served_is_refused_with_its_line(read_text, records, message):
    with pytest.raises(WorkloadError, match=re.escape(message)):
        read_text(as_json_lines(records))
