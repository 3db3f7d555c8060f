"""Negative columns, their ids, further directions, masks for false negatives, and weights."""

import gc
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

import gradcache
from gradcache import GradCacheError, losses
from gradcache.losses import InfoNCELoss, MaxSimLoss
from tests.support.dense_losses import assert_same, cosines, leaves, row_by_row
from tests.support.loss_cases import NAMES, ROUTES, Case, build, is_fused, max_sim
from tests.support.measure import peak_bytes
from tests.support.retrieval_cases import FURTHER, Retrieval


@pytest.mark.parametrize("seed", range(90))
def test_random_combinations(seed):
    case = Retrieval(seed)
    loss = case.build(learnable=True, accuracy=True)
    actual, metrics = case.actual(loss, *case.inputs)
    expected, accuracy = case.expected(loss.log_scale.exp(), *case.inputs)
    weights = case.inputs[-1:] if "weights" in case.uses else []
    assert_same(actual, expected, [*case.inputs[: case.columns], *weights, loss.log_scale])
    assert metrics["accuracy"].item() == pytest.approx(accuracy, abs=1e-12)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", NAMES)
def test_a_weight_multiplies_its_sample_s_loss(name, route):
    case, (weights,) = Case(name, 7, ids=torch.randint(5, (7,))), leaves((7,))
    actual = case.actual(build(name, route), weights=weights)

    # The released way to weight: in a hook, whose rows count through the views.
    loss = build(name)
    inner = getattr(loss, "loss", loss)
    plain = inner.anchor_loss
    inner.anchor_loss = lambda scores, pairs: plain(scores, pairs) * weights[pairs.index % 7]
    assert_same(actual, case.actual(loss), [*case.inputs, weights])


@pytest.mark.parametrize("tile_size", [3, None])
def test_a_margin_is_measured_from_the_best_of_several_positives(tile_size):
    (z,), labels = leaves((9, 3)), torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 3])
    scores, same = cosines(z, z), labels[:, None] == labels
    positive = same & ~torch.eye(9, dtype=torch.bool)
    best = scores.masked_fill(~positive, -2).amax(1, keepdim=True)
    expected = row_by_row(scores / 0.1, positive, positive | (~same & (scores <= best - 0.2)))
    loss = losses.SupConLoss(absolute_margin=0.2, tile_size=tile_size)
    assert_same(loss(z, labels), expected, [z])


@pytest.mark.parametrize("has_guide", [False, True])
@pytest.mark.parametrize("margin", [0.0, 2.0, 1000.0])
def test_a_fused_margin_with_ties_ids_and_rows_without_negatives(margin, has_guide):
    """Whole numbers have exact products, so many scores lie on the limit. Those are kept."""
    columns, guide = leaves(*[(9, 3)] * 3), torch.randint(2, (3, 9, 1)).double() * 2 - 1
    for x in columns:
        x.detach().round_()
    ids, (weights,) = torch.randint(4, (2, 9)), leaves((9,))
    scores, positive = columns[0] @ torch.cat(columns[1:]).T, torch.eye(9, 18).bool()
    judged = guide[0] @ guide[1:].flatten(0, 1).T if has_guide else scores
    limit = judged.diagonal()[:, None] - margin
    assert margin == 1000 or (judged == limit)[~positive].any()
    valid = positive | ((judged <= limit) & (ids[0, :, None] != ids.flatten()))
    rows = F.cross_entropy((scores / 2).where(valid, -torch.inf), torch.arange(9), reduction="none")

    loss = InfoNCELoss(2.0, absolute_margin=margin, normalize=False, tile_size=4)
    keywords = {"guide": [*guide] if has_guide else None, "weights": weights}
    actual = loss(*columns, ids=ids[0], negative_ids=ids[1], **keywords)
    assert_same(actual, (rows * weights).mean(), [*columns, weights])
    assert is_fused(lambda: loss(*columns, **keywords).backward())


