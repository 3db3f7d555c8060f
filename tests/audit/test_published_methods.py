"""Methods as their authors write them. Each is exact, or is refused with a remedy that works."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from gradcache import GradCacheError, split, step
from tests.support.reference import (
    assert_close,
    assert_full_batch,
    assert_in_order,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
)

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")


def assert_refused(model, batches, loss_fn, remedy, **options):
    twin = copy.deepcopy(model)
    with pytest.raises(GradCacheError, match=remedy):
        step(model, batches, loss_fn, **options)
    assert_same(model, twin, tolerance=0)


def assert_exact_or_refused(model, batches, loss_fn, plain, remedy, **options):
    """It works on a copy, so that the test can go on to the remedy."""
    stepped = copy.deepcopy(model)
    try:
        assert_matches(stepped, batches, loss_fn, plain, **options)
    except GradCacheError:
        assert_same(stepped, model, tolerance=0)
        assert_refused(stepped, batches, loss_fn, remedy, **options)


@pytest.mark.slow
def test_wav2vec2_needs_padding_to_a_fixed_length():
    """Its first convolution is normalised over time, padding included."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4, 4),
        conv_stride=(2, 2),
        conv_kernel=(4, 2),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="group",
        mask_time_prob=0.0,
    )
    model = transformers.Wav2Vec2Model(config).double().eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    clips = [{"input_values": torch.randn(n).numpy()} for n in (40, 24, 64, 32, 48, 56, 28, 36)]

    def embed(model, batch):
        frames = model(batch["input_values"].double(), batch["attention_mask"]).last_hidden_state
        return frames[:, 0]

    def to_longest(clips):
        return extractor.pad(clips, return_tensors="pt")

    def to_fixed_length(clips):
        return extractor.pad(clips, padding="max_length", max_length=64, return_tensors="pt")

    def program(collate):
        batches = split(clips, 2, collate=collate)
        return model, batches, coupled, lambda twin: coupled(embed(twin, collate(clips)))

    assert_exact_or_refused(*program(to_longest), "(?i)(fixed|same|one).length", forward=embed)
    assert_matches(*program(to_fixed_length), forward=embed)


class VectorQuantizer(nn.Module):
    """The codebook of VQ-VAE (van den Oord et al., 2017), moved by exponential averages."""

    def __init__(self, codes=4, width=6, decay=0.8):
        super().__init__()
        self.decay = decay
        self.register_buffer("codebook", torch.randn(codes, width) / 2)
        self.register_buffer("cluster_sizes", torch.ones(codes))
        self.register_buffer("cluster_sums", self.codebook.clone())

    def forward(self, x):
        chosen = F.one_hot(torch.cdist(x, self.codebook).argmin(1), len(self.codebook)).to(x)
        quantized = chosen @ self.codebook
        with torch.no_grad():
            self.cluster_sizes.lerp_(chosen.sum(0), 1 - self.decay)
            self.cluster_sums.lerp_(chosen.T @ x, 1 - self.decay)
            self.codebook.copy_(self.cluster_sums / (self.cluster_sizes[:, None] + 1e-5))
        return x + (quantized - x).detach()


def test_a_moving_codebook_needs_micro_state():
    model, x = mlp(VectorQuantizer()), data(14, 4)
    assert_exact_or_refused(
        model, split(x, 4), coupled, lambda twin: coupled(twin(x)), 'state="micro"'
    )
    assert_in_order(model, x, 4, state="micro")


