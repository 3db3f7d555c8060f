"""The command behind `make gpu-check`."""

import signal
import sys

from tests.gpu_check.runner import main

# A part has a session of its own, so it would outlive a runner that ended without cleaning up.
for number in signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, lambda number, frame: sys.exit(128 + number))
sys.exit(main())
