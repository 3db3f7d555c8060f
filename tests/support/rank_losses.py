"""Shares a batch out among ranks, and compares a loss that spans them with a dense one."""

import itertools

import torch
from torch import distributed as dist

from gradcache import losses
from tests.support.dense_losses import leaves

ROWS = 12


def layouts(world, rows=ROWS):
    """Each rank's slice: even, uneven, with an empty first rank, and with one rank holding all."""
    even = [rows * rank // world for rank in range(1, world)]
    for cuts in (even, [1, 8, 10][: world - 1], [0, 5, 6][: world - 1], [rows] * (world - 1)):
        yield [slice(*pair) for pair in itertools.pairwise([0, *cuts, rows])]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def compare(call, reference, inputs, own, scalars=(), parameters=(), group=None):
    """`own` is this rank's slice of all `inputs`, or a list with a slice for each."""
    size = dist.get_world_size(group)
    slices = own if isinstance(own, list) else [own] * len(inputs)
    local = [
        x[rows].detach().requires_grad_(x.requires_grad)
        for x, rows in zip(inputs, slices, strict=True)
    ]
    actual, expected = call(*local), reference(*inputs)
    close(actual, expected)
    trained = [i for i, x in enumerate(inputs) if x.requires_grad]
    ours = torch.autograd.grad(actual, [*(local[i] for i in trained), *scalars, *parameters])
    theirs = torch.autograd.grad(expected, [*(inputs[i] for i in trained), *scalars, *parameters])
    for position, (mine, whole) in enumerate(zip(ours, theirs, strict=True)):
        if position < len(trained):
            close(mine / size, whole[slices[trained[position]]])
        elif position < len(trained) + len(scalars):
            close(mine, whole)
        else:
            summed = mine.contiguous()
            dist.all_reduce(summed, group=group)
            close(summed / size, whole)


def owns(rank, world):
    return [layout[rank] for layout in layouts(world)]


def calls(rows, **options):
    """For each fused loss, a forward and backward pass with `rows` samples of width 16."""
    a, b = leaves((rows, 16), (rows, 16), dtype=torch.float32)
    arguments = {
        losses.CLIPLoss: (a, b),
        losses.InfoNCELoss: (a, b, b),
        losses.NTXentLoss: (a, b),
        losses.DCLLoss: (a, b),
        losses.SigLIPLoss: (a, b),
        losses.SupConLoss: (a, torch.arange(rows) % 5),
    }

    def call(kind):
        value = kind(**options)(*arguments[kind])
        return torch.autograd.grad(value, [a, b], allow_unused=True)

    return {kind.__name__: lambda kind=kind: call(kind) for kind in arguments}
