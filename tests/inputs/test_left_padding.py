"""A step trims left padding where that changes nothing, and otherwise runs what `split` made."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradcache import cached_loss, split, step, verify
from gradcache.losses import MaxSimLoss
from tests.support.language import LENGTHS, language_model, padded_text
from tests.support.reference import assert_close, assert_matches, assert_same, coupled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")]
TOKENS = 48


def states(model, batch):
    return model(**batch).last_hidden_state


def last_token(model, batch):
    return states(model, batch)[:, -1]


def without_positions(model, batch):
    return model(batch["input_ids"], attention_mask=batch["attention_mask"])[0][:, -1]


def own_positions(model, batch):
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return last_token(model, {**batch, "position_ids": positions})


def masked_tokens(model, batch):
    mask = batch["attention_mask"]
    return states(model, batch) * mask[..., None], mask


def next_token_losses(model, batch):
    """The first real token is predicted from a padded position."""
    labels = (batch["input_ids"] % 16).masked_fill(batch["attention_mask"] == 0, -100)
    logits = states(model, batch)[:, :-1].transpose(1, 2)
    return F.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1, keepdim=True) / 10


class Counted:
    """A `forward` that notes the tokens of the calls in a first pass, which end with the loss."""

    def __init__(self, forward, loss_fn):
        self._forward, self._loss_fn, self._calls = forward, loss_fn, []

    def forward(self, model, batch):
        self._calls.append(batch["input_ids"].numel())
        return self._forward(model, batch)

    def loss(self, *outputs):
        self._first_pass = list(self._calls)
        return self._loss_fn(*outputs)

    def saving(self, model, pieces, **options):
        """The share of the given tokens that a step skips, between two audits."""
        self._calls.clear()
        step(model, pieces, self.loss, forward=self.forward, **options)
        assert max(self._first_pass) <= TOKENS
        given = sum(piece["input_ids"].numel() for piece in pieces)
        return 1 - sum(self._first_pass) / given


def assert_exact(model, batch, pieces, loss_fn=coupled, forward=last_token, **options):
    def plain(twin):
        outputs = forward(twin, batch)
        return loss_fn(*outputs) if isinstance(outputs, tuple) else loss_fn(outputs)

    counted = Counted(forward, loss_fn)
    assert_matches(model, pieces, counted.loss, plain, forward=counted.forward, **options)
    return counted


@pytest.mark.parametrize(
    ("name", "forward", "is_trimmed"),
    [
        ("qwen3", last_token, True),
        ("gpt2", last_token, True),
        ("gpt2", own_positions, True),
        ("roberta", last_token, True),
        ("gpt2", without_positions, False),
        ("llama", without_positions, False),  # Its rotary tables have only float32's digits.
        ("bert", lambda model, batch: states(model, batch)[:, 0], False),
        ("llama", lambda model, batch: states(model, batch).mean(1), False),
        ("llama", lambda model, batch: states(model, batch)[:, 20], False),
        ("llama", next_token_losses, False),
    ],
)
def test_it_is_exact_and_trims_where_it_can(name, forward, is_trimmed):
    model, batch = language_model(name), padded_text()
    pieces = split(batch, tokens=TOKENS)
    found = assert_exact(model, batch, pieces, forward=forward).saving(model, pieces)
    assert found > 0.6 if is_trimmed else found == 0


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize(("name", "is_trimmed"), [("llama", True), ("gpt2", False)])
def test_rounding_is_told_from_learned_positions(name, is_trimmed, precision):
    model = language_model(name, initializer_range=0.02)
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    if name == "gpt2" and precision != "bfloat16":
        model.wpe.weight.data *= 0.01  # Their effect is as small as bfloat16's rounding.
    counted, pieces = Counted(without_positions, coupled), split(padded_text(), tokens=TOKENS)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        step(model, pieces, counted.loss, forward=counted.forward)
        found = counted.saving(model, pieces)
    assert found > 0.6 if is_trimmed else found == 0


def test_token_level_outputs_get_their_padding_back_on_the_left():
    model, batch = language_model("llama"), padded_text()
    batch["labels"] = (batch["input_ids"] % 16).masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][torch.tensor(LENGTHS) != 5] = -100  # So the audited rows fit on either side.

    def forward(model, b):
        return *masked_tokens(model, {k: b[k] for k in b if k != "labels"}), b["labels"]

    def loss(tokens, mask, labels):
        assert torch.equal(mask, batch["attention_mask"]) and torch.equal(labels, batch["labels"])
        return F.cross_entropy(tokens.transpose(1, 2), labels) + coupled(tokens / 9)

    pieces = split(batch, tokens=TOKENS)
    counted = assert_exact(model, batch, pieces, loss, forward)
    assert counted.saving(model, pieces) > 0.5  # One more call finds the outputs' width.


@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[..., 0]], ids=["features", "scores"])
def test_a_loss_may_read_the_padded_positions(select):
    model, batch = language_model("llama"), padded_text()

    def forward(model, b):
        return select(states(model, b)), b["attention_mask"]

    assert_exact(model, batch, split(batch, tokens=TOKENS), lambda x, _: coupled(x / 9), forward)


def test_a_model_that_works_in_blocks_is_not_trimmed():
    def forward(model, b):
        even = torch.arange(b["input_ids"].shape[1]) % 2 == 0
        return (model(b["input_ids"]) * (even * b["attention_mask"])[..., None]).sum(1)

    batch = padded_text([2, 2, 4, 4, 4, 6, 21])
    assert_exact(nn.Embedding(50, 3).double(), batch, split(batch, tokens=TOKENS), forward=forward)


@pytest.mark.parametrize("counts_padding", [False, True])
def test_with_batch_norm(counts_padding):
    def forward(model, b):
        tokens, mask = model[0](b["input_ids"]), b["attention_mask"][..., None]
        return model[1](tokens.mT)[..., -1] if counts_padding else model[1]((tokens * mask).sum(1))

    model, batch = nn.Sequential(nn.Embedding(50, 3), nn.BatchNorm1d(3)).double(), padded_text()
    assert_exact(model, batch, split(batch, tokens=TOKENS), forward=forward)


@pytest.mark.parametrize(
    "prepare",
    [
        iter,
        lambda pieces: pickle.loads(pickle.dumps(pieces[::-1])),
        lambda pieces: [{**p, "token_type_ids": p["input_ids"] % 2 * 0} for p in pieces],
        lambda pieces: [{key: value + 0 for key, value in p.items()} for p in pieces],
    ],
    ids=["iterator", "reversed copy", "added entry", "computed"],
)
def test_the_pieces_may_be_handled_as_before(prepare):
    batch = padded_text([24, 24, *LENGTHS])  # The first micro-batch has no padding.
    pieces = prepare(split(batch, tokens=TOKENS))
    assert_exact(language_model("bert"), batch, pieces)


@pytest.mark.parametrize("left", [False, True])
def test_hooks_that_the_first_call_installs_are_there_once(left):
    def middle_layer(model, b):  # This makes Hugging Face install a hook on each layer.
        layers = model(**b, output_hidden_states=True).hidden_states
        return (layers[-2] * b["attention_mask"][..., None]).sum(1) / len(layers) ** 2

    model, batch = language_model("llama", num_hidden_layers=2), padded_text(left=left)
    assert_exact(model, batch, split(batch, tokens=TOKENS), forward=middle_layer)


def test_an_added_entry_that_cannot_be_cut_stays_as_it_is():
    model, batch, scale = language_model("llama"), padded_text(), torch.arange(16.0) / 16
    assert_matches(
        model,
        [(piece, scale) for piece in split(batch, tokens=TOKENS)],
        coupled,
        lambda twin: coupled(last_token(twin, batch) * scale),
        forward=lambda model, b: last_token(model, b[0]) * b[1],
    )


@pytest.mark.parametrize("forward", [masked_tokens, without_positions])
def test_it_is_measured_with_check_false_too(forward):
    def loss(z, *mask):
        return coupled(z / 9)

    model, batch = language_model("gpt2"), padded_text()
    pieces = split(batch, tokens=TOKENS)
    counted = assert_exact(model, batch, pieces, loss, forward, check=False)
    found = counted.saving(model, pieces, check=False)
    assert found > 0.5 if forward is masked_tokens else found == 0


def test_with_check_false_a_model_that_mixes_samples_keeps_its_micro_batches():
    def forward(model, b):
        z = model(b["input_ids"][:, -1])
        return z, z - z.mean(0)

    def plain(twin):
        return coupled(torch.cat([forward(twin, piece)[1] for piece in split(batch, 2)]))

    batch, options = padded_text(), {"forward": forward, "check": False}
    model, pieces = nn.Embedding(50, 3).double(), split(batch, tokens=TOKENS)
    assert_matches(model, pieces, lambda _, centred: coupled(centred), plain, **options)


def test_statistics_of_each_micro_batch_keep_their_rows():
    def forward(model, b):
        return model(b["input_ids"][:, -1])

    model = nn.Sequential(nn.Embedding(50, 3), nn.BatchNorm1d(3)).double()
    pieces = split(padded_text(), tokens=TOKENS)

    def plain(twin):
        return coupled(torch.cat([forward(twin, piece) for piece in pieces]))

    assert_matches(model, pieces, coupled, plain, forward=forward, batch_norm="micro")


def test_one_model_meets_no_padding_and_then_either_side():
    def first_token(model, b):  # Trimming on the right does not move it.
        return states(model, b)[:, 0]

    model = language_model("bert")
    for batch in padded_text([24] * 4), padded_text(left=False), padded_text():
        assert_exact(model, batch, split(batch, tokens=TOKENS), forward=first_token)
        model.zero_grad()


def test_a_wider_batch_is_measured_again():
    def forward(model, b):  # As rotary tables are rescaled beyond some width.
        return model(b["input_ids"][:, -1]) * (1 + (b["input_ids"].shape[1] > 24))

    model = nn.Embedding(50, 3).double()
    for batch in padded_text(), padded_text(width=30):
        assert_exact(model, batch, split(batch, tokens=TOKENS), forward=forward)
        model.zero_grad()


def test_two_encodings_on_different_sides_and_inputs_that_require_gradients():
    model = language_model("llama")
    twin, left, right = copy.deepcopy(model), padded_text(), padded_text(LENGTHS[::-1], left=False)

    def batch_for(model):
        embeddings = model.embed_tokens(left["input_ids"])
        return {"inputs_embeds": embeddings, "attention_mask": left["attention_mask"]}, right

    def forward(model, b):
        widths.add(b[0]["inputs_embeds"].shape[1])
        return last_token(model, b[0]) * masked_tokens(model, b[1])[0].sum(1) / 9

    widths, pieces = set(), split(batch_for(model), tokens=TOKENS)
    step(model, pieces, coupled, forward=forward)
    assert widths >= {3, 8}
    coupled(forward(twin, batch_for(twin))).backward()
    assert_same(model, twin)


def test_towers_through_cached_loss_evaluation_and_verify():
    forward, loss = masked_tokens, MaxSimLoss()
    model, sides = language_model("qwen3"), [padded_text(), padded_text(LENGTHS[::-1], 30)]
    twin, streams = copy.deepcopy(model), [split(side, tokens=TOKENS) for side in sides]
    assert verify((model, model), streams, loss, forward=forward).ok
    cached_loss((model, model), streams, loss, forward=forward).backward()
    expected = loss(*(forward(twin, side) for side in sides))
    expected.backward()
    assert_same(model, twin)
    with torch.no_grad():
        assert_close(step((model, model), streams, loss, forward=forward), expected.detach())
