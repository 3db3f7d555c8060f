"""Every built-in loss beside its dense formula, which is written without the library."""

from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.nn.functional as F

from gradcache import losses

KINDS = {
    "clip": losses.CLIPLoss,
    "siglip": losses.SigLIPLoss,
    "infonce": losses.InfoNCELoss,
    "infonce-negatives": losses.InfoNCELoss,
    "ntxent": losses.NTXentLoss,
    "ntxent-3": losses.NTXentLoss,
    "dcl": losses.DCLLoss,
    "dcl-3": losses.DCLLoss,
    "supcon": losses.SupConLoss,
    "supcon-2": losses.SupConLoss,
    "maxsim": losses.MaxSimLoss,
    "maxsim-negatives": losses.MaxSimLoss,
    "matryoshka": losses.CLIPLoss,
}
NAMES = list(KINDS)
VECTORS = [name for name in NAMES if not name.startswith("maxsim")]
ROUTES = ["dense", "fused", "chunks"]


def with_own_hook(kind):
    """The same mathematics, but as a user's subclass."""

    class Subclass(kind):
        def anchor_loss(self, scores, pairs):
            return super().anchor_loss(scores, pairs)

    return Subclass


def is_fused(call):
    """Whether `call` does without the hooks, which could not work without `Pairs.positive`."""
    with mock.patch.object(losses.Pairs, "positive", new_callable=mock.PropertyMock) as positive:
        call()
    return not positive.called


def build(name, route="dense", *, tile_size=None, **options):
    kind = with_own_hook(KINDS[name]) if route == "chunks" else KINDS[name]
    loss = kind(tile_size=tile_size or (None if route == "dense" else 3), **options)
    return losses.MatryoshkaLoss(loss, [2, 4], [0.5, 2.0]) if name == "matryoshka" else loss


def entropy(logits, positive, negative, decoupled=False):
    summed = negative if decoupled else positive | negative
    kept = positive.any(1)
    logits, positive, summed = logits[kept], positive[kept], summed[kept]
    some = summed.any(1)
    total = logits[some].masked_fill(~summed[some], -torch.inf).logsumexp(1).sum()
    return (total - ((logits * positive).sum(1) / positive.sum(1)).sum()) / max(1, len(logits))


@dataclass
class Case:
    name: str
    rows: int
    width: int = 5
    dtype: torch.dtype = torch.float64
    ids: torch.Tensor | None = None
    normalize: bool = True
    inputs: list = field(init=False)

    def __post_init__(self):
        n, d = self.rows, self.width
        shapes = {
            "infonce-negatives": [(n, d), (n, d), (n, 2, d)],
            "ntxent-3": [(n, d)] * 3,
            "dcl-3": [(n, d)] * 3,
            "supcon": [(n, d)],
            "supcon-2": [(n, 2, d)],
            "maxsim": [(n, 3, d), (n, 4, d)],
            "maxsim-negatives": [(n, 3, d), (n, 4, d), (2, 2, d)],
        }.get(self.name, [(n, d)] * 2)
        self.inputs = [torch.randn(shape).to(self.dtype).requires_grad_() for shape in shapes]
        self.masks = [torch.rand(shape[:2]) < 0.6 for shape in shapes]
        self.labels = torch.randint(max(1, n // 3), (n,))
        self.labels[-1] = -7  # A class of one.

    def arguments(self, inputs):
        if self.name.startswith("maxsim"):
            return list(zip(inputs, self.masks, strict=True))
        return [*inputs, self.labels] if self.name.startswith("supcon") else inputs

    def actual(self, loss, **keywords):
        return loss(*self.arguments(self.inputs), ids=self.ids, **keywords)

    def expected(self, scale, bias=0.0, dtype=torch.float64):
        inputs = [x.to(dtype) for x in self.inputs]
        if self.name != "matryoshka":
            return self._formula(inputs, scale, bias)
        narrow, wide = (self._formula([x[:, :d] for x in inputs], scale, bias) for d in (2, 4))
        return 0.5 * narrow + 2 * wide

    def _formula(self, inputs, scale, bias):
        family, n = self.name.split("-")[0], self.rows
        xs = [F.normalize(x, dim=-1) if self.normalize else x for x in inputs]
        ids = torch.arange(n) if self.ids is None else self.ids
        if family in ("ntxent", "dcl", "supcon"):
            z = torch.cat(xs[0].unbind(1) if self.name == "supcon-2" else xs)
            sample = torch.arange(len(z)) % n
            keys = self.labels[sample] if family == "supcon" else sample
            same = keys[:, None] == keys
            negative = ~same & (ids[sample, None] != ids[sample])
            return entropy(z @ z.T * scale, same.fill_diagonal_(False), negative, family == "dcl")

        if family == "maxsim":
            sides = list(zip(xs, self.masks, strict=True))
            logits = torch.cat([max_sim(*sides[0], *side) for side in sides[1:]], 1) * scale
        else:
            logits = xs[0] @ torch.cat([x.flatten(0, -2) for x in xs[1:]]).T * scale
        positive = torch.eye(*logits.shape, dtype=torch.bool)
        negative = F.pad(ids[:, None] != ids, (0, logits.shape[1] - n), value=True)
        if family == "siglip":
            logits = logits + bias
            terms = F.logsigmoid(logits[positive]).sum() + F.logsigmoid(-logits[negative]).sum()
            return -terms / n
        if family in ("clip", "matryoshka"):
            return (entropy(logits, positive, negative) + entropy(logits.T, positive, negative)) / 2
        return entropy(logits, positive, negative)


def max_sim(queries, query_mask, documents, document_mask):
    dots = torch.einsum("qie,dje->qdij", queries, documents)
    best = dots.masked_fill(~document_mask[:, None], -torch.inf).max(3).values
    return best.masked_fill(best.isneginf() | ~query_mask[:, None], 0).sum(2)
