"""Adapters for the wrappers that spread a model over ranks, and the search for them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from gradcache._errors import InexactError
from gradcache._model.batch_statistics import may_use_batch_statistics
from gradcache._model.inventory import Inventory
from gradcache._parallel import deepspeed
from gradcache._parallel.ddp import DDP
from gradcache._parallel.deepspeed import DeepSpeed
from gradcache._parallel.fsdp1 import FSDP1
from gradcache._parallel.fsdp2 import FSDP2
from gradcache._parallel.sync_batch_norm import SyncBatchNorms
from gradcache._ranks.communicator import Communicator, SpansRanks, is_alone
from gradcache._ranks.ranks import Ranks
from gradcache._ranks.wrapper import Wrapper


def take_inventory(*roots: Any) -> Inventory:
    """An inventory that leaves out the copies of the weights that a wrapper keeps for itself."""
    return Inventory(*roots, look_only_at=deepspeed.wrapped_module)


def find_ranks(model: Any, forward: Any, loss_fn: Any, pools_statistics: bool) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks([], None, [])
    inventory = take_inventory(model, forward, loss_fn)
    wrappers = _wrappers(inventory, pools_statistics and may_use_batch_statistics(inventory))
    communicator = next(filter(None, _communicators(wrappers, inventory, pools_statistics)), None)
    # The loss is called once, so its SyncBatchNorm can do the pooling that is asked for.
    keeps_loss_synced = pools_statistics and not is_alone()
    unsynced = take_inventory(model, forward) if keeps_loss_synced else inventory
    return Ranks([*wrappers, SyncBatchNorms(unsynced.modules)], communicator, inventory.weights)


def _wrappers(inventory: Inventory, pools_statistics: bool) -> list[Wrapper]:
    modules = inventory.modules
    fsdp1, fsdp2 = FSDP1.among(modules, pools_statistics), FSDP2.among(modules, pools_statistics)
    ddp, engine = DDP.among(modules), DeepSpeed.among(modules)
    if (fsdp1 or engine) and sum(map(bool, (fsdp1, fsdp2, engine, ddp))) > 1:
        raise InexactError(
            "FSDP1 and DeepSpeed cannot share a step with another kind of wrapper. Wrap all "
            "towers in the same way."
        )
    if (fsdp1 or fsdp2) and is_alone():
        raise InexactError(
            'FSDP needs all ranks for every forward, but `verify` and split(batch, "auto") try '
            "the model on one. Use them on an unsharded copy."
        )
    return [*fsdp1, *fsdp2, *ddp, *engine]


def _communicators(
    wrappers: list[Wrapper], inventory: Inventory, pools_statistics: bool
) -> Iterator[Communicator | None]:
    """Validation of an unsharded model involves no other rank, unless the loss does."""
    for wrapper in wrappers:
        if wrapper.is_sharded or torch.is_grad_enabled():
            yield Communicator.of(wrapper.process_group)
    for module in inventory.modules:
        if isinstance(module, SpansRanks):
            yield module._communicator()
        if isinstance(module, nn.SyncBatchNorm) and pools_statistics and module.training:
            yield Communicator.of(module.process_group)
