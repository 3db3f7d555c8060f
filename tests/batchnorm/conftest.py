import warnings
from contextlib import contextmanager

import pytest

from gradcache._batchnorm import tracing
from gradcache._batchnorm.tape import Untraceable


@contextmanager
def traced():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Exact BatchNorm cannot trace")
        yield


@pytest.fixture(params=["segments", "files", "fewer cuts", "sweeps"])
def options(request, tmp_path, monkeypatch):
    """Options for `step`, under which it takes each of its ways in turn."""
    if request.param == "fewer cuts":
        monkeypatch.setattr("gradcache._batchnorm.segments.choose_stride", lambda *_: (3, 0))
    if request.param == "sweeps":

        def refuse(tower):
            raise Untraceable("the test says so")

        monkeypatch.setattr(tracing, "_refuse_hooks", refuse)
    with traced():
        warnings.filterwarnings("ignore", ".*the test says so")
        yield {"offload": tmp_path} if request.param == "files" else {}
    assert list(tmp_path.iterdir()) == []
