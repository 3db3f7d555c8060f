"""Losses that span ranks, against dense float64 references on the whole batch."""

# ruff: noqa: B023 (each closure is called in the iteration that makes it)

import copy
import itertools
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed as dist

from gradcache import GradCacheError, gather, losses
from tests.support.dense_losses import cosines, leaves, row_by_row, symmetric_entropy
from tests.support.rank_losses import ROWS, calls, close, compare, layouts, owns
from tests.support.retrieval_cases import Retrieval


def variants(kind, **options):
    """The fused route and the hooks' route, each in one tile and in several."""

    class Hooked(kind):
        def anchor_loss(self, scores, pairs):
            return super().anchor_loss(scores, pairs)

    for cls, tile_size in itertools.product((kind, Hooked), (None, 3)):
        yield cls(learnable=True, tile_size=tile_size, **options).double()


def same(keys):
    return keys[:, None] == keys


def id_choices():
    return torch.arange(ROWS), torch.randint(5, (ROWS,))


def check_clip(rank, world):
    eye = torch.eye(ROWS, dtype=torch.bool)
    for own, loss, ids in itertools.product(
        owns(rank, world), variants(losses.CLIPLoss), id_choices()
    ):
        compare(
            lambda a, b, ids: loss(a, b, ids=ids),
            lambda a, b, ids: symmetric_entropy(
                (cosines(a, b) * loss.log_scale.exp()).masked_fill(same(ids) & ~eye, -torch.inf)
            ),
            [*leaves((ROWS, 5), (ROWS, 5)), ids],
            own,
            [loss.log_scale],
        )


def check_logit_scale_and_frozen_sides(rank, world):
    frozen_sides = [(), (0,), (1,), (0, 1)]
    for own, loss, frozen, value in itertools.product(
        owns(rank, world)[1:3], variants(losses.CLIPLoss), frozen_sides, (5.0, 300.0)
    ):
        scale = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        inputs = [x.requires_grad_(i not in frozen) for i, x in enumerate(leaves(*[(ROWS, 5)] * 2))]
        compare(
            lambda a, b: loss(a, b, scale),
            lambda a, b: symmetric_entropy(cosines(a, b) * scale),
            inputs,
            own,
            [scale],
        )


def check_infonce_with_negatives(rank, world):
    for (own, extra), loss in itertools.product(
        zip(owns(rank, world), owns(rank, world)[::-1], strict=True), variants(losses.InfoNCELoss)
    ):
        compare(
            loss,
            lambda q, p, n: F.cross_entropy(
                cosines(q, torch.cat([p, n])) * loss.log_scale.exp(), torch.arange(ROWS)
            ),
            leaves(*[(ROWS, 5)] * 3),
            [own, own, extra],
            [loss.log_scale],
        )


def check_retrieval_options_and_accuracy(rank, world):
    for seed, own in zip(range(20), itertools.cycle(owns(rank, world))):
        case = Retrieval(seed, ROWS)
        case.inputs[-1].requires_grad_("weights" in case.uses)
        loss, accuracies = case.build(learnable=True, accuracy=True), []

        def call(*inputs):
            value, metrics = case.actual(loss, *inputs)
            accuracies.append(metrics["accuracy"].item())
            return value

        def reference(*inputs):
            value, accuracy = case.expected(loss.log_scale.exp(), *inputs)
            accuracies.append(accuracy)
            return value

        compare(call, reference, case.inputs, own, [loss.log_scale])
        close(*accuracies)


def check_a_pool_of_negatives_with_ids(rank, world):
    for own, extra in zip(owns(rank, world), owns(rank, world)[::-1], strict=True):
        loss, eye = losses.InfoNCELoss(0.5), torch.eye(ROWS, 2 * ROWS, dtype=torch.bool)
        compare(
            lambda q, p, n, ids, others: loss(q, p, n, ids=ids, negative_ids=others),
            lambda q, p, n, ids, others: row_by_row(
                2 * cosines(q, torch.cat([p, n])),
                eye,
                eye | (ids[:, None] != torch.cat([ids, others])),
            ),
            [*leaves(*[(ROWS, 5)] * 3), *torch.randint(4, (2, ROWS))],
            [own, own, extra, own, extra],
        )


def check_weights_margins_and_accuracy_of_the_family(rank, world):
    kinds = losses.NTXentLoss, losses.DCLLoss, losses.SigLIPLoss, losses.SupConLoss
    for kind, margin, own in itertools.product(kinds, (None, 0.1), owns(rank, world)[2:3]):
        a, b, weights = leaves((ROWS, 3), (ROWS, 3), (ROWS,))
        b = torch.randint(6, (ROWS,)) if kind is losses.SupConLoss else b
        loss, alone = (
            kind(accuracy=True, absolute_margin=margin, tile_size=5, distributed=spans)
            for spans in (True, False)
        )
        compare(
            lambda a, b, weights: loss(a, b, weights=weights)[0],
            lambda a, b, weights: alone(a, b, weights=weights)[0],
            [a, b, weights],
            own,
        )
        with torch.no_grad():
            close(loss(a[own], b[own]), alone(a, b))


