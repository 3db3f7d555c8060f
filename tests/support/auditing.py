"""For tests that count the model's calls, or that make the n-th call go wrong."""

from contextlib import contextmanager
from unittest import mock

from gradcache._audit import Audit
from gradcache._joining import find_layouts


@contextmanager
def unaudited():
    """Steps make only the calls of their two passes, as between audits, and check their replays."""
    with (
        mock.patch.object(Audit, "on_arrival", lambda *_: None),
        mock.patch.object(Audit, "layouts", lambda _, *given: find_layouts(*given, None)),
    ):
        yield
