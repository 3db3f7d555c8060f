"""Stands in for an output that cannot be joined, so that only a loss which reads it is refused."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._audit.messages import RefusedByAudit


class Withheld(Tensor):
    """A tensor on which every operation fails. Code that bypasses this class finds a NaN."""

    reason: str

    @staticmethod
    def because(reason: str) -> "Withheld":
        withheld = torch.tensor(torch.nan).as_subclass(Withheld)
        withheld.reason = reason
        return withheld

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        items = _tree.flatten([args, kwargs]).items
        reasons = (item.reason for item in items if isinstance(item, Withheld))
        raise RefusedByAudit(next(reasons, "The loss reads an output that cannot be joined."))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<withheld: {self.reason}>"
