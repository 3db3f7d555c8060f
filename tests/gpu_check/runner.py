"""Checks gradcache on a GPU and writes a report. It installs and downloads nothing."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.gpu_check import findings, report
from tests.gpu_check.parts import PARTS

ROOT = Path(__file__).parents[2]
LIMIT = 8 * 60  # Seconds for each part.


def parse(argv):
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; default: all")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at small sizes")
    add("--report", type=Path, default=ROOT / "gpu-report.md", help="the Markdown file to update")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    try:
        report.prepare(args.report)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.report} for the report: {error}")
    return args


def environment(device):
    """A part's processes import the package from this checkout, and download no model."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    variables |= {"BENCHMARK_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return os.environ | variables


def has_cuda():
    """Asks in another process, so that this one takes none of the card's memory."""
    program = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", program], timeout=LIMIT).returncode == 0


def command(name, log):
    return [sys.executable, "-m", "tests.gpu_check.worker", name, str(log)]


def run_part(name, device):
    """Runs the part in a process of its own. What it found before a crash or a time-out is kept."""
    with tempfile.TemporaryDirectory() as directory:
        log, start = Path(directory, "findings.jsonl"), time.perf_counter()
        # Even a killed part leaves no files behind, because they are all in this directory.
        variables = environment(device) | {"TMPDIR": directory}
        process = subprocess.Popen(
            command(name, log), cwd=ROOT, env=variables, start_new_session=True
        )
        try:
            code = process.wait(LIMIT)
            ending = f"The process ended with status {code}." if code else None
        except subprocess.TimeoutExpired:
            ending = f"The part was stopped at its limit of {LIMIT} seconds."
        finally:
            with suppress(ProcessLookupError):  # The group includes the part's own subprocesses.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        entries = findings.read(log)
    if ending is None and not any(entry["kind"] == "check" for entry in entries):
        ending = "The part checked nothing."
    return report.Outcome(name, entries, time.perf_counter() - start, ending)


def main(argv=None):
    args = parse(argv)
    if args.device == "cuda" and not has_cuda():
        print(
            f"{sys.executable} finds no CUDA device. Choose another Python with PYTHON=, or "
            "rehearse on the CPU with `make gpu-check DEVICE=cpu`.",
            file=sys.stderr,
        )
        return 1
    outcomes = []
    for name in dict.fromkeys(args.parts or PARTS):
        print(f"\n== {name}", flush=True)
        outcomes.append(run_part(name, args.device))
        report.update(args.report, outcomes[-1])
    print()
    for outcome in outcomes:
        line = f"{outcome.name:<15}{outcome.seconds:>4.0f} s  {outcome.verdict}"
        print(f"{line}. {outcome.ending}" if outcome.ending else line)
    print(f"\nThe report is in {args.report}.")
    return int(any(outcome.has_failed for outcome in outcomes))
