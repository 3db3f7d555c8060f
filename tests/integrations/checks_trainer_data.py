"""`CachedTrainer` with streams and short last batches. Each check runs on one process and two."""

import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import gradcache
from tests.support import trainer_task as t
from tests.support.trainers import fresh, make

OWN_COPY = {"accelerator_config": {"dispatch_batches": False}}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def in_own_order(rows, rank):
    """Only the first rank's copy has the order that the reference trains in."""
    return rows[::-1] if rank else rows


def check_a_stream_is_read_in_one_order_and_stays_on_the_host(rank, world):
    for kind, settings in (
        (SizedStream, {"max_steps": -1, "num_train_epochs": 1}),
        (Stream, {"dataloader_num_workers": 1}),
    ):
        with (
            fresh(rank, world) as directory,
            mock.patch("accelerate.data_loader.send_to_device", side_effect=AssertionError),
        ):
            trainer = make(directory, world, **settings)
            trainer.train_dataset = kind(in_own_order(trainer.train_dataset, rank))
            trainer.train()
            t.assert_trained(trainer.model, trainer.loss_fn)
            rows = trainer.eval_dataset
            trainer.eval_dataset = kind(in_own_order(rows[:-1], rank))
            assert abs(trainer.evaluate()["eval_loss"] - t.validation_loss(rows[:-1])) < 1e-9


def check_a_loader_that_is_kept_for_its_workers_is_the_same_kind(rank, world):
    with fresh(rank, world) as directory:
        workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        trainer = make(directory, world, **workers)
        trainer.eval_dataset = Stream(trainer.eval_dataset)
        assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader()


def check_a_stream_resumes(rank, world):
    with fresh(rank, world) as directory:
        for resumes, settings in (False, {"max_steps": 1, "save_strategy": "steps"}), (True, {}):
            trainer = make(directory, world, save_steps=1, **settings)
            trainer.train_dataset = Stream(in_own_order(trainer.train_dataset, rank))
            trainer.accelerator.wait_for_everyone()
            trainer.train(resume_from_checkpoint=resumes)
        t.assert_trained(trainer.model, trainer.loss_fn)


def check_a_stream_s_epochs_end_as_the_trainer_s_do(rank, world):
    class Numbers(Stream):
        def set_epoch(self, epoch):
            self.rows = [{"row": torch.arange(10_000)[100 * epoch + row]} for row in range(17)]

    with fresh(rank, world) as directory:
        trainer = make(directory, world)
        trainer.train_dataset = Numbers([])
        ours = trainer.get_train_dataloader()
        theirs = trainer.accelerator.prepare(DataLoader(Numbers([]), t.ROWS // world))
        with mock.patch("pickle.loads", wraps=pickle.loads) as loads:
            for _ in range(2):
                found, expected = ([x["row"].tolist() for x in each] for each in (ours, theirs))
                assert found == expected
        # A sample that is a view travels without the rest of its tensor.
        assert all(len(call.args[0]) < 10_000 for call in loads.call_args_list)


def check_evaluation_sees_no_copies(rank, world):
    model, loss_fn, rows = t.task()
    expected = [z.detach().numpy() for z in model.eval()(**default_collate(rows))]
    halves = {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": t.ROWS}
    cases = [(kind, {}, n) for kind in (list, Stream) for n in (1, 12, 13, 23)]
    cases += [(SizedStream, {}, 17), (Stream, OWN_COPY, 17), (list, halves, 7), (Stream, halves, 7)]
    for kind, settings, count in cases:
        batches = [rows[start : min(start + t.ROWS, count)] for start in range(0, count, t.ROWS)]
        loss = sum(len(x) * t.dense_loss(model, loss_fn, x).item() for x in batches) / count
        with fresh(rank, world) as directory:
            trainer = make(directory, world, **settings)
            assert abs(trainer.evaluate(kind(rows[:count]))["eval_loss"] - loss) < 1e-9, count
            result = trainer.predict(kind(rows[:count]))
        assert abs(result.metrics["test_loss"] - loss) < 1e-9
        np.testing.assert_allclose(
            result.predictions, [z[:count] for z in expected], atol=1e-9, rtol=0
        )


def check_a_loss_that_stays_on_its_rank_is_weighted_by_rows(rank, world):
    model, _, rows = t.task()
    image, text = model.eval()(**default_collate(rows[:17]))
    with fresh(rank, world) as directory:
        trainer = make(directory, world, keywords={"loss_fn": torch.nn.MSELoss()})
        found = trainer.evaluate(rows[:17])["eval_loss"]
    assert abs(found - (image - text).square().mean().item()) < 1e-9


def check_what_would_bring_copies_or_a_wait_is_refused(rank, world):
    if world == 1:
        return

    def failing():
        yield from rows[:3]
        raise OSError("The shard is missing.")

    rows = t.task()[2]
    for dataset, error, message in (
        (rows[:8], gradcache.GradCacheError, "filled with copies"),
        (Stream(rows[:7]), gradcache.GradCacheError, "filled with copies"),
        (Stream([{"lock": threading.Lock()}]), gradcache.GradCacheError, "dispatch_batches"),
        (Stream(failing()), gradcache.GradCacheError if rank else OSError, "shard is missing"),
    ):
        with fresh(rank, world) as directory, pytest.raises(error, match=message):
            trainer = make(directory, world)
            trainer.train_dataset = dataset
            next(iter(trainer.get_train_dataloader()))
    for settings in {}, OWN_COPY:
        with fresh(rank, world) as directory:
            trainer = make(directory, world, **settings)
            loader = trainer.accelerator.prepare(DataLoader(Stream(rows[:7]), 6))
            with pytest.raises(gradcache.GradCacheError, match="drop_last=True"):
                trainer.evaluation_loop(loader, "Evaluation")
