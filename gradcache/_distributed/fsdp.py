"""FSDP1 and FSDP2. They work as they always do, in every call, and the ranks keep in lockstep."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradcache._compat import hooks_removed
from gradcache._distributed import _compat
from gradcache._distributed.collectives import Communicator
from gradcache._distributed.wrapper import (
    RefusingShards,
    ShardSums,
    Wrapper,
    common_group,
    outermost,
    refuse_any,
)
from gradcache._errors import InexactError
from gradcache._graphs import Graph
from gradcache._process import shadowed
from gradcache._state.gradients import Gradients

PACKAGE = "torch.distributed.fsdp"
_READS_SHARD = (
    "The loss reads a parameter that FSDP1 has sharded, which is whole only inside the model's "
    "forward. Return it from there, or keep it outside the wrapper."
)


class FSDP1(Wrapper):
    """All FSDP1 units of a step. They reduce under `no_sync` too, which gives the same sum.

    FSDP1 never sees an earlier gradient: each backward pass's shards are taken off and added up
    here. It tells a shard from a whole gradient by size, and that fails for a one-element unit.
    """

    is_sharded = in_lockstep = takes_each_gradient = True

    def __init__(self, units: list[Any], pools_statistics: bool) -> None:
        self._units, flats = units, _compat.flat_parameters(units)
        self.roots: list[Any] = outermost(units)
        self.ignored = {x for root in self.roots for x in _compat.ignored_parameters(root)}
        shapes = list(map(_compat.original_shapes, flats))
        self._shapes = {x: shape for each in shapes for x, shape in each.items()}
        # What the optimizer holds.
        self._shards = [x for flat, own in zip(flats, shapes, strict=True) for x in own or [flat]]
        self._owned, self._sums = {*self._shards, *flats}, ShardSums()
        self._dtypes: dict[Tensor, torch.dtype] = {}  # Of the gradients, as FSDP makes them.
        cases = {
            'exact BatchNorm (batch_norm="micro" works)': pools_statistics,
            "CPU offload": any(unit.cpu_offload.offload_params for unit in units),
            "an optimizer that steps in the backward pass": any(
                map(_compat.steps_in_backward, self._shards)
            ),
            "a part of the wrapped model, or a call from inside its forward": not all(
                map(_compat.is_idle_root, self.roots)
            ),
            "gradients that a plain backward pass under no_sync() has left unreduced": any(
                map(_compat.has_unreduced_gradient, flats)
            ),
        }
        refuse_any(cases, "FSDP1", ", or use FSDP2 (torch.distributed.fsdp.fully_shard)")
        self.process_group = common_group(list(map(_group_of_fsdp1, self.roots)))

    @staticmethod
    def among(modules: list[nn.Module], pools_statistics: bool, is_deferred: bool) -> list[Wrapper]:
        units = _units(modules, "FullyShardedDataParallel")
        if units and is_deferred:
            raise InexactError(
                "`cached_loss` cannot be used: FSDP1 would end its own backward pass at the first "
                "replay. Use `step`, or DDP."
            )
        return [FSDP1(units, pools_statistics)] if units else []

    def owns(self, leaf: Tensor) -> bool:
        return leaf in self._owned

    def prepare(self, ranks: Communicator | None) -> None:
        for root in self.roots:
            root.check_is_root()  # It initialises itself.

    def release(self) -> None:
        """Free what is still gathered, or it would not see the optimizer's next update."""
        for unit in self._units:
            _compat.reshard(unit)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        totals = self._take_gradients(ShardSums())
        try:
            with ExitStack() as stack:
                for unit in self._units:
                    stack.enter_context(_compat.always_reducing(unit))
                stack.callback(self.release)
                stack.callback(self.before_forward)
                yield
            for shard, grad in self._sums.items():
                totals.add(shard, grad)
        finally:
            self._sums.clear()
            for shard, grad in totals.items():
                shard.grad = grad.to(self._dtypes[shard])

    def before_forward(self) -> None:
        """Between micro-batches: forget a forward that got no backward, and take the gradients."""
        _compat.end_fsdp1_iteration(self.roots, self._units)
        self._take_gradients(self._sums)

    def _take_gradients(self, sums: ShardSums) -> ShardSums:
        for shard in self._shards:
            if shard.grad is not None:
                self._dtypes[shard] = shard.grad.dtype
                sums.add(shard, shard.grad)
        for leaf in self._owned:
            leaf.grad = None
        return sums

    def before_loss(self) -> RefusingShards:
        """With `use_orig_params`, a module's attribute holds a flat part of its parameter."""
        return RefusingShards(lambda x: x.shape != self._shapes.get(x, x.shape), _READS_SHARD)

    def check_loss(self, graph: Graph) -> None:
        if any(map(self.owns, graph.leaves)):
            raise InexactError(_READS_SHARD)


