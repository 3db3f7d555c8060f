"""Negatives that score so close to an anchor's positive that they are probably matches too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache._errors import UsageError
from gradcache.losses._arguments import describe, join_columns, parts


@dataclass(frozen=True)
class Margins:  # Pickled losses name this class and its module.
    """How far below its best positive an anchor's negatives must score. None sets no limit."""

    absolute: float | None = None
    relative: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and math.isfinite(value)):
                raise UsageError(
                    f"`{name}_margin` must be a finite number, but got {value!r}. Pass one such "
                    "as 0.05, or None to mask no negatives."
                )

    def __bool__(self) -> bool:
        return self.absolute is not None or self.relative is not None

    def limit(self, best: Tensor) -> Tensor:
        """`[rows, 1]`, the highest score that keeps both margins; without one, `best` itself."""
        limits = [] if self else [best]
        if self.absolute is not None:
            limits.append(best - self.absolute)
        if self.relative is not None:
            limits.append(best - self.relative * best.abs())
        return torch.stack(limits, dim=1).amin(1, keepdim=True)


def join_guide(guide: Any, rows: Sequence[torch.Size], queries: int) -> Sequence[Tensor] | None:
    """The guide's queries and positives, and its negatives in the order of the joined ones."""
    if guide is None or not rows:
        return guide
    columns = _columns(guide, 2 + len(rows))[2:]
    shapes = [x.shape[:-1] if isinstance(x, Tensor) else None for x in columns]
    if shapes != list(rows) or len({x.shape[-1] for x in columns}) > 1:
        raise UsageError(
            "`guide` must have vectors of one width for the negatives, whose columns have "
            f"{[list(shape) for shape in rows]} rows, but got {describe(*columns)}."
        )
    return *guide[:2], join_columns(columns, rows, queries)


def prepare_guide(guide: Any, sides: dict[int, Any]) -> dict[int, Tensor]:
    """The guide's unit vectors for each of `sides`."""
    embeddings = [parts(side)[0] for side in sides.values()]
    columns = _columns(guide, len(embeddings))
    for column, own in zip(columns, embeddings, strict=True):
        is_matrix = isinstance(column, Tensor) and column.ndim == 2 and column.is_floating_point()
        if not is_matrix or column.shape != (len(own), columns[0].shape[1]):
            raise UsageError(
                f"`guide` must hold floating-point [rows, width] tensors of one width, with "
                f"{[len(x) for x in embeddings]} rows, but got {describe(*columns)}. Embed the "
                "same samples with the guide model, one vector for each."
            )
    units = (F.normalize(x.detach().to(embeddings[0]), dim=1) for x in columns)
    return dict(zip(sides, units, strict=True))


def _columns(guide: Any, count: int) -> Sequence[Any]:
    if len(columns := parts(guide)) != count:
        raise UsageError(
            f"The loss got {count} column(s) of embeddings, but `guide` has {len(columns)}. Pass "
            "a tuple with the guide model's embeddings of each column, in the same order."
        )
    return columns
