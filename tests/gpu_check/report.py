"""The Markdown report. It has a section for each part, and a summary that is made from them."""

import re
from dataclasses import dataclass
from datetime import date

from tests.gpu_check.findings import FAILED, MISSED, PASSED
from tests.gpu_check.parts import PARTS

TITLE = "# GPU check"
SECTION = re.compile(r"<!-- part (\S+) -->\n(.*?)\n<!-- end -->", re.DOTALL)


@dataclass
class Outcome:
    name: str
    entries: list[dict]
    seconds: float
    ending: str | None = None  # What went wrong with the process, if anything did.

    def of_kind(self, kind):
        return [entry for entry in self.entries if entry["kind"] == kind]

    def count(self, verdict):
        return sum(check["verdict"] == verdict for check in self.of_kind("check"))

    @property
    def has_failed(self):
        return self.ending is not None or self.count(FAILED) > 0

    @property
    def verdict(self):
        if self.has_failed:
            return FAILED
        missed = self.count(MISSED)
        return f"{PASSED}, {missed} target{'s' * (missed > 1)} missed" if missed else PASSED


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def section(outcome):
    keys = ["name", "found", "wanted", "verdict"]
    checks = [[check[key] for key in keys] for check in outcome.of_kind("check")]
    blocks = [
        f"## {outcome.name}",
        f"Result: **{outcome.verdict}** in {outcome.seconds:.0f} s, on {date.today()}.",
        outcome.ending,
        *(entry["text"] for entry in outcome.of_kind("text")),
        checks and table(["Check", "Found", "Wanted", "Verdict"], checks),
        *(f"<sub>{entry['text']}</sub>" for entry in outcome.of_kind("machine")),
    ]
    return "\n\n".join(filter(None, blocks))


def summary(sections):
    """Each section names its own machine, because they may come from different runs."""
    machines = dict.fromkeys(re.findall(r"<sub>(.*)</sub>", "\n".join(sections.values())))
    rows = []
    for name, subject in PARTS.items():
        text = sections.get(name, "")
        verdict = re.search(r"Result: \*\*(.*?)\*\*", text)
        remark = " (rehearsal)" if "<sub>Rehearsal" in text else ""
        rows.append([f"`{name}`", subject, verdict[1] + remark if verdict else "not run"])
    return "\n\n".join([TITLE, *machines, table(["Part", "Subject", "Result"], rows)])


def read(path):
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if text and not text.startswith(TITLE):
        raise ValueError("it holds something else, which would be lost")
    return dict(SECTION.findall(text))


def prepare(path):
    """Raises now, and not after the first part, if the path is of no use."""
    path.parent.mkdir(parents=True, exist_ok=True)
    read(path)


def update(path, outcome):
    sections = read(path) | {outcome.name: section(outcome)}
    sections = {name: sections[name] for name in PARTS if name in sections}
    blocks = [f"<!-- part {name} -->\n{text}\n<!-- end -->" for name, text in sections.items()]
    path.write_text("\n\n".join([summary(sections), *blocks]) + "\n", encoding="utf-8")
