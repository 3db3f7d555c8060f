"""The audit's stand-ins for random draws and for BatchNorm neither alarm nor hide a fault."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import ScaledStdConv2d
from torch import nn

from gradcache import GradCacheError, split, step
from tests.support.reference import assert_full_batch, assert_in_order, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")

DRAWS = {
    "a write to the result of dropout": lambda z: F.dropout(z.tanh(), 0.1).add_(1),
    "dropout in place": lambda z: F.dropout(z, 0.1, inplace=True),
    "gumbel": F.gumbel_softmax,
    "hard gumbel": lambda z: F.gumbel_softmax(z, tau=2, hard=True),
    "categorical": lambda z: z * torch.distributions.Categorical(logits=z).sample()[:, None] + z,
    "multinomial": lambda z: z.gather(1, torch.multinomial(torch.ones_like(z), 2)),
    "poisson": lambda z: z * torch.poisson(torch.full_like(z, 3)),
    "random_": lambda z: z * torch.empty_like(z).random_(1, 4),
}


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_are_held_still(draw, size):
    assert_in_order(mlp(), data(8, 4), size, forward=lambda m, x: draw(m(x)))
    with pytest.raises(GradCacheError, match="number of rows"):
        step(mlp(), split(data(8, 4), size), coupled, forward=lambda m, x: draw(m(x)) / len(x))


@pytest.mark.parametrize("size", [1, 2])
def test_weights_that_batch_norm_standardises(size):
    layers = [ScaledStdConv2d(3, 3, 3) for _ in range(4)]
    model = nn.Sequential(*layers, nn.Flatten()).double()
    assert_full_batch(model, data(4, 3, 2, 2), size)
