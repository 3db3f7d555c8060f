"""Optimizers that `torch.distributed.optim._apply_optimizer_in_backward` runs inside autograd."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from gradcache._ranks.wrapper import Wrapper

_MODULE = "torch.distributed.optim.apply_optimizer_in_backward"


class InBackwardOptimizers(Wrapper):
    """Their hooks are on autograd's accumulator nodes, where each replay would run them.

    For a step they become hooks on the parameters, which get the whole gradient once.
    """

    def __init__(self, handles: Any) -> None:
        self._handles = handles

    @staticmethod
    def in_use() -> list[Wrapper]:
        handles = getattr(sys.modules.get(_MODULE), "param_to_optim_hook_handle_map", None)
        return [InBackwardOptimizers(handles)] if handles else []

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter, handles in list(self._handles.items()):
                for handle in handles if parameter.requires_grad else ():
                    table = handle.hooks_dict_ref() or {}
                    if handle.id in table:  # DDP removes the hooks of the parameters that it has.
                        _move(table, handle.id, parameter, stack)
            yield


def _move(
    table: dict[int, Callable[..., None]], key: int, parameter: Tensor, stack: ExitStack
) -> None:
    hook = table[key]
    stack.callback(table.update, {key: hook})
    table[key] = lambda *_: None  # Deleting it would change the order of the node's hooks.
    stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