def check_views(rank, world):
    for kind, count in itertools.product((losses.NTXentLoss, losses.DCLLoss), (2, 3)):
        for own, loss in itertools.product(owns(rank, world), variants(kind)):
            ids = torch.randint(7, (ROWS,))

            def reference(ids, *views):
                z = torch.cat(views)
                logits = cosines(z, z) * loss.log_scale.exp()
                positive = same(torch.arange(ROWS).repeat(count)).fill_diagonal_(False)
                negative = ~same(ids.repeat(count))
                valid = negative if kind is losses.DCLLoss else negative | positive
                return row_by_row(logits, positive, valid)

            inputs = [ids, *leaves(*[(ROWS, 5)] * count)]
            compare(lambda ids, *z: loss(*z, ids=ids), reference, inputs, own, [loss.log_scale])


def check_logits_that_lie_far_apart(rank, world):
    """One rank's long vectors make all ranks shift each row and column by its own maximum."""
    for own in owns(rank, world):
        inputs = leaves((ROWS, 5), (ROWS, 5))
        inputs[0].detach()[0] *= 20
        for kind in (losses.CLIPLoss, losses.NTXentLoss):
            alone = kind(2.0, normalize=False, distributed=False)
            compare(kind(2.0, normalize=False, tile_size=3), alone, inputs, own)


def check_siglip(rank, world):
    eye = torch.eye(ROWS, dtype=torch.bool)
    for own, loss, frozen in itertools.product(
        owns(rank, world), variants(losses.SigLIPLoss, bias=-2.0), (False, True)
    ):

        def reference(a, b, ids):
            logits = cosines(a, b) * loss.log_scale.exp() + loss.logit_bias
            return -F.logsigmoid(logits.where(eye, -logits))[eye | ~same(ids)].sum() / ROWS

        a, b = leaves((ROWS, 5), (ROWS, 5))
        inputs = [a, b.requires_grad_(not frozen), id_choices()[1]]
        compare(lambda a, b, ids: loss(a, b, ids=ids), reference, inputs, own, [*loss.parameters()])


def check_supcon(rank, world):
    # In the second, the first ranks' anchors have no positive.
    choices = torch.randint(4, (ROWS,)), torch.arange(ROWS).clamp(max=8)
    for own, loss, labels, views in itertools.product(
        owns(rank, world), variants(losses.SupConLoss), choices, (1, 2)
    ):

        def reference(z, labels):
            z = z.flatten(0, 1)
            others = ~torch.eye(len(z), dtype=torch.bool)
            positive = same(labels.repeat_interleave(views)) & others
            return row_by_row(cosines(z, z) * loss.log_scale.exp(), positive, others)

        compare(loss, reference, [*leaves((ROWS, views, 5)), labels], own, [loss.log_scale])


def check_labels_for_two_sets(rank, world):
    labels = torch.randint(5, (ROWS,)), torch.randint(1, 6, (7,))
    others = [layout[rank] for layout in layouts(world, 7)][::-1]
    for own, other in zip(owns(rank, world), others, strict=True):
        loss = losses.ContrastiveLoss(0.5, tile_size=2)

        def reference(a, b, ya, yb):
            logits, positive = 2 * cosines(a, b), ya[:, None] == yb
            valid = torch.ones_like(positive)
            there = row_by_row(logits, positive, valid)
            return (there + row_by_row(logits.T, positive.T, valid.T)) / 2

        compare(
            lambda a, b, *labels: loss(a, b, labels=labels, symmetric=True),
            reference,
            [*leaves((ROWS, 5), (7, 5)), *labels],
            [own, other] * 2,
        )


def check_no_positive_anywhere(rank, world):
    for loss in variants(losses.SupConLoss):
        (z,) = leaves((2, 5))
        value = loss(z, torch.arange(2) + 2 * rank)
        value.backward()
        assert value == 0
        assert not z.grad.any()


def check_tokens_of_different_lengths(rank, world):
    for layout in layouts(world):
        lengths = torch.cat([torch.full([s.stop - s.start], 2 + r) for r, s in enumerate(layout)])
        masks = [torch.arange(6) < n[:, None] for n in (lengths, 7 - lengths)]
        loss = losses.MaxSimLoss(tile_size=3)

        def call(q, d, q_mask, d_mask):
            n, m = 2 + rank, 5 - rank
            return loss((q[:, :n], q_mask[:, :n]), (d[:, :m], d_mask[:, :m]))

        def reference(q, d, q_mask, d_mask):
            dots = torch.einsum("isw,jtw->isjt", F.normalize(q, dim=2), F.normalize(d, dim=2))
            best = dots.masked_fill(~d_mask, -torch.inf).amax(3)
            return F.cross_entropy((best * q_mask[..., None]).sum(1), torch.arange(ROWS))

        compare(call, reference, [*leaves(*[(ROWS, 6, 4)] * 2), *masks], layout[rank])


