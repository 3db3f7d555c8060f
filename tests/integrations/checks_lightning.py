"""Under the real Lightning trainer. Each check runs on one process and on two."""

from unittest import mock

import lightning
import torch
from lightning.pytorch.core import hooks
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import distributed
from torch.utils.data import DataLoader

import gradcache
from gradcache.integrations.lightning import HostBatches
from tests.support import trainer_task as t


class Plain(lightning.LightningModule):
    checks = True

    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def training_step(self, batch):
        streams = gradcache.split(batch["image"], 2), gradcache.split(batch["text"], 4)
        towers = self.model.image, self.model.text
        return gradcache.cached_loss(towers, streams, self.loss_fn, check=self.checks)

    def validation_step(self, batch):
        self.validation_loss = self.training_step(batch).item()

    def predict_step(self, batch):
        return self.model(**batch)

    def configure_optimizers(self):
        return t.sgd(self.parameters())


class OnHost(HostBatches, Plain):
    pass


class Unchecked(OnHost):
    checks = False


class Whole(OnHost):
    """The LightningModule itself is the model."""

    def forward(self, **batch):
        return self.model(**batch)

    def training_step(self, batch):
        return gradcache.cached_loss(self, gradcache.split(batch, 2), self.loss_fn)


class AsOnGPU(DDPStrategy):
    def configure_ddp(self):
        super().configure_ddp()
        self.model.device_ids = [0]


def fit(kind, rank, world, precision="64-true", strategy=DDPStrategy, steps=t.UPDATES):
    model, loss_fn, rows = t.task(torch.float64 if precision == "64-true" else torch.float32)
    module, size = kind(model, loss_fn), t.ROWS // world
    with t.launched(rank, world):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world,
            strategy=strategy() if world > 1 else "auto",
            precision=precision,
            accumulate_grad_batches=t.ACCUMULATION,
            gradient_clip_val=t.MAX_NORM,
            max_steps=steps,
            use_distributed_sampler=False,
            barebones=True,
        )
        own = rows[rank::world]
        trainer.fit(module, DataLoader(own, size), DataLoader(own[:size], size))
    return module, trainer, rows


def check_lightning_trains_and_validates_as_the_full_batch(rank, world):
    for kind in Plain, Whole:
        module, _, rows = fit(kind, rank, world)
        t.assert_trained(module.model, module.loss_fn)
        assert abs(module.validation_loss - t.validation_loss(rows[: t.ROWS])) < 1e-9


def check_lightning_runs_both_passes_in_bf16(rank, world):
    with t.Products() as products:
        fit(Unchecked, rank, world, "bf16-mixed", steps=1)
    products.assert_bf16_twice(t.ACCUMULATION * t.ROWS // world)


def check_lightning_leaves_the_batch_on_the_host(rank, world):
    for kind, is_moved in (Plain, True), (OnHost, False):
        with (
            mock.patch.object(hooks, "move_data_to_device", side_effect=lambda x, _: x) as move,
            mock.patch.object(
                distributed, "_to_kwargs", side_effect=lambda a, k, *_: ([a], [k])
            ) as ddp_move,
        ):
            module, trainer, rows = fit(kind, rank, world, strategy=AsOnGPU)
            assert (move.called, ddp_move.called) == (is_moved, is_moved and world > 1)
            t.assert_trained(module.model, module.loss_fn)
            if world == 1:
                move.reset_mock()
                trainer.predict(module, DataLoader(rows[:2], 2))
                assert move.called
