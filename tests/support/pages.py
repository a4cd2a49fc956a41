"""The code, links and headings on the docs' pages."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
ALL = [*MANUAL, *sorted(DOCS.parent.glob("specs/*.md"))]


def code(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def quoted(page):
    """Each span of code in the text, and each line of its shell blocks, less any comment."""
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _prose(page))]
    blocks = "".join(code(page, "(?:sh|console)")).splitlines()
    return spans + [line.partition("  #")[0] for line in blocks]


def links(page):
    """Those within the repository."""
    return [link for link in re.findall(r"\]\(([^)]+)\)", _prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