def clip(a, b):
    return symmetric_entropy(2 * cosines(a, b))


def check_matryoshka(rank, world):
    loss = losses.MatryoshkaLoss(losses.CLIPLoss(0.5), [2, 5], [3.0, 1.0])
    assert loss._communicator().size == world
    for own in owns(rank, world):
        inputs = leaves((ROWS, 5), (ROWS, 5))
        compare(loss, lambda a, b: 3 * clip(a[:, :2], b[:, :2]) + clip(a, b), inputs, own)


def check_a_subclass_sees_the_order_of_one_process(rank, world):
    class Positional(losses.ContrastiveLoss):
        def __init__(self):
            super().__init__(learnable=True, tile_size=4)
            self.weights = torch.nn.Parameter(torch.randn(2 * ROWS, 2 * ROWS))

        def anchor_loss(self, scores, pairs):
            if not len(scores):
                return torch.zeros(0) + 0 * self.weights.sum()  # Cut off from the embeddings.
            return (scores * self.weights[pairs.index] / self.temperature).sin().sum(1)

    for own in owns(rank, world):
        loss = Positional().double()

        def reference(*views):
            z = torch.cat(views)
            return (cosines(z, z) * loss.weights * loss.log_scale.exp()).sin().sum(1).mean()

        compare(
            lambda *views: loss(torch.cat(views), views=2),
            reference,
            leaves((ROWS, 5), (ROWS, 5)),
            own,
            [loss.log_scale],
            [loss.weights],
        )


def check_a_side_that_is_frozen_on_one_rank(rank, world):
    own = owns(rank, world)[0]
    a, b = leaves((ROWS, 5), (ROWS, 5))
    (expected,) = torch.autograd.grad(clip(a, b), b)
    for loss in variants(losses.CLIPLoss):
        mine = b[own].detach().requires_grad_(rank > 0)
        loss(a[own].detach(), mine, 2.0).backward()
        if rank:
            close(mine.grad / world, expected[own])


def check_without_gradients(rank, world):
    own = owns(rank, world)[1]
    a, b = leaves((ROWS, 5), (ROWS, 5))
    for kind in (losses.CLIPLoss, losses.SigLIPLoss):
        for loss, alone in zip(variants(kind), variants(kind, distributed=False), strict=True):
            with torch.inference_mode():
                close(loss(a[own], b[own]), alone(a, b))


def check_vicreg_through_gather(rank, world):
    def vicreg(a, b):
        loss = 25 * F.mse_loss(a, b)
        for covariance in (a.T.cov(), b.T.cov()):
            variance = covariance.diagonal()
            loss = loss + 25 * (1 - (variance + 1e-4).sqrt()).relu().mean() / 2
            loss = loss + (covariance - variance.diag()).square().sum() / len(variance)
        return loss

    for own in owns(rank, world):
        inputs = leaves((ROWS, 5), (ROWS, 5))
        compare(lambda a, b: vicreg(gather(a), gather(b)), vicreg, inputs, own)


def check_gather_keeps_every_dtype(rank, world):
    dtypes = torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64
    for own, dtype, shape in itertools.product(owns(rank, world), dtypes, ((), (3, 2), (0,))):
        whole = torch.randint(3, (ROWS, *shape)).to(dtype)
        torch.testing.assert_close(gather(whole[own]), whole, rtol=0, atol=0)
    assert gather(torch.ones(0, 3)).shape == (0, 3)


def check_a_sub_group(rank, world):
    members = [0, world - 1]  # With three ranks, the second member's numbers differ.
    group = dist.new_group(members)
    inputs = leaves((ROWS, 5), (ROWS, 5))
    if rank not in members:
        with pytest.raises(GradCacheError, match="that this rank belongs to"):
            losses.CLIPLoss(distributed=group)
        return
    own = slice(0, 5) if rank == 0 else slice(5, ROWS)
    for loss in variants(losses.CLIPLoss, distributed=group):
        compare(lambda a, b: loss(a, b, 2.0), clip, inputs, own, group=group)
    alone = losses.NTXentLoss(distributed=False)
    compare(losses.NTXentLoss(distributed=group), alone, inputs, own, group=group)
    compare(lambda a, b: clip(gather(a, group), gather(b, group)), clip, inputs, own, group=group)


