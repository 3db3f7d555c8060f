"""Layers and small models that several test modules use. `LAYERS` holds BatchNorm's wirings."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.reference import (
    Apply,
    data,
)


def norm(width=6, kind=nn.BatchNorm1d, **settings):
    layer = kind(width, **settings).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def block():
    return nn.Sequential(nn.Linear(6, 6), norm(), nn.ReLU(inplace=True))


def bottlenecks(count=4):
    """A narrow ResNet-50 for images of 32 px. Its blocks work on 16 x 16 positions."""
    from torchvision.models.resnet import Bottleneck

    stem = nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)
    blocks = (Bottleneck(32, 8) for _ in range(count))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Shifted(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.sin()) + 1


def functional(m, x):
    return F.batch_norm(x, m.mean[:6], m.var[:6], m.weight[:6], None, True, 0.3)


def residual(m, x):
    out = m.b(m.a(x)) + 0
    out += x
    return out.relu_()


def onto_the_shortcut(m, x):
    x = x + 0
    x += m.a(x.tanh())
    return m.b(x)


def dense(m, x):
    features = [x]
    for layer in m.layers:
        features.append(layer(torch.cat(features, 1)))
    return sum(features)


def without_gradient(m, x):
    with torch.no_grad():
        teacher = m.a(x)
    return m.b(x) * teacher


def instance_norm_trick(m, x):
    return m.a(F.batch_norm(x.reshape(1, 2 * len(x), 3), None, None, training=True).view_as(x))


def written_through_a_view(m, x):
    out = torch.zeros_like(x)
    out[:, :3].copy_(x[:, 3:])
    return m.a(out + 0) + m.b(out)


def dense_layers():
    return nn.ModuleList(nn.Sequential(norm(6 * n), nn.Linear(6 * n, 6)) for n in (1, 2, 3, 4))


LAYERS = {
    "plain": norm,
    "no affine": lambda: norm(affine=False),
    "no running statistics": lambda: norm(track_running_stats=False).eval(),
    "neither": lambda: norm(affine=False, track_running_stats=False),
    "cumulative": lambda: norm(momentum=None),
    "frozen": lambda: norm().requires_grad_(False),
    "zero weight": lambda: Apply(
        lambda m, x: x + m.a(x), a=norm().apply(lambda m: nn.init.zeros_(m.weight))
    ),
    "sync": lambda: norm(kind=nn.SyncBatchNorm),
    "subclass": lambda: norm(kind=Shifted),
    "functional": lambda: Apply(
        functional, {"mean": data(9), "var": data(9).exp()}, weight=nn.Parameter(data(9))
    ),
    "torch.batch_norm": lambda: Apply(
        lambda m, x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-3, False)
    ),
    "twice": lambda: Apply(lambda m, x: m.a(m.a(x).exp()), a=norm(momentum=None)),
    "back to back": lambda: nn.Sequential(norm(), norm(), norm(eps=0.1), norm()),
    "beside an eval layer": lambda: nn.Sequential(norm().eval(), block()),
    "residual": lambda: Apply(residual, a=block(), b=block()),
    "onto the shortcut": lambda: Apply(onto_the_shortcut, a=block(), b=block()),
    "parallel": lambda: Apply(lambda m, x: m.a(x) * m.b(x).sin(), a=norm(), b=norm()),
    "dense": lambda: Apply(dense, layers=dense_layers()),
    "dead end": lambda: Apply(lambda m, x: (m.a(x), m.b(x))[1], a=block(), b=block()),
    "without gradient": lambda: Apply(without_gradient, a=block(), b=block()),
    "written through a view": lambda: Apply(written_through_a_view, a=block(), b=norm()),
    "one row of channels": lambda: Apply(
        lambda m, x: m.a(x.T[None])[0].T, a=norm(affine=False, track_running_stats=False)
    ),
    "aten": lambda: Apply(
        lambda m, x: torch.ops.aten.batch_norm.default(
            x, None, None, None, None, True, 0.1, 1e-3, False
        )
    ),
    "instance norm trick": lambda: Apply(instance_norm_trick, a=block()),
    "checkpointed": lambda: Apply(
        lambda m, x: checkpoint(m.a, checkpoint(m.a, x, use_reentrant=False), use_reentrant=False),
        a=nn.Sequential(nn.Linear(6, 6), norm(track_running_stats=False), nn.Tanh()),
    ),
}


def update_in_place(m, x):
    m.mean.lerp_(x.detach().mean(0), 0.3)
    return x - m.mean


def deep():
    layers = (layer for _ in range(6) for layer in (nn.Conv1d(4, 4, 1), nn.GELU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1))
