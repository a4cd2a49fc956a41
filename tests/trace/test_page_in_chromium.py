"""The HTML page, as a person uses it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.machines import TABLES
from fsmkv.testing import Simulation
from fsmkv.testing.runs import EngineWorkload
from fsmkv.trace import Replay, replay
from fsmkv.trace.export import PageExport
from fsmkv.trace.rerun import Divergence, Process
from fsmkv.trace.story import Stay, Story
from support import eventful_run
from support.libraries import CHROMIUM, needs
from support.traces import record_varied_run

SIDES = {"prefill": "offer", "decode": "pull"}

pytestmark = [needs("playwright"), needs("chromium")]


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return eventful_run.record(tmp_path_factory.mktemp("eventful_run"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # With a sanitizer preloaded, Chromium never starts.
        variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"], env=variables)


@pytest.fixture
def show(browser, tmp_path):
    """Opens an export. The test fails if the page logs an error or asks for anything but itself."""
    page, complaints, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))

    def open_page(export=None, result=None):
        if export:
            with path.open("wb") as file:
                export.write(result, file)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert complaints == []


@pytest.fixture
def page(show, traces):
    export = PageExport()
    return show(export, replay(traces, on_story=export.add))


def made_up(statuses, key=None, sides=SIDES, prefix="request"):
    """An export and a replay of two-sided requests, given the status of each one's pull."""
    export = PageExport(key)
    for number, pulled in enumerate(statuses):
        for name, kind in sides.items():
            story = Story(name, name, kind, f"{prefix}-{number}", number, ended_at=number + 0.5)
            story.states, story.attempts = [Stay("COPYING", "COPY", number, 0.5)], [("decode", number)]
            status = pulled if kind == "pull" else "OK"
            if status == "OPEN":
                story.waits_for = "its copy to finish"
            else:
                story.outcome = Outcome(key=story.key, kind=kind, status=Status[status], reason="It ended.")
            export.add(story)
    return export, Replay([Process(name, f"{name}:1", name, (), 1, 0, None, 0.0) for name in sides])


def spelled(key):
    return key.translate({ord(each): f"\\u{{{ord(each):x}}}" for each in "\x1b\x07\x9b\r\n\u2028\u202e"})


def keys_on(page):
    return page.locator(".row .key").all_text_contents()


def command(traces, tmp_path, *options):
    """What it prints as it writes the page that `show` opens."""
    arguments = ["replay", str(traces), "--html", str(tmp_path / "page.html"), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize("run", ["real", pytest.param("simulated", marks=pytest.mark.slow), "seed3"])
def test_its_counts_and_slowest_rows_are_the_commands(show, traces, stored, tmp_path, run):
    """All have faults. The simulated runs also have links, groups and keys that are used again."""
    if run == "simulated":
        with Simulation(seed=5) as simulation:
            EngineWorkload(simulation).run()
            simulation.write_traces(tmp_path / run)
    folder = {"real": traces, "simulated": tmp_path / run, "seed3": stored[1] / run}[run]
    text, report = command(folder, tmp_path), json.loads(command(folder, tmp_path, "--json"))
    assert (bool(report["failed"]), bool(report["slowest"])) == (True, True)
    page, requests = show(), report["requests"]
    expect(page.locator("#count")).to_have_text(f"{requests} of {requests} requests")
    assert f"\n{requests} requests\n" in text
    for status, count in report["statuses"].items():
        expect(page.locator("#totals li").last).to_contain_text(f"{status} {count}")

    page.select_option("#order", "length")
    assert keys_on(page)[0] == spelled(report["slowest"][0]["key"])
    took = re.findall(r"  (\S+ \w?s)  of which", text)
    assert page.locator(".row .number").all_text_contents()[: len(took)] == took

    for status, count in report["request_statuses"].items():
        page.select_option("#status", status)
        expect(page.locator("#count")).to_have_text(f"{count} of {requests} requests")
        assert set(page.locator(".row .badge").all_text_contents()) == {status.replace("NONE", "NO OUTCOME")}


def test_a_story_has_every_sentence_of_the_commands(show, traces, tmp_path):
    for key in "retried", "hung":
        text = command(traces, tmp_path, "--key", key).partition("\n\n")[2].rpartition("\n\n")[0]
        story = " ".join(show().inner_text("#story").split())
        for words in re.findall(r"\S+ \w?s later|Total: .*|OPEN for .* ends|\w+ waited .*|at .* UTC", text):
            assert words in story
        show().goto("about:blank")
    assert re.search("later.*when its trace ends .killed", story)


def test_links_are_listed_apart_and_each_alone(show, tmp_path):
    (folder := tmp_path / "traces").mkdir()
    command(record_varied_run(folder), tmp_path)
    page = show()
    assert not any("link" in key for key in keys_on(page))
    page.select_option("#show", "others")
    assert [key.partition("-")[0] for key in keys_on(page)] == ["link", "unlink"]


def test_going_back_restores_the_controls_with_their_list(page):
    page.select_option("#status", "OK")
    page.select_option("#order", "length")
    page.fill("#key", "together")
    keys = keys_on(page)
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#count")).to_contain_text("8 of")
    assert [page.input_value(each) for each in ("#key", "#status", "#order")] == ["together", "OK", "length"]
    assert keys_on(page) == keys


def test_the_chosen_request_stays_while_the_order_and_the_times_change(show):
    page = show(*made_up(["OK"] * 100, key="request-70"))
    for order in "length", "start":
        page.select_option("#order", order)
        expect(page.locator("#story h2")).to_have_text("request-70")
        expect(page.get_by_role("option", selected=True, name="request-70")).to_be_in_viewport()
    page.fill("#since", "68.7")
    page.fill("#until", "71.2")
    assert keys_on(page) == ["request-69", "request-70", "request-71"]


@pytest.mark.parametrize("width", [1280, 600])
def test_every_rank_has_a_lane_and_no_text_is_cut_off(show, width):
    sides = {f"decode-worker-of-the-second-node-{rank}": "pull" for rank in range(12)}
    page = show(*made_up(["PEER_LOST"] * 50, sides=sides, prefix="chatcmpl-" + "0123456789abcdef" * 8))
    page.set_viewport_size({"width": width, "height": 900})
    page.locator("#timeline").press("End")
    row = page.locator(".row").last
    expect(row.locator(".key")).to_have_text(re.compile("-49$"))
    assert (row.locator(".names span").all_text_contents(), row.locator(".lane .bar").count()) == (
        list(sides),
        12,
    )
    expect(row.locator(".lane").last).to_be_in_viewport()
    texts = row.locator(".key, .badge, .number, .names span")
    assert texts.evaluate_all("all => all.every((it) => it.clientWidth && it.scrollWidth <= it.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_says_that_a_replay_stopped_early(show, traces, tmp_path):
    trace = shutil.copytree(traces, tmp_path / "traces") / "decode.jsonl"
    trace.write_bytes(trace.read_bytes().replace(b'{"n":20,', b"damaged", 1))
    command(trace.parent, tmp_path)
    expect(show().locator("#notices")).to_contain_text("The replay of decode stopped early")


def test_a_click_tells_a_requests_story(page):
    page.fill("#key", "RETR")
    assert keys_on(page) == ["retried"]
    assert page.locator(".row .names span").all_text_contents() == ["decode", "prefill"]
    assert page.locator(".row .bar").count() == 4
    page.fill("#key", "")
    page.locator(".row", has_text="retried").click()
    story = page.inner_text("#story")
    for words in "Attempt 2 of 2", "TIMEOUT", "did not offer that key", "CONFIRMING", "SERVING":
        assert words in story


def test_the_filters_combine(page):
    page.select_option("#status", "DECLINED")
    assert keys_on(page) == ["declined"]
    page.select_option("#status", "OPEN")
    page.fill("#key", "lone")
    expect(page.locator("#story")).to_contain_text("waits for a reader to pull it")
    expect(page.locator("#story")).to_contain_text("has nothing on this key")
    page.fill("#key", "fine")
    assert keys_on(page) == []
    expect(page.locator("#story")).to_have_text("No request matches.")


def test_the_keyboard_is_enough(page):
    page.keyboard.press("/")
    page.keyboard.type("together")
    for key, chosen in (
        ("Enter", 0),
        ("ArrowDown", 1),
        ("End", 7),
        ("ArrowDown", 7),
        ("ArrowUp", 6),
        ("Home", 0),
    ):
        page.keyboard.press(key)
        expect(page.locator("#story h2")).to_have_text(f"together-{chosen}")
        expect(page.get_by_role("option", selected=True, name="together")).to_contain_text(f"-{chosen}")


def test_keys_stay_text(page):
    for key in eventful_run.AWKWARD_KEYS:
        shown = spelled(key)
        page.fill("#key", shown)
        page.select_option("#status", "OK")
        assert keys_on(page) == [shown]
        assert page.text_content("#story h2") == shown
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == (
        "fsmkv replay",
        0,
        2,
    )


def test_the_machines_set_taken_rows_apart(page, traces):
    rows = replay(traces).rows
    assert page.locator(".rule").count() == sum(len(table.rows) for table in TABLES)
    assert page.locator(".rule.taken").count() == len(rows)
    pull = page.locator(".machine", has=page.get_by_role("heading", name=re.compile(r"^pull ?\d")))
    confirmed = pull.locator(".rule.taken", has_text="CONFIRMED")
    expect(confirmed).to_contain_text(str(rows["pull", "confirming", "confirmed"]))
    expect(page.locator(".rule:not(.taken)").first).to_have_css("border-top-style", "dashed")
    assert 0 < page.locator(".arc.taken").count() < page.locator(".arc").count()


@pytest.mark.parametrize("scale", ["view", "all", "own"])
def test_bars_stay_within_their_lanes(page, scale):
    page.select_option("#scale", scale)
    lane = page.locator(".lane").first.bounding_box()
    for bar in page.locator(".bar").evaluate_all("bars => bars.map((bar) => bar.getBoundingClientRect())"):
        assert lane["x"] - 1 <= bar["left"] < bar["right"] <= lane["x"] + lane["width"] + 4


def test_it_follows_the_colour_scheme(page):
    for scheme, is_dark in ("light", False), ("dark", True):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == is_dark


def test_ten_thousand_requests_need_only_the_rows_in_view(show):
    page = show(*made_up(["OK"] * 10_000, key="request-5000"))
    expect(page.locator("#count")).to_have_text("10,000 of 10,000 requests")
    expect(page.locator("#story h2")).to_have_text("request-5000")
    assert "request-5000" in keys_on(page)
    page.eval_on_selector("#timeline", "box => box.scrollTo(0, box.scrollHeight)")
    expect(page.locator(".row .key").last).to_have_text("request-9999")
    assert page.locator(".row").count() < 50
    page.fill("#key", "request-777")
    expect(page.locator("#count")).to_have_text("11 of 10,000 requests")
    expect(page.locator("#notices")).to_be_empty()


@pytest.mark.parametrize("limit", ["MAX_PAGE_OPERATIONS", "MAX_PAGE_STAGES"])
def test_a_full_page_keeps_trouble_first_and_says_what_it_left_out(show, monkeypatch, limit):
    monkeypatch.setattr(f"fsmkv.trace.export.{limit}", 10)
    page = show(*made_up(["TIMEOUT", "OPEN", *["OK"] * 48], key="request-7"))
    assert keys_on(page) == [f"request-{number}" for number in (1, 0, 7, 48, 49)]
    assert page.locator(".bar").count() == 10
    expect(page.locator("#notices")).to_contain_text("leaves out 90 of 100 operations")


def test_a_divergence_is_shown_even_with_no_requests(show):
    page = show(PageExport(), Replay(divergence=Divergence(Path("<b>.jsonl"), 7, "pull 2", "this", "that")))
    expect(page.locator("#notices")).to_have_text("<b>.jsonl, line 7, pull 2: expected this, found that")
    expect(page.locator("#count")).to_have_text("0 of 0 requests")


def test_the_rows_fill_the_list_when_the_window_widens(show):
    page = show(*made_up(["OK"] * 50, prefix="long" * 30))
    for width in 300, 1800:
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("new Promise((drawn) => requestAnimationFrame(drawn))")
        row, box = (page.locator(each).last.bounding_box() for each in (".row", "#timeline"))
        assert row["y"] + row["height"] >= box["y"] + box["height"]
