"""One call of a loss on several ranks: what they must agree on, and how their shares add up."""

import functools
import math
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcache._distributed.collectives import Communicator, SpansRanks
from gradcache._distributed.gather import agree, shared, total, with_grad
from gradcache._errors import UsageError
from gradcache.losses._batch import Batch, Spread
from gradcache.losses._features import Features, parts

_SIDES = ("anchors", "candidates", "negatives")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def on_all(group: Communicator, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. If it fails on one rank, however late, it fails on all."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(on_all)(group, function, *args, **kwargs)
    with group.sharing_errors():
        result = function(*args, **kwargs)
        group.gather_status("the end of a loss")
    return result


def failing_together(method: _Method) -> _Method:
    """Run a loss's method through `on_all` whenever that loss spans ranks."""

    @functools.wraps(method)
    def call(self: SpansRanks, /, *args: Any, **kwargs: Any) -> Any:
        if (group := self._communicator()) is None:
            return method(self, *args, **kwargs)
        return on_all(group, method, self, *args, **kwargs)

    return cast(_Method, call)


def mean(group: Communicator, batch: Batch, share: Callable[[Batch], Tensor]) -> Tensor:
    """The whole batch's loss, from `share`, which gives what this rank's anchors add to it."""
    batch = _spread(group, batch)
    assert batch.spread is not None
    own = share(batch).to(batch.temperature.dtype)
    ties = [*batch.spread.ties, batch.temperature, *([] if batch.bias is None else [batch.bias])]
    batch.spread.ties.clear()
    return total(group, own, ties)


def _spread(group: Communicator, batch: Batch) -> Batch:
    """The batch, with the same token lengths and `requires_grad` on every rank."""
    sides = {name: side for name in _SIDES if (side := getattr(batch, name)) is not None}
    scalars = {"temperature": batch.temperature} | (
        {} if batch.bias is None else {"bias": batch.bias}
    )
    tensors = [*(part for side in sides.values() for part in parts(side)), *scalars.values()]
    needs = sum(x.requires_grad << bit for bit, x in enumerate(tensors))
    numbers = [needs * torch.is_grad_enabled()]
    numbers += [n for side in sides.values() for n in (len(parts(side)[0]), _length(side))]
    numbers += [struct.unpack("q", struct.pack("d", x.item()))[0] for x in scalars.values()]
    answers = iter(agree(group, "a loss", _form(batch, sides), *numbers))

    all_needs = next(answers)
    wanted = (any(needs >> bit & 1 for needs in all_needs) for bit in range(len(tensors)))
    changes: dict[str, Any] = {}
    counts = {}
    for name, side in sides.items():
        counts[name], lengths = next(answers), next(answers)
        members = [with_grad(x) if next(wanted) else x for x in _padded(side, max(lengths))]
        changes[name] = members[0] if isinstance(side, Tensor) else tuple(members)
    for name, value in scalars.items():
        _require_equal(group, name, next(answers))
        changes[name] = shared(group, with_grad(value) if next(wanted) else value.detach())

    anchors = counts["anchors"]
    spread = Spread(group, anchors, counts.get("candidates", anchors), counts.get("negatives", ()))
    if not sum(spread.anchors) or not sum(spread.candidates):
        raise group.known(UsageError("No rank has any rows. Give the loss at least one sample."))
    return replace(batch, spread=spread, **changes)


def _form(batch: Batch, sides: dict[str, Features]) -> str:
    def shape(part: Tensor, length: int) -> str:
        sizes = ["rows", *map(str, part.shape[1:])]
        if length and part.shape[1:2] == (length,):
            sizes[1] = "length"
        return f"{part.dtype} [{', '.join(sizes)}]"

    matching = batch.matching
    guide = [x.shape[1] for x in batch.guide or () if x is not None]
    options = {
        "labels": matching.has_labels,
        "ids": matching.ids is not None,
        "negative ids": matching.extra_ids is not None,
        "weights": batch.weights is not None,
        f"a guide of widths {guide}": bool(guide),
        str(batch.margins): bool(batch.margins),
        f"the directions {matching.terms}": batch.has_further_terms,
        "a bias": batch.bias is not None,
        "both directions": batch.symmetric,
        f"{matching.views} views": matching.views > 1,
    }
    described = [
        f"{name} {' with '.join(shape(part, _length(side)) for part in parts(side))}"
        for name, side in sides.items()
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
