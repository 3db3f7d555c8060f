"""The audit raises no false alarm on published architectures, and still finds real faults.

Each architecture runs in one precision and at one size of micro-batch. With GRADCACHE_FULL_GRID=1,
it runs in every precision and at every size, which takes several minutes.
"""

import copy
import os
import warnings
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from timm.layers import EvoNorm2dB0
from torch import nn

from gradcache import GradCacheError, GradCacheWarning, _tree, split, step
from gradcache._memory.kept_graphs import KeptGraphs
from tests.audit.architectures import ARCHITECTURES, Program, from_timm, torch_transformer

pytestmark = pytest.mark.slow

PRECISIONS = ("float32", "autocast", "bfloat16")
if os.environ.get("GRADCACHE_FULL_GRID"):
    GRID = list(product(ARCHITECTURES, PRECISIONS, (2, 1, 4)))
else:
    GRID = [
        (name, PRECISIONS[index % 3], (2, 1, 2, 4, 2)[index % 5])
        for index, name in enumerate(ARCHITECTURES)
    ]


def is_float(item):
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def loss_fn(*outputs, **named):
    return sum(x.float().sin().mean() for x in _tree.flatten((outputs, named)).items if is_float(x))


def take_step(program, precision, size, **options):
    """The loss, the gradients, the buffers and the next random numbers, for a copy of the model."""
    model, batch = copy.deepcopy(program.model).train(), program.batch
    if precision == "bfloat16":
        model.bfloat16()
        batch = _tree.map_tensors(lambda x: x.bfloat16() if is_float(x) else x, batch)
    batches = (
        split(batch, tokens=program.tokens * size // 2) if program.tokens else split(batch, size)
    )
    torch.manual_seed(1)
    np.random.seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        loss = step(model, batches, loss_fn, forward=program.forward, **options)
    grads = [weight.grad for weight in model.parameters()]
    return loss, grads, list(model.buffers()), torch.rand(1), np.random.rand()


@pytest.mark.parametrize(("name", "precision", "size"), GRID)
def test_no_false_alarm_and_no_trace(name, precision, size):
    program = ARCHITECTURES[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradCacheWarning)
        warnings.filterwarnings(
            "ignore", ".*The gradient is still exact"
        )  # The slow BatchNorm route.
        audited = take_step(program, precision, size)
        unaudited = take_step(program, precision, size, check=False)
    if name in ("lstm", "gru"):  # Only the audit finds the samples of their last states.
        return
    try:
        torch.testing.assert_close(audited, unaudited, rtol=0, atol=0)
    except AssertionError:  # A late audit drops the last graph, whose gradient is then added last.
        with mock.patch.object(KeptGraphs, "keep"):
            unaudited = take_step(program, precision, size, check=False)
        torch.testing.assert_close(audited, unaudited, rtol=0, atol=0)


class AttachedLoss(torch.autograd.Function):
    """DeepSeek's way to train a router: the backward pass acts as if the loss had been added."""

    @staticmethod
    def forward(ctx, x, loss):
        ctx.dtype = loss.dtype
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones((), dtype=ctx.dtype)


def attached_router_loss(weight):
    def attach(block, inputs, output):
        logits = nn.functional.linear(inputs[0], block.gate.weight)
        return AttachedLoss.apply(output, weight * logits.logsumexp(-1).square().mean())

    program = ARCHITECTURES["qwen3 moe"]()
    for layer in program.model.layers:
        layer.mlp.register_forward_hook(attach)
    return program


def centred(name):
    model, batch, forward, _ = ARCHITECTURES[name]()

    def centre(model, batch):
        x = forward(model, batch) if forward else model(batch)
        return x - x.mean(0)

    return Program(model, batch, centre)


FAULTS = {
    "EvoNorm-B0": (
        lambda: from_timm("test_efficientnet", norm_layer=EvoNorm2dB0),
        "mixes the samples",
    ),
    "an attached router loss": (lambda: attached_router_loss(0.001), "auxiliary loss"),
    "a centred resnet": (lambda: centred("timm resnet"), "mixes the samples"),
    "a centred vit": (lambda: centred("timm vit"), "mixes the samples"),
    "a centred mixture of experts": (lambda: centred("qwen3 moe"), "mixes the samples"),
    "a wrong batch_first": (lambda: torch_transformer(batch_first=False), "batch_first"),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_real_fault_is_refused(fault, precision):
    make, message = FAULTS[fault]
    with pytest.raises(GradCacheError, match=message):
        take_step(make(), precision, 2)
