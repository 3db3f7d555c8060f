"""What the models of random programs return, and a loss for each that notices any misplacement.

An output is made from the model `m` and what it has computed, `c`: the input's fields, `c.rows`
(one vector for each sample), `c.z` (the trunk's result) and, for text, `c.tokens` and `c.real`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F


def score(*values):
    """A number that depends on every entry, on its place, and on the shape."""
    total = 0
    for value in values:
        value = torch.as_tensor(value).double()
        places = torch.arange(value.numel(), dtype=torch.float64).view(value.shape)
        total = total + (value + places * 0.7 + sum(value.shape[:1])).sin().sum()
    return total


def masked(values, real):
    """It ignores the side of the padding, which a loader need not show in any micro-batch."""
    return score(values[real > 0], real.sum(1), torch.tensor(real.shape))


def by_label(values, labels):
    """This loss does not depend on the order of the rows, nor on those with the label -100."""
    return ((values + labels[..., None]).sin().sum(-1) * (labels != -100)).sum()


def token_losses(c):
    return (c.tokens.sum(-1) - c.tags).sin() * c.real


def stacked_unequally(m, c):
    crops = torch.stack([c.rows.sin(), c.rows.cos()], 1).flatten(0, 1)
    return m.trunk(torch.cat([c.rows, crops])), torch.cat([c.y, c.y.repeat_interleave(2)])


class Output(NamedTuple):
    make: Callable
    loss: Callable = score
    is_right: bool = True
    has_whole_rows: bool = True  # Whether each sample has equally many rows, as packing needs.


OF_ANY_INPUT = {
    "rows": Output(lambda m, c: (c.z,)),
    "numbers": Output(lambda m, c: (c.z.sum(1),)),
    "labels": Output(lambda m, c: (c.y,)),
    "flags": Output(lambda m, c: (c.y > 0,)),
    "equal weights": Output(lambda m, c: (torch.ones(len(c.z), dtype=torch.float64),)),
    "detached": Output(lambda m, c: (c.z.detach(),)),
    "zero head": Output(lambda m, c: (m.zero(c.z),)),
    "flat zero head": Output(lambda m, c: (m.zero(c.z).flatten(),)),
    "flat": Output(lambda m, c: (c.z.flatten(),)),
    "repeated": Output(lambda m, c: (c.z.repeat_interleave(2, 0), c.y.repeat_interleave(2))),
    "two views": Output(lambda m, c: (m.trunk(torch.cat([c.rows, c.rows.sin()])),)),
    "views with labels": Output(lambda m, c: (torch.cat([c.z, c.z.sin(), -c.z]), c.y.repeat(3))),
    "only labels stacked": Output(lambda m, c: (c.z, c.y.repeat(2))),
    "unequal views": Output(stacked_unequally),
    "views of a zero head": Output(lambda m, c: (m.zero(torch.cat([c.z, c.z.sin()])),)),
    "transposed": Output(lambda m, c: (c.z.T,)),
    "layers first": Output(lambda m, c: (torch.stack([c.z, c.z.sin()]),)),
    "one layer first": Output(lambda m, c: (c.z[None],)),
    "samples last": Output(lambda m, c: (torch.stack([c.z.T, c.z.T.sin()]),)),
    "views on dimension 1": Output(lambda m, c: (torch.cat([c.z, c.z.sin()]).T,)),
    "last state": Output(lambda m, c: (m.cell(c.z[:, :1, None])[1],)),
    "scale": Output(lambda m, c: (m.scale.exp(),)),
    "scale in a vector": Output(lambda m, c: (m.scale.exp()[None],)),
    "prototypes": Output(lambda m, c: (m.prototypes,)),
    "projected prototypes": Output(lambda m, c: (m.head(m.prototypes),)),
    "zero prototypes": Output(lambda m, c: (m.zero(m.prototypes),)),
    "frozen prototypes": Output(lambda m, c: (F.normalize(m.prototypes.detach()),)),
    "range of classes": Output(lambda m, c: (torch.arange(len(m.prototypes)),)),
    "python constant": Output(lambda m, c: (0.5,)),
    "sum": Output(lambda m, c: (c.z.sin().sum(),)),
    "sum of rows": Output(lambda m, c: (c.z.sum(0),)),
    "sum of a zero head": Output(lambda m, c: (m.zero(c.z).sum(0),)),
    "second moments": Output(lambda m, c: (c.z.T @ c.z,)),
    "count": Output(lambda m, c: (torch.tensor(len(c.z)),)),
    "count of a class": Output(lambda m, c: ((c.y == 0).sum(),)),
    "histogram": Output(lambda m, c: (F.one_hot(c.y, 3).sum(0),)),
    "best class": Output(lambda m, c: (c.rows.argmax(1),)),
    "chosen rows": Output(lambda m, c: (c.z[c.y > 0],), has_whole_rows=False),
    "two zero heads": Output(lambda m, c: (m.zero(m.zero(c.z)),)),
    "label for each crop": Output(lambda m, c: (torch.cat([c.y, c.y.repeat_interleave(3)]),)),
    "scale for each row": Output(lambda m, c: (m.scale.expand(len(c.z)),)),
    "sum of negatives": Output(lambda m, c: (c.z[c.y == 0].sum(),)),
    "mask of infinities": Output(
        lambda m, c: (torch.where(c.y > 0, 0, -torch.inf).double(),), lambda x: score(x.exp())
    ),
    "classes that occur": Output(lambda m, c: (F.one_hot(c.y, 3).amax(0),), is_right=False),
    "share of a class": Output(lambda m, c: ((c.y == 0).double().mean(),), is_right=False),
    "any of a class": Output(lambda m, c: ((c.y == 0).any(),), is_right=False),
    "equal labels": Output(lambda m, c: (c.y[:, None] == c.y,), is_right=False),
    "reversed": Output(lambda m, c: (c.z.flip(0),), is_right=False),
    "mean": Output(lambda m, c: (c.z.mean(),), is_right=False),
    "mean of rows": Output(lambda m, c: (c.z.mean(0),), is_right=False),
    "mean of a zero head": Output(lambda m, c: (m.zero(c.z).mean(),), is_right=False),
    "maximum": Output(lambda m, c: (c.z.amax(0),), is_right=False),
    "largest label": Output(lambda m, c: (c.y.max(),), is_right=False),
    "similarities": Output(lambda m, c: (c.z @ c.z.T,), is_right=False),
    "python count": Output(lambda m, c: (len(c.z),), is_right=False),
    "python mean": Output(lambda m, c: (c.z.mean().item(),), is_right=False),
    "row indices": Output(lambda m, c: (torch.arange(len(c.z)),), is_right=False),
    "indices of a class": Output(lambda m, c: ((c.y > 0).nonzero()[:, 0],), is_right=False),
    "sorted": Output(lambda m, c: (c.z[:, 0].sort().values,), is_right=False),
    "first row": Output(lambda m, c: (c.z[0],), is_right=False),
}
OF_TEXT = {
    "tokens, mask": Output(lambda m, c: (c.tokens, c.real.long()), masked),
    "tokens, true is real": Output(lambda m, c: (c.tokens, c.real), masked),
    "tokens, true is padding": Output(lambda m, c: (c.tokens, ~c.real), lambda x, p: masked(x, ~p)),
    "tokens, float mask": Output(lambda m, c: (c.tokens, c.real.double()), masked),
    "tokens, mask, tags": Output(
        lambda m, c: (c.tokens, c.real, c.tags), lambda x, real, tags: by_label(x, tags)
    ),
    "tokens, tags under the mask": Output(
        lambda m, c: (c.tokens, c.real, c.tags), lambda x, real, tags: masked(x.sum(2) * tags, real)
    ),
    "padding": Output(lambda m, c: (c.real, c.tags)),
    "zero tokens, mask": Output(lambda m, c: (m.zero(c.tokens), c.real), masked),
    "token losses, mask": Output(lambda m, c: (token_losses(c), c.real), masked),
    "token sums, count": Output(lambda m, c: (token_losses(c).sum(1), c.real.sum())),
    "token sum, count": Output(lambda m, c: (token_losses(c).sum(), c.real.sum())),
    "lengths": Output(lambda m, c: (c.real.sum(1),)),
    "real tokens": Output(lambda m, c: (c.tokens[c.real], c.tags[c.real]), has_whole_rows=False),
    "flat tokens": Output(
        lambda m, c: (c.tokens.flatten(0, 1), c.tags.flatten()), by_label, has_whole_rows=False
    ),
    "shifted tokens": Output(
        lambda m, c: (c.tokens[:, :-1], c.real[:, 1:] & c.real[:, :-1]), masked, is_right=False
    ),
    "views of tokens": Output(lambda m, c: (c.tokens.repeat(2, 1, 1), c.real.repeat(2, 1)), masked),
    "width": Output(lambda m, c: (c.z / c.real.shape[1],), is_right=False),
    "tokens, tags": Output(lambda m, c: (c.tokens, c.tags), by_label, is_right=False),
    "tokens without mask": Output(lambda m, c: (c.tokens,), is_right=False),
    "tokens, unused mask": Output(lambda m, c: (c.tokens, c.real), is_right=False),
    "time first": Output(lambda m, c: (c.tokens.transpose(0, 1), c.real.T), masked, is_right=False),
    "token mean": Output(lambda m, c: (token_losses(c).sum() / c.real.sum(),), is_right=False),
}
OUTPUTS = OF_ANY_INPUT | OF_TEXT | {"row numbers": Output(lambda m, c: (c.row_numbers,))}
# Their losses depend on the side of the padding, or on the value that pads the tags.
READS_PADDING = {"tokens, mask, tags", "padding"}
CALLS_TRUNK_AGAIN = {"two views", "unequal views"}
IN_16_BITS = ["numbers", "labels", "views with labels", "transposed", "scale", "prototypes"]
