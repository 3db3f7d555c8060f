"""Reads the Python blocks, links and headings of the manual's pages."""

import re
from collections import Counter

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def pages(root):
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def with_a_tiny_model(code):
    """A tiny model stands in for MiniLM, so that nothing is downloaded."""
    if MINILM not in code:
        return code
    from tests.support import sentences  # It is slow to import.

    return code.replace(MINILM, sentences.bert())


def blocks_by_heading(page):
    """The Python blocks under each heading that has any. Each heading must be unique."""
    found, heading = {}, None
    parts = r"^#+ +([^\n]*)|^```(\w*)\n(.*?)^```"
    for title, language, code in re.findall(parts, page.read_text(), re.DOTALL | re.MULTILINE):
        heading = title or heading
        if language == "python":
            found.setdefault(heading, []).append(code)
    return found


def links(page):
    """Each local link as (file, anchor). The anchor may be empty."""
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)]+)", prose))
    return [(page.parent / file if file else page, anchor) for file, _, anchor in targets]


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ +(.*?) *$", prose, re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}
