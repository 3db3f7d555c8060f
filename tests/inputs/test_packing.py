"""`split(batch, tokens=N)`."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import BatchEncoding, BertConfig, BertModel

from gradcache import GradCacheError, split, step, verify
from gradcache.losses import InfoNCELoss, MaxSimLoss
from tests.support.reference import assert_close, assert_matches, assert_same, coupled, data

WIDTH = 8  # Of the model, and by chance of some micro-batches too.


def encoder():
    config = BertConfig(
        vocab_size=50,
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    return BertModel(config, add_pooling_layer=False).double().eval()


def text(lengths, width=14, left=False):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask.long()}


def tokens_of(model, encoding):
    mask = encoding["attention_mask"]
    return model(encoding["input_ids"], mask).last_hidden_state, mask


def pooled(model, encoding):
    tokens, mask = tokens_of(model, encoding)
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("case", range(20))
def test_pieces_fit_the_budget_and_hold_every_token(case):
    rng = random.Random(case)
    lengths, budget = [rng.randint(1, 12) for _ in range(rng.randint(1, 40))], rng.randint(4, 60)
    batch = BatchEncoding(text(lengths))
    pieces = split((batch, list(range(len(lengths)))), rng.choice([None, 3]), tokens=budget)
    assert sorted(row for _, rows in pieces for row in rows) == list(range(len(lengths)))
    for encoding, rows in pieces:
        width = max(lengths[row] for row in rows)
        assert torch.equal(encoding.input_ids, batch.input_ids[rows, :width])
        assert len(rows) * width <= budget or len(rows) == 1


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("lengths", [[3, 12, 1, 8, 8, 5, 2], [WIDTH] * 4, [14]])
def test_the_loss_sees_the_original_order_with_labels(left, lengths):
    batch, labels = text(lengths, left=left), torch.randint(WIDTH, (len(lengths),))

    def loss(z, y):
        assert torch.equal(y, labels)
        return coupled(z) * F.cross_entropy(z, y)

    assert_matches(
        encoder(),
        iter(split((batch, labels), tokens=16)),
        loss,
        lambda twin: loss(pooled(twin, batch), labels),
        forward=lambda model, b: (pooled(model, b[0]), b[1]),
    )


@pytest.mark.parametrize("lengths", [[3, 12, 1, 8, 8, 5, 2], [5] * 4])
def test_token_outputs_and_labels_come_back_at_their_width(lengths):
    batch = text(lengths)
    batch["labels"] = (batch["input_ids"] % WIDTH).masked_fill(batch["attention_mask"] == 0, -100)

    def loss(tokens, mask, labels):
        assert torch.equal(mask, batch["attention_mask"]) and torch.equal(labels, batch["labels"])
        return F.cross_entropy(tokens.transpose(1, 2), labels)

    def forward(model, b):
        return *tokens_of(model, b), b["labels"]

    pieces = split(batch, tokens=16)
    assert_matches(
        encoder(), pieces, loss, lambda twin: loss(*forward(twin, batch)), forward=forward
    )


@pytest.mark.parametrize(("forward", "loss"), [(pooled, InfoNCELoss()), (tokens_of, MaxSimLoss())])
def test_each_stream_is_sorted_on_its_own(forward, loss):
    model, sides = encoder(), [text([2, 9, 4, 1, 6]), text([11, 3, 3, 12, 5])]
    twin, streams = copy.deepcopy(model), [split(side, tokens=12) for side in sides]
    assert verify((model, model), streams, loss, forward=forward).ok
    value = step((model, model), streams, loss, forward=forward)
    expected = loss(*(forward(twin, side) for side in sides))
    expected.backward()
    assert_close(value, expected.detach())
    assert_same(model, twin)


def test_two_encodings_and_a_feature_as_wide_as_the_mask():
    batch = {"q": text([2, 9, 4, 1]), "d": {**text([11, 3, 3, 5]), "target": data(4, 14)}}
    pieces = split(batch, tokens=20)
    assert all(sum(p[side]["input_ids"].numel() for side in "qd") <= 20 for p in pieces)

    def forward(model, b):
        return torch.cat([pooled(model, b["q"]) * pooled(model, b["d"]), b["d"]["target"]], 1)

    assert_matches(
        encoder(), pieces, coupled, lambda twin: coupled(forward(twin, batch)), forward=forward
    )


def test_pieces_may_be_shuffled_pickled_and_come_from_two_batches():
    first, second = text([2, 9, 4, 1]), text([11, 3, 5])
    pieces = split(first, tokens=9)[::-1] + pickle.loads(pickle.dumps(split(second, tokens=9)))
    assert_matches(
        encoder(),
        [{k: v.to("cpu", copy=True) for k, v in piece.items()} for piece in copy.deepcopy(pieces)],
        coupled,
        lambda twin: coupled(torch.cat([pooled(twin, first), pooled(twin, second)])),
        forward=pooled,
    )


def test_with_batch_norm_in_the_head():
    batch, model = (
        text([2, 9, 4, 1, 6]),
        nn.Sequential(nn.Embedding(50, 3, 0), nn.BatchNorm1d(3)).double(),
    )

    def forward(model, b):
        return model[1](model[0](b["input_ids"]).sum(1))

    pieces = split(batch, tokens=10)
    assert_matches(
        model, pieces, coupled, lambda twin: coupled(forward(twin, batch)), forward=forward
    )


def test_verify_notices_pooling_that_reads_the_padding():
    pieces = split(text([2, 9, 4, 1]), tokens=9)
    options = {"forward": lambda m, b: tokens_of(m, b)[0].mean(1), "check": False}
    report = verify(encoder(), pieces, coupled, **options)
    assert not report.ok and "padding" in report.cause


def test_what_cannot_be_put_back_is_refused():
    pieces = split(text([2, 9, 4, 1]), tokens=9)
    with pytest.raises(GradCacheError, match="one row for each sample"):
        step(
            encoder(), pieces, coupled, forward=lambda m, b: pooled(m, b).repeat(2, 1), check=False
        )
    with pytest.raises(GradCacheError, match="Only some"):
        step(encoder(), [*pieces, text([3])], coupled, forward=pooled)
    with pytest.raises(GradCacheError, match="attention_mask"):
        split(data(4, 3), tokens=8)
    with pytest.raises(GradCacheError, match="Say how"):
        split(data(4, 3))
    with pytest.raises(GradCacheError, match="at least 1"):
        split(text([2]), tokens=0)


@pytest.mark.parametrize("lengths", [[3, 12, 2, 8], [5] * 4])
def test_labels_made_and_shifted_in_forward(lengths):
    batch = text(lengths)

    def forward(model, b):
        tokens, mask = tokens_of(model, b)
        labels = (b["input_ids"] % WIDTH).masked_fill(mask == 0, -100)
        return tokens[:, :-1], labels[:, 1:], mask[:, 1:]

    def loss(tokens, labels, mask):
        assert labels.shape == (4, 13)
        return F.cross_entropy(tokens.transpose(1, 2), labels)

    pieces = split(batch, tokens=5)
    assert_matches(
        encoder(), pieces, loss, lambda twin: loss(*forward(twin, batch)), forward=forward
    )


def test_a_fixed_size_is_told_from_a_length_that_happens_to_equal_it():
    batch = text([4] * 4)

    def forward(model, b):
        tokens, mask = tokens_of(model, b)
        return pooled(model, b).view(-1, 4, 2), tokens.square().cumsum(2)[..., 2], mask

    def loss(vectors, scores, mask):
        return coupled(vectors.sum(1) / vectors.shape[1]) * (scores * mask).mean()

    pieces = split(batch, tokens=8)
    assert_matches(
        encoder(), pieces, loss, lambda twin: loss(*forward(twin, batch)), forward=forward
    )


def test_real_labels_get_their_padding_back():
    encoding = text([3, 12, 5, 7, 2, 9])
    encoding["labels"] = data(6, 14).masked_fill(encoding["attention_mask"] == 0, -100)

    def forward(model, batch):
        return *tokens_of(model, batch), batch["labels"]

    def loss(tokens, mask, labels):
        return (tokens[..., 0] - labels)[labels != -100].square().mean()

    batches = split(encoding, tokens=24)
    assert_matches(encoder(), batches, loss, lambda m: loss(*forward(m, encoding)), forward=forward)
