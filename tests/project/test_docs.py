"""Every Python block of the manual runs, each page top to bottom, and every link works."""

import inspect
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import gradcache
from tests.project.manual import anchors, blocks, links, pages, with_a_tiny_model
from tests.support.paths import ROOT

PAGES = pages(ROOT)
PACKAGE = str(Path(gradcache.__file__).parent)


@contextmanager
def first_call_into_the_package():
    """Yields a list, which gets the name of the first of the package's functions that is called."""
    called, before = [], sys.getprofile()

    def notice(frame, event, _):
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED  # An import runs other code too.
        if is_function and code.co_filename.startswith(PACKAGE):
            called.append(code.co_name)
            sys.setprofile(before)

    sys.setprofile(notice)
    try:
        yield called
    finally:
        sys.setprofile(before)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with first_call_into_the_package() as called:
        for block in blocks(page):
            exec(compile(with_a_tiny_model(block), page.name, "exec"), namespace)
    assert called, "The page's snippets never call the library, so running them shows nothing."
    if page.name == "tutorial.md":  # Its text blocks show what it prints.
        assert capsys.readouterr().out == "".join(blocks(page, "text"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    sections = [(file, anchor) for file, anchor in links(page) if anchor and file.suffix == ".md"]
    assert [f"{file.name}#{name}" for file, name in sections if name not in anchors(file)] == []


def test_the_reference_names_everything_that_is_public():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [
        *gradcache.__all__,
        *gradcache.losses.__all__,
        *inspect.signature(gradcache.step).parameters,
    ]
    assert [name for name in names if not re.search(rf"`(gradcache\.)?{name}\b", reference)] == []
