"""`CachedTrainer` under FSDP2 and ZeRO 1 to 3, against plain autograd in one process."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from transformers import LlamaConfig, LlamaModel, TrainingArguments

from gradcache import GradCacheError
from gradcache.losses import CLIPLoss
from tests.support import engines
from tests.support import trainer_task as t
from tests.support.dense_losses import cosines, symmetric_entropy
from tests.support.sharding import allowing_bf16, precision, sharded
from tests.support.trainers import InOrder, usual_arguments

LINEARS = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 40}


class Towers(nn.Module):
    """Its own parameter is gathered only by the outermost module's hooks."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
        self.text = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
        self.projection = nn.Parameter(torch.randn(4, 4))

    def encode_text(self, text):
        return self.text(text) @ self.projection

    def forward(self, image, text, **ignored):
        return self.image(image), self.encode_text(text)


def two_towers():
    _, loss_fn, rows = t.task()
    return Towers().double(), loss_fn, rows


def by_towers(model):
    return {
        "towers": {"image": model.image, "text": model},
        "forward": (None, lambda model, text: model.encode_text(text)),
        "micro_batch": (2, 4),
    }


def reference(model, loss_fn, rows, encode=lambda model, batch: model(**batch), limit=t.MAX_NORM):
    """Trained copies of the model and the loss, and a function for their loss of any rows."""
    model, loss_fn, norms = copy.deepcopy(model), copy.deepcopy(loss_fn), []

    def dense(rows):
        outputs = encode(model, default_collate(rows))
        return symmetric_entropy(loss_fn.log_scale.exp() * cosines(*outputs))

    optimizer = t.sgd(weights := t.parameters(model, loss_fn))
    for index, start in enumerate(range(0, len(rows), t.ROWS), 1):
        (dense(rows[start : start + t.ROWS]) / t.ACCUMULATION).backward()
        if index % t.ACCUMULATION == 0:
            norms.append(nn.utils.clip_grad_norm_(weights, limit))
            optimizer.step()
            optimizer.zero_grad()
    assert min(norms) < limit < max(norms), norms  # Clipping acts, but hides no wrong scale.
    return model, loss_fn, dense


def arguments(place, world, **settings):
    directory, engine = place
    return TrainingArguments(directory, **usual_arguments(world) | copy.deepcopy(engine) | settings)


def make(args, kind, model, loss_fn, rows, **keywords):
    dtype, _ = precision(kind)
    sgd = torch.optim.SGD, {"lr": t.RATE, "momentum": 0.9}
    keywords = {"micro_batch": 2, "optimizer_cls_and_kwargs": sgd, **keywords}
    return InOrder(
        model.to(dtype), args, default_collate, rows, rows, loss_fn=loss_fn.to(dtype), **keywords
    )


def assert_trained(trainer, expected, kind):
    is_sharded = any(
        hasattr(x, "ds_tensor") or hasattr(x, "device_mesh") for x in trainer.model.parameters()
    )
    assert is_sharded == (kind in ("fsdp2", "zero3"))
    for ours, theirs in zip((trainer.model, trainer.loss_fn), expected, strict=False):
        engines.assert_same_state(ours, theirs, precision(kind)[1])


def check_training_evaluation_and_prediction(rank, world):
    *expected, dense = reference(*two_towers())
    for kind, has_towers in ("zero1", False), ("fsdp2", True), ("zero3", True):
        model, loss_fn, rows = two_towers()
        with sharded(kind, rank, world, **LINEARS if kind == "fsdp2" else {}) as place:
            keywords = by_towers(model) if has_towers else {}
            args = arguments(place, world, eval_strategy="steps", eval_steps=2)
            trainer = make(args, kind, model, loss_fn, rows, **keywords)
            trainer.eval_dataset = rows[: t.ROWS]
            trainer.train()
            assert_trained(trainer, expected, kind)
            tolerance = 5 * precision(kind)[1]
            for rest in (1, 5):  # Fewer samples than ranks, and unequal numbers of micro-batches.
                first, last = rows[: t.ROWS], rows[t.ROWS : t.ROWS + rest]
                mean = (t.ROWS * dense(first) + rest * dense(last)).item() / (t.ROWS + rest)
                assert abs(trainer.evaluate(first + last)["eval_loss"] - mean) < tolerance
            trainer.compute_metrics = lambda result: {}
            outputs = [z.detach() for z in expected[0](**default_collate(first + last))]
            predictions = trainer.predict(first + last).predictions
            np.testing.assert_allclose(predictions, outputs, atol=tolerance, rtol=0)


