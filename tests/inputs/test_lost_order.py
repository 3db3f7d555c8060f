"""Whatever is done to packed micro-batches, their rows never reach the loss in another order."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradcache import GradCacheError, split, step, verify
from gradcache._inputs import packing
from tests.support.reference import assert_matches, coupled, data, mlp

LENGTHS = [3, 12, 2, 8, 8, 5, 4, 9]


@pytest.fixture(autouse=True)
def no_notes(monkeypatch):
    monkeypatch.setattr(packing, "_notes", {})


def text():
    mask = torch.arange(12) < torch.tensor(LENGTHS)[:, None]
    return {"input_ids": torch.randint(1, 99, mask.shape) * mask, "attention_mask": mask.long()}


def table():
    return nn.Embedding(99, 3).double()


def pooled(model, b):
    ids, mask = torch.as_tensor(b["input_ids"]), torch.as_tensor(b["attention_mask"])
    return (model(ids) * mask[..., None]).sum(1)


def each(change, pieces):
    return [{key: change(value) for key, value in piece.items()} for piece in pieces]


CHANGES = {
    "padded": lambda x: F.pad(x, (0, -x.shape[1] % 8)),
    "lists": lambda x: x.tolist(),
    "arrays": lambda x: x.numpy(),
    "data": lambda x: x.data,
    "reordered": lambda x: x.flip(0),
    "reordered in place": lambda x: x.copy_(x.flip(0)),
}


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_computed_micro_batches_are_refused_every_time(change, size):
    pieces = each(CHANGES[change], split(text(), size, tokens=24))
    for _ in range(2):
        with pytest.raises(GradCacheError, match="in `forward=`"):
            step(table(), pieces, coupled, forward=pooled)


def test_verify_refuses_them_too():
    pieces = each(CHANGES["padded"], split(text(), tokens=24))
    assert "order is lost" in str(verify(table(), pieces, coupled, forward=pooled))


def test_they_are_refused_after_other_steps_and_among_other_micro_batches():
    first, second = (each(CHANGES["padded"], split(text(), tokens=24)) for _ in range(2))
    step(mlp(), data(4, 4).split(2), coupled)
    with pytest.raises(GradCacheError, match="order is lost"):
        step(table(), iter(first + second), coupled, forward=pooled)


def test_regrouped_and_flattened_micro_batches_are_refused():
    pieces = split(text(), tokens=24)
    singles = [ids[None] for piece in pieces for ids in piece["input_ids"]]
    with pytest.raises(GradCacheError, match="order is lost"):
        step(table(), singles, coupled, forward=lambda m, ids: m(ids).sum(1))
    flat = [
        (p["input_ids"][p["attention_mask"] > 0], p["attention_mask"].sum(1).tolist())
        for p in pieces
    ]

    def forward(model, b):
        return torch.stack([x.sum(0) for x in model(b[0]).split(b[1])])

    with pytest.raises(GradCacheError, match="order is lost"):
        step(table(), flat, coupled, forward=forward)


def test_a_tensor_beside_the_text_keeps_the_order_as_a_stream_of_its_own():
    x = data(8, 4)
    stream = [piece[1] for piece in split((text(), x), tokens=24)]
    assert_matches(mlp(), stream, coupled, lambda twin: coupled(twin(x)))


def test_padding_is_exact_while_one_tensor_keeps_the_order():
    batch = text()
    pieces = split((batch, data(8)), tokens=24)
    pieces = [(*each(CHANGES["padded"], [encoding]), y) for encoding, y in pieces]
    plain = lambda twin: coupled(pooled(twin, batch))  # noqa: E731
    assert_matches(table(), pieces, coupled, plain, forward=lambda m, b: pooled(m, b[0]))


def test_looking_at_packed_tensors_harms_neither_them_nor_streams_with_the_same_rows():
    batch, x = text(), data(8, 4)
    pieces = split(batch, 2, tokens=24)
    assert sum(int(piece["attention_mask"].sum()) for piece in pieces) == sum(LENGTHS)
    for piece in pieces:
        piece["input_ids"][:, 0] = 7
    models, forwards = (table(), mlp()), (pooled, None)
    step(models, (pieces, x.split(2)), lambda a, b: coupled(a * b), forward=forwards)
    step(table(), list(split(batch, 2)), coupled, forward=pooled)


def test_a_model_outside_a_step_gives_plain_tensors():
    for piece in split(text(), tokens=24):
        assert type(pooled(table(), piece)) is torch.Tensor


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_features_of_packed_rows_are_refused_beside_them_in_every_step(order, size):
    teacher, packed = table().requires_grad_(False), split(text(), size, tokens=24)
    features = [pooled(teacher, piece) for piece in packed]
    step(mlp(), split(data(4, 4), 2), coupled)
    models, streams = (table(), nn.Identity())[::order], (packed, features)[::order]
    with pytest.raises(GradCacheError, match="order is lost"):
        step(models, streams, torch.dist, forward=(pooled, None)[::order])


def test_rows_that_were_put_back_in_order_are_taken_as_the_message_says():
    batch = text()
    pieces = split((batch, torch.arange(8)), tokens=24)
    places, firsts = (
        torch.cat(x) for x in zip(*((i, b["input_ids"][:, 0]) for b, i in pieces), strict=True)
    )
    ids = firsts[places.argsort()]
    with pytest.raises(GradCacheError, match="as_subclass"):
        step(table(), split(ids, 2), coupled)
    stream = split(ids.as_subclass(torch.Tensor), 2)
    assert_matches(table(), stream, coupled, lambda twin: coupled(twin(batch["input_ids"][:, 0])))


def test_what_is_computed_from_packed_tensors_is_saved_as_a_plain_tensor(tmp_path):
    lengths = split(text(), tokens=24)[0]["attention_mask"].sum(1)
    torch.save(lengths, tmp_path / "lengths.pt")
    assert torch.load(tmp_path / "lengths.pt", weights_only=True).tolist() == lengths.tolist()
