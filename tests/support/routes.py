"""Makes exact BatchNorm take one of its routes. No other test module chooses a route."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from gradcache import _batchnorm
from gradcache._batchnorm import allowance
from gradcache._batchnorm.lanes import lane, paging, saved
from gradcache._batchnorm.recorded import plan
from gradcache._options import Route

WAYS = ("segments", "wide", "files", "fewer cuts", "lanes", "lanes in files", "sweeps")


@contextmanager
def allowing(*names):
    """Any route but these fails the test."""
    encode = _batchnorm.ExactBatchNorm._encode

    def watched(self, name, sites, start, reason):
        assert reason is None or name in names, f"It fell back on the {name}, because {reason}."
        return encode(self, name, sites, start, reason)

    with mock.patch.object(_batchnorm.ExactBatchNorm, "_encode", watched):
        yield


def traced():
    return allowing("segments")


@contextmanager
def unrecorded(reason):
    """The micro-batches must take turns, and for this reason."""
    encode, reasons = _batchnorm.ExactBatchNorm._encode, []

    def watched(self, name, sites, start, reason):
        reasons.append(reason or "")
        return encode(self, name, sites, start, reason)

    with mock.patch.object(_batchnorm.ExactBatchNorm, "_encode", watched), allowing("lanes"):
        yield
    assert reason in reasons[-1], reasons


@contextmanager
def as_if_large():
    """Small models get what only large ones would: paging, handing over and skipped products."""
    limits = (paging, "SMALL"), (saved, "SMALL"), (lane, "_LARGE"), (plan, "_WORTH_SKIPPING")
    with ExitStack() as stack:
        for module, name in limits:
            stack.enter_context(mock.patch.object(module, name, 1))
        yield


@contextmanager
def with_few_cuts():
    """The stash has room for a third of the cuts beside the least it needs, at a bus's price."""
    cheapest = _batchnorm.recorded.segments.cheapest

    def cramped(plan, tiers, *arguments):
        least = cheapest(plan, [allowance.Tier(0, 0)], *arguments).peak
        return cheapest(plan, [allowance.Tier(least + plan.cut_bytes // 3, 50)], *arguments)

    with mock.patch.object(_batchnorm.recorded.segments, "cheapest", cramped):
        yield


@contextmanager
def taking(way):
    """Yields options for `step`, under which it takes this way and no other."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        if way in ("wide", "files", "lanes in files"):
            stack.enter_context(as_if_large())
        if way == "fewer cuts":
            stack.enter_context(with_few_cuts())
        yield {"memory": 0} | {
            "segments": {"batch_norm": Route("segments")},
            "wide": {"batch_norm": Route("segments"), "memory": "64MiB"},
            "files": {"batch_norm": Route("segments"), "offload": directory},
            "fewer cuts": {"batch_norm": Route("segments")},
            "lanes": {"batch_norm": Route("lanes")},
            "lanes in files": {"batch_norm": Route("lanes"), "offload": directory},
            "sweeps": {"batch_norm": Route("sweeps")},
        }[way]
        assert not list(Path(directory).iterdir())
