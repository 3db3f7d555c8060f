"""One call of a loss on several ranks: what they must agree on, and how their shares add up."""

import functools
import math
import struct
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcache._distributed.collectives import Communicator, SpansRanks
from gradcache._distributed.gather import agree, gather_rows, shared, total, with_grad
from gradcache._errors import UsageError
from gradcache.losses._arguments import Features, parts
from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Batch, PerSide

SIDES = "anchors", "candidates", "negatives"
_Method = TypeVar("_Method", bound=Callable[..., Any])


def failing_together(method: _Method) -> _Method:
    """If this method of a loss fails on one rank, however late, it fails on all that it spans."""

    def on_all(group: Communicator, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(on_all)(group, *args, **kwargs)
        with group.sharing_errors():
            result = method(*args, **kwargs)
            group.gather_status("the end of a loss")
        return result

    @functools.wraps(method)
    def call(self: SpansRanks, /, *args: Any, **kwargs: Any) -> Any:
        if (group := self._communicator()) is None:
            return method(self, *args, **kwargs)
        return on_all(group, self, *args, **kwargs)

    return cast(_Method, call)


def mean(group: Communicator, batch: Batch, share: Callable[[Batch], Tensor]) -> Tensor:
    """The whole batch's loss, from `share`, which gives what this rank's anchors add to it."""
    _align(group, batch)
    own = share(batch).to(batch.temperature.dtype)
    ties = [*batch.gathered, batch.temperature, *([] if batch.bias is None else [batch.bias])]
    batch.gathered.clear()
    return total(group, own, ties)


def whole(batch: Batch, sides: Collection[int]) -> Batch:
    """The batch with all ranks' labels and ids, and with all ranks' embeddings of `sides`."""
    if (group := batch.group) is None:
        return batch

    def all_rows(own: Features, side: int) -> Features:
        """Rank after rank, within each view."""
        if not isinstance(own, Tensor):
            return tuple(cast(Tensor, all_rows(part, side)) for part in own)
        batch.gathered.append(rows := gather_rows(group, own, batch.counts[side]))
        if batch.views == 1 or side == NEGATIVES:
            return rows
        ranks = [part.tensor_split(batch.views) for part in rows.split(batch.counts[side])]
        return torch.cat([rank[view] for view in range(batch.views) for rank in ranks])

    def gathered(own: PerSide, sides: Collection[int] = range(3)) -> PerSide:
        return [all_rows(x, n) if x is not None and n in sides else x for n, x in enumerate(own)]

    embeddings, guide = gathered(batch.sides, sides), gathered(batch.guide, sides)
    labels, ids = gathered(batch.labels), gathered(batch.ids)
    return replace(batch, sides=embeddings, guide=guide, labels=labels, ids=ids)


def positions(batch: Batch, side: int) -> Tensor:
    """Where this rank's anchors or candidates are in `whole`."""
    counts = [count // batch.views for count in batch.counts[side]]
    everywhere = torch.arange(batch.total(side), device=batch.temperature.device)
    return everywhere.view(batch.views, -1).split(counts, dim=1)[batch.rank].flatten()


def _align(group: Communicator, batch: Batch) -> None:
    """Give the batch all ranks' counts, and the same token lengths and `requires_grad` on each."""
    sides = {n: side for n, side in enumerate(batch.sides) if side is not None}
    scalars = {"temperature": batch.temperature}
    scalars |= {} if batch.bias is None else {"bias": batch.bias}
    tensors = [*(part for side in sides.values() for part in parts(side)), *scalars.values()]
    # The ranks exchange integers: flags for `requires_grad`, sizes, and the scalars' bits.
    needs = sum(x.requires_grad << bit for bit, x in enumerate(tensors))
    numbers = [needs * torch.is_grad_enabled()]
    numbers += [n for side in sides.values() for n in (len(parts(side)[0]), _length(side))]
    numbers += [struct.unpack("q", struct.pack("d", x.item()))[0] for x in scalars.values()]
    answers = iter(agree(group, "a loss", _description(batch, sides), *numbers))

    all_needs, aligned = next(answers), list(batch.sides)
    wanted = (any(needs >> bit & 1 for needs in all_needs) for bit in range(len(tensors)))
    for n, side in sides.items():
        batch.counts[n], lengths = next(answers), next(answers)
        members = [with_grad(x) if next(wanted) else x for x in _padded(side, max(lengths))]
        aligned[n] = members[0] if isinstance(side, Tensor) else tuple(members)
    batch.sides = [aligned[ANCHORS], aligned[ANCHORS if batch.within else CANDIDATES], aligned[-1]]
    for name, value in scalars.items():
        _require_equal(group, name, next(answers))
        setattr(batch, name, shared(group, with_grad(value) if next(wanted) else value.detach()))
    if not batch.total(ANCHORS) or not batch.total(CANDIDATES):
        raise group.known(UsageError("No rank has any rows. Give the loss at least one sample."))


def _description(batch: Batch, sides: dict[int, Features]) -> str:
    """All that must be equal on every rank."""

    def shape(part: Tensor, length: int) -> str:
        sizes = ["rows", *map(str, part.shape[1:])]
        if length and part.shape[1:2] == (length,):
            sizes[1] = "length"
        return f"{part.dtype} [{', '.join(sizes)}]"

    guide = [x.shape[1] for x in batch.guide if x is not None]
    options = {
        "the anchors as the candidates": batch.within,
        "labels": batch.has_labels,
        "ids": batch.ids[ANCHORS] is not None,
        "negative ids": batch.ids[NEGATIVES] is not None,
        "weights": batch.weights is not None,
        f"a guide of widths {guide}": bool(guide),
        str(batch.margins): bool(batch.margins),
        f"the directions {batch.terms}": batch.has_further_terms,
        "a bias": batch.bias is not None,
        "both directions": batch.symmetric,
        f"{batch.views} views": batch.views > 1,
    }
    described = [
        f"{SIDES[n]} {' with '.join(shape(part, _length(side)) for part in parts(side))}"
        for n, side in sides.items()
    ]
    return ", ".join(described + [option for option, given in options.items() if given])


def _length(side: Features) -> int:
    """The number of tokens, if a mask beside them lets them be padded; otherwise 0."""
    tokens, *others = parts(side)
    has_mask = tokens.ndim > 2 and any(other.shape == tokens.shape[:2] for other in others)
    return tokens.shape[1] if has_mask else 0


def _padded(side: Features, length: int) -> list[Tensor]:
    own = _length(side)
    return [
        pad(part, (0, 0) * (part.ndim - 2) + (0, length - own))
        if own < length and part.shape[1:2] == (own,)
        else part
        for part in parts(side)
    ]


def _require_equal(group: Communicator, name: str, bits: tuple[int, ...]) -> None:
    values = [struct.unpack("d", struct.pack("q", number))[0] for number in bits]
    low, high = min(values), max(values)
    if low < high and not math.isclose(low, high, rel_tol=1e-6):  # Devices may round differently.
        raise group.known(
            UsageError(
                f"The loss's {name} ranges from {low} to {high} over the ranks, but one batch has "
                "one. Start it from the same value and update it alike on all ranks."
            )
        )
