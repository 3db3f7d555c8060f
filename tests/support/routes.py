"""Makes exact BatchNorm take one of its routes. No other test module chooses a route."""

import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

from gradcache._options import Route

WAYS = ("segments", "files", "fewer cuts", "sweeps")


@contextmanager
def traced():
    """Turns the warning about a fall back to sweeps into an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Exact BatchNorm cannot trace")
        yield


@contextmanager
def taking(way, stride=2):
    """Yields options for `step`, under which it takes this way and no other.

    The way "fewer cuts" keeps one cut in every `stride`.
    """
    with tempfile.TemporaryDirectory() as directory:
        yield {
            "segments": {"batch_norm": Route("segments")},
            "files": {"batch_norm": Route("segments"), "offload": directory},
            "fewer cuts": {"batch_norm": Route("segments", stride)},
            "sweeps": {"batch_norm": Route("sweeps")},
        }[way]
        assert not list(Path(directory).iterdir())