def test_maxsim_with_columns_of_different_lengths_their_ids_and_a_guide():
    tokens = leaves((6, 3, 4), (6, 4, 4), (6, 2, 4), (6, 5, 4))
    sides = [(x, torch.rand(x.shape[:2]) < 0.7) for x in tokens]
    guide, ids = torch.randn(4, 6, 3, dtype=torch.float64), torch.randint(8, (3, 6))
    query, *documents = [(F.normalize(x, dim=2), mask) for x, mask in sides]
    scores = torch.cat([max_sim(*query, *side) for side in documents], 1)
    guided, positive = cosines(guide[0], guide[1:].flatten(0, 1)), torch.eye(6, 18).bool()
    negative = (guided <= guided.diagonal()[:, None]) & (ids[0, :, None] != ids.flatten())
    actual = MaxSimLoss(tile_size=4)(*sides, ids=ids[0], negative_ids=[*ids[1:]], guide=[*guide])
    assert_same(actual, row_by_row(scores, positive, positive | negative), tokens)


def test_a_subclass_keeps_its_own_margin_and_accuracy():
    loss, (a, b) = InfoNCELoss(), leaves((5, 3), (5, 3))
    loss.margin, loss.accuracy, loss.symmetric = 0.5, 0.9, True
    assert_same(loss(a, b), F.cross_entropy(cosines(a, b) / 0.05, torch.arange(5)), [a, b])


def test_a_loss_that_was_pickled_without_these_options_loads():
    loss, (a, b) = InfoNCELoss(), leaves((5, 3), (5, 3))
    for name in ("_margins", "_reports_accuracy", "_further_terms", "_symmetric"):
        delattr(loss, name)
    released = pickle.dumps(loss, protocol=2).replace(b"._infonce", b"._family")
    assert pickle.loads(released)(a, b) == InfoNCELoss()(a, b)


def test_a_pickle_names_the_modules_that_the_last_release_had():
    stored = pickle.dumps([build(name, absolute_margin=0.1) for name in NAMES], protocol=2)
    modules = set(re.findall(rb"gradcache\.losses\.(\w+)", stored))
    assert modules == set(b"_false_negatives _family _infonce _matryoshka _maxsim _siglip".split())


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_matryoshka_through_step_leaves_a_guide_of_the_same_width_whole(seed):
    case, encoder = Retrieval(seed), torch.nn.Linear(4, 6).double()
    case.uses |= {"guide", "ids", "weights"}
    data, n = [x.detach() for x in case.inputs], case.columns
    loss = losses.MatryoshkaLoss(case.build(accuracy=True), [6, 2], [1.0, 0.5])
    actual, metrics = gradcache.step(
        encoder,
        gradcache.split(tuple(data), 3),
        lambda *outputs: case.actual(loss, *outputs),
        forward=lambda encoder, batch: (*map(encoder, batch[:n]), *batch[n:]),
        has_aux=True,
    )
    (wide, accuracy), (narrow, _) = (
        case.expected(1 / 0.3, *(encoder(x)[..., :dim] for x in data[:n]), *data[n:])
        for dim in (6, 2)
    )
    expected, parameters = wide + narrow / 2, list(encoder.parameters())
    torch.testing.assert_close(
        [actual, *(p.grad for p in parameters), metrics["accuracy"].item()],
        [expected, *torch.autograd.grad(expected, parameters), accuracy],
        rtol=1e-10,
        atol=1e-10,
    )


@pytest.mark.parametrize(
    ("options", "has_guide"),
    [
        ({"symmetric": True}, False),
        ({"symmetric": True, "relative_margin": 0.05}, False),
        ({"directions": ["query_to_doc", *FURTHER]}, True),
    ],
)
def test_twice_the_rows_take_at_most_twice_the_memory(options, has_guide):
    def peak(rows):
        columns, ids = leaves(*[(rows, 8)] * 4, dtype=torch.float32), torch.arange(rows)
        keywords = {"ids": ids, "negative_ids": (ids + 1, ids + 2), "weights": torch.rand(rows)}
        keywords["guide"] = [x.detach() for x in columns] if has_guide else None
        loss = InfoNCELoss(accuracy=True, tile_size=128, **options)
        gc.collect()  # tensors freed during the measurement would lower it
        return peak_bytes(lambda: loss(*columns, **keywords)[0].backward())

    assert peak(512) <= 2.1 * peak(256)


