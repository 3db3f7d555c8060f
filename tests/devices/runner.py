"""The worker that runs checks on the toy device. Importing it does not register the device."""

import gc
import pkgutil
import sys
from contextlib import nullcontext

from tests.devices import scenarios
from tests.support import processes
from tests.support.reference import seed


def run(name):
    """Runs a check, or a shared scenario that is named "plain.NAME" or "prefetch.NAME"."""
    from tests.support.toy_device import DEVICE, meter
    from tests.support.toy_streams import prefetching

    gc.collect()
    gc.freeze()  # Later collections skip what the imports made.
    meter.reset()
    seed(0)
    group, _, function = name.rpartition(".")
    if group in ("plain", "prefetch"):
        with prefetching() if group == "prefetch" else nullcontext():
            getattr(scenarios, function)(DEVICE)
    else:
        pkgutil.resolve_name(name)()


if __name__ == "__main__":
    processes.serve(sys.argv[1], sys.argv[2:], run)