class MoCo(nn.Module):
    """He et al., 2020. The forward moves the key encoder, scores the queue and adds to it."""

    def __init__(self, length=24):
        super().__init__()
        self.query_encoder, self.key_encoder = mlp(), mlp().requires_grad_(False)
        self.register_buffer("queue", F.normalize(data(3, length), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def encode(self, first, second):
        queries = F.normalize(self.query_encoder(first))
        with torch.no_grad():
            encoders = self.key_encoder, self.query_encoder
            for key, query in zip(*(each.parameters() for each in encoders), strict=True):
                key.data = 0.9 * key.data + 0.1 * query.data
            return queries, F.normalize(self.key_encoder(second))

    def score(self, queries, keys):
        positives = (queries * keys).sum(1, keepdim=True)
        logits = torch.cat([positives, queries @ self.queue.clone()], 1) / 0.2
        start = int(self.pointer)
        self.queue[:, start : start + len(keys)] = keys.detach().T
        self.pointer[0] = (start + len(keys)) % self.queue.shape[1]
        return logits, torch.zeros(len(logits), dtype=torch.long)

    def forward(self, first, second):
        return self.score(*self.encode(first, second))


def test_moco_needs_micro_state():
    model, views = MoCo(), (data(12, 4), data(12, 4))
    batches, loss_fn = split(views, 4), F.cross_entropy

    def in_order(twin):
        logits, labels = zip(*(twin(*batch) for batch in batches), strict=True)
        return loss_fn(torch.cat(logits), torch.cat(labels))

    assert_exact_or_refused(
        model, batches, loss_fn, lambda twin: loss_fn(*twin(*views)), 'state="micro"'
    )
    assert_matches(model, batches, loss_fn, in_order, state="micro")


def test_moco_is_exact_with_its_queue_in_the_loss():
    model, views = MoCo(), (data(12, 4), data(12, 4))
    assert_matches(
        model,
        split(views, 4),
        lambda queries, keys: F.cross_entropy(*model.score(queries, keys)),
        lambda twin: F.cross_entropy(*twin(*views)),
        forward=lambda model, batch: model.encode(*batch),
    )


class Dino(nn.Module):
    """Caron et al., 2021. The teacher sees the two global crops, and the student all four."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(), mlp().requires_grad_(False)
        self.register_buffer("centre", data(1, 3) / 10)

    def encode(self, crops):
        return self.student(torch.cat(crops)), self.teacher(torch.cat(crops[:2]))

    def loss(self, student, teacher):
        targets = ((teacher - self.centre) / 0.04).softmax(1).detach().chunk(2)
        terms = [
            F.cross_entropy(logits, target)
            for i, target in enumerate(targets)
            for j, logits in enumerate((student / 0.1).chunk(4))
            if i != j
        ]
        self.centre = 0.9 * self.centre + 0.1 * teacher.detach().mean(0, keepdim=True)
        return sum(terms) / len(terms)

    def forward(self, crops):
        return self.loss(*self.encode(crops))


def test_dino_is_exact_with_its_loss_in_loss_fn():
    model, samples = Dino(), [{"crops": list(crops)} for crops in data(11, 4, 4)]
    batches = split(samples, 3, collate=default_collate)

    def plain(twin):
        return twin(**default_collate(samples))

    assert_exact_or_refused(model, batches, lambda loss: loss, plain, "loss_fn")
    assert_matches(model, batches, model.loss, plain, forward=lambda m, batch: m.encode(**batch))


def test_three_passages_for_each_query_need_towers():
    model, queries, passages = mlp(), data(8, 4), data(24, 4)

    def loss_fn(queries, passages):
        return F.cross_entropy(queries @ passages.T, 3 * torch.arange(len(queries)))

    def plain(twin):
        return loss_fn(twin(queries), twin(passages))

    def both(model, batch):
        return model(batch["queries"]), model(batch["passages"])

    with pytest.raises(GradCacheError, match="tower"):
        step(model, split({"queries": queries, "passages": passages}, 2), loss_fn, forward=both)
    twin = copy.deepcopy(model)
    loss = step((model, model), (split(queries, 2), split(passages, 6)), loss_fn)
    expected = plain(twin)
    expected.backward()
    assert_close(loss, expected.detach())
    assert_same(model, twin)


class AttentionOverTiles(nn.Module):
    """Ilse et al., 2018. It gets the tiles of all patients in one tensor, and their counts."""

    def __init__(self):
        super().__init__()
        self.encoder, self.attention = mlp(), nn.Linear(3, 1).double()

    def forward(self, tiles, counts):
        bags = pad_sequence(self.encoder(tiles).split(counts.tolist()), batch_first=True)
        is_padding = torch.arange(bags.shape[1]) >= counts[:, None]
        weights = self.attention(bags).masked_fill(is_padding[..., None], -torch.inf).softmax(1)
        return (weights * bags).sum(1)


def test_a_bag_of_tiles_for_each_patient_needs_its_collator():
    model, bags = AttentionOverTiles(), [data(n, 4) for n in (3, 5, 2, 4, 6, 1, 3)]

    def collate(bags):
        return {"tiles": torch.cat(bags), "counts": torch.tensor([len(bag) for bag in bags])}

    with pytest.raises(GradCacheError, match="collate="):
        step(model, split(collate(bags), 2), coupled)
    batches = split(bags, 2, collate=collate)
    assert_matches(model, batches, coupled, lambda twin: coupled(twin(**collate(bags))))


class DropPath(nn.Module):
    """A residual branch that half of the rows skip."""

    def __init__(self, is_per_sample):
        super().__init__()
        self.branch, self.is_per_sample = nn.Linear(6, 6), is_per_sample

    def forward(self, x):
        if not self.training:
            return x + self.branch(x)
        if self.is_per_sample:
            return x + self.branch(x) * x.new_empty(len(x), 1).bernoulli_(0.5) / 0.5
        # DINOv2 (Oquab et al., 2023) computes the branch only for a random subset of the rows.
        kept = torch.randperm(len(x))[: max(len(x) // 2, 1)]
        return x.index_add(0, kept, self.branch(x[kept]), alpha=len(x) / len(kept))


def test_drop_path_by_a_subset_of_rows_needs_a_draw_for_each_sample():
    x = data(14, 4)
    by_subset = mlp(DropPath(is_per_sample=False))
    assert_refused(by_subset, split(x, 4), coupled, "(?i)drop.?path")
    assert_in_order(mlp(DropPath(is_per_sample=True)), x, 4)
    assert_full_batch(by_subset.eval(), x, 4)
