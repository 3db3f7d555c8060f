"""Lightning, the Hugging Face Trainer and Accelerate, on one process and on two."""

import pkgutil
import runpy
import sys
from unittest import mock

import pytest
import torch
import transformers
from accelerate import DistributedType

import gradcache
from gradcache.integrations.transformers import CachedTrainer
from tests.support import trainer_task as t
from tests.support import world
from tests.support.paths import ROOT
from tests.support.processes import find_checks
from tests.support.trainers import fresh, make

PARTS = "lightning", "fabric", "trainer", "trainer_data", "grad_cache", "sentences"
MODULES = [f"tests.integrations.checks_{part}" for part in PARTS]
ONLY_ON_TWO = [
    f"tests.integrations.checks_{part}"
    for part in ("grad_cache_ddp", "trainer_sharded", "sentences_sharded")
]
# Training a sentence transformer is slow, so each of those checks runs in one way only.
ONLY_ON_ONE = "gist|cosent|matryoshka|splade|multi_vector|our_loss|resume_with"
NAMES = [
    name
    for module in MODULES
    for name in find_checks(module, ONLY_ON_ONE if module.endswith("sentences") else "")
]
ON_TWO = world.cases(2, *MODULES, *ONLY_ON_TWO, only=f"^check_(?!{ONLY_ON_ONE})")


@pytest.fixture
def directory():
    with fresh() as directory:
        yield directory


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.rpartition(".")[2])
def test_one_process(name):
    pkgutil.resolve_name(name)(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("checks", "name"), ON_TWO)
def test_two_processes(checks, name):
    checks.assert_passes(name)


def test_the_scaler_scales_and_unscales_the_loss_s_parameters(directory):
    trainer = make(directory, dtype=torch.float32)
    # Accelerate makes a scaler only for an accelerator.
    state = trainer.accelerator.state
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.native_amp = True
    with (
        mock.patch.object(type(state), "mixed_precision", "fp16"),
        mock.patch("torch.autocast.__enter__"),
        mock.patch("torch.autocast.__exit__", return_value=False),
    ):
        trainer.train()
    assert trainer.accelerator.scaler.state_dict()["_growth_tracker"] == t.UPDATES
    t.assert_trained(trainer.model, trainer.loss_fn, torch.float32, 1e-5)


def test_the_best_checkpoint_brings_its_loss(directory):
    schedule = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "greater_is_better": False}
    trainer = make(directory, save_steps=1, metric_for_best_model="loss", **schedule, **best)
    trainer.train()
    assert not trainer.state.best_model_checkpoint.endswith(f"-{t.UPDATES}")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    other = make(directory, keywords={"loss_fn": gradcache.losses.CLIPLoss()})
    with pytest.raises(gradcache.GradCacheError, match="Resume with the loss"):
        other.train(resume_from_checkpoint=True)


def test_a_bert_packed_by_tokens_trains_as_the_full_batch_and_saves_alone(directory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes, **dropout)
    model, plain = (transformers.BertModel(config).double() for _ in range(2))
    plain.load_state_dict(model.state_dict())
    masks = (torch.arange(6) < torch.randint(1, 7, (8, 1))).long()
    batch = {"input_ids": torch.randint(20, (8, 6)), "attention_mask": masks}
    batch["topic"] = torch.arange(8) % 3  # Not in the model's signature.

    def forward(model, batch):
        return model(batch["input_ids"], batch["attention_mask"]).pooler_output, batch["topic"]

    loss_fn = gradcache.losses.SupConLoss(learnable=True).double()
    loss_fn(*forward(plain, batch)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    args = transformers.TrainingArguments(directory, use_cpu=True, **settings)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(8)]
    trainer = CachedTrainer(model, args, None, rows, loss_fn=loss_fn, tokens=12, forward=forward)
    trainer.train()
    trainer.save_model()
    saved, report = transformers.BertModel.from_pretrained(
        directory, output_loading_info=True, dtype="auto"
    )
    assert not report["unexpected_keys"]
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)


def hidden_head():
    scale = torch.nn.Parameter(torch.ones(()))
    return lambda tower, batch: tower(batch) * scale + scale


def hidden_temperature():
    loss_fn = gradcache.losses.CLIPLoss(learnable=True)
    return lambda image, text: loss_fn(image, text)


@pytest.mark.parametrize(
    ("keywords", "settings", "message"),
    [
        ({"micro_batch": None}, {}, "micro_batch="),
        ({"micro_batch": (1, 2, 3)}, {}, "3 entries for 2 towers"),
        ({"towers": {"image": torch.nn.Linear(1, 1)}}, {}, "its submodules"),
        ({"data_collator": lambda rows: {"x": torch.ones(2)}}, {}, "batch's keys are"),
        ({"options": {"batch_norm": "ghost"}}, {}, "batch_norm"),
        ({"loss_fn": hidden_temperature()}, {}, "nn.Module that owns it"),
        ({"compute_loss_func": print}, {}, "compute_loss_func"),
        ({}, {"optim": "lomo"}, "inside the backward pass"),
        ({"options": {"batchnorm": "micro"}}, {}, "no option `batchnorm`"),
        ({"forward": hidden_head()}, {}, "part of the model"),
        ({}, {"torch_compile": True}, "torch_compile"),
        ({}, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
    ],
)
def test_refusals(directory, keywords, settings, message):
    keywords = dict(keywords)
    collator = keywords.pop("data_collator", None)
    with pytest.raises(gradcache.GradCacheError, match=message):
        trainer = make(directory, keywords=keywords, **settings)
        trainer.data_collator = collator or trainer.data_collator
        trainer.train()


def test_a_given_optimizer_must_hold_the_loss_s_parameters(directory):
    trainer = make(directory)
    trainer.optimizer = t.sgd(trainer.model.parameters())
    with pytest.raises(gradcache.GradCacheError, match="lacks the loss's parameters"):
        trainer.train()


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("transformers.TrainingArguments.n_gpu", 2, "DataParallel"),
        ("accelerate.Accelerator.distributed_type", DistributedType.XLA, "XLA"),
        ("accelerate.Accelerator.distributed_type", DistributedType.FSDP, "FSDP1"),
    ],
)
def test_other_kinds_of_parallelism_are_refused_at_the_start(directory, target, value, message):
    with mock.patch(target, value), pytest.raises(gradcache.GradCacheError, match=message):
        make(directory)


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        ("lightning", "lightning.pytorch"),
        ("transformers", "transformers"),
        ("transformers", "accelerate.utils"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, extra, module):
    for name in [
        name for name in sys.modules if name.startswith("gradcache.integrations._trainer_")
    ]:
        monkeypatch.delitem(sys.modules, name)  # So that they are imported again.
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    with pytest.raises(ImportError, match=rf"gradcache\[{extra}\]") as caught:
        runpy.run_path(ROOT / "gradcache" / "integrations" / f"{extra}.py")
    assert isinstance(caught.value, gradcache.GradCacheError)
