"""`split` on lists, unknown objects and aliases, and with `collate=`."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import TensorDataset

from gradcache import GradCacheError, cached_loss, split, step, verify
from tests.support.cutting import assert_splits
from tests.support.reference import Apply, assert_full_batch, assert_matches, coupled, data, mlp

LENGTHS = 2, 2, 5, 1, 1, 3, 2


def pool(model, sequences):
    return torch.stack([model(x.reshape(-1, 4)).mean(0) for x in sequences])


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("shape", [(-1, 4), (-1,), (1, -1), (2, -1, 2)])
def test_a_list_of_ragged_samples(shape, size):
    assert_splits(mlp(), [data(n, 4).view(shape) for n in LENGTHS], pool, size)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", [list, tuple])
def test_ragged_samples_beside_a_tensor(kind, size):
    batch = kind(data(n, 4) for n in LENGTHS), data(7, 3)
    assert_splits(mlp(), batch, lambda m, b: pool(m, b[0]) * b[1], size)


def test_ragged_records():
    batch = [{"x": data(n, 4), "weight": n} for n in LENGTHS]
    assert_splits(mlp(), batch, lambda m, b: pool(m, [r["x"] * r["weight"] for r in b]))


def test_equal_samples_beside_a_tensor_stay_samples_in_a_piece_of_their_length():
    batch = {"x": list(data(6, 2, 4)), "w": data(6, 3)}
    assert_splits(mlp(), batch, lambda m, b: pool(m, b["x"]) * b["w"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "views"), [(list, 2), (list, 3), (tuple, 5)])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_short_list_or_a_tuple_of_views_stays_positional(kind, views, size):
    model = Apply(lambda m, *xs: sum(m.net(x) * i for i, x in enumerate(xs, 1)), net=mlp())
    batch = kind(data(views, 7, 4))
    pieces = assert_splits(model, batch, lambda m, b: m(*b), size)
    model.zero_grad()
    assert_matches(model, pieces, coupled, lambda twin: coupled(twin(*batch)))


@pytest.mark.parametrize(
    "batch", [list(data(8, 20, 4)), {"x": list(data(3, 3, 4)), "w": data(3)}], ids=["bare", "dict"]
)
def test_a_list_that_could_be_samples_is_refused(batch):
    with pytest.raises(GradCacheError, match=r"could be . samples.*collate="):
        split(batch, 2)


def test_a_constant_pair_stays_constant_in_a_piece_of_two_rows():
    batch = {"x": data(5, 4), "scales": (2, 3)}
    assert_splits(mlp(), batch, lambda m, b: m(b["x"] * b["scales"][1]) + b["scales"][0])


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    "part",
    [
        Slotted(data(6, 4)),
        SimpleNamespace(x=data(6, 4).numpy()),
        SimpleNamespace(texts=list("abcdef")),
        SimpleNamespace(store={"owner": torch.arange(6).repeat_interleave(2)}),
        deque(range(6)),
        pack_sequence(list(data(6, 3, 4))),
    ],
)
def test_an_unknown_object_with_samples_is_refused(part):
    with pytest.raises(GradCacheError, match=r"batch\[0\] is a .*collate="):
        split((part, data(6, 3)), 2)


@pytest.mark.parametrize(
    "part",
    [SimpleNamespace(width=6, mean=data(3).numpy()), torch.float32, mlp(), TensorDataset(data(6))],
)
def test_a_constant_object_goes_to_every_micro_batch(part):
    assert all(piece[0] is part for piece in split((part, data(6, 3)), 2))


@pytest.mark.parametrize(
    "batch",
    [
        {"frames": data(1, 9, 4), "lengths": torch.tensor([2, 4, 3]), "y": data(3, 2)},
        (data(1, 9, 4), torch.tensor([0, 2, 6, 9])),
        (data(9, 4), torch.tensor([2, 4, 3])),
    ],
)
def test_an_unknown_flat_layout_is_refused(batch):
    with pytest.raises(GradCacheError, match="collate="):
        split(batch, 2)


def write_first(model, batch):
    batch[0].mul_(2)
    return model(batch[0]) + model(batch[1]).square()


def test_one_tensor_twice_stays_one_tensor():
    x = data(6, 4)
    twice = (x.clone(),) * 2
    assert_matches(
        mlp(),
        split((x, x), 2),
        coupled,
        lambda twin: coupled(write_first(twin, twice)),
        forward=write_first,
    )


def test_a_write_to_overlapping_views_is_refused_and_to_separate_columns_is_not():
    x = data(6, 8)
    with pytest.raises(GradCacheError, match=r"shares memory with batch\[1\]"):
        step(mlp(), split((x[:, :4], x[:, 2:6]), 2), coupled, forward=write_first)
    assert_matches(
        mlp(),
        split((x[:, :4], x[:, 4:]), 2),
        coupled,
        lambda twin: coupled(write_first(twin, (x[:, :4].clone(), x[:, 4:]))),
        forward=write_first,
    )


def padded(samples):
    return pad_sequence(samples, batch_first=True), torch.tensor([[len(x)] for x in samples])


def mean_frame(model, batch):
    return model(batch[0].sum(1) / batch[1])


@pytest.mark.parametrize("how", [{"size": 2}, {"size": "auto"}, {"tokens": 6}])
def test_collate(how):
    samples = [data(n, 4) for n in LENGTHS]
    pieces = split(samples, collate=padded, **how)
    plain = lambda twin: coupled(mean_frame(twin, padded(samples)))  # noqa: E731
    assert_matches(mlp(), pieces, coupled, plain, forward=mean_frame)
    assert verify(mlp(), pieces, coupled, forward=mean_frame).ok
    cached_loss(mlp(), pieces, coupled, forward=mean_frame).backward()
    if "tokens" in how:
        lengths = split(samples, collate=lambda some: list(map(len, some)), **how)
        assert lengths == [[2, 2], [5], [1, 1], [3, 2]]


def test_collate_takes_a_data_set_and_tokenized_samples():
    assert split(TensorDataset(data(5)), 2, collate=len) == [2, 2, 1]
    samples = [{"input_ids": [1] * n} for n in LENGTHS]
    assert split(samples, 3, tokens=10, collate=len) == [2, 2, 3]


@pytest.mark.parametrize(
    ("batch", "how", "message"),
    [
        (["a", "b"], {"tokens": 8, "collate": len}, "Tokenize first"),
        ({"x": data(4)}, {"size": 2, "collate": len}, "list of samples"),
        ([1, 2], {"size": 2, "collate": "pad"}, "must be a function"),
        ([], {"size": 2, "collate": len}, "no rows"),
        (data(4), {"size": "auto", "tokens": 8}, '"auto".*cannot be combined'),
    ],
)
def test_refusals(batch, how, message):
    with pytest.raises(GradCacheError, match=message):
        split(batch, **how)


@pytest.mark.parametrize("count", [3, 9])
def test_an_automatic_size_leaves_batch_norm_no_single_row(count):
    assert_full_batch(mlp(nn.BatchNorm1d(6)), data(count, 4), "auto", batch_norm="micro")
