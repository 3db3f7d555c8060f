"""`split(batch, "auto")` on the host. The toy device has checks of its own."""

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, step
from tests.support.measure import peak_bytes
from tests.support.models import deep
from tests.support.reference import (
    assert_matches,
    coupled,
    data,
    mlp,
)


def test_an_automatic_size_on_the_host():
    model, x = mlp(nn.Dropout(0.3), nn.BatchNorm1d(6)), data(9, 4)
    assert_matches(model, split(x, "auto"), coupled, lambda twin: coupled(twin(x)))
    with pytest.raises(GradCacheError, match="as it is"):
        list(split(x, "auto"))


def test_an_automatic_size_respects_the_hosts_free_memory(monkeypatch):
    monkeypatch.setattr("gradcache._memory.limits.memory_budget", lambda: 2**21)
    model, x = deep(), torch.randn(64, 4, 512)
    assert 2**19 < peak_bytes(lambda: step(model, split(x, "auto"), coupled)) < 2**21
