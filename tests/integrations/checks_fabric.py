"""Under Lightning Fabric. Each check runs on one process and on two."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch.utils.data import default_collate

import gradcache
from tests.support import trainer_task as t


class ScaledOnly(MixedPrecision):
    """Float16's scaler without its rounding. Fabric itself makes a scaler only for a GPU."""

    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu"))

    def forward_context(self):
        return torch.autocast("cpu", enabled=False)

    def convert_input(self, data):
        return data


def train(rank, world, is_deferred, dtype, updates=t.UPDATES, passes_scaler=False, **settings):
    model, loss_fn, rows = t.task(dtype)
    with t.launched(rank, world):
        strategy = "ddp" if world > 1 else "auto"
        fabric = Fabric(accelerator="cpu", strategy=strategy, devices=world, **settings)
        fabric.launch()
    weights, precision = t.parameters(model, loss_fn), fabric.strategy.precision
    towers = fabric.setup_module(model.image), fabric.setup_module(model.text)
    optimizer = fabric.setup_optimizers(t.sgd(weights))
    options = {"scaler": precision.scaler} if passes_scaler else {}
    for index in range(updates * t.ACCUMULATION):
        batch = default_collate(rows[index * t.ROWS :][: t.ROWS][rank::world])
        streams = gradcache.split(batch["image"], 2), gradcache.split(batch["text"], 4)
        arguments = towers, streams, lambda *z: loss_fn(*z) / t.ACCUMULATION
        if is_deferred:
            fabric.backward(gradcache.cached_loss(*arguments, **options))
        else:
            gradcache.step(*arguments, **options)
        if (index + 1) % t.ACCUMULATION == 0:
            fabric.clip_gradients(towers[0], optimizer, max_norm=t.MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return model, loss_fn


def check_fabric_trains_as_the_full_batch(rank, world):
    for is_deferred in True, False:
        t.assert_trained(*train(rank, world, is_deferred, torch.float64))


def check_fabric_s_scaler_scales_once(rank, world):
    for is_deferred, passes in (True, False), (False, False), (False, True):
        plugin = ScaledOnly()
        trained = train(rank, world, is_deferred, torch.float32, t.UPDATES, passes, plugins=plugin)
        assert plugin.scaler.state_dict()["_growth_tracker"] == t.UPDATES
        t.assert_trained(*trained, torch.float32, 1e-5)


def check_fabric_still_refuses_a_backward_pass_that_skips_its_scaler(rank, world):
    model, _, rows = t.task(torch.float32)
    tower = Fabric(accelerator="cpu", plugins=ScaledOnly()).setup_module(model.text)
    loss = gradcache.cached_loss(
        tower, gradcache.split(default_collate(rows)["text"], 36), torch.sum
    )
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        loss.backward()


def check_fabric_runs_both_passes_in_bf16(rank, world):
    for is_deferred in True, False:
        with t.Products() as products:
            train(rank, world, is_deferred, torch.float32, 1, precision="bf16-mixed")
        products.assert_bf16_twice(t.ACCUMULATION * t.ROWS // world)
