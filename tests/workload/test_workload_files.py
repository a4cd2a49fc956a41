"""Request traces give the same requests however they were saved, or an error with the line and the cause."""

import gzip
import json
import re
from unittest import mock

import dateutil.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsmkv.workload import files
from fsmkv.workload.files import MAX_LINE_CHARACTERS, read_workload
from fsmkv.workload.requests import Request, WorkloadError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TABLE = HEADER + (
    "2024-03-05 12:59:58.2500000,310,12\n"
    "2024-03-05 12:59:59.5000000,1000,120\n"
    "2024-03-05 13:00:01.0000000,2417,9\n"
)
TABLE_REQUESTS = [Request(0, 310), Request(1.25, 1000), Request(2.75, 2417)]


def record(**changes):
    fields = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]} | changes
    return json.dumps({name: value for name, value in fields.items() if value is not None}) + "\n"


JSONL = record(timestamp=500) + record(timestamp=750, input_length=1100, hash_ids=[0, 2, 3])
JSONL_REQUESTS = [Request(0, 600, (0, 1)), Request(0.25, 1100, (0, 2, 3))]

either_format = pytest.mark.parametrize(
    ("text", "expected"), [(TABLE, TABLE_REQUESTS), (JSONL, JSONL_REQUESTS)], ids=["table", "jsonl"]
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("workload") / "trace"

    def read(content, limit=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_workload(path, limit)

    return read


@either_format
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encoding_and_line_ends_make_no_difference(read, text, expected, encoding, line_end):
    assert read(text.replace("\n", line_end).encode(encoding)) == expected


@either_format
@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(str.upper, id="upper case"),
        pytest.param(str.lower, id="lower case"),
        pytest.param(str.rstrip, id="no final newline"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n\n  \n"), id="blank rows"),
        pytest.param(lambda text: "Requests, March [draft]\n\n" + text, id="title"),
        pytest.param(lambda text: "Timestamp,2024-03-06\n" + text, id="title that names a column"),
        pytest.param(lambda text: f"Journée {{1}}\n{text}".encode("cp1252"), id="title in a code page"),
        pytest.param(lambda text: "# exported\n" + text + "// end\n", id="comments"),
        pytest.param(lambda text: f"```\n{text}```\n", id="code fence"),
    ],
)
def test_case_and_surroundings_make_no_difference(read, text, expected, resave):
    assert read(resave(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TABLE.replace(",", ";"), id="semicolons"),
        pytest.param(TABLE.replace(",", "\t"), id="tabs"),
        pytest.param(TABLE.replace(",", " , "), id="padding"),
        pytest.param("sep=;\n" + TABLE.replace(",", ";").replace(".", ","), id="decimal commas"),
        pytest.param(TABLE.replace("\n", ",\n") + ",,,\n", id="empty cells"),
        pytest.param(re.sub(r"[^,\n]+", r'"\g<0>"', TABLE), id="quotes"),
        pytest.param(re.sub(r"(.*),(.*),(.*)", r"\3,\2,note,\1", TABLE), id="other columns"),
        pytest.param(TABLE.replace("ContextTokens", "context tokens"), id="name as words"),
        pytest.param(TABLE.replace("1000", '"1,000"').replace("2417", "2\u00a0417"), id="thousands"),
        pytest.param(TABLE.replace(",", ";").replace("1000", "1.000"), id="thousands points"),
        pytest.param(TABLE.replace("310", "310.0").replace("1000", "1E+03"), id="floats"),
        pytest.param(TABLE.replace(",120\n", ",120\n\ufeff" + HEADER), id="two files joined"),
    ],
)
def test_a_tables_dialect_makes_no_difference(read, text):
    assert read(text) == TABLE_REQUESTS


def arrivals(read, *stamps):
    return [request.arrival for request in read(HEADER + "".join(f'"{at}",1,1\n' for at in stamps))]


