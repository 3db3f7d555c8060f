"""Dense references, written without the library."""

import torch
import torch.nn.functional as F


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def cosines(a, b):
    return F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T


def symmetric_entropy(logits):
    target = torch.arange(len(logits))
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2


def row_by_row(logits, positive, valid):
    rows = [
        row[keep].logsumexp(0) - row[match].mean()
        for row, match, keep in zip(logits, positive, valid, strict=True)
        if match.any()
    ]
    return torch.stack(rows).mean()


def assert_same(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, retain_graph=True),
        torch.autograd.grad(expected, inputs, retain_graph=True),
        rtol=1e-10,
        atol=1e-10,
    )
