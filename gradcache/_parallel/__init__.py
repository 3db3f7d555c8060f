"""Adapters for the wrappers that spread a model over ranks, and the search for them."""

from typing import Any

from torch import distributed as dist
from torch import nn

from gradcache._errors import InexactError
from gradcache._inventory import Inventory, may_use_batch_statistics
from gradcache._parallel import deepspeed
from gradcache._parallel.ddp import DDP
from gradcache._parallel.deepspeed import DeepSpeed
from gradcache._parallel.fsdp1 import FSDP1
from gradcache._parallel.fsdp2 import FSDP2
from gradcache._parallel.groups import find_span
from gradcache._parallel.in_backward import InBackwardOptimizers
from gradcache._parallel.sync_batch_norm import SyncBatchNorms
from gradcache._parallel.zero3 import Zero3
from gradcache._ranks.communicator import is_alone
from gradcache._ranks.ranks import Ranks
from gradcache._ranks.wrapper import Wrapper


def take_inventory(*roots: Any) -> Inventory:
    """An inventory that leaves out the copies of the weights that a wrapper keeps for itself."""
    return Inventory(*roots, look_only_at=deepspeed.wrapped_module)


def find_ranks(
    model: Any, forward: Any, loss_fn: Any, pools_statistics: bool, is_deferred: bool = False
) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks(InBackwardOptimizers.in_use(), None, [])
    inventory = take_inventory(model, forward, loss_fn)
    has_statistics = pools_statistics and may_use_batch_statistics(inventory)
    wrappers = _wrappers(inventory, has_statistics, is_deferred)
    span = find_span(wrappers, inventory, pools_statistics)
    # The loss is called once, so its SyncBatchNorm can do the pooling that is asked for.
    keeps_loss_synced = pools_statistics and not is_alone()
    unsynced = take_inventory(model, forward) if keeps_loss_synced else inventory
    wrappers += [SyncBatchNorms(unsynced.modules), *InBackwardOptimizers.in_use()]
    return Ranks(wrappers, span, inventory.weights)


def _wrappers(inventory: Inventory, pools_statistics: bool, is_deferred: bool) -> list[Wrapper]:
    modules = inventory.modules
    fsdp1, fsdp2 = FSDP1.among(modules, pools_statistics), FSDP2.among(modules, pools_statistics)
    ddp, engine = DDP.among(modules, is_deferred), _deepspeed(modules, pools_statistics)
    if (fsdp1 or engine) and sum(map(bool, (fsdp1, fsdp2, engine, ddp))) > 1:
        raise InexactError(
            "FSDP1 and DeepSpeed cannot share a step with another kind of wrapper. Wrap all "
            "towers in the same way."
        )
    wrappers = [*fsdp1, *fsdp2, *ddp, *engine]
    if is_alone() and any(wrapper.is_sharded for wrapper in wrappers):
        raise InexactError(
            "A model that FSDP or ZeRO-3 has sharded needs all ranks for every forward, but "
            '`verify` and split(batch, "auto") try it on one. Use them on an unsharded copy.'
        )
    return wrappers


def _deepspeed(modules: list[nn.Module], pools_statistics: bool) -> list[Wrapper]:
    if (engine := deepspeed.find_engine(modules)) is None:
        return []
    is_sharded = engine.zero_optimization_partition_weights()
    return [Zero3(engine, pools_statistics) if is_sharded else DeepSpeed(engine)]
