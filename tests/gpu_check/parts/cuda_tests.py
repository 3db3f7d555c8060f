"""Runs the tests that are marked `cuda`. The rehearsal collects them, and they skip themselves."""

import os
import re
import sys
from collections import Counter
from importlib.util import find_spec
from types import ModuleType

import pytest

from tests.gpu_check.runner import ROOT
from tests.gpu_check.sizes import ON_CARD

OPTIONAL = {"open_clip", "lightly", "opacus", "deepspeed"}


class Missing(ModuleType):
    """Lets a file import names from a missing package. A test that calls one of them is skipped."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: pytest.skip(f"{self.__name__} is not installed")


class Tally:
    """A pytest plugin. It records each failure at once, in case the part then runs out of time."""

    def __init__(self, findings):
        self.findings, self.outcomes, self.selected = findings, Counter(), 0

    def pytest_collection_finish(self, session):
        self.selected = len(session.items)

    def pytest_collectreport(self, report):
        if report.failed:
            self.findings.expect(f"`{report.nodeid}`", False, "an error", "collected")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        if report.failed:
            reason = re.search(r"^E +(.*)", report.longreprtext, re.MULTILINE)
            found = reason[1][:300] if reason else "a failure"
            self.findings.expect(f"`{report.nodeid}`", False, found, "passed")


def stand_in_for_missing(sources):
    """Returns the optional packages that these sources import but that are not installed."""
    missing = {package for package in OPTIONAL if find_spec(package) is None}
    modules = re.findall(r"^from ([\w.]+) import", "\n".join(sources), re.MULTILINE)
    modules = [module for module in modules if module.partition(".")[0] in missing]
    sys.modules.update({module: Missing(module) for module in modules})
    return sorted({module.partition(".")[0] for module in modules})


def check(findings):
    # Only these files are collected, since others import packages that a GPU machine may lack.
    sources = {path: path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py")}
    sources = {path: text for path, text in sources.items() if re.search(r"mark\.cuda\b", text)}
    for package in stand_in_for_missing(sources.values()):
        findings.say(f"{package} is not installed, so a test that calls it is skipped.")
    if not ON_CARD:
        os.environ.pop("CI", None)  # Or each skip would count as a failure.
    tally = Tally(findings)
    options = ["-m", "cuda", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    status = pytest.main([*options, *sorted(map(str, sources))], plugins=[tally])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.outcomes.items()))
    findings.say(f"{tally.selected} tests in {len(sources)} files: {counts}.")
    findings.equal("pytest's exit status", int(status), 0)
    if ON_CARD:
        passed = tally.outcomes["passed"]
        findings.expect("Tests that passed", passed > 0, passed, "at least 1")
