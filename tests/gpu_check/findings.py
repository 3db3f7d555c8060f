"""What a part has found. Each entry is written at once, so that a crash loses none."""

import json
import traceback
from contextlib import contextmanager

PASSED, MISSED, FAILED = "passed", "missed", "FAILED"


class Findings:
    def __init__(self, log):
        self._log = log

    def machine(self, text):
        self._add(text, kind="machine", text=text)

    def say(self, text):
        """Adds a paragraph or a table of Markdown."""
        self._add(f"\n{text}\n", kind="text", text=text)

    def expect(self, name, holds, found, wanted, otherwise=FAILED):
        verdict = PASSED if holds else otherwise
        cells = {"name": name, "found": str(found), "wanted": str(wanted), "verdict": verdict}
        self._add(f"{verdict:<7} {name}: {found} (wanted: {wanted})", kind="check", **cells)

    def equal(self, name, value, wanted):
        self.expect(name, value == wanted, value, wanted)

    def at_most(self, name, value, limit, otherwise=FAILED):
        """A NaN is not at most anything. With `otherwise=MISSED`, the limit is only a target."""
        self.expect(name, value <= limit, f"{value:.3g}", f"at most {limit:.3g}", otherwise)

    @contextmanager
    def case(self, name):
        """An exception in here is a failed check, and the part goes on."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reason = str(error).strip().partition("\n")[0][:300]
            self.expect(name, False, f"{type(error).__name__}: {reason}", "no error")

    def _add(self, line, **entry):
        with self._log.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(entry)}\n")
        print(line, flush=True)


def read(log):
    text = log.read_text(encoding="utf-8") if log.exists() else ""
    *lines, _unfinished = text.split("\n")
    return [json.loads(line) for line in lines]
