"""`CachedTrainer` with the `Trainer`'s own features, against a plain `Trainer` or autograd."""

import pytest
import torch
import transformers
from torch.utils.data import default_collate

import gradcache
from gradcache.integrations.transformers import CachedTrainer
from tests.support import trainer_task as t
from tests.support.trainers import fresh, make

# The option has another name in later releases.
CHECKPOINTS = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)


@pytest.fixture
def directory():
    with fresh() as directory:
        yield directory


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config, add_pooling_layer=False).double()


def encode(model, batch):
    return model(**batch).last_hidden_state[:, 0]


def contrast(query, answer):
    return torch.nn.functional.cross_entropy(query @ answer.T, torch.arange(len(query)))


class InPieces(transformers.Trainer):
    """Keeps every graph. It calls the model on the same pieces, to get the same random draws."""

    def compute_loss(self, model, inputs, **_):
        sides = (inputs[side]["input_ids"].split(4) for side in "qa")
        return contrast(*(torch.cat([encode(model, {"input_ids": x}) for x in s]) for s in sides))


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2},
        {"neftune_noise_alpha": 5},
        {CHECKPOINTS: True, f"{CHECKPOINTS}_kwargs": {"use_reentrant": False}},
        {CHECKPOINTS: True, f"{CHECKPOINTS}_kwargs": {"use_reentrant": True}},
    ],
    ids=["accumulation with a short end", "NEFTune", "checkpoints", "reentrant checkpoints"],
)
def test_it_trains_as_a_plain_trainer(directory, settings):
    rows = [{side: {"input_ids": torch.randint(20, (5,))} for side in "qa"} for _ in range(22)]
    settings = settings | {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "use_cpu": True}
    settings |= {"remove_unused_columns": False, "save_strategy": "no", "report_to": []}
    common = transformers.TrainingArguments(directory, **settings), default_collate, rows
    plain = InPieces(bert(), *common)
    plain.model_accepts_loss_kwargs = False
    plain.train()
    model = bert()
    ours = {"towers": {"q": model, "a": model}, "forward": encode, "micro_batch": 4}
    CachedTrainer(model, *common, loss_fn=contrast, **ours).train()
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), atol=1e-9, rtol=0)


def with_model_init(directory, **keywords):
    given = make(directory, towers=False, keywords=keywords)
    return type(given)(
        None,
        *(given.args, default_collate, given.train_dataset, given.eval_dataset),
        model_init=lambda: t.task()[0],
        loss_fn=given.loss_fn,
        micro_batch=2,
        optimizer_cls_and_kwargs=given.optimizer_cls_and_kwargs,
    )


def test_each_new_model_starts_with_the_first_loss(directory):
    loss_fn = gradcache.losses.CLIPLoss(temperature=0.1, learnable=True).double()
    trainer = with_model_init(directory, loss_fn=loss_fn)
    loss_fn.load_state_dict(t.task()[1].state_dict())  # What counts is the state at `train`.
    for _ in range(2):
        trainer.train()
        t.assert_trained(trainer.model, loss_fn)


def test_a_trial_of_a_search_resets_and_clips_the_loss(directory):
    """A dictionary is the form in which a search with Ray hands a trial to `train`."""
    trainer = with_model_init(directory)
    trainer.hp_search_backend = transformers.trainer_utils.HPSearchBackend.RAY
    for _ in range(2):
        before = trainer.accelerator
        trainer._hp_search_setup({"max_grad_norm": t.MAX_NORM})
        assert trainer.accelerator is not before
        trainer.train()
        t.assert_trained(trainer.model, trainer.loss_fn)


def test_a_new_model_resets_the_loss_s_buffers_and_extra_state(directory):
    class Remembering(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(0, 4), persistent=False)
            self.calls = 0

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, state):
            self.calls = state

        def forward(self, image, text):
            self.queue, self.calls = torch.cat([self.queue, text.detach()]), self.calls + 1
            return contrast(image, torch.cat([text, self.queue])) / self.calls

    trainer = with_model_init(directory, loss_fn=Remembering())
    assert trainer.train().training_loss == trainer.train().training_loss
    assert len(trainer.loss_fn.queue) == len(trainer.train_dataset)


def test_towers_of_a_model_that_was_replaced_are_refused(directory):
    trainer = make(directory)
    trainer.model_init = lambda: t.task()[0]
    with pytest.raises(gradcache.GradCacheError, match="not `model_init`"):
        trainer.train()
