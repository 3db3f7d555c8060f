"""Tensor subclasses that only label their values: MONAI's, torchvision's and empty ones.

Neither library is imported here. If the user has not imported it, no tensor can be one of its own.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MONAI, _TORCHVISION = "monai.data", "torchvision.tv_tensors"


def _is_from(value: Any, module: str, name: str) -> bool:
    return type(value) is not Tensor and isinstance(
        value, getattr(sys.modules.get(module), name, ())
    )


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
