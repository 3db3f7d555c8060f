"""Runs every `check_*` function of the `checks_*.py` files here, on the toy device.

Each of the shared scenarios also runs there, with and without prefetching.

python -m tests.devices.runner [part of a check's name]
"""

import ast
import gc
import importlib
import json
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

from tests.devices import scenarios
from tests.support.reference import seed

MARK = "RESULT "


def names():
    """Found without importing, which would register the device in this process."""
    shared = [f"{way}.{f.__name__}" for way in ("plain", "prefetch") for f in scenarios.SCENARIOS]
    return shared + [
        f"{path.stem}.{node.name}"
        for path in sorted(Path(__file__).parent.glob("checks_*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
    ]


def call(group, function):
    from tests.support.toy_device import DEVICE, meter
    from tests.support.toy_streams import prefetching

    gc.collect()
    gc.freeze()  # Later collections skip what the imports made.
    meter.reset()
    seed(0)
    if group.startswith("checks_"):
        getattr(importlib.import_module(f"tests.devices.{group}"), function)()
    else:
        with prefetching() if group == "prefetch" else nullcontext():
            getattr(scenarios, function)(DEVICE)


def run(name):
    """The traceback, if the check fails."""
    try:
        call(*name.split("."))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # A failed `pytest.raises` is no Exception.
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    for name in names():
        if all(part in name for part in sys.argv[1:]):
            print(MARK + json.dumps([name, run(name)]), flush=True)
