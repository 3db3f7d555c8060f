"""Refuses a loss that computes with a shard as if it were the whole parameter.

The loss's graph would not show a frozen or a detached parameter, so its calls are watched instead.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcache import _tree
from gradcache._errors import InexactError


class RefusingShards(TorchFunctionMode):
    """In here, no tensor may be computed from one that `is_shard`. Its attributes may be read."""

    def __init__(self, is_shard: Callable[[Tensor], bool], message: str) -> None:
        super().__init__()
        self._is_shard, self._message = is_shard, message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        items = _tree.flatten((args, kwargs)).items
        if not any(isinstance(item, Tensor) and self._is_shard(item) for item in items):
            return func(*args, **kwargs or {})
        try:
            result = func(*args, **kwargs or {})
        except (RuntimeError, IndexError) as error:  # A shard seldom has a shape that fits.
            raise InexactError(self._message) from error
        if any(isinstance(item, Tensor) for item in _tree.flatten(result).items):
            raise InexactError(self._message)
        return result
