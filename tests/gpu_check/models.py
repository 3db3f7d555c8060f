"""The network, the images and the loss that several parts share."""

import torch
from torch import nn

import gradcache
from tests.benchmarks.harness import DEVICE
from tests.benchmarks.peers import dense_nt_xent

NORMS = {"BatchNorm": nn.BatchNorm2d, "GroupNorm": lambda width: nn.GroupNorm(2, width)}
NT_XENT = gradcache.losses.NTXentLoss(0.1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def convnet(norm, width, blocks=1, dropout=0.0):
    """Its activation is smooth, since a flipped ReLU moves two correct gradients apart.

    Its BatchNorm layers get four dimensions. With fewer than three they would not reach cuDNN.
    """

    def layer(channels):
        return nn.Conv2d(channels, width, 3, padding=1, bias=False), NORMS[norm](width), nn.GELU()

    body = [*layer(3), *(Residual(*layer(width)) for _ in range(blocks))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(width, 32)]
    return nn.Sequential(*body, *head).to(DEVICE)


def pictures(count, side):
    """Smooth random images on the host. Images of pure noise would all pool to the same point."""
    coarse = torch.randn(count, 3, 4, 4) + torch.randn(count, 3, 1, 1)
    return nn.functional.interpolate(coarse, side, mode="bilinear", align_corners=True)


def paired_loss(z):
    """Our NT-Xent loss, for which neighbouring rows are the two views of one image."""
    return NT_XENT(z[0::2], z[1::2])


def dense_paired_loss(z):
    """The same loss in plain PyTorch, and in float32 or better."""
    with torch.autocast(DEVICE.type, enabled=False):
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        return dense_nt_xent(z[0::2], z[1::2])


def objective(model, images):
    return dense_paired_loss(model(images))