@pytest.mark.parametrize(
    "spelling",
    [
        "Thu Nov 16 18:15:46 2023",
        "Thu Nov 16 10:15:46 PST 2023",
        "Thu, 16 Nov 2023 18:15:46 GMT",
        "Thursday, November 16, 2023 6:15:46 PM",
        "November 16, 2023 at 6:15:46 p.m.",
        "16.11.2023 18.15.46",
        "2023-11-16 19:15:46 CET",
        "thu nov 16 10:15:46 pst 2023",
        "Thu Nov 16 2023 19:15:46 GMT+0100",
        "2023-11-16 23:45:46 UTC +05:30",
        "16-NOV-23 6:15:46 PM",
        "2023/11/16_18:15:46",
    ],
)
def test_weekdays_zone_names_and_dotted_clocks(read, spelling):
    assert arrivals(read, "2023-11-16 18:15:45", spelling) == [0, 1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-05T23:59:30Z", "2024-03-06T05:31:00+05:30"),
        ("2024/03/05 23:59:30 UTC", "2024/03/05 19:01 -0500"),
        ("25/03/2024 23:59:30.1234567", "26/03/2024 00:01:00.1234567"),
        ("3/25/2024 11:59:30 PM", "3/26/2024 12:01:00 AM"),
        ("5/3/24 11:59:30 am", "5/3/24 12:01 pm"),
        ("12.03.2024 23:59:30,5", "13.03.2024 00:01:00,5"),
        ("5 Mar 2024 23:59:30", "March 6, 2024 00:01:00"),
        ("23:59:30", "00:01:00"),
        ("59:30.0", "01:00.0"),
        ("45356.5", "45356.5010416667"),
        ("1709683170", "1709683260"),
        ("1709683170000", "1709683260000"),
        ("0", "90"),
    ],
)
def test_times_may_be_spelled_in_many_ways(read, first, second):
    assert arrivals(read, first, second) == pytest.approx([0, 90], abs=1e-3)


def test_a_date_is_not_guessed_when_the_guess_would_matter(read):
    with pytest.raises(WorkloadError, match=r"line 3: .* the day or the month first"):
        arrivals(read, "01/02/2024 23:59", "02/02/2024 00:01")


@pytest.mark.parametrize("stamp", ["March 5 13:00", "March 2024 13:00", "5 March 2024 13:00 XYZ", "Tuesday"])
def test_no_part_of_a_date_is_made_up_or_ignored(read, stamp):
    with pytest.raises(WorkloadError, match=r"line 3: .* which is not a time"):
        arrivals(read, "2024-03-05 12:00", stamp)


def test_a_column_cannot_have_the_day_first_in_one_row_and_the_month_in_another(read):
    with pytest.raises(WorkloadError, match=r"line 3: .* which is not a time"):
        arrivals(read, "25/03/2024 10:00", "03/26/2024 10:00")


def test_a_year_that_comes_first_is_followed_by_the_month(read):
    assert arrivals(read, "2024/03/05 10:00", "2024/03/06 10:00") == [0, 86_400]


def test_dateutil_is_not_asked_about_every_row(read):
    stamps = [f"7/19/2021 3:{second // 60:02}:{second % 60:02}.5 PM" for second in range(3600)]
    with mock.patch("dateutil.parser.parse", wraps=dateutil.parser.parse) as parse:
        assert arrivals(read, *stamps) == list(range(3600))
    assert 0 < parse.call_count < 10


def test_requests_are_put_in_order_of_arrival_and_ties_keep_theirs(read):
    rows = [(9, 1), (4, 3), (4, 2)]
    text = "".join(record(timestamp=at * 1000, input_length=tokens, hash_ids=None) for at, tokens in rows)
    assert read(text) == [Request(0, 3), Request(0, 2), Request(5, 1)]


@either_format
def test_reading_stops_at_the_limit(read, text, expected):
    assert read(text + "never read\n", limit=len(expected)) == expected


