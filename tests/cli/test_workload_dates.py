import pytest

from fsmkv.cli.workload.timestamps import Cell, parse_timestamps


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
    ],
)
def test_weekdays_zone_names_and_dotted_clocks(spelling):
    first, second = parse_timestamps([Cell(1, "2023-11-16 18:15:45"), Cell(2, spelling)])
    assert second - first == 1
