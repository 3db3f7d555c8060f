"""The losses, forward and backward, against the dense ones of open_clip and lightly."""

import torch
from lightly.loss import NTXentLoss as LightlyNTXent
from open_clip.loss import ClipLoss, SigLipLoss
from torch.nn.functional import normalize

from gradcache import losses
from tests.benchmarks.harness import DEVICE, compare


def four_products(a, b, side=1024):
    """The floor at linear memory, with `torch.mm`: the logits twice, and the two gradients."""
    tile, for_a, for_b = a.new_empty(side, side), torch.zeros_like(a), torch.zeros_like(b)
    for rows, row_sums in zip(a.detach().split(side), for_a.split(side), strict=True):
        for columns, column_sums in zip(b.detach().split(side), for_b.split(side), strict=True):
            torch.mm(rows, columns.T, out=tile)
            torch.mm(rows, columns.T, out=tile)
            row_sums.addmm_(tile, columns)
            column_sums.addmm_(tile.T, rows)


def without_onednn(method):
    def run():
        enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            method()
        finally:
            torch.backends.mkldnn.enabled = enabled

    return run


def one_loss(name, rows, width):
    a, b = (
        torch.randn(
            rows // (2 if name == "NT-Xent" else 1), width, device=DEVICE, requires_grad=True
        )
        for _ in "ab"
    )
    scale, bias = (torch.tensor(x, device=DEVICE, requires_grad=True) for x in (14.3, -10.0))
    ours, peer_name, peer, extra = {
        "CLIP": (losses.CLIPLoss(), "open_clip", ClipLoss(), [scale]),
        "SigLIP": (losses.SigLIPLoss(), "open_clip", SigLipLoss(), [scale, bias]),
        "NT-Xent": (losses.NTXentLoss(0.1), "lightly", LightlyNTXent(0.1), []),
    }[name]
    unit = normalize if peer_name == "open_clip" else lambda x: x  # lightly normalises itself.
    methods = {
        "gradcache": lambda: ours(a, b, *extra).backward(),
        peer_name: lambda: peer(unit(a), unit(b), *extra).backward(),
    }
    if rows > 1024 and DEVICE.type == "cpu":
        methods["gradcache without oneDNN"] = without_onednn(methods["gradcache"])
    if rows > 1024 and name == "CLIP":
        methods["Four bare products"] = lambda: four_products(a, b)
    title = f"{name}, {rows} x {rows} logits, width {width}"
    rounds = 3 if rows > 1024 else 301
    return compare(title, methods, [a, b], baseline="gradcache", reference=peer_name, rounds=rounds)


def large():
    return [
        one_loss(name, 8192, width)
        for name in ("CLIP", "SigLIP", "NT-Xent")
        for width in (512, 128)
    ]


def small():
    return [
        one_loss(name, 128, width) for name in ("CLIP", "SigLIP", "NT-Xent") for width in (512, 128)
    ]
