"""Every Python block of the manual runs, each page top to bottom, and every link works."""

import inspect
import re
from pathlib import Path

import pytest

import gradcache

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert any("gradcache" in block for block in blocks(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_that_is_public():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [
        *gradcache.__all__,
        *gradcache.losses.__all__,
        *inspect.signature(gradcache.step).parameters,
    ]
    assert [name for name in names if not re.search(rf"`(gradcache\.)?{name}\b", reference)] == []