@either_format
def test_too_many_requests_are_refused(read, text, expected, monkeypatch):
    monkeypatch.setattr(files, "MAX_REQUESTS", len(expected) - 1)
    with pytest.raises(WorkloadError, match="take fewer with --requests"):
        read(text)


UNUSABLE = [
    ("", "the file is empty"),
    ("\nDear diary\n", "line 2: expected a header or a JSON object with ContextTokens, Request tokens,"),
    (gzip.compress(TABLE.encode()), "compressed with gzip"),
    (b"\x7fELF\x02\x01\x01\0\0\0", "line 1: it holds NUL bytes"),
    (HEADER + "9" * (MAX_LINE_CHARACTERS + 1), "line 2: it is longer than"),
    (HEADER, "line 1: there are no requests"),
    ("Title\nTIMESTAMP,GeneratedTokens\n", "line 2: the header has no ContextTokens column"),
    ("TIMESTAMP,ContextTokens,context_tokens\n", "line 1: the header has more than one ContextTokens"),
    (TABLE.replace("1000", "many"), "line 3: ContextTokens is 'many', which is not a whole number"),
    (TABLE.replace("1000", "12.5"), "line 3: ContextTokens is '12.5', which is not a whole number"),
    (TABLE.replace("1000", "1.000"), "line 3: ContextTokens is '1.000', which could be thousands"),
    (TABLE.replace("1000", "-4"), "line 3: ContextTokens is '-4', but a prompt has at least 1 token"),
    (TABLE.replace("1000", "1e99"), "line 3: ContextTokens is '1e99', but a prompt has at most"),
    (TABLE.replace("1000", ""), "line 3: ContextTokens is empty"),
    (TABLE.replace("1000", "1,000"), "line 3: the header on line 1 has 3 cells, but this row has 4"),
    (TABLE.replace("1000", '"1000'), "line 3: a cell is too long or wrongly quoted"),
    (TABLE.removesuffix("17,9\n"), "line 4: the header on line 1 has 3 cells, but this row has 2"),
    ("Title\n\n" + TABLE + "\nTotal,3727,141\n", "line 8: TIMESTAMP is 'Total'"),
    (TABLE + "########,5,5\n", "line 5: TIMESTAMP is '########'"),
    (TABLE.replace("13:00", "25:00"), "line 4: TIMESTAMP is '2024-03-05 25:00"),
    (JSONL[:-9], "line 2: not valid JSON"),
    (JSONL[9:], "line 1: not valid JSON"),
    (JSONL + "7\n", "line 3: expected a JSON object"),
    (JSONL + '{"a":' * 5000, "line 3: its JSON has too long a number or too deep a nesting"),
    (json.dumps([{"timestamp": 0}], indent=2), "line 1: this is not a JSON object on a line of its own"),
    (JSONL + record(input_length=None), "line 3: input_length is missing"),
    (JSONL + record(input_length=True), "line 3: input_length is 'True'"),
    (JSONL + record(timestamp=float("nan")), "line 3: timestamp is 'nan'"),
    (JSONL + record(hash_ids="abc"), "line 3: hash_ids is 'abc', which is not a list of integers"),
    (JSONL + record(hash_ids=[1, 2, 3]), "line 3: hash_ids has 3 ids"),
]


@pytest.mark.parametrize(("content", "message"), UNUSABLE, ids=[message for _, message in UNUSABLE])
def test_an_unusable_file_is_refused_with_the_line_and_the_cause(read, content, message):
    with pytest.raises(WorkloadError, match=re.escape(message)):
        read(content)


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([TABLE, JSONL]), st.integers(0, 170), st.integers(0, 8), st.text(max_size=6))
def test_a_damaged_file_is_read_or_refused_in_printable_words(read, text, position, removed, inserted):
    try:
        result = read(text[:position] + inserted + text[position + removed :])
    except WorkloadError as error:
        result = str(error)
    assert result.isprintable() if isinstance(result, str) else all(it.tokens > 0 for it in result)
