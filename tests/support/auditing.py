"""For tests that count the model's calls, or that make the n-th call go wrong."""

from contextlib import contextmanager
from unittest import mock

from gradcache._audit import Audit


@contextmanager
def unaudited():
    """Steps make only the calls of their two passes, as between audits, and check their replays."""
    make = Audit.__init__

    def disabled(self, *arguments, **named):
        make(self, *arguments, **named)
        self._is_enabled = False
        self._state.random.claim_all()

    with mock.patch.object(Audit, "__init__", disabled):
        yield
