"""Makes exact BatchNorm take one of its routes. No other test module chooses a route."""

import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from gradcache._batchnorm import segments, tracing
from gradcache._batchnorm.tape import Untraceable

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

    def refuse(tower):
        raise Untraceable("the test says so")

    choose = (lambda *_: (stride, 0)) if way == "fewer cuts" else segments.choose_stride
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(segments, "choose_stride", choose),
        mock.patch.object(tracing, "_refuse_hooks", refuse) if way == "sweeps" else nullcontext(),
        traced(),
    ):
        warnings.filterwarnings("ignore", ".*the test says so")
        yield {"offload": directory} if way == "files" else {}
        assert not list(Path(directory).iterdir())
