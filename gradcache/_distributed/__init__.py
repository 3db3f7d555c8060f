"""Steps on several ranks. This file finds the wrappers that a step reaches, and its ranks."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradcache import _tree
from gradcache._compat import hooks_removed
from gradcache._distributed import _compat, deepspeed, fsdp
from gradcache._distributed.collectives import Communicator, SpansRanks, StepGroup, is_alone
from gradcache._distributed.ddp import DDP
from gradcache._distributed.fsdp import FSDP1, FSDP2
from gradcache._distributed.others import InBackwardOptimizers, SyncBatchNorms
from gradcache._distributed.ranks import Ranks
from gradcache._distributed.wrapper import Wrapper, common_group, outermost
from gradcache._errors import InexactError
from gradcache._reachable import Reachable, may_use_batch_statistics
from gradcache._tensors import is_distributed

# The attributes that wrappers leave on parameters.
_MARKS = dict.fromkeys(deepspeed.MARKS, "DeepSpeed") | dict.fromkeys(_compat.FSDP1_MARKS, "FSDP1")


def find_reachable(*roots: Any) -> Reachable:
    """What can be reached, without the copies of the weights that a wrapper keeps for itself."""
    return Reachable(*roots, look_only_at=deepspeed.wrapped_module)


def find_ranks(
    model: Any, forward: Any, loss_fn: Any, pools_statistics: bool, is_deferred: bool = False
) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks(InBackwardOptimizers.in_use(), None, [])
    reachable = find_reachable(model, forward, loss_fn)
    has_statistics = pools_statistics and may_use_batch_statistics(reachable)
    wrappers = _find_wrappers(reachable.modules, has_statistics, is_deferred)
    group = StepGroup() if is_alone() else _find_group(wrappers, reachable, pools_statistics)
    # The loss is called once, so its SyncBatchNorm can do the pooling that is asked for.
    keeps_loss_synced = pools_statistics and not is_alone()
    unsynced = find_reachable(model, forward) if keeps_loss_synced else reachable
    wrappers += [SyncBatchNorms(unsynced.modules), *InBackwardOptimizers.in_use()]
    return Ranks(wrappers, group, reachable.weights)


def _find_wrappers(modules: list[nn.Module], has_statistics: bool, defers: bool) -> list[Wrapper]:
    fsdp1, fsdp2 = (kind.among(modules, has_statistics, defers) for kind in (FSDP1, FSDP2))
    ddp, engine = DDP.among(modules, defers), deepspeed.engine_among(modules, has_statistics)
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


def _find_group(wrappers: list[Wrapper], reachable: Reachable, pools_statistics: bool) -> StepGroup:
    """Validation of an unsharded model involves no other rank, unless the loss does."""
    replicas = _data_parallel_group(wrappers) if wrappers else None
    if any(wrapper.is_sharded or torch.is_grad_enabled() for wrapper in wrappers):
        return StepGroup(replicas, Communicator.of(replicas))
    is_divided = not wrappers and any(
        is_distributed(weight) and weight.device_mesh.size() > 1  # type: ignore[attr-defined]
        for weight in reachable.weights
    )

    def asked_for() -> Iterator[Communicator | None]:
        for module in reachable.modules:
            if isinstance(module, SpansRanks):
                with StepGroup(replicas, None, is_divided).applied():
                    ranks = module._communicator()
                yield ranks
            if isinstance(module, nn.SyncBatchNorm) and pools_statistics and module.training:
                yield Communicator.of(module.process_group or replicas)

    widest = max(filter(None, asked_for()), key=lambda ranks: ranks.size, default=None)
    return StepGroup(replicas, widest, is_divided)


def _data_parallel_group(wrappers: list[Wrapper]) -> Any:
    """That of the outermost wrappers. One inside them, as around experts, may have its own."""
    if all(wrapper.process_group is wrappers[0].process_group for wrapper in wrappers):
        return wrappers[0].process_group
    outer = set(outermost([root for wrapper in wrappers for root in wrapper.roots]))
    return common_group([w.process_group for w in wrappers if not outer.isdisjoint(w.roots)])


def refuse_bypassed_wrapper(leaves: Iterable[Tensor], ranks: Ranks) -> None:
    """The module inside such a wrapper can be told by its parameters."""
    for leaf in leaves:
        for mark in vars(leaf).keys() & _MARKS.keys():
            if not ranks.owns(leaf):
                raise InexactError(
                    f"{_MARKS[mark]} reduces and frees this model's gradients, and the call does "
                    "not reach its wrapper. Pass the outermost wrapper as the model, with "
                    "`forward=` to call a part of it."
                )


def refuse_replicate(modules: Iterable[nn.Module]) -> None:
    if any(map(_compat.is_replicated, set(map(type, modules)))):
        raise InexactError(
            "replicate() reduces gradients after each backward pass in a way that has not "
            "been shown to add up over replays. Use DistributedDataParallel, or FSDP2 "
            "(torch.distributed.fsdp.fully_shard)."
        )


def as_root_forward(wrapper: nn.Module, call: Any, part: nn.Module, batch: Any) -> Any:
    """`call(part, batch)`, between the hooks of an FSDP2 root or of a DeepSpeed engine's module.

    Those gather the outermost module's parameters, and begin an iteration. A tower or a method that
    is called directly would pass none of them.
    """
    inner = deepspeed.wrapped_module(wrapper)
    root, package = (wrapper, fsdp.PACKAGE) if inner is None else (inner, deepspeed.PACKAGE)

    def through(hooks: Any, value: Any) -> Any:
        tensors = tuple(x for x in _tree.flatten(value).items if isinstance(x, Tensor))
        results = iter(hooks(root, package, tensors))
        return _tree.map_tensors(lambda _: next(results), value)

    batch = through(_compat.run_pre_hooks, batch)
    with hooks_removed([root], package):  # In case `call` calls the root itself.
        output = call(part, batch)
    return through(_compat.run_post_hooks, output)
