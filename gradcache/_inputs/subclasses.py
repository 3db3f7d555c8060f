"""Tensor subclasses that only label their values: MONAI's, torchvision's and empty ones.

Neither library is imported here. If the user has not imported it, no tensor can be one of its own.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

_MONAI, _TORCHVISION = "monai.data", "torchvision.tv_tensors"
_EMPTY = {"__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__annotations__"}
_EMPTY |= {"__firstlineno__", "__static_attributes__", "__slotnames__"}


def _is_from(value: Any, module: str, name: str) -> bool:
    return type(value) is not Tensor and isinstance(
        value, getattr(sys.modules.get(module), name, ())
    )


def is_labelled(value: Any) -> bool:
    """Whether this is of a subclass on which torch computes as it does on a plain tensor."""
    return isinstance(value, Tensor) and _only_labels(type(value))  # type: ignore[arg-type]


@cache
def _only_labels(kind: type) -> bool:
    def is_harmless(base: type) -> bool:
        is_known = base.__module__.startswith((f"{_MONAI}.meta_", _TORCHVISION))
        return is_known or vars(base).keys() <= _EMPTY

    own = [base for base in kind.__mro__ if base not in Tensor.__mro__]
    return bool(own) and all(map(is_harmless, own))


def plain(value: Any) -> Any:
    """The same values and graph without the label. Anything else comes back as it is."""
    return value.as_subclass(Tensor) if is_labelled(value) else value


def without_metadata(tensor: Tensor) -> Tensor:
    """For an output that is to be joined, whose metadata describe only one micro-batch."""
    return plain(tensor) if _is_from(tensor, _MONAI, "MetaTensor") else tensor


def label_of(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives a plain tensor this one's type and attributes."""
    kind, attributes = type(tensor), dict(vars(tensor))

    def attach(values: Tensor) -> Tensor:
        labelled = values.as_subclass(kind)
        vars(labelled).update(attributes)
        return labelled

    return attach


def has_metadata_for_each_row(value: Any) -> bool:
    """Whether this is a batch from MONAI's loader, with an affine matrix for each volume, say."""
    return _is_from(value, _MONAI, "MetaTensor") and value.is_batch


def take_rows(value: Any, rows: Sequence[int]) -> Any:
    """MONAI cuts the metadata only for a slice or a single row."""
    if isinstance(rows, range):
        return value[rows.start : rows.stop]
    return sys.modules[_MONAI].list_data_collate([value[row] for row in rows])


def join_rows(pieces: Sequence[Any]) -> Any:
    samples = [piece[row] for piece in pieces for row in range(len(piece))]
    return sys.modules[_MONAI].list_data_collate(samples)


def rewrap(piece: Tensor, whole: Tensor) -> Tensor:
    """torchvision drops the type of a piece, by which its transforms tell a mask from an image."""
    if _is_from(whole, _TORCHVISION, "TVTensor"):
        return sys.modules[_TORCHVISION].wrap(piece, like=whole)
    return piece
