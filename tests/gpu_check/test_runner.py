"""The runner, with short programs in place of the parts, and the grading that the parts share."""

import fcntl
import sys
import time

import pytest

from tests.gpu_check import findings, grading, report, runner
from tests.gpu_check.parts import PARTS

PRELUDE = """
import os, pathlib, sys, time
from tests.gpu_check.findings import MISSED, Findings
findings = Findings(pathlib.Path(sys.argv[1]))
findings.machine("A card with 80 GiB.")
"""
PASSING = "findings.at_most('Error', 0.5, 1)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder" / "report.md"


@pytest.fixture
def run(monkeypatch, path):
    """Runs each program as the part of its name, and returns the exit status and the sections."""

    def run(**programs):
        def command(name, log):
            return [sys.executable, "-c", PRELUDE + programs[name], str(log)]

        monkeypatch.setattr(runner, "command", command)
        status = runner.main([*programs, "--device", "cpu", "--report", str(path)])
        return status, report.read(path)

    return run


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("findings.at_most('Error', 2, 1)", "| Error | 2 | at most 1 | FAILED |"),
        ("findings.at_most('Error', float('nan'), 1)", "| nan |"),
        ("with findings.case('A case'): raise OSError('a | b')", r"OSError: a \| b"),
        (f"{PASSING}; os._exit(3)", "ended with status 3"),
        ("pass", "checked nothing"),
    ],
    ids=["check", "NaN", "exception", "crash", "no check"],
)
def test_a_failing_part_fails_the_run_but_does_not_end_it(run, program, words):
    status, sections = run(simclr=program, memory=PASSING)
    assert status == 1
    assert "**FAILED**" in sections["simclr"] and words in sections["simclr"]
    assert "**passed**" in sections["memory"]


def test_a_time_out_keeps_the_findings_and_ends_the_parts_processes(run, monkeypatch, tmp_path):
    lock = tmp_path / "lock"  # The part and its child hold it for as long as either lives.
    holding = f"import fcntl; file = open({str(lock)!r}, 'w'); fcntl.flock(file, fcntl.LOCK_EX)"
    monkeypatch.setattr(runner, "LIMIT", 2)
    status, sections = run(simclr=f"{holding}; {PASSING}; os.fork(); time.sleep(60)", auto=PASSING)
    assert status == 1
    assert "limit of 2 seconds" in sections["simclr"] and "| Error | 0.5 |" in sections["simclr"]
    assert "**passed**" in sections["auto"]
    start = time.monotonic()
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    assert time.monotonic() - start < 30


def test_a_missed_target_is_reported_and_passes(run):
    status, sections = run(simclr="findings.at_most('Time', 1.2, 1.05, MISSED)")
    assert status == 0
    assert "**passed, 1 target missed**" in sections["simclr"]


def test_one_part_alone_replaces_its_section_and_keeps_the_others(run, path):
    _, before = run(memory=PASSING, simclr="findings.at_most('Error', 2, 1)")
    status, after = run(simclr=f"findings.say('A table.'); {PASSING}")
    assert status == 0 and list(after) == ["simclr", "memory"]
    assert after["memory"] == before["memory"] and "A table." in after["simclr"]
    text = path.read_text(encoding="utf-8")
    assert text.startswith("# GPU check\n\nA card with 80 GiB.\n\n|")
    assert "FAILED" not in text and text.count("| not run |") == len(PARTS) - 2


def test_without_a_cuda_device_it_says_so_and_fails(monkeypatch, path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert runner.main(["--report", str(path)]) == 1
    assert "no CUDA device" in capsys.readouterr().err
    assert not path.exists()


def test_an_unknown_part_is_named(capsys):
    with pytest.raises(SystemExit):
        runner.main(["simclear"])
    assert "simclear" in capsys.readouterr().err


def test_another_file_is_not_overwritten(tmp_path):
    notes = tmp_path / "notes.md"
    notes.write_text("My notes.")
    with pytest.raises(SystemExit):
        runner.main(["--device", "cpu", "--report", str(notes)])
    assert notes.read_text() == "My notes."


@pytest.mark.parametrize(
    ("error", "plain_error", "verdicts"),
    [
        (0.01, 0.001, ["passed"]),
        (0.09, 0.05, ["passed"]),
        (0.11, 0.05, ["FAILED"]),
        (0.9, 0.8, ["passed", "missed"]),
    ],
)
def test_a_gradient_is_graded_beside_plain_autograds(tmp_path, error, plain_error, verdicts):
    grading.grade(findings.Findings(tmp_path / "log"), "A case", error, plain_error, "bf16")
    assert [entry["verdict"] for entry in findings.read(tmp_path / "log")] == verdicts