def check_one_rank_opts_out(rank, world):
    a, b = leaves((ROWS, 5), (ROWS, 5))
    if rank == 1:
        for loss in variants(losses.CLIPLoss, distributed=False):
            assert loss._communicator() is None
            close(*(torch.autograd.grad(x, [a, b]) for x in (loss(a, b, 2.0), clip(a, b))))
    copied = pickle.loads(pickle.dumps(copy.deepcopy(losses.CLIPLoss(0.5))))
    compare(copied, clip, [a, b], owns(rank, world)[0])


def check_errors_reach_all_ranks(rank, world):
    bad = rank == 1
    a, b = leaves((4, 5), (4, 5))

    class Failing(losses.CLIPLoss):
        def anchor_loss(self, scores, pairs):
            assert not bad, "in a hook"
            return super().anchor_loss(scores, pairs)

    class Late(losses.CLIPLoss):
        def forward(self, a, b):
            loss = super().forward(a, b)
            assert not bad, "after contrast"
            return loss

    class Drifting(losses.ContrastiveLoss):
        calls = 0

        def anchor_loss(self, scores, pairs):
            self.calls += bad
            return (scores * self.factor).sum(1) + self.calls

    def drifting(a, b):
        loss = Drifting(tile_size=2)
        loss.factor = torch.ones((), requires_grad=True)
        loss(a, b).backward()

    def in_the_ring(name):
        failing = mock.patch.object(torch.Tensor, name, side_effect=MemoryError("no room"))
        with failing if bad else nullcontext():
            losses.CLIPLoss()(a, b).backward()

    def unequal_modes():
        with torch.set_grad_enabled(not bad):
            losses.CLIPLoss()(a, b)

    loss = losses.CLIPLoss()
    cases = [
        ("Row i must match", lambda: loss(a, b[: 4 - bad])),
        ("two or more views", lambda: losses.NTXentLoss()(a, b[: 4 - bad])),
        ("goes up to", lambda: losses.MatryoshkaLoss(loss, [5])(a[:, bad:], b)),
        (r"rank 1 has anchors .*\[rows, 4\]", lambda: loss(a[:, bad:], b[:, bad:])),
        ("rank 1 has .* ids", lambda: loss(a, b, ids=torch.arange(4) if bad else None)),
        ("rank 1 has .* weights", lambda: loss(a, b, weights=a[:, 0] if bad else None)),
        ("rank 1 has .* guide", lambda: losses.InfoNCELoss()(a, b, guide=(a, b) if bad else None)),
        ("rank 1 has .*absolute=1", lambda: losses.CLIPLoss(absolute_margin=int(bad))(a, b)),
        ("out of step", lambda: losses.CLIPLoss(accuracy=bad)(a, b)),
        ("temperature ranges", lambda: loss(a, b, 1.0 + bad)),
        ("No rank has any rows", lambda: loss(a[:0], b[:0])),
        ("under no_grad", unequal_modes),
        ("out of step", lambda: gather(a) if bad else loss(a, b)),
        ("in a hook", lambda: Failing()(a, b)),
        ("after contrast", lambda: Late()(a, b)),
        ("recomputed", lambda: drifting(a, b)),
        ("recomputed", lambda: drifting(a.detach(), b.detach())),
        ("no room", lambda: in_the_ring("exp2_")),
        ("no room", lambda: in_the_ring("addmm_")),
        ("Second derivatives", lambda: torch.autograd.grad(loss(a, b), a, create_graph=True)),
        (r"rank 1 has .* shape \[4\]", lambda: gather(a[:, bad:])),
        ("rank 1 has torch.float32", lambda: gather(a.float() if bad else a)),
        ("0-d tensor", lambda: gather(a.sum() if bad else a)),
    ]
    for message, call in cases:
        with pytest.raises((GradCacheError, AssertionError, MemoryError), match=message):
            call()
        assert gather(torch.tensor([rank])).tolist() == list(range(world))  # Nothing is left over.


def check_each_rank_does_its_share_of_the_work(rank, world):
    def scores(call):
        with mock.patch.object(torch, "mm", wraps=torch.mm) as tile:
            call()
        return sum(len(a) * b.shape[1] for (a, b), _ in tile.call_args_list)

    alone = calls(8 * world, tile_size=4, distributed=False)
    for name, call in calls(8, tile_size=4).items():
        assert scores(call) * world == scores(alone[name]) > 0, name

    class Counting(losses.CLIPLoss):
        scores = 0

        def similarity(self, anchors, candidates):
            self.scores += len(anchors) * len(candidates)
            return super().similarity(anchors, candidates)

    loss = Counting()
    loss(*leaves((8, 5), (8, 5))).backward()
    assert loss.scores * world == 2 * (8 * world) ** 2