X, K = torch.ones(4, 3), torch.arange(4)
TOKENS = torch.ones(4, 2, 3), torch.ones(4, 2)
DOCS = ("query_to_doc", "doc_to_doc")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: InfoNCELoss()(X, X, X, X[:3]), r"4 queries, but the negatives have \[4, 3\]"),
        (lambda: InfoNCELoss()(X, X, X, X[:, :2]), "all of one width"),
        (lambda: InfoNCELoss()(X, X, X, K), "by keyword"),
        (lambda: InfoNCELoss()(X, X, K), "by keyword"),
        (lambda: InfoNCELoss()(X, X, [X, X]), r"\*negatives"),
        (lambda: InfoNCELoss()(X, X, X, ids=torch.arange(8)), "as `negative_ids=`"),
        (lambda: InfoNCELoss()(X, X, X, ids=(K, torch.arange(8))), "as `negative_ids=`"),
        (lambda: InfoNCELoss()(X, X, X, ids=(K, K, K)), "as `negative_ids=`"),
        (lambda: InfoNCELoss()(X, X, X, negative_ids=K), "needs both"),
        (lambda: InfoNCELoss()(X, X, ids=K, negative_ids=K), "needs both"),
        (lambda: InfoNCELoss()(X, X, X, X, ids=K, negative_ids=K), r"shapes \[\[4\], \[4\]\]"),
        (lambda: InfoNCELoss()(X, X, X, ids=K, negative_ids=K.float()), "must be integers"),
        (lambda: InfoNCELoss()(X, X, X, X, ids=K, negative_ids=(K, K.float())), "must be integers"),
        (lambda: InfoNCELoss()(X, X, weights=X), r"`weights` .* shape \[4\]"),
        (lambda: InfoNCELoss()(X, X, weights=[1, 1, 1, 1]), "type list"),
        (lambda: InfoNCELoss()(X, X, guide=X), "2 column.*has 1"),
        (lambda: InfoNCELoss()(X, X, X, guide=(X, X)), "3 column.*has 2"),
        (lambda: InfoNCELoss()(X, X, guide=(X, X[:3])), r"\[4, 4\] rows"),
        (lambda: InfoNCELoss()(X, X, guide=(X, X[:, :2])), "one width"),
        (lambda: InfoNCELoss()(X, X, X, guide=(X, X, X[:3])), "for the negatives"),
        (lambda: InfoNCELoss(absolute_margin="0.1"), "`absolute_margin` must be a finite"),
        (lambda: InfoNCELoss(relative_margin=True), "`relative_margin` must be a finite"),
        (lambda: InfoNCELoss(directions="query_to_doc"), "must be a tuple"),
        (lambda: InfoNCELoss(directions=["doc_to_doc"]), "must be a tuple"),
        (lambda: InfoNCELoss(directions=["query_to_doc", "doc"]), "must be a tuple"),
        (lambda: InfoNCELoss(directions=DOCS, symmetric=True), "doc_to_query"),
        (lambda: InfoNCELoss(directions=DOCS)(X, X, X.repeat(2, 1)), "whose they are"),
        (lambda: InfoNCELoss(directions=DOCS).contrast(X, X, negatives=X[:3]), "equally many"),
        (lambda: InfoNCELoss(directions=DOCS).contrast(X, labels=K), "`directions` needs"),
        (lambda: losses.CLIPLoss().contrast(X, X, labels=K, weights=K, symmetric=True), "for each"),
        (lambda: losses.CLIPLoss()(X, X, X), r"InfoNCELoss\(symmetric=True\)"),
        (lambda: losses.CLIPLoss()(X, X, X, X), r"InfoNCELoss\(symmetric=True\)"),
        (lambda: MaxSimLoss()(*[TOKENS] * 3, [x[:3] for x in TOKENS]), "4 queries"),
        (lambda: MaxSimLoss()(*[TOKENS] * 3, [x[..., :2] for x in TOKENS]), "widths 3 and 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(GradCacheError, match=message):
        call()
