"""`CachedLoss` under the real trainer with FSDP2 and ZeRO 1 to 3, against plain autograd."""

import copy
from pathlib import Path

import peft
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.base.modules import Dense
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer import losses as theirs
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from torch.utils.data import SequentialSampler
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from gradcache import GradCacheError
from gradcache.integrations.sentence_transformers import CachedLoss, ShardedTraining
from gradcache.losses import CLIPLoss
from tests.support import engines
from tests.support import sentences as s
from tests.support.dense_losses import cosines, symmetric_entropy
from tests.support.sharding import KINDS, precision, sharded

LAYERS = {"transformer_layer_cls_to_wrap": "BertLayer"}
RATE, MAX_NORM = 0.1, 1.0


class Trainer(ShardedTraining, st.SentenceTransformerTrainer):
    pass


def in_order(dataset, batch_size, drop_last, **_):
    return DefaultBatchSampler(SequentialSampler(dataset), batch_size, drop_last)


def encoder(has_lora=False, has_dense=True):
    unset_hf_deepspeed_config()  # Or the model would be sharded as it is loaded, in float32.
    torch.manual_seed(0)
    model = s.dense()
    if has_dense:
        model.append(Dense(s.WIDTH, s.WIDTH).double())
    if has_lora:
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"]))
    return model.double()


