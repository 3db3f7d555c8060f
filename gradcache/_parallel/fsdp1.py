"""FSDP1 (`FullyShardedDataParallel`), which works as it always does, with the ranks in lockstep.

It never sees an earlier gradient: each backward pass's shards are taken off and added up here. Its
own accumulation tells a shard from a whole gradient by size, and that fails for a one-element unit.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradcache._errors import InexactError
from gradcache._graphs import Graph, Survey
from gradcache._parallel.groups import common_group
from gradcache._parallel.shard_reads import RefusingShards
from gradcache._ranks.wrapper import Wrapper

_ZERO_2 = "SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"  # These stay gathered after a forward.
_READS_SHARD = (
    "The loss reads a parameter that FSDP1 has sharded, which is whole only inside the model's "
    "forward. Return it from there, or keep it outside the wrapper."
)


class FSDP1(Wrapper):
    """All FSDP1 units of a step. They reduce under `no_sync` too, which gives the same sum."""

    is_sharded = in_lockstep = takes_each_gradient = True

    def __init__(self, units: list[Any], pools_statistics: bool) -> None:
        self._units = units
        inner = {child for unit in units for child in unit.modules() if child is not unit}
        self.roots: list[Any] = [unit for unit in units if unit not in inner]
        self._handles = [unit._handle for unit in units if unit._handle]
        self._shards = [  # What the optimizer holds.
            shard
            for handle in self._handles
            for shard in handle.flat_param._params or [handle.flat_param]
        ]
        self._owned = {*self._shards, *(handle.flat_param for handle in self._handles)}
        self._totals: dict[Tensor, Tensor] = {}
        self._dtypes: dict[Tensor, torch.dtype] = {}  # Of the gradients, as FSDP makes them.
        self._refuse_unsupported(pools_statistics)
        self.process_group = common_group([_process_group(root) for root in self.roots])

    @staticmethod
    def among(modules: list[nn.Module], pools_statistics: bool) -> list[Wrapper]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        units = [m for m in modules if fsdp and isinstance(m, fsdp.FullyShardedDataParallel)]
        return [FSDP1(units, pools_statistics)] if units else []

    def _refuse_unsupported(self, pools_statistics: bool) -> None:
        for case, applies in {
            'exact BatchNorm (batch_norm="micro" works)': pools_statistics,
            "CPU offload": any(unit.cpu_offload.offload_params for unit in self._units),
            "an optimizer that steps in the backward pass": any(
                hasattr(shard, "_in_backward_optimizers") for shard in self._shards
            ),
            "a part of the wrapped model, or a call from inside its forward": any(
                root._is_root is False or root.training_state.name != "IDLE" for root in self.roots
            ),
            "gradients that a plain backward pass under no_sync() has left unreduced": any(
                flat.grad is not None and flat.grad.shape != flat._sharded_size
                for flat in (handle.flat_param for handle in self._handles)
            ),
        }.items():
            if applies:
                raise InexactError(
                    f"Under FSDP1, replays cannot be combined with {case}. Leave that out, or use "
                    "FSDP2 (torch.distributed.fsdp.fully_shard)."
                )

    def owns(self, leaf: Tensor) -> bool:
        return leaf in self._owned

    def ignores(self, leaf: Tensor) -> bool:
        return any(leaf in root._ignored_params for root in self.roots)

    def watching_loss(self) -> RefusingShards:
        """With `use_orig_params`, a module's attribute holds a flat part of its parameter."""
        shapes = {
            shard: shape
            for flat in (handle.flat_param for handle in self._handles)
            for shard, shape in zip(flat._params or (), flat._shapes, strict=False)
        }
        return RefusingShards(lambda x: x in shapes and x.shape != shapes[x], _READS_SHARD)

    def check_loss(self, graph: Graph) -> None:
        if any(map(self.owns, graph.leaves)):
            raise InexactError(_READS_SHARD)

    def prepare(self) -> None:
        for root in self.roots:
            root.check_is_root()  # It initialises itself.

    def check_deferral(self, survey: Survey) -> None:
        raise InexactError(
            "`cached_loss` cannot be used: FSDP1 would end its own backward pass at the first "
            "replay. Use `step`, or DDP."
        )

    def before_forward(self) -> None:
        """Between micro-batches: forget a forward that got no backward, and take the gradients.

        FSDP hooks the first forward of an iteration. Under mixed precision it misses later ones.
        """
        from torch.distributed.fsdp._runtime_utils import _post_backward_final_callback

        for root in (root for root in self.roots if root._is_root):
            for handle in root._all_handles:
                handle.flat_param._post_backward_called = False
                handle._training_state = type(handle._training_state).IDLE
            _post_backward_final_callback(root, root)
        for handle in self._handles:  # It overlooks an unsharded unit that was only prefetched.
            if handle._use_orig_params and not handle.uses_sharded_strategy:
                handle._use_sharded_views()
        # It has just freed these if the forward had a graph. Ranks can differ in that.
        _free(u for u in self._units if u._use_orig_params and u.sharding_strategy.name in _ZERO_2)
        _add(self._totals, self._take_gradients())

    def release(self) -> None:
        """Free what is still gathered, or it would not see the optimizer's next update."""
        _free(self._units)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        earlier = self._take_gradients()
        try:
            with ExitStack() as stack:
                for unit in self._units:
                    stack.callback(setattr, unit, "_sync_gradients", unit._sync_gradients)
                    unit._sync_gradients = True
                stack.callback(self.release)
                stack.callback(self.before_forward)
                yield
            _add(earlier, self._totals)
        finally:
            self._totals = {}
            for shard, grad in earlier.items():
                shard.grad = grad.to(self._dtypes[shard])

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        grads = {shard: shard.grad for shard in self._shards if shard.grad is not None}
        self._dtypes.update((shard, grad.dtype) for shard, grad in grads.items())
        for leaf in self._owned:
            leaf.grad = None
        return grads


def _process_group(root: Any) -> Any:
    replicas = getattr(root, "_inter_node_pg", None)
    if replicas is None:
        return root.process_group
    if replicas.size() * root.world_size != dist.get_world_size():
        raise InexactError("Hybrid sharding must span all ranks. Use FULL_SHARD.")
    return dist.group.WORLD


def _free(units: Iterable[Any]) -> None:
    from torch.distributed.fsdp._runtime_utils import _reshard

    for unit in units:
        if unit._handle and unit._is_root is not None and _is_gathered(unit._handle):
            _reshard(unit, unit._handle, True)


def _is_gathered(handle: Any) -> bool:
    return handle.uses_sharded_strategy and not handle.needs_unshard()


def _add(totals: dict[Tensor, Tensor], grads: dict[Tensor, Tensor]) -> None:
    for shard, grad in grads.items():
        if shard in totals:  # In float32 at least, or a 16-bit sum would drift.
            grad = totals[shard].to(torch.promote_types(grad.dtype, torch.float32)).add_(grad)
        totals[shard] = grad