def check_checkpoints_resume_and_the_best_model(rank, world):
    expected = reference(*two_towers())[:2]
    saving = {"save_strategy": "steps", "save_steps": 1}
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "earliness"}
    shards = LINEARS | {"state_dict_type": "SHARDED_STATE_DICT"}
    for kind, config in (("fsdp2", LINEARS), ("fsdp2", shards), ("zero2", {}), ("zero3", {})):
        with sharded(kind, rank, world, **config) as place:
            model, loss_fn, rows = two_towers()
            trainer = make(arguments(place, world, **saving, **best), kind, model, loss_fn, rows)
            trainer.eval_dataset = rows[: t.ROWS]
            trainer.compute_metrics = lambda _, t=trainer: {"earliness": -t.state.global_step}
            trainer.train()
            first = Path(place[0], "checkpoint-1")
            saved = torch.load(first / "loss.pt")
            assert saved["log_scale"] != two_towers()[1].log_scale
            torch.testing.assert_close(engines.whole_state(loss_fn), saved, atol=0, rtol=0)
            if config is not shards:  # The model's file is that of an unsharded model.
                saved = load_file(first / "model.safetensors")
                torch.testing.assert_close(engines.whole_state(model), saved, atol=0, rtol=0)

            trainer = make(arguments(place, world), kind, *two_towers())
            trainer.train(resume_from_checkpoint=str(first))
            assert_trained(trainer, expected, kind)


def last_token(model, batch):
    return model(**batch, use_cache=False).last_hidden_state[:, -1]


def lora():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaModel(
        LlamaConfig(vocab_size=20, num_hidden_layers=2, initializer_range=0.3, **sizes)
    )
    for norm in (module for module in model.modules() if "RMSNorm" in type(module).__name__):
        # Llama's own norm rounds to float32.
        norm.forward = partial(lambda m, x: F.rms_norm(x, (8,), m.weight), norm)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_alpha=2)
    ids = torch.randint(20, (t.ROWS * t.UPDATES * t.ACCUMULATION, 2, 5))
    rows = [{"query": {"input_ids": a}, "answer": {"input_ids": b}} for a, b in ids]
    loss_fn = CLIPLoss(temperature=0.5, learnable=True).double()
    return peft.get_peft_model(model, config).double(), loss_fn, rows


def check_lora_with_activation_checkpointing_and_resume(rank, world):
    def encode(model, batch):
        return last_token(model, batch["query"]), last_token(model, batch["answer"])

    def start(place, kind, reentrant, **settings):
        model, loss_fn, rows = lora()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        args = arguments(place, world, max_grad_norm=limit, **settings)
        towers = {"query": model, "answer": model}
        return make(
            args, kind, model, loss_fn, rows, towers=towers, forward=last_token, micro_batch=3
        )

    expected = reference(*lora(), encode, limit := 0.5)
    for kind, reentrant in (
        ("fsdp2", None),  # FSDP's own checkpointing.
        ("zero3", True),
    ):
        config = {"activation_checkpointing": True} if reentrant is None else {}
        with sharded(kind, rank, world, **config) as place:
            start(place, kind, reentrant, max_steps=1, save_strategy="steps", save_steps=1).train()
            trainer = start(place, kind, reentrant)
            trainer.accelerator.wait_for_everyone()
            trainer.train(resume_from_checkpoint=True)
            assert_trained(trainer, expected[:2], kind)


def check_bf16_is_close_to_float64(rank, world):
    before, expected = two_towers()[0].state_dict(), reference(*two_towers())[0].state_dict()
    for kind in ("fsdp2", "zero2", "zero3"):
        model, loss_fn, rows = two_towers()
        rows = [{"image": row["image"].float(), "text": row["text"].float()} for row in rows]
        config = LINEARS if kind == "fsdp2" else {"bf16": {"enabled": "auto"}}
        with (
            allowing_bf16(),
            sharded(kind, rank, world, **config) as place,
            t.Products() as products,
        ):
            make(
                arguments(place, world, bf16=True),
                "zero2",
                model,
                loss_fn,
                rows,
                **by_towers(model),
                options={"check": False},
            ).train()
            ours = engines.whole_state(model)
        products.assert_bf16_twice(len(rows) // world)
        moved, error = (
            torch.cat([(state[name] - x).flatten() for name, x in expected.items()]).norm()
            for state in (before, ours)
        )
        assert error < 0.05 * moved, (kind, error / moved)


def check_refusals(rank, world):
    model, loss_fn, rows = two_towers()
    tied = nn.ParameterList([model.projection])
    for kind, config, ours, message in (
        ("fsdp2", {"version": 1, "sync_module_states": False}, loss_fn, "FSDP1"),
        ("fsdp2", {}, tied, "holds one of the model's parameters"),
    ):
        with (
            sharded(kind, rank, world, **config) as place,
            pytest.raises(GradCacheError, match=message),
        ):
            make(arguments(place, world), kind, model, ours, rows)
    with sharded("zero2", rank, world) as place, pytest.raises(GradCacheError, match="model_init"):
        InOrder(None, arguments(place, world), model_init=Towers, loss_fn=loss_fn, micro_batch=2)
    for kind in ("fsdp2", "zero3"):
        model, loss_fn, rows = t.task()
        with sharded(kind, rank, world) as place, pytest.raises(GradCacheError, match="BatchNorm"):
            make(arguments(place, world), kind, model, loss_fn, rows).train()


def check_exact_batch_norm_under_zero_2(rank, world):
    model, loss_fn, rows = t.task()
    with sharded("zero2", rank, world) as place:
        towers = {"image": model.image, "text": model.text}
        make(arguments(place, world), "zero2", model, loss_fn, rows, towers=towers).train()
    t.assert_trained(model.double(), loss_fn.double(), tolerance=engines.ROUNDING)