def reference(model, loss_of_columns, own=()):
    """Three updates of SGD on whole batches. Returns the loss of the first batch afterwards."""

    def dense(start):
        columns = s.data()[start : start + s.ROWS].values()
        return loss_of_columns(*(model(model.preprocess(x))["sentence_embedding"] for x in columns))

    optimizer = torch.optim.SGD(weights := [*model.parameters(), *own], RATE, momentum=0.9)
    for update in range(s.UPDATES):
        dense(update * s.ROWS).backward()
        torch.nn.utils.clip_grad_norm_(weights, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return dense(0).item()


def make(kind, place, world, model, loss, base=Trainer, keywords=None, **settings):
    directory, engine = place
    defaults = {
        "per_device_train_batch_size": s.ROWS // world,
        "per_device_eval_batch_size": s.ROWS // world,
        "batch_sampler": in_order,
        "max_steps": s.UPDATES,
        "optim": "sgd",
        "optim_args": "momentum=0.9",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    args = st.SentenceTransformerTrainingArguments(
        directory, **defaults | copy.deepcopy(engine) | settings
    )
    cached = CachedLoss(model, loss, tokens=24).to(precision(kind)[0])
    return base(model, args, s.data(), s.data().take(s.ROWS), loss=cached, **keywords or {})


def check_the_stock_trainer_trains_only_what_it_can_save(rank, world):
    def ranking(a, b):
        return torch.nn.functional.cross_entropy(20 * cosines(a, b), torch.arange(len(a)))

    def start(kind, place, model):
        loss = theirs.MultipleNegativesRankingLoss(model, gather_across_devices=True)
        return make(kind, place, world, model, loss, st.SentenceTransformerTrainer)

    for kind in KINDS:
        refused = encoder(has_dense=kind not in ("fsdp2", "zero3"))
        with (
            sharded(kind, rank, world, **LAYERS if kind == "fsdp2" else {}) as place,
            pytest.raises(GradCacheError, match=r"cannot save it.*ShardedTraining"),
        ):
            start(kind, place, refused)
    expected_loss = reference(expected := encoder(has_dense=False), ranking)
    model, tolerance = encoder(has_dense=False), precision("zero1")[1]
    with sharded("zero1", rank, world) as place:
        trainer = start("zero1", place, model)
        trainer.train()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected_loss, 10 * tolerance)
        trainer.save_model(final := str(Path(place[0], "final")))
        trainer.accelerator.wait_for_everyone()
        unset_hf_deepspeed_config()
        saved = st.SentenceTransformer(final, **s.FLOAT64).double()
    engines.assert_same_state(saved, expected, tolerance)


def check_lora_a_temperature_checkpoints_and_resume(rank, world):
    def start(kind, place, **settings):
        model, loss = encoder(has_lora), CLIPLoss(0.2, learnable=True).double()
        checkpoints = {"gradient_checkpointing": has_lora}
        return make(kind, place, world, model, loss, **checkpoints, **settings), loss

    for kind, has_lora in (("fsdp2", True), ("zero2", False), ("zero3", True)):
        expected, scale = encoder(has_lora), CLIPLoss(0.2, learnable=True).double()
        reference(
            expected,
            lambda a, b, x=scale.log_scale: symmetric_entropy(x.exp() * cosines(a, b)),
            scale.parameters(),
        )
        with sharded(kind, rank, world, **LAYERS if kind == "fsdp2" else {}) as place:
            saving = {"save_strategy": "steps", "save_steps": 1}
            start(kind, place, max_steps=1, **saving)[0].train()
            trainer, loss = start(kind, place)
            trainer.accelerator.wait_for_everyone()
            trainer.train(resume_from_checkpoint=True)
            trainer.save_model(final := str(Path(place[0], "final")))
            trainer.accelerator.wait_for_everyone()
            unset_hf_deepspeed_config()
            torch.manual_seed(0)  # An adapter's base model has no pooler, so one is drawn again.
            saved = st.SentenceTransformer(final, **s.FLOAT64).double()
            assert "loss:CachedLoss" in Path(final, "README.md").read_text()
        for ours, wanted in ((trainer.model, expected), (loss, scale)):
            engines.assert_same_state(ours, wanted, precision(kind)[1])
        engines.assert_same_state(saved, expected)  # Their Dense layer is loaded in float32.


def check_an_evaluator_and_the_best_model(rank, world):
    class Evaluator(TripletEvaluator):
        def __call__(self, model, steps, **keywords):
            return super().__call__(model, steps=steps, **keywords) | {"earliness": -steps}

    evaluator = Evaluator(*(list(column) for column in s.data(3, rows=4)[:].values()))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}
    best |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    for kind in ("fsdp2", "zero3"):
        with sharded(kind, rank, world, **LAYERS if kind == "fsdp2" else {}) as place:
            keywords = {"evaluator": evaluator}
            trainer = make(
                kind,
                place,
                world,
                encoder(),
                CLIPLoss(),
                Trainer,
                keywords,
                max_steps=2,
                **best,
            )
            trainer.train()
            first, second = (x for x in trainer.state.log_history if "eval_loss" in x)
            assert first["eval_loss"] != second["eval_loss"]
            again = trainer.evaluate()
        for name in ("eval_loss", "eval_cosine_accuracy"):
            assert again[name] == first[name]


def check_a_guide_model_must_be_frozen(rank, world):
    def train(kind, is_frozen):
        model = encoder()
        guide = s.dense(1).requires_grad_(not is_frozen)
        with sharded(kind, rank, world, **LAYERS if kind == "fsdp2" else {}) as place:
            loss = theirs.GISTEmbedLoss(model, guide, 0.1)
            make(kind, place, world, model, loss, max_steps=1).train()
        return model

    with pytest.raises(GradCacheError, match="Freeze them"):
        train("zero3", is_frozen=False)
    one, other = (engines.whole_state(train(kind, is_frozen=True)) for kind in ("fsdp2", "zero3"))
    torch.testing.assert_close(one, other, atol=engines.ROUNDING, rtol=0, check_dtype=False)


def check_the_stock_trainer_refuses_a_temperature_under_deepspeed(rank, world):
    config = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}  # It would omit it.
    with (
        sharded("zero2", rank, world, **config) as place,
        pytest.raises(GradCacheError, match="ShardedTr"),
    ):
        loss = CLIPLoss(learnable=True)
        make("zero2", place, world, encoder(), loss, st.SentenceTransformerTrainer).train()
