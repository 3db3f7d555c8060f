"""`split` on text without padding, and on images that are not one for each row."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from transformers import DataCollatorWithFlattening

from gradcache import GradCacheError, split
from tests.support.cutting import assert_cuts_again, assert_splits
from tests.support.reference import data

pytestmark = pytest.mark.slow

LENGTHS = 3, 3, 1, 5, 2, 4, 4
IMAGE, VIDEO = 98, 99
COLLATORS = [
    {},
    {"position_ids_start": 2},
    {"return_flash_attn_kwargs": True},
    {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    {"return_position_ids": False, "return_seq_idx": True},
]


def table():
    return nn.Embedding(100, 3).double()


def flat(lengths=LENGTHS, **options):
    samples = [{"input_ids": torch.randint(90, (n,)).tolist()} for n in lengths]
    return DataCollatorWithFlattening(**options)(samples)


def last_sums(model, batch):
    tokens = model(batch["input_ids"])[0]
    if "cu_seq_lens_q" in batch:
        ends = batch["cu_seq_lens_q"].tolist()
        assert batch["max_length_k"] == int(batch["cu_seq_lens_k"].diff().max())
    elif "seq_idx" in batch:
        ends = [0, *batch["seq_idx"][0].bincount().cumsum(0).tolist()]
    else:
        places = batch["position_ids"][0]
        ends = [*(places == places[0]).nonzero()[:, 0].tolist(), len(places)]
    return torch.stack([tokens[a:b].cumsum(0).tanh().sum(0) for a, b in pairwise(ends)])


@pytest.mark.parametrize("options", COLLATORS)
@pytest.mark.parametrize("size", [1, 2])
def test_flat_text_by_rows(options, size):
    batch = flat(**options), data(7, 3)
    assert_splits(table(), batch, lambda m, b: last_sums(m, b[0]) * b[1], size)
    assert_cuts_again(table(), flat([2, 2], **options), last_sums)


@pytest.mark.parametrize("options", COLLATORS)
def test_flat_text_by_tokens(options):
    pieces = assert_splits(table(), flat(**options), last_sums, None, tokens=7)
    assert [piece["input_ids"].shape for piece in pieces] == [(1, 7), (1, 7), (1, 4), (1, 4)]


def test_flat_text_without_a_leading_dimension():
    batch = {
        "input_ids": torch.arange(9),
        "cu_seqlens": torch.tensor([0, 2, 6, 9]),
        "max_seqlen": 4,
    }
    last = split(batch, 2)[1]
    assert last["input_ids"].tolist() == [6, 7, 8]
    assert (last["cu_seqlens"].tolist(), last["max_seqlen"]) == ([0, 3], 3)


def test_positions_that_all_rows_share_are_a_constant():
    batch = {"input_ids": torch.ones(4, 4).long(), "position_ids": torch.tensor([[0, 1, 0, 1]])}
    assert split(batch, 2)[1]["position_ids"] is batch["position_ids"]


@pytest.mark.parametrize(
    "batch",
    [
        (flat(), data(1, sum(LENGTHS))),
        (flat(), data(6)),
        {**flat(return_flash_attn_kwargs=True), "cu_seq_lens_k": torch.tensor([0, 22])},
    ],
)
def test_flat_text_that_cannot_be_cut(batch):
    with pytest.raises(GradCacheError, match="collate="):
        split(batch, 2)


def prompts(runs):
    """A padded text for each list of (token, length) runs, with a word between two runs."""
    rows = [
        [1, *(x for token, n in own for x in (*[token] * n, 2)), *range(10 + row, 12 + 2 * row)]
        for row, own in enumerate(runs)
    ]
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def read_images(model, batch):
    """As a vision-language model does, put each four patches in the place of one token."""
    ids, mask = batch["input_ids"], batch["attention_mask"][..., None]
    tokens = model(ids)
    for key, token in (("pixel_values", IMAGE), ("pixel_values_videos", VIDEO)):
        features = batch[key].reshape(-1, 4, 3).mean(1) if key in batch else data(0, 3)
        assert len(features) == (ids == token).sum()
        tokens = tokens.masked_scatter((ids == token)[..., None], features) + tokens
    if "position_ids" in batch:
        tokens = tokens * batch["position_ids"].permute(1, 2, 0)
    return (tokens.cumsum(1).tanh() * mask).sum(1)


COUNTS = [[1, 1, 1, 1], [2, 1, 1, 0], [0, 0, 1, 0], [3, 0, 2, 1], [2, 0, 1]]


@pytest.mark.parametrize("how", [{"size": 1}, {"size": 2}, {"size": None, "tokens": 16}])
@pytest.mark.parametrize("counts", COUNTS)
def test_whole_images(counts, how):
    batch = prompts([[(IMAGE, 4)] * count for count in counts])
    batch["pixel_values"] = data(sum(counts), 3, 4, 4)
    assert_splits(table(), batch, read_images, **how)


@pytest.mark.parametrize("how", [{"size": 1}, {"size": 3}, {"size": None, "tokens": 16}])
@pytest.mark.parametrize("counts", COUNTS[:4])
def test_flat_patches_of_images_and_videos_with_positions_on_three_axes(counts, how):
    grid = torch.tensor([[1, 4, 2 + 2 * (image % 2)] for image in range(sum(counts))])
    sizes = iter((grid.prod(1) // 4).tolist())
    runs = [[(IMAGE, next(sizes)) for _ in range(count)] for count in counts]
    runs[1] += [(VIDEO, 9), (VIDEO, 9)]  # One video, with a run for each frame.
    batch = prompts(runs)
    batch |= {"pixel_values": data(int(grid.prod(1).sum()), 3), "image_grid_thw": grid}
    batch |= {"pixel_values_videos": data(72, 3), "video_grid_thw": torch.tensor([[2, 6, 6]])}
    batch["position_ids"] = torch.randint(1, 4, (3, *batch["input_ids"].shape))
    assert_splits(table(), batch, read_images, **how)


def test_patches_without_text_and_with_counts():
    grid = torch.tensor([[1, 2, 2], [1, 2, 4], [1, 4, 4]])
    batch = {"pixel_values": data(28, 3), "image_grid_thw": grid}
    assert [len(piece["pixel_values"]) for piece in split(batch, 2)] == [12, 16]
    batch["num_images_per_sample"] = [1, 2]
    assert [len(piece["pixel_values"]) for piece in split(batch, 1)] == [4, 24]


@pytest.mark.parametrize("images", [1, 2])
def test_captions_that_repeat_a_word_are_not_placeholders(images):
    batch = {**prompts([[(5, 4)], []]), "pixel_values": data(images, 3, 4, 4)}
    assert [len(piece["pixel_values"]) for piece in split(batch, 1)] == [1, 1]


def test_images_that_are_padded_for_each_row_are_rows():
    batch = {**prompts([[(IMAGE, 4)] * 2, []]), "pixel_values": data(2, 2, 3, 4, 4)}
    assert [len(piece["pixel_values"]) for piece in split(batch, 1)] == [1, 1]


def test_a_padded_prompt_that_all_images_share_is_a_constant():
    batch = {"input_ids": torch.tensor([[5, 6, *[0] * 16]]), "pixel_values": data(4, 3, 4, 4)}
    assert [len(piece["pixel_values"]) for piece in split(batch, 2)] == [2, 2]


def test_images_whose_owner_is_unknown_are_refused():
    batch = {**prompts([[], [], [], []]), "pixel_values": data(6, 3, 4, 4)}
    with pytest.raises(GradCacheError, match=r"whose each one is.*collate="):
        split(batch, 2)


@pytest.mark.parametrize("scores", [data(4, 6), torch.eye(4, 6).double(), torch.ones(4, 6)])
def test_a_feature_as_wide_as_a_mask_with_one_padded_position(scores):
    mask = (torch.arange(24) < 23).view(4, 6).long()
    batch = {"input_ids": torch.randint(9, (4, 6)), "attention_mask": mask, "scores": scores}

    def forward(model, b):
        pooled = (model(b["input_ids"]) * b["attention_mask"][..., None]).sum(1)
        return pooled * b["scores"].mean(1, keepdim=True)

    assert_splits(table(), batch, forward, None, tokens=6)
