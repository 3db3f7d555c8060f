"""Under the real Hugging Face Trainer and Accelerate. Each check runs on one process and on two."""

from unittest import mock

import accelerate
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import gradcache
from tests.support import trainer_task as t
from tests.support.trainers import fresh, make


def check_trainer_trains_and_evaluates_as_the_full_batch(rank, world):
    for towers in True, False:
        with fresh(rank, world) as directory:
            trainer = make(directory, world, towers=towers, ddp_find_unused_parameters=towers)
            trainer.train()
            assert hasattr(trainer.model_wrapped, "no_sync") == (world > 1)
            t.assert_trained(trainer.model, trainer.loss_fn)
            rows = trainer.eval_dataset
            assert abs(trainer.evaluate()["eval_loss"] - t.validation_loss(rows)) < 1e-9
            trainer.compute_metrics = lambda result: {"rows": len(result.predictions[0])}
            result = trainer.predict(rows)
            assert result.metrics["test_rows"] == t.ROWS
            expected = t.reference()[0].eval()(**default_collate(rows))
            np.testing.assert_allclose(
                result.predictions, [z.detach().numpy() for z in expected], atol=1e-9, rtol=0
            )


def check_trainer_resumes_with_the_loss_and_keeps_the_batch_on_the_host(rank, world):
    with (
        fresh(rank, world) as directory,
        mock.patch("accelerate.data_loader.send_to_device", side_effect=AssertionError),
        mock.patch("transformers.Trainer._prepare_input", side_effect=AssertionError),
    ):
        make(directory, world, max_steps=1, save_strategy="steps", save_steps=1).train()
        trainer = make(directory, world, eval_strategy="steps", eval_steps=1)
        trainer.accelerator.wait_for_everyone()
        trainer.train(resume_from_checkpoint=True)
        t.assert_trained(trainer.model, trainer.loss_fn)


def check_trainer_logs_the_means_of_the_loss_s_metrics(rank, world):
    class Reporting(gradcache.losses.CLIPLoss):
        def forward(self, image, text):
            loss = super().forward(image, text)
            return loss, {"copy": loss, "rank": rank, **({"rare": 3} if rank == world - 1 else {})}

    keywords = {"loss_fn": Reporting(temperature=0.5, learnable=True).double(), "has_aux": True}
    with fresh(rank, world) as directory:
        settings = {"logging_steps": 2, "max_steps": 4, "eval_strategy": "steps", "eval_steps": 1}
        trainer = make(directory, world, keywords=keywords, **settings)
        trainer.train()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        assert len(logs) == 2
        for entry in logs:
            assert entry["copy"] == pytest.approx(entry["loss"], abs=1e-4)  # Some versions round.
            assert (entry["rank"], entry["rare"]) == ((world - 1) / 2, 3)
        for rest in (0, 1, 5):
            rows = trainer.train_dataset[: t.ROWS + rest]
            trainer.compute_metrics = None
            metrics = trainer.evaluate(rows)
            assert metrics["eval_copy"] == pytest.approx(metrics["eval_loss"], 1e-6)
            trainer.compute_metrics = lambda result: {}
            metrics = trainer.predict(rows).metrics
            assert metrics["test_copy"] == pytest.approx(metrics["test_loss"], 1e-6)


def check_trainer_starts_all_ranks_from_one_loss(rank, world):
    loss_fn = gradcache.losses.CLIPLoss(temperature=0.5 + rank, learnable=True).double()
    with fresh(rank, world) as directory:
        trainer = make(directory, world, keywords={"loss_fn": loss_fn})
        trainer.train()
        t.assert_trained(trainer.model, loss_fn)


def check_trainer_runs_both_passes_in_bf16(rank, world):
    for towers in True, False:
        with fresh(rank, world) as directory, t.Products() as products:
            keywords = {"options": {"check": False}}
            make(directory, world, torch.float32, towers, keywords, bf16=True, max_steps=1).train()
        products.assert_bf16_twice(t.ACCUMULATION * t.ROWS // world)


def accelerated(world, deferred, dtype=torch.float64, precision="no"):
    model, loss_fn, rows = t.task(dtype)
    weights = t.parameters(model, loss_fn)
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=t.ACCUMULATION, mixed_precision=precision
    )
    assert accelerator.num_processes == world
    image, text, optimizer = accelerator.prepare(model.image, model.text, t.sgd(weights))
    loader = DataLoader(rows, t.ROWS // world)
    for batch in accelerator.prepare_data_loader(loader, device_placement=False):
        streams = gradcache.split(batch["image"], 2), gradcache.split(batch["text"], 4)
        with accelerator.accumulate(image, text):
            if deferred:
                accelerator.backward(gradcache.cached_loss((image, text), streams, loss_fn))
            else:
                gradcache.step((image, text), streams, lambda *z: loss_fn(*z) / t.ACCUMULATION)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(weights, t.MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return model, loss_fn


def check_accelerate_trains_as_the_full_batch(rank, world):
    for deferred in True, False:
        with (
            fresh(rank, world),
            mock.patch("accelerate.data_loader.send_to_device", side_effect=AssertionError),
        ):
            t.assert_trained(*accelerated(world, deferred))


def check_accelerate_runs_both_passes_in_bf16(rank, world):
    for deferred in True, False:
        with fresh(rank, world), t.Products() as products:
            accelerated(world, deferred, torch.float32, "bf16")
        products.assert_bf16_twice(t.UPDATES * t.ACCUMULATION * t.ROWS // world)
