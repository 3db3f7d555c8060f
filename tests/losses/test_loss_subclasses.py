import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradcache import GradCacheError
from gradcache.losses import CLIPLoss, ContrastiveLoss, masked_logsumexp, masked_mean
from tests.support.dense_losses import assert_same, cosines, leaves, row_by_row, symmetric_entropy


@pytest.mark.parametrize("seed", range(40))
def test_random_pair_structures(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    within, symmetric = rng.random() < 0.5, rng.random() < 0.5
    n, m, extra = rng.randint(2, 9), rng.randint(2, 9), rng.randint(0, 3)
    a, b, negatives = leaves((n, 4), (m, 4), (extra, 4))
    labels, ids = ((torch.randint(5, (n,)), torch.randint(5, (m,))) for _ in range(2))
    labels[0][:2] = labels[1][0]
    if within:
        b, labels, ids = a, (labels[0],) * 2, (ids[0],) * 2
    positive = labels[0][:, None] == labels[1]
    if within:
        positive.fill_diagonal_(False)
    valid = positive | ((labels[0][:, None] != labels[1]) & (ids[0][:, None] != ids[1]))
    expected = row_by_row(
        cosines(a, torch.cat([b, negatives])) / 0.2,
        F.pad(positive, (0, extra)),
        F.pad(valid, (0, extra), value=True),
    )
    if symmetric:
        expected = (expected + row_by_row(cosines(b, a) / 0.2, positive.T, valid.T)) / 2
    actual = ContrastiveLoss(0.2, tile_size=rng.randint(1, 9))(
        a, None if within else b, negatives=negatives, labels=labels, ids=ids, symmetric=symmetric
    )
    assert_same(actual, expected, [a, b, negatives])


def test_no_positives_give_zero_loss_and_zero_gradients():
    (a,) = leaves((4, 3))
    loss = ContrastiveLoss(learnable=True)
    expected = 0 * (a.sum() + loss.log_scale.sum())
    assert_same(loss(a, labels=torch.arange(4)), expected, [a, loss.log_scale])


@pytest.mark.parametrize("tile_size", [2, None])
def test_owned_and_captured_parameters(tile_size):
    a, b, weights = leaves((7, 5), (7, 3), (7,))
    derived = weights.exp()

    class Bilinear(CLIPLoss):
        def similarity(self, anchors, candidates):
            return self.project(anchors) @ candidates.T

        def anchor_loss(self, scores, pairs):
            return super().anchor_loss(scores, pairs) * derived[pairs.index]

    loss = Bilinear(0.3, tile_size=tile_size)
    loss.project = torch.nn.Linear(5, 3).double()
    logits = loss.project(F.normalize(a)) @ F.normalize(b).T / 0.3
    rows = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal() / 2
    assert_same(loss(a, b), (rows * derived).mean(), [a, b, weights, *loss.parameters()])


def test_tokens_with_masks():
    def max_sim(q, q_mask, d, d_mask):
        scores = torch.einsum("qie,dje->qdij", q, d).masked_fill(d_mask[:, None] == 0, -2)
        return (scores.amax(3) * q_mask[:, None]).sum(2)

    class MaxSim(CLIPLoss):
        def similarity(self, anchors, candidates):
            return max_sim(*anchors, *candidates)

    q, d = leaves((5, 3, 4), (5, 6, 4))
    q_mask, d_mask = (torch.rand(5, 3) < 0.7).double(), torch.rand(5, 6) < 0.7
    scores = max_sim(F.normalize(q, dim=2), q_mask, F.normalize(d, dim=2), d_mask)
    actual = MaxSim(0.3, tile_size=2)((q, q_mask), (d, d_mask))
    assert_same(actual, symmetric_entropy(scores / 0.3), [q, d])


def test_random_draws_are_replayed():
    class Noisy(ContrastiveLoss):
        def anchor_loss(self, scores, pairs):
            noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
            return (F.dropout(scores) * noise).square().sum(1)

    def run(compute):
        for seed in (torch.manual_seed, random.seed, np.random.seed, loss.generator.manual_seed):
            seed(1)
        value = compute()
        grads = torch.autograd.grad(value, [a, b])
        return value, grads, loss.anchor_loss(torch.ones(4, 9), None)

    a, b = leaves((7, 5), (7, 5))
    loss = Noisy(tile_size=3)
    loss.generator = torch.Generator()
    expected = run(lambda: sum(loss.anchor_loss(s, None).sum() for s in cosines(a, b).split(3)) / 7)
    torch.testing.assert_close(run(lambda: loss(a, b)), expected, rtol=1e-10, atol=1e-10)


class Counting(ContrastiveLoss):
    calls = 0

    def anchor_loss(self, scores, pairs):
        self.calls += 1
        return scores.square().sum(1) * self.calls


def test_one_tile_is_not_recomputed():
    loss = Counting(tile_size=7)
    loss(*leaves((7, 5), (7, 5))).backward()
    assert loss.calls == 1


def test_hidden_state_is_refused():
    with pytest.raises(GradCacheError, match="recomputed"):
        Counting(tile_size=3)(*leaves((7, 5), (7, 5))).backward()


@pytest.mark.parametrize("hook", ["similarity", "anchor_loss"])
@pytest.mark.parametrize("result", [torch.tensor(1.0), torch.ones(4, 1), None])
def test_a_hook_of_the_wrong_shape(hook, result):
    wrong = type("Wrong", (ContrastiveLoss,), {hook: lambda *_: result})
    with pytest.raises(GradCacheError, match=f"Wrong.{hook} must return"):
        wrong()(*leaves((4, 3), (4, 3)))


@pytest.mark.parametrize(
    ("masked", "plain"), [(masked_mean, torch.mean), (masked_logsumexp, lambda x: x.logsumexp(0))]
)
def test_masked_reductions_with_an_empty_row(masked, plain):
    values, scale = leaves((2, 3), ())
    mask = torch.tensor([[True, False, True], [False, False, False]])
    expected = plain(values[0, ::2] / scale)
    assert_same(masked(values / scale, mask).sum(), expected, [values, scale])
