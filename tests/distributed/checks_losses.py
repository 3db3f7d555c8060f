"""Losses that span ranks, against dense float64 references on the whole batch."""

import itertools

import torch
import torch.nn.functional as F
from torch import distributed as dist

from gradcache import losses
from tests.losses.dense import cosines, leaves, row_by_row, symmetric_entropy

ROWS = 12


def layouts(world, rows=ROWS):
    """Each rank's slice: even, uneven, with an empty first rank, and with one rank holding all."""
    even = [rows * rank // world for rank in range(1, world)]
    for cuts in (even, [1, 8, 10][: world - 1], [0, 5, 6][: world - 1], [rows] * (world - 1)):
        yield [slice(*pair) for pair in itertools.pairwise([0, *cuts, rows])]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def compare(call, reference, inputs, own, scalars=(), parameters=(), group=None):
    """`own` is this rank's slice of all `inputs`, or a list with a slice for each."""
    size = dist.get_world_size(group)
    slices = own if isinstance(own, list) else [own] * len(inputs)
    local = [
        x[rows].detach().requires_grad_(x.requires_grad)
        for x, rows in zip(inputs, slices, strict=True)
    ]
    actual, expected = call(*local), reference(*inputs)
    close(actual, expected)
    trained = [i for i, x in enumerate(inputs) if x.requires_grad]
    ours = torch.autograd.grad(actual, [*(local[i] for i in trained), *scalars, *parameters])
    theirs = torch.autograd.grad(expected, [*(inputs[i] for i in trained), *scalars, *parameters])
    for position, (mine, whole) in enumerate(zip(ours, theirs, strict=True)):
        if position < len(trained):
            close(mine / size, whole[slices[trained[position]]])
        elif position < len(trained) + len(scalars):
            close(mine, whole)
        else:
            dist.all_reduce(mine, group=group)
            close(mine / size, whole)


def variants(kind, **options):
    """The fused route and the hooks' route, each in one tile and in several."""

    class Hooked(kind):
        def anchor_loss(self, scores, pairs):
            return super().anchor_loss(scores, pairs)

    for cls, tile_size in itertools.product((kind, Hooked), (None, 3)):
        yield cls(learnable=True, tile_size=tile_size, **options).double()


def same(keys):
    return keys[:, None] == keys


def owns(rank, world):
    return [layout[rank] for layout in layouts(world)]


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
