"""Finds the ranks of a step, from the model's wrappers or else from its losses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradcache._errors import InexactError
from gradcache._inventory import Inventory
from gradcache._ranks.communicator import Communicator, SpansRanks, is_alone
from gradcache._ranks.span import Span, members
from gradcache._ranks.wrapper import Wrapper
from gradcache._tensors import is_distributed


def find_span(wrappers: list[Wrapper], inventory: Inventory, pools_statistics: bool) -> Span:
    """Validation of an unsharded model involves no other rank, unless the loss does."""
    if is_alone():
        return Span()
    replicas = _data_parallel_group(wrappers) if wrappers else None
    if any(wrapper.is_sharded or torch.is_grad_enabled() for wrapper in wrappers):
        return Span(replicas, Communicator.of(replicas))
    is_divided = not wrappers and any(
        is_distributed(weight) and weight.device_mesh.size() > 1  # type: ignore[attr-defined]
        for weight in inventory.weights
    )
    asked = filter(None, _asked_for(inventory.modules, replicas, is_divided, pools_statistics))
    return Span(replicas, max(asked, key=lambda ranks: ranks.size, default=None), is_divided)


def common_group(groups: list[Any]) -> Any:
    """The first of the towers' groups, which must all have the same ranks."""
    for group in groups:
        if group is not groups[0] and set(members(group)) != set(members(groups[0])):
            raise InexactError(
                f"One wrapper averages over ranks {members(groups[0])} and another over ranks "
                f"{members(group)}, so no set of ranks holds the batch. Wrap all towers over the "
                "same data-parallel group."
            )
    return groups[0]


def _data_parallel_group(wrappers: list[Wrapper]) -> Any:
    """That of the outermost wrappers. One inside them, as around experts, may have its own."""
    if all(wrapper.process_group is wrappers[0].process_group for wrapper in wrappers):
        return wrappers[0].process_group
    roots = [root for wrapper in wrappers for root in wrapper.roots]
    inner = {module for root in roots for module in root.modules() if module is not root}
    return common_group([w.process_group for w in wrappers if not inner.issuperset(w.roots)])


def _asked_for(
    modules: list[nn.Module], replicas: Any, is_divided: bool, pools_statistics: bool
) -> Iterator[Communicator | None]:
    for module in modules:
        if isinstance(module, SpansRanks):
            with Span(replicas, None, is_divided).applied():
                ranks = module._communicator()
            yield ranks
        if isinstance(module, nn.SyncBatchNorm) and pools_statistics and module.training:
            yield Communicator.of(module.process_group or replicas)
