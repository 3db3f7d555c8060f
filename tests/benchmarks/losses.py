"""The losses, forward and backward, against the dense ones of open_clip and lightly."""

import torch
from torch.nn.functional import cross_entropy, normalize

from gradcache import losses
from tests.benchmarks import peers
from tests.benchmarks.harness import DEVICE, compare, markdown, table

PEER, FLOOR = "Peer", "Four bare products"


def four_products(a, b, side=1024):
    """The floor at linear memory, with `torch.mm`: the logits twice, and the two gradients."""
    tile, for_a, for_b = a.new_empty(side, side), torch.zeros_like(a), torch.zeros_like(b)
    for rows, row_sums in zip(a.detach().split(side), for_a.split(side), strict=True):
        for columns, column_sums in zip(b.detach().split(side), for_b.split(side), strict=True):
            torch.mm(rows, columns.T, out=tile)
            torch.mm(rows, columns.T, out=tile)
            row_sums.addmm_(tile, columns)
            column_sums.addmm_(tile.T, rows)


def problem(name, rows, width):
    """Our loss of this name, and arguments that give it `rows` x `rows` logits."""
    count = rows // 2 if name == "NT-Xent" else rows
    a, b = (torch.randn(count, width, device=DEVICE, requires_grad=True) for _ in "ab")
    scale, bias = (torch.tensor(x, device=DEVICE, requires_grad=True) for x in (14.3, -10.0))
    return {
        "CLIP": (losses.CLIPLoss(), [a, b, scale]),
        "SigLIP": (losses.SigLIPLoss(), [a, b, scale, bias]),
        "NT-Xent": (losses.NTXentLoss(0.1), [a, b]),
    }[name]


def one_loss(name, rows, width, rounds):
    (ours, arguments), peer = problem(name, rows, width), peers.loss(name)
    a, b = arguments[:2]
    methods = {
        "gradcache": lambda: ours(*arguments).backward(),
        PEER: lambda: peer(*arguments).backward(),
    }
    if rows > 1024 and name == "CLIP":
        methods[FLOOR] = lambda: four_products(a, b)
    return compare(methods, [a, b], reference=[PEER], ungraded=[FLOOR], rounds=rounds)


def all_losses(rows, rounds):
    results = {
        f"{name}, {width}": one_loss(name, rows, width, rounds)
        for name in ("CLIP", "SigLIP", "NT-Xent")
        for width in (512, 128)
    }
    extras = [row.name for row in results["CLIP, 512"][2:]]
    header = ["Loss, width", "Time (ms)", "Peer", *extras]
    lines = []
    for title, (ours, peer, *others) in results.items():
        ratios = {row.name: row.ratio_cell() for row in others}
        times = [ours.time_cell(), peer.ratio_cell() or peer.time_cell()]
        rest = [ours.peak_cell(), peer.peak_cell(), ours.error_cell()]
        lines.append([title, *times, *(ratios.get(name, "") for name in extras), *rest])
    table = markdown([*header, "Peak (MiB)", "Peer's peak", "Gradient error"], lines)
    return "\n\n".join([table, *peers.replacements()])


def large(rounds):
    return all_losses(8192, rounds)


def small(rounds):
    return all_losses(128, rounds)


def maxsim(rounds, rows=128, width=128):
    """Queries of 32 tokens against documents of 90 to 180."""
    queries, documents = (torch.randn(rows, n, width, device=DEVICE) for n in (32, 180))
    lengths = torch.randint(90, 181, (rows, 1), device=DEVICE)
    masks = torch.ones(rows, 32, device=DEVICE) > 0, torch.arange(180, device=DEVICE) < lengths
    tokens = queries.requires_grad_(), documents.requires_grad_()
    ours, (name, scores) = losses.MaxSimLoss(), peers.maxsim()

    def theirs():
        found = scores(*(normalize(x, dim=2) for x in tokens), *masks)
        cross_entropy(found, torch.arange(rows, device=DEVICE)).backward()

    methods = {"gradcache": lambda: ours(*zip(tokens, masks, strict=True)).backward(), name: theirs}
    return table(compare(methods, tokens, reference=[name], rounds=rounds))


def margins(rounds, rows=8192, width=512):
    """The guide is as wide as the model. Each method computes another loss, so none is graded."""
    a, b = (torch.randn(rows, width, device=DEVICE, requires_grad=True) for _ in "ab")
    guide = tuple(torch.randn(2, rows, width, device=DEVICE))
    plain, with_margin = losses.InfoNCELoss(), losses.InfoNCELoss(absolute_margin=0.02)
    methods = {
        "`InfoNCELoss`": lambda: plain(a, b).backward(),
        "With a margin": lambda: with_margin(a, b).backward(),
        "With a guide": lambda: plain(a, b, guide=guide).backward(),
    }
    return table(compare(methods, [a, b], rounds=rounds))
