"""The code, links and headings on the docs' pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS, SPECS = ROOT / "docs", ROOT / "specs"
ALL = [page for folder in (ROOT, DOCS, SPECS, ROOT / "benchmarks") for page in sorted(folder.glob("*.md"))]


def section(link):
    """A page of the manual, or with `#anchor` the part from that heading to the next of the second level."""
    page, _, anchor = str(link).partition("#")
    text = (DOCS / page).read_text()
    if not anchor:
        return text
    (found,) = (part for part in text.split("\n## ") if _anchor(part.partition("\n")[0]) == anchor)
    return found


def code(link, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", section(link), re.S | re.M)


def quoted(page):
    """Each span of code in the text, and each line of its shell blocks, less any comment."""
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _prose(page))]
    blocks = "".join(code(page, "(?:sh|console)")).splitlines()
    return spans + [line.partition("  #")[0] for line in blocks]


def links(page):
    """Those within the repository."""
    return [link for link in re.findall(r"\]\(([^)]+)\)", _prose(page)) if "://" not in link]


def anchors(page):
    return {_anchor(heading) for heading in re.findall(r"^#+ (.*)", _prose(page), re.M)}


def _anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
