"""Makes exact BatchNorm take one of its routes. No other test module chooses a route."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from gradcache import _batchnorm
from gradcache._batchnorm import budget, plan, trace

WAYS = ("trace", "wide", "files", "checkpoints", "own traces", "recomputation")


@contextmanager
def _recomputations():
    """Yields a list that gets the reason for each step that recomputes."""
    reasons = []
    note = lambda model, reason, calls: reasons.append(reason)  # noqa: E731
    with mock.patch.object(_batchnorm, "_warn_of_recomputation", note):
        yield reasons


@contextmanager
def traced():
    with _recomputations() as reasons:
        yield
    assert not reasons, reasons


@contextmanager
def recomputed(reason=""):
    with _recomputations() as reasons:
        yield
    assert reasons and reason in reasons[-1], reasons


def skipping_products():
    """Small layers are left out of a replay, as only large ones would be."""
    return mock.patch.object(plan, "_WORTH_SKIPPING", 1)


def _with_checkpoints():
    def sparse(segments, is_training, *_):
        return plan.CheckpointPlan(segments, is_training, 3, True, True)

    return mock.patch.object(budget, "CheckpointPlan", sparse)


def _refusing(kinds):
    """Shared traces are the kind True, and those of one micro-batch the kind False."""
    encode = _batchnorm.Traced.encode

    def refuse(self, start):
        if self._is_shared in kinds:
            raise trace.Untraceable("a test says so")
        encode(self, start)

    return mock.patch.object(_batchnorm.Traced, "encode", refuse)


@contextmanager
def taking(way):
    """Yields options for `step`, under which it takes this way."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        patches, options = {
            "trace": ([], {}),
            "wide": ([skipping_products()], {"memory": "64MiB"}),
            "files": ([skipping_products()], {"offload": directory}),
            "checkpoints": ([_with_checkpoints()], {}),
            "own traces": ([_refusing({True})], {}),
            "recomputation": ([_refusing({True, False})], {}),
        }[way]
        for patch in (*patches, _recomputations() if way == "recomputation" else traced()):
            stack.enter_context(patch)
        yield {"memory": 0} | options
        assert not list(Path(directory).iterdir())
