"""Layers for random programs. Each maps [rows, width] to [rows, width]."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.programs import state
from tests.support.programs.state import DOUBLE


class Apply(nn.Module):
    """Calls `function(x, *modules)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def linear(width, is_zero=False):
    layer = nn.Linear(width, width, **DOUBLE)
    for weight in layer.parameters() if is_zero else ():
        nn.init.zeros_(weight)
    return layer


def shifted(norm):
    """Without a bias, a constant input would leave a later ReLU to rounding errors."""
    nn.init.uniform_(norm.bias, 0.1, 0.5)
    return norm


def with_backward(function):
    def hooked(x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(function)
        return x.clone()

    return Apply(hooked)


def checkpointed(width, is_reentrant):
    def call(x, before, inner):
        return checkpoint(lambda h: inner(h).tanh(), before(x), use_reentrant=is_reentrant)

    return Apply(call, linear(width), linear(width))


def recurrent(x, cell):
    return x + cell(x[:, :2, None])[1][-1]


def mix_up(x):
    return x + 0.3 * x.roll(1, 0)


def at_times(function, draw):
    return Apply(lambda x: function(x) if draw() < 0.3 else x)


def torch_draw():
    return torch.rand(())


def with_capacity(x):
    """Each of two experts takes the first two rows that choose it."""
    choice = F.one_hot(x[:, :2].argmax(1), 2)
    return x * (1 + ((choice.cumsum(0) * choice).sum(1, keepdim=True) <= 2))


def top_rows(x):
    """The four rows with the highest scores are doubled."""
    chosen = x[:, 0].topk(min(4, len(x))).indices
    return x.index_add(0, chosen, x[chosen])


RIGHT = state.RIGHT | {
    "linear": linear,
    "zero": lambda w: linear(w, is_zero=True),
    "zero residual": lambda w: Apply(lambda x, f: x + f(x), linear(w, is_zero=True)),
    "frozen": lambda w: linear(w).requires_grad_(False),
    "tanh": lambda w: nn.Tanh(),
    "relu in place": lambda w: Apply(lambda x, f: f(x).relu_(), linear(w)),
    "leaky relu in place": lambda w: Apply(lambda x, f: F.leaky_relu_(f(x), 0.3), linear(w)),
    "add in place": lambda w: Apply(lambda x, f: f(x).mul_(0.5).add_(x), linear(w)),
    "layer norm": lambda w: shifted(nn.LayerNorm(w, eps=0.01, **DOUBLE)),
    "batch norm": lambda w: shifted(nn.BatchNorm1d(w, eps=0.01, **DOUBLE)),
    "batch norm in eval mode": lambda w: shifted(nn.BatchNorm1d(w, **DOUBLE)).eval(),
    "recurrent": lambda w: Apply(recurrent, nn.RNN(1, w, batch_first=True, **DOUBLE)),
    "checkpoint": lambda w: checkpointed(w, is_reentrant=False),
    "reentrant checkpoint": lambda w: checkpointed(w, is_reentrant=True),
    # These draw random numbers without an effect, so that the full batch is still a reference.
    "idle dropout": lambda w: Apply(lambda x: x + 0 * F.dropout(x)),
    "idle unusual draw": lambda w: Apply(lambda x: x + 0 * torch.poisson(torch.ones_like(x))),
    "idle NumPy draw": lambda w: Apply(lambda x: x + 0 * np.random.randn()),
    "idle Python draw": lambda w: Apply(lambda x: x + 0 * random.random()),
    "idle branch": lambda w: at_times(lambda x: 2 * x - x, torch_draw),
    "idle Python branch": lambda w: at_times(lambda x: 2 * x - x, random.random),
    "reversed gradient": lambda w: with_backward(torch.neg),
    "squashed gradient": lambda w: with_backward(torch.tanh),
}
# Two pieces of two rows each need not show these.
SIZE_DEPENDENT = {
    "capacity": lambda w: Apply(with_capacity),
    "centre large calls": lambda w: Apply(lambda x: x - x.mean(0) if len(x) > 4 else x),
    "top rows": lambda w: Apply(top_rows),
}
WRONG = {
    **state.WRONG,
    **SIZE_DEPENDENT,
    "centre": lambda w: Apply(lambda x: x - x.mean(0)),
    "centre slightly": lambda w: Apply(lambda x: x - 1e-3 * x.mean(0)),
    "centre without gradient": lambda w: Apply(lambda x: x - x.detach().mean(0)),
    "centre only the gradient": lambda w: Apply(lambda x: x - x.mean(0) + x.detach().mean(0)),
    "softmax over rows": lambda w: Apply(lambda x: x + x.softmax(0)),
    "attention over rows": lambda w: Apply(lambda x: x + (x @ x.T).softmax(1) @ x),
    "mix up": lambda w: Apply(mix_up),
    "mix up at times": lambda w: at_times(mix_up, torch_draw),
    "mix up when NumPy says": lambda w: at_times(mix_up, np.random.rand),
    "mix up when Python says": lambda w: at_times(mix_up, random.random),
    "running sum": lambda w: Apply(lambda x: x.cumsum(0)),
    "norm of all rows": lambda w: Apply(lambda x: x / (1 + x.square().sum())),
    "divide by rows": lambda w: Apply(lambda x: x / len(x)),
    "divide by rows, with NumPy noise": lambda w: Apply(lambda x: x / len(x) + np.random.randn()),
    "divide by rows, with Python noise": lambda w: Apply(lambda x: x / len(x) + random.random()),
    "5% for each row": lambda w: Apply(lambda x: x * 0.95 ** len(x)),
    "position of row": lambda w: Apply(lambda x: x + torch.arange(len(x))[:, None]),
    "normalised gradient": lambda w: with_backward(lambda g: g / (g.norm() + 1e-3)),
    "gradient divided by rows": lambda w: with_backward(lambda g: g / len(g)),
    "attached loss": lambda w: with_backward(lambda g: g + 0.01 / len(g)),
}
LAYERS = RIGHT | WRONG
# In bfloat16, rounding must not flip a choice, and a fault must change the result by 5% or more.
RIGHT_IN_16_BITS = [
    "linear",
    "frozen",
    "tanh",
    "zero residual",
    "add in place",
    "batch norm in eval mode",
    "checkpoint",
    "idle dropout",
    "row counter",
    "running mean",
    "running centre",
    "momentum encoder",
]
WRONG_IN_16_BITS = ["5% for each row", "divide by rows", "running sum", "centre"]


def masked_mean(tokens, real):
    return (tokens * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def attended(m, c):
    scores = (c.tokens @ c.tokens.mT).masked_fill(~c.real[:, None], -torch.inf)
    return masked_mean(scores.softmax(2) @ c.tokens, c.real)


def normalised_with_padding(m, c):
    return masked_mean(m.norm(c.tokens.mT).mT, c.real)


# Each makes one vector for each text, from the model `m` and what it has computed, `c`.
POOLINGS = {
    "masked mean": lambda m, c: masked_mean(c.tokens, c.real),
    "attention": attended,
    "masked maximum": lambda m, c: c.tokens.masked_fill(~c.real[..., None], -9).amax(1),
    "mean with padding": lambda m, c: c.tokens.mean(1),
    "last position": lambda m, c: c.tokens[:, -1],
    "batch norm with padding": normalised_with_padding,
}
MASKED = list(POOLINGS)[:3]
