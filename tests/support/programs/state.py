"""Layers that move state, for random programs. Each maps [rows, width] to [rows, width]."""

import torch
from torch import nn
from torch.nn import functional as F

DOUBLE = {"dtype": torch.float64}


class Stateful(nn.Module):
    """Calls `function(x, state)`, where `state` is a buffer."""

    def __init__(self, function, state):
        super().__init__()
        self.function = function
        self.register_buffer("state", state)

    def forward(self, x):
        return self.function(x, self.state)


class MomentumEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query = nn.Linear(width, width, **DOUBLE)
        self.key = nn.Linear(width, width, **DOUBLE).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.lerp_(query, 0.25)
            target = self.key(x)
        return self.query(x) + target


def spectral_parametrization(width):
    """It starts from vectors that have not converged, so that each power iteration shows."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width, **DOUBLE))
    for vector in layer.buffers():
        vector.copy_(F.normalize(torch.randn_like(vector), dim=0))
    return layer


def count_rows(x, count):
    count += len(x)
    return x


def count_calls(x, count):
    count += 1
    return x


def count_rows_in_grad(x, holder):
    holder.grad = len(x) + (torch.zeros_like(holder) if holder.grad is None else holder.grad)
    return x


def track_mean(x, mean):
    mean.lerp_(x.detach().mean(0).to(mean) + 1, 0.5)
    return x


def track_maximum(x, maximum):
    maximum.copy_(torch.maximum(maximum, x.detach().amax(0)))
    return x


def enqueue(x, queue):
    queue.copy_(torch.cat([queue, x.detach()])[-len(queue) :])
    return x


def centre_then_track(x, centre):
    centred = x - centre
    track_mean(x, centre)
    return centred


def track_then_centre(x, centre):
    return track_mean(x, centre) - centre


def observe_maximum(x, maximum):
    maximum.lerp_(x.detach().max(), 0.5)
    return x


def read_then_enqueue(x, queue):
    mixed = x + queue.mean(0)
    enqueue(x, queue)
    return mixed


def quantize(x, codes):
    chosen = F.one_hot(torch.cdist(x.detach(), codes).argmin(1), len(codes)).to(x)
    nearest = chosen @ codes
    codes.lerp_(chosen.T @ x.detach() / chosen.sum(0).clamp(min=1)[:, None], 0.5)
    return x + 0.5 * (nearest - x).detach()


RIGHT = {
    "row counter": lambda w: Stateful(count_rows, torch.tensor(0)),
    "call counter": lambda w: Stateful(count_calls, torch.tensor(0)),
    "count in a buffer's grad": lambda w: Stateful(count_rows_in_grad, torch.ones(1, **DOUBLE)),
    "running mean": lambda w: Stateful(track_mean, torch.zeros(w, **DOUBLE)),
    "running maximum": lambda w: Stateful(track_maximum, torch.full((w,), -99, **DOUBLE)),
    "running centre": lambda w: Stateful(centre_then_track, torch.zeros(w, **DOUBLE)),
    "written queue": lambda w: Stateful(enqueue, torch.randn(5, w, **DOUBLE)),
    "momentum encoder": MomentumEncoder,
    "spectral norm hook": lambda w: nn.utils.spectral_norm(nn.Linear(w, w, **DOUBLE)),
    "spectral parametrization": spectral_parametrization,
}
WRONG = {
    "moving codebook": lambda w: Stateful(quantize, torch.randn(2, w, **DOUBLE)),
    "observed maximum": lambda w: Stateful(observe_maximum, torch.ones((), **DOUBLE)),
    "centre that is written first": lambda w: Stateful(track_then_centre, torch.zeros(w, **DOUBLE)),
    "queue that is read": lambda w: Stateful(read_then_enqueue, torch.randn(5, w, **DOUBLE)),
}
MOVING = RIGHT | WRONG
