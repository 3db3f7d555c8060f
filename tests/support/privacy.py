"""Opacus's objects for a test, and what a private step leaves in them."""

import pytest
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from tests.support.reference import data

BOUND = 0.5
QUIET = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order"
)


def private(module, noise=0.0, tensors=None, batch=10, lr=0.1, **options):
    engine = PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), lr),
        data_loader=DataLoader(TensorDataset(*tensors or [data(100, 4)]), batch),
        noise_multiplier=noise,
        max_grad_norm=BOUND,
        **options,
    )
    return model, optimizer, loader, engine


def labelled(model, batch):
    return model(batch[0]), batch[1]


def views(model, batch):
    return model(batch[0]), model(batch[1])


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def sum_before_noise(optimizer):
    return flat(parameter.summed_grad for parameter in optimizer.params).double()


def clipped(loss, module):
    """The loss's gradient by plain autograd, clipped to the bound."""
    gradient = flat(torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True))
    return gradient * min(1, BOUND / (gradient.norm() + 1e-6))