class FSDP2(Wrapper):
    """All FSDP2 units of a step.

    Exact BatchNorm runs the model in pieces, which FSDP's hooks cannot follow. Then the parameters
    are gathered once, the hooks are taken off, and the gradients are scattered once.
    """

    is_sharded = True

    def __init__(self, units: list[Any], modules: list[nn.Module], pools_statistics: bool) -> None:
        self._units, self._modules, self.in_lockstep = units, modules, not pools_statistics
        self.roots: list[Any] = outermost(units)
        self._groups = [group for unit in units for group in _compat.parameter_groups(unit)]
        if pools_statistics and any(group.mp_policy.param_dtype for group in self._groups):
            raise InexactError(
                "Exact BatchNorm cannot be combined with FSDP's MixedPrecisionPolicy. Use "
                'autocast, or accept batch_norm="micro".'
            )
        # FSDP keeps no list of its `ignored_params`: they are those that it has not sharded.
        self.ignored = {x for root in self.roots for x in root.parameters() if not self.owns(x)}
        self.process_group = common_group([g for g in map(_group_of_fsdp2, self.roots) if g])
        self.syncs = all(group.reduce_grads for group in self._groups)

    @staticmethod
    def among(modules: list[nn.Module], pools_statistics: bool, is_deferred: bool) -> list[Wrapper]:
        if not any(map(_compat.parameter_groups, units := _units(modules, "FSDPModule"))):
            return []
        if pools_statistics and is_deferred:
            raise InexactError(
                "`cached_loss` cannot be used: FSDP cannot make BatchNorm exact there. Use `step`, "
                "or DDP."
            )
        return [FSDP2(units, modules, pools_statistics)]

    def owns(self, leaf: Tensor) -> bool:
        """Whether this is a shard, or the whole parameter that stands in for it in a forward."""
        wholes = (x for group in self._groups for x in _compat.whole_parameters(group))
        return hasattr(leaf, "device_mesh") or any(leaf is whole for whole in wholes)

    def prepare(self, ranks: Communicator | None) -> None:
        for root in self.roots:
            _compat.initialize_fsdp2(root)
        for unit in self._units:
            unit.reshard() if self.in_lockstep else unit.unshard()

    def release(self) -> None:
        """Forget forwards that got no backward, and shard the parameters again."""
        for root in self.roots:
            getattr(root, "reset_iter_state", lambda: None)()
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.release)
            stack.enter_context(hooks_removed([] if self.in_lockstep else self._modules, PACKAGE))
            for module in self._modules:
                # Accelerate's checkpoints would recompute a layer with other dropout masks.
                call = vars(module).get("checkpoint_fn")
                if isinstance(call, partial) and call.keywords.get("preserve_rng_state") is False:
                    mended = partial(call, preserve_rng_state=True)
                    stack.enter_context(shadowed(module, checkpoint_fn=mended))
            yield

    def before_loss(self) -> AbstractContextManager[None]:
        """Gather the roots' parameters, so that the loss can read one, such as a temperature."""
        for root in self.roots:
            root.unshard()
        return nullcontext()

    def check_loss(self, graph: Graph) -> None:
        is_read = any(hasattr(leaf, "device_mesh") for leaf in graph.leaves)
        if is_read and any(getattr(node, "grad_placements", ()) is None for node in graph.nodes):
            raise InexactError(
                "The loss reads a sharded parameter with plain full_tensor(), which does not "
                'reduce its gradient. Use full_tensor(grad_placements=[Partial("avg")]).'
            )

    def after_backward(self, gradients: Gradients | None) -> None:
        for root in self.roots:
            _compat.end_fsdp2_backward(root)


def _units(modules: Any, name: str) -> list[Any]:
    """The instances of FSDP's class of that name. If there are any, FSDP has been imported."""
    kind = getattr(sys.modules.get(PACKAGE), name, ())
    return [module for module in modules if isinstance(module, kind)]


def _group_of_fsdp1(root: Any) -> Any:
    if (replicas := _compat.replica_group(root)) is None:
        return root.process_group
    if replicas.size() * root.world_size != dist.get_world_size():
        raise InexactError("Hybrid sharding must span all ranks. Use FULL_SHARD.")
    return dist.group.WORLD


def _group_of_fsdp2(root: nn.Module) -> Any:
    """That of the widest mesh, if there is one. Experts may be sharded over a part of it."""
    units = _units(root.modules(), "FSDPModule")
    meshes = [group.mesh_info.mesh for unit in units for group in _compat.parameter_groups(unit)]
    if (mesh := max(meshes, key=lambda mesh: mesh.size(), default=None)) is None:
        return None
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise InexactError(
            "A two-dimensional FSDP mesh must span all ranks. Use a one-dimensional mesh."
        )
    return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
