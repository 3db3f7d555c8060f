"""Where a step knows the collator, the whole batch is `collate(all samples)`."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gradcache import group, split, step, verify
from tests.support.auditing import assert_trains_alike, deferred, refused
from tests.support.reference import assert_same, coupled, data, draws, mlp, seed

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def by_split(samples, collate):
    return split(samples, 3, collate=collate)


def by_loader(samples, collate, **options):
    return DataLoader(samples, 3, collate_fn=collate, **options)


def by_group(samples, collate, **options):
    return next(iter(group(by_loader(samples, collate, **options), 99)))


ROUTES = {
    "split": by_split,
    "loader": by_loader,
    "group": by_group,
    "stream": lambda samples, collate: by_loader(Stream(samples), collate),
    "worker": lambda samples, collate: by_loader(samples, collate, num_workers=1),
    "group, worker": lambda samples, collate: by_group(samples, collate, num_workers=1),
    "stream, worker": lambda samples, collate: by_group(Stream(samples), collate, num_workers=1),
}
IN_PROCESS = ["split", "loader", "group"]


def assert_exact(route, run, make, collate, forward=lambda m, x: m(x), loss_fn=coupled):
    def plain(twin, samples):
        out = forward(twin, collate(samples))
        return loss_fn(*out) if isinstance(out, tuple) else loss_fn(out)

    def cached(model, samples):
        return run(model, ROUTES[route](samples, collate), loss_fn, forward=forward)

    assert_trains_alike(mlp(), cached, plain, [make(11), make(9)])


def triplets(count):
    return [dict(zip("apn", data(3, 4), strict=True)) for _ in range(count)]


def in_thirds(samples):
    """All anchors, then all positives, then all negatives."""
    return torch.cat([torch.stack([sample[key] for sample in samples]) for key in "apn"])


@pytest.mark.parametrize("route", ROUTES)
def test_views_that_the_collator_stacks(route):
    assert_exact(route, step, triplets, in_thirds)


@pytest.mark.parametrize("route", IN_PROCESS)
def test_views_that_the_collator_interleaves(route):
    def collate(samples):
        return torch.stack([view for sample in samples for view in sample.values()])

    assert_exact(route, deferred, triplets, collate)


@pytest.mark.parametrize("route", IN_PROCESS)
def test_a_collator_that_pops_keys(route):
    def popping(samples):
        return torch.cat([torch.stack([sample.pop(key) for sample in samples]) for key in "apn"])

    def cached(model, samples):
        return step(model, ROUTES[route]([dict(each) for each in samples], popping), coupled)

    batches = [triplets(11), triplets(9)]
    assert_trains_alike(mlp(), cached, lambda twin, x: coupled(twin(in_thirds(x))), batches)


def tagged(count):
    """Each micro-batch has one length, so that none shows which value pads the tags."""
    lengths = [2 + index // 3 for index in range(count)]
    return [(data(length, 4), torch.randint(3, (length,))) for length in lengths]


def padded(samples):
    tokens, tags = zip(*samples, strict=True)
    tags = pad_sequence(tags, batch_first=True, padding_value=-1)
    return {"tokens": pad_sequence(tokens, batch_first=True), "tags": tags}


@pytest.mark.parametrize("run", [step, deferred])
@pytest.mark.parametrize("route", IN_PROCESS)
def test_the_value_that_pads_labels(route, run):
    def forward(model, batch):
        return model(batch["tokens"]), batch["tags"]

    def loss_fn(scores, tags):
        return F.cross_entropy(scores.mT, tags, ignore_index=-1)

    assert_exact(route, run, tagged, padded, forward, loss_fn)


@pytest.mark.parametrize("route", IN_PROCESS)
def test_padding_that_the_model_reads_is_refused_and_one_width_mends_it(route):
    def forward(model, batch):
        return model(batch["tokens"]).logsumexp(1)

    model, samples = mlp(), tagged(12)
    with refused(model, r"split\(collate\(samples\), size\)"):
        step(model, ROUTES[route](samples, padded), coupled, forward=forward)
    assert_trains_alike(
        model,
        lambda model, batch: step(model, split(batch, 3), coupled, forward=forward),
        lambda twin, batch: coupled(forward(twin, batch)),
        [padded(samples)],
    )


def standardised(samples):
    x = torch.stack(samples)
    return x / x.std(), torch.ones(len(x))


def numbered(samples):
    return torch.stack(samples), torch.arange(len(samples))


def with_a_neighbour(samples):
    x = torch.stack(samples)
    return x + x.roll(1, 0), torch.ones(len(x))


@pytest.mark.parametrize("route", [*IN_PROCESS, "group, worker"])
@pytest.mark.parametrize("collate", [standardised, numbered, with_a_neighbour])
def test_a_collator_that_couples_the_samples_is_refused(collate, route):
    model, batches = mlp(), ROUTES[route](list(data(12, 4)), collate)
    with refused(model, "collat"):
        step(
            model,
            batches,
            lambda z, w: coupled(z * w[:, None]),
            forward=lambda m, b: (m(b[0]), b[1]),
        )


class Augmented(Dataset):
    """Draws from every global generator for each sample that is read."""

    def __init__(self):
        self.rows = data(18, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (data(4) + random.random() + np.random.rand())


def two_noisy_views(samples):
    x = torch.stack(samples)
    jitter = torch.tensor([[random.random() + np.random.rand()] for _ in samples])
    return torch.cat([x + 0.1 * torch.randn_like(x), x + 0.1 * jitter])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("has_generator", [False, True])
def test_the_audit_leaves_the_loaders_order_and_all_draws_alone(has_generator, is_grouped, workers):
    def train(check):
        seed()
        generator = torch.Generator().manual_seed(3) if has_generator else None
        options = {"shuffle": True, "num_workers": workers, "generator": generator}
        model, loader = mlp(), by_loader(Augmented(), two_noisy_views, **options)
        losses = [
            step(model, batches, lambda z: z.logsumexp(0).sum(), check=check).item()
            for _ in range(2)
            for batches in (group(loader, 3) if is_grouped else [loader])
        ]
        assert loader.collate_fn is two_noisy_views
        return model, losses, (draws(), torch.rand((), generator=generator).item())

    (model, losses, after), (twin, expected, expected_after) = train(True), train(False)
    assert losses == pytest.approx(expected, rel=1e-12) and after == expected_after
    assert_same(model, twin)


@pytest.mark.parametrize("workers", [0, 1])
def test_each_group_of_a_shuffled_loader_is_its_samples_collated(workers):
    def loader(size):
        generator = torch.Generator().manual_seed(5)
        options = {"shuffle": True, "generator": generator, "num_workers": workers}
        return DataLoader(samples, size, collate_fn=in_thirds, **options)

    samples = triplets(26)
    assert_trains_alike(
        mlp(),
        lambda model, both: step(model, both[0], coupled),
        lambda twin, both: coupled(twin(both[1])),
        zip(group(loader(3), 3), loader(9), strict=True),
    )


def test_a_collator_that_draws_keeps_its_draws_and_its_views_apart():
    def plain(twin, samples):
        seed()
        views = [piece.chunk(2) for piece in by_split(samples, two_noisy_views)]
        return coupled(twin(torch.cat([piece[view] for view in (0, 1) for piece in views])))

    def cached(model, samples):
        seed()
        return step(model, by_split(samples, two_noisy_views), coupled)

    assert_trains_alike(mlp(), cached, plain, [list(data(11, 4)), list(data(9, 4))])


def test_indices_are_refused_and_a_collator_mends_it():
    model, table = mlp(), data(9, 4)
    with refused(model, "collate="):
        step(model, [0, 3, 6], coupled, forward=lambda m, start: m(table[start : start + 3]))
    assert_trains_alike(
        model,
        lambda model, rows: step(model, by_split(rows, lambda some: table[some]), coupled),
        lambda twin, rows: coupled(twin(table[rows])),
        [list(range(9))],
    )


@pytest.mark.parametrize("route", [*IN_PROCESS, "stream"])
def test_verify_compares_with_the_collated_samples(route):
    report = verify(mlp(), ROUTES[route](triplets(11), in_thirds), coupled)
    assert report.ok and report.conclusive and "collated samples" in str(report), report
    report = verify(mlp(), ROUTES[route](triplets(11), in_thirds), coupled, check=False)
    assert report.conclusive and not report.ok


def test_verify_says_when_it_has_only_joined_the_micro_batches():
    report = verify(mlp(), [in_thirds(triplets(2)) for _ in range(3)], coupled)
    assert report.ok and report.conclusive and "joined micro-batches" in str(report)


@pytest.mark.parametrize("count", [7, 8])
def test_positives_and_then_hard_negatives_even_for_one_last_query(count):
    def collate(samples):
        queries, passages = torch.stack(samples).split([1, 4], 1)
        return queries[:, 0], torch.cat([passages[:, 0], passages[:, 1:].flatten(0, 1)])

    def forward(model, batch):
        return model(batch[0]), model(batch[1])

    def loss_fn(queries, passages):
        return F.cross_entropy(queries @ passages.T, torch.arange(len(queries)))

    assert_trains_alike(
        mlp(),
        lambda model, x: step(model, by_split(list(x), collate), loss_fn, forward=forward),
        lambda twin, x: loss_fn(*forward(twin, collate(list(x)))),
        data(2, count, 5, 4),
    )


def test_flat_tokens_beside_a_mask_that_is_not():
    """Hugging Face's router logits have this form."""

    def collate(samples):
        return pad_sequence(samples, batch_first=True)

    def forward(model, x):
        return model(x).flatten(0, 1), x.any(2)

    def loss_fn(tokens, mask):
        return coupled(tokens[mask.flatten()])

    assert_trains_alike(
        mlp(),
        lambda model, x: step(model, by_split(x, collate), loss_fn, forward=forward),
        lambda twin, x: loss_fn(*forward(twin, collate(x))),
        [[data(n, 4) for n in (2, 3, 1, 5, 4, 2, 1, 2)]],
    )
