"""Tensors that a later concatenation holds again are stored once, as in a DenseNet."""

import pytest
import torch
from torch import nn

from gradcache import split, step
from tests.support.measure import peak_bytes
from tests.support.reference import Apply, assert_full_batch, coupled, data

pytestmark = pytest.mark.slow


def growing(model, x):
    """As MONAI writes it."""
    for layer in model.layers:
        x = torch.cat([x, layer(x)], 1)
    return x


def listed(model, x):
    """As torchvision writes it."""
    features = [x]
    for layer in model.layers:
        features.append(layer(torch.cat(features, dim=1)))
    return torch.cat(features, -3)


def prepending(model, x):
    for layer in model.layers:
        x = torch.cat((layer(x), x), dim=1)
    return x


def overwritten(model, x):
    for layer in model.layers:
        x = torch.cat([x, layer(x)], 1).mul_(0.5)
    return x


def repeated_and_empty(model, x):
    for layer in model.layers:
        half = layer(x)[:, :1].clone()
        x = torch.cat([half, x, x[:, :0], half], 1)
    return x


def dense(forward, depth=3, width=3):
    def layer(channels):
        bottleneck = nn.BatchNorm2d(channels), nn.Tanh(), nn.Conv2d(channels, width, 1)
        return nn.Sequential(*bottleneck, nn.BatchNorm2d(width), nn.Conv2d(width, 2, 3, padding=1))

    layers = nn.ModuleList(layer(width + 2 * index) for index in range(depth))
    last = nn.BatchNorm2d(width + 2 * depth), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(nn.Conv2d(2, width, 1), Apply(forward, layers=layers), *last).double()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("forward", [growing, listed, prepending, overwritten, repeated_and_empty])
def test_they_are_exact(forward, layout, options):
    x = data(7, 2, 3, 2).to(memory_format=layout)
    assert_full_batch(dense(forward).to(memory_format=layout), x, **options)


@pytest.mark.parametrize("forward", [growing, listed, prepending])
def test_the_stored_tensors_grow_with_the_width_and_not_with_the_depth(forward):
    model, x = dense(forward, depth=16, width=32), data(64, 2, 8, 8)
    step(model, split(x, 2), coupled)
    widest = 64 * (32 + 2 * 16) * 8 * 8 * x.element_size()
    assert (
        peak_bytes(lambda: step(model, split(x, 2), coupled)) < 8 * widest
    )  # Apart, over 20 times.
