"""FSDP2 (`fully_shard`).

Usually FSDP works as it always does, in every forward and backward, and the ranks keep in lockstep.
Exact BatchNorm runs the model in pieces, which FSDP's hooks cannot follow. Then the parameters are
gathered once, the hooks are taken off, and the gradients are scattered once.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from gradcache._compat import hooks_removed
from gradcache._errors import InexactError
from gradcache._graphs import Graph, Survey
from gradcache._parallel.groups import common_group
from gradcache._process import shadowed
from gradcache._ranks.wrapper import Wrapper


class FSDP2(Wrapper):
    """All FSDP2 units of a step. If `is_gathered`, their parameters are whole throughout."""

    is_sharded = True

    def __init__(self, units: list[Any], modules: list[nn.Module], is_gathered: bool) -> None:
        self.in_lockstep = not is_gathered
        self._units, self._modules = units, modules
        inner = {child for unit in units for child in unit.modules() if child is not unit}
        self.roots: list[Any] = [unit for unit in units if unit not in inner]
        self._groups = [group for unit in units for group in _parameter_groups(unit)]
        if is_gathered and any(group.mp_policy.param_dtype for group in self._groups):
            raise InexactError(
                "Exact BatchNorm cannot be combined with FSDP's MixedPrecisionPolicy. Use "
                'autocast, or accept batch_norm="micro".'
            )
        self._inside: set[Tensor] = {x for root in self.roots for x in root.parameters()}
        meshes = (_widest_mesh(root, units) for root in self.roots)
        self.process_group = common_group([_process_group(m) for m in meshes if m is not None])
        self.syncs = all(group.reduce_grads for group in self._groups)

    @staticmethod
    def among(modules: list[nn.Module], is_gathered: bool) -> list[Wrapper]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        units = [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]
        return [FSDP2(units, modules, is_gathered)] if any(map(_parameter_groups, units)) else []

    def owns(self, leaf: Tensor) -> bool:
        """Whether this is a shard, or the whole parameter that stands in for it in a forward."""
        parameters = (parameter for group in self._groups for parameter in group.fsdp_params)
        return hasattr(leaf, "device_mesh") or any(
            leaf is getattr(parameter, "_unsharded_param", None) for parameter in parameters
        )

    def ignores(self, leaf: Tensor) -> bool:
        """FSDP keeps no list of its `ignored_params`: they are those that it has not sharded."""
        return leaf in self._inside and not self.owns(leaf)

    def check_loss(self, graph: Graph) -> None:
        is_read = any(hasattr(leaf, "device_mesh") for leaf in graph.leaves)
        if is_read and any(getattr(node, "grad_placements", ()) is None for node in graph.nodes):
            raise InexactError(
                "The loss reads a sharded parameter with plain full_tensor(), which does not "
                'reduce its gradient. Use full_tensor(grad_placements=[Partial("avg")]).'
            )

    def prepare(self) -> None:
        for root in self.roots:
            root._get_fsdp_state()._lazy_init()
        for unit in self._units:
            unit.reshard() if self.in_lockstep else unit.unshard()

    def before_loss(self) -> None:
        """Gather the roots' parameters, so that the loss can read one, such as a temperature."""
        for root in self.roots:
            root.unshard()

    def check_deferral(self, survey: Survey) -> None:
        if not self.in_lockstep:
            raise InexactError(
                "`cached_loss` cannot be used: FSDP cannot make BatchNorm exact there. Use `step`, "
                "or DDP."
            )

    def after_backward(self) -> None:
        """What FSDP does after a backward pass: scatter the gradients that are left."""
        for root in self.roots:
            root._get_fsdp_state()._root_post_backward_final_callback()

    def release(self) -> None:
        """Forget forwards that got no backward, and shard the parameters again."""
        for root in self.roots:
            getattr(root, "reset_iter_state", lambda: None)()
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        try:
            with (
                hooks_removed([] if self.in_lockstep else self._modules, "torch.distributed.fsdp"),
                _checkpoints_repeating_draws(self._modules),
            ):
                yield
        finally:
            self.release()


@contextmanager
def _checkpoints_repeating_draws(modules: list[nn.Module]) -> Iterator[None]:
    """Accelerate's `checkpoint_wrapper`s would recompute a layer with other dropout masks."""
    with ExitStack() as stack:
        for module in modules:
            call = vars(module).get("checkpoint_fn")
            if isinstance(call, partial) and call.keywords.get("preserve_rng_state") is False:
                mended = partial(call, preserve_rng_state=True)
                stack.enter_context(shadowed(module, checkpoint_fn=mended))
        yield


def _widest_mesh(root: nn.Module, units: list[Any]) -> Any:
    """The data-parallel mesh. Experts may be sharded over a part of it."""
    inside = set(root.modules())
    meshes = [g.mesh_info.mesh for unit in units if unit in inside for g in _parameter_groups(unit)]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def _process_group(mesh: Any) -> Any:
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise InexactError(
            "A two-dimensional FSDP mesh must span all ranks. Use a one-dimensional mesh."
        )
    return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD


def _parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []
