"""The HTML page, as a person uses it."""

import os
import re
from pathlib import Path

import pytest

from fsmkv.entities.outcome import Outcome, Status
from fsmkv.machines import TABLES
from fsmkv.trace import Replay, replay
from fsmkv.trace.export import PageExport
from fsmkv.trace.rerun import Divergence, Process
from fsmkv.trace.story import Stay, Story
from support import eventful_run
from support.libraries import CHROMIUM, needs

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

    def open_page(export, result):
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


def made_up(statuses, key=None):
    """An export and a replay of two-sided requests, given the status of each one's pull."""
    export = PageExport(key)
    for number, pulled in enumerate(statuses):
        for name, kind in SIDES.items():
            story = Story(name, name, kind, f"request-{number}", number, ended_at=number + 0.5)
            story.states, story.attempts = [Stay("COPYING", "COPY", number, 0.5)], [("decode", number)]
            status = pulled if kind == "pull" else "OK"
            if status == "OPEN":
                story.waits_for = "its copy to finish"
            else:
                story.outcome = Outcome(key=story.key, kind=kind, status=Status[status], reason="It ended.")
            export.add(story)
    return export, Replay([Process(name, f"{name}:1", name, (), 1, 0, None, 0.0) for name in SIDES])


def keys_on(page):
    return page.locator(".row .key").all_text_contents()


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
    spelled = {ord(each): f"\\u{{{ord(each):x}}}" for each in "\x1b\x07\x9b\r\n\u2028\u202e"}
    for key in eventful_run.AWKWARD_KEYS:
        shown = key.translate(spelled)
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
