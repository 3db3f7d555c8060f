import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gradcache import GradCacheError, group, split
from tests.support.reference import Apply, assert_matches, coupled, data, mlp


@pytest.mark.parametrize("case", range(30))
def test_pieces_join_to_the_batch(case):
    rng = random.Random(case)
    rows, size = rng.randint(1, 9), rng.randint(1, 10)
    x, constant = data(rows, 3), data(1, 3)
    names = [f"n{row}" for row in range(rows)]
    batch = {"x": x, "meta": (names, x.numpy(), "mode", None, 3, torch.tensor(2.0), constant)}
    pieces = split(batch, size)
    assert [len(p["x"]) for p in pieces] == [len(piece) for piece in x.split(size)]
    assert torch.equal(torch.cat([p["x"] for p in pieces]), x)
    assert [name for p in pieces for name in p["meta"][0]] == names
    assert np.array_equal(np.concatenate([p["meta"][1] for p in pieces]), x.numpy())
    for piece in pieces:
        assert piece["meta"][2:6] == ("mode", None, 3, 2.0)
        assert torch.equal(piece["meta"][6], constant)


def test_tensors_are_cut_as_views():
    x = data(6, 3)
    assert split(x, 2)[1].data_ptr() == x[2].data_ptr()


@pytest.mark.parametrize(
    ("part", "second"),
    [
        (("a", "b", "c"), ("c",)),
        ([[1, 2], [3], [4, 5, 6]], [[4, 5, 6]]),
        ([{"id": 1}, {"id": 2}, {"id": 3}], [{"id": 3}]),
        ((224, 224), (224, 224)),
        ([], []),
        (range(3), range(2, 3)),
        (["prompt"], ["prompt"]),
    ],
)
def test_lists_beside_a_tensor(part, second):
    assert split({"x": data(3, 2), "part": part}, 2)[1]["part"] == second


def test_a_list_of_views_is_cut_inside_and_a_list_of_samples_across():
    views, clouds = [data(5, 2), data(5, 2)], [data(n, 3) for n in range(2, 7)]
    last = split({"views": views, "clouds": clouds}, 2)[2]
    assert [view.tolist() for view in last["views"]] == [view[4:].tolist() for view in views]
    assert len(last["clouds"]) == 1 and last["clouds"][0] is clouds[4]
    assert [len(piece["clouds"]) for piece in split({"clouds": clouds}, 2)] == [2, 2, 1]


@pytest.mark.parametrize(
    "columns",
    [
        [{"ids": data(6, 9), "mask": data(6, 9)} for _ in range(4)],
        [data(6, 3, side, side) for side in [8] * 2 + [4] * 8],
    ],
)
def test_collated_columns_and_crops_are_cut_inside(columns):
    assert [len(piece) for piece in split(columns, 2)] == [len(columns)] * 3


def test_a_list_of_sentences_stays_one_argument():
    sentences = ["a", "bb", "ccc"]
    model = Apply(
        lambda m, texts: m.net(torch.tensor([[len(text)] * 4 for text in texts]).double()),
        net=mlp(),
    )
    assert split(sentences, 2) == [["a", "bb"], ["ccc"]]
    assert_matches(model, split(sentences, 2), coupled, lambda twin: coupled(twin(sentences)))


def test_batch_encoding():
    from transformers import BatchEncoding

    ids = torch.arange(15).view(5, 3)
    pieces = split(BatchEncoding({"input_ids": ids, "attention_mask": ids > 0}), 2)
    assert all(isinstance(piece, BatchEncoding) for piece in pieces)
    assert torch.equal(pieces[2].input_ids, ids[4:])


def test_sparse_tensors():
    x = torch.eye(5)
    assert torch.equal(split(x.to_sparse(), 2)[1].to_dense(), x[2:4])


@pytest.mark.parametrize(
    ("batch", "size", "message"),
    [
        ({"x": data(6, 2), "y": data(5)}, 2, r"batch\['y'\] has 5 entries, but the batch has 6"),
        ([data(6, 2), data(5)], 2, "disagree"),
        ((data(6, 2), ["a", "b"]), 2, r"batch\[1\] has 2 entries"),
        ({"x": data(6, 2), "views": [data(6, 2), data(4, 2)]}, 2, r"\['views'\]\[1\] has 4"),
        ([("q", "d"), ("q", "d"), ("q", "d")], 2, "3 samples, or 3 columns"),
        ({"images": list(data(8, 3, 5))}, 2, r"8 samples of shape \(3, 5\)"),
        ([{"ids": row} for row in data(8, 20)], 2, "8 samples as dicts"),
        ([(row, 0) for row in data(8, 20)], 2, "8 samples as tuples"),
        ([data(4, 2), data(8, 2)], 2, "disagree.*collate="),
        (data(4), "Auto", 'or "auto"'),
        (DataLoader(data(4, 2)), 2, r"gradcache\.group"),
        (torch.nested.nested_tensor([data(2), data(3)], layout=torch.jagged), 1, "nested"),
        ({"mode": "train"}, 2, "no tensor"),
        (DataLoader(range(4)), 2, r"gradcache\.group"),
        (data(0, 2), 2, "no rows"),
        (data(4), 0, "at least 1"),
        (data(4), 2.0, "whole number"),
    ],
)
def test_split_refuses(batch, size, message):
    with pytest.raises(GradCacheError, match=message):
        split(batch, size)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [2, 2, 1]), (True, [2, 2])])
def test_group_serves_every_epoch(drop_last, sizes):
    groups = group(DataLoader(range(10), batch_size=2), 2, drop_last=drop_last)
    assert len(groups) == len(sizes)
    for _ in range(2):
        assert [len(batches) for batches in groups] == sizes
    assert torch.cat(next(iter(groups))).tolist() == [0, 1, 2, 3]


def test_group_reads_no_further_than_it_must():
    source = iter(range(100))
    assert next(iter(group(source, 3))) == [0, 1, 2]
    assert next(source) == 3


def test_group_refuses():
    with pytest.raises(GradCacheError, match="at least 1"):
        group([1], 0)
    with pytest.raises(GradCacheError, match="split"):
        group(data(4, 2), 2)
