"""Adapters for what reduces no gradient, but would also take each micro-batch for a whole batch."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn

from gradcache._compat import BatchNorm
from gradcache._distributed.wrapper import Wrapper
from gradcache._errors import InexactError
from gradcache._process import shadowed

_FABRICS = "lightning.fabric", "lightning_fabric"
# The classes whose part in `fabric.backward` is known: they scale the loss, or do nothing.
_KNOWN = {"Strategy", "Precision", "MixedPrecision", "FSDPPrecision"}


class Fabric(Wrapper):
    """All modules of a step that Lightning Fabric has set up. The step does `fabric.backward`.

    Such a module puts a hook on its output, which raises an error in any other backward pass if
    the precision has work to do there. That work is to scale the loss for float16.
    """

    def __init__(self, modules: list[Any], has_scaler: bool) -> None:
        self._modules, self._has_scaler = modules, has_scaler
        scalers = {getattr(module._strategy.precision, "scaler", None) for module in modules}
        self._scalers = {each if each and each.is_enabled() else None for each in scalers}
        self.scales_loss = any(self._scalers)

    @staticmethod
    def among(modules: list[nn.Module], has_scaler: bool) -> list[Wrapper]:
        """With `has_scaler`, the step was given a scaler, and scales the loss with that alone."""
        packages = (sys.modules.get(f"{name}.wrappers") for name in _FABRICS)
        kinds = tuple(package._FabricModule for package in packages if package)
        found = [module for module in modules if isinstance(module, kinds)] if kinds else []
        return [Fabric(found, has_scaler)] if found else []

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(shadowed(module, _register_backward_hook=lambda x: x))
            yield

    def scale(self, loss: Tensor) -> Tensor:
        for strategy in (module._strategy for module in self._modules):
            _refuse_own_backward(strategy, "backward")
            _refuse_own_backward(strategy.precision, "pre_backward", "backward", "post_backward")
        if self._has_scaler:
            return loss
        if len(self._scalers) > 1:
            raise InexactError(
                "These modules were set up by Fabrics with different gradient scalers, and a loss "
                "can have only one scale. Set all of them up with the same Fabric."
            )
        (scaler,) = self._scalers
        return scaler.scale(loss) if scaler else loss

    def defer(self, loss: Tensor) -> Tensor:
        """The replay runs in the user's backward pass, which Fabric is right to check."""
        for module in self._modules:
            module._register_backward_hook(loss)
        return loss


def _refuse_own_backward(part: Any, *methods: str) -> None:
    for method in methods:
        owner = next(kind for kind in type(part).__mro__ if method in vars(kind))
        if not (owner.__name__ in _KNOWN and owner.__module__.startswith(_FABRICS)):
            raise InexactError(
                f"Fabric's backward pass goes through {owner.__name__}.{method}, which `step` "
                "would skip. Use `fabric.backward(gradcache.cached_loss(...))`."
            )


class InBackwardOptimizers(Wrapper):
    """Optimizers that torch steps in hooks on autograd's accumulators, and so in every replay.

    For a step they become hooks on the parameters, which get the whole gradient once.
    """

    def __init__(self, handles: Any) -> None:
        self._handles = handles

    @staticmethod
    def in_use() -> list[Wrapper]:
        module = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
        handles = getattr(module, "param_to_optim_hook_handle_map", None)
        return [InBackwardOptimizers(handles)] if handles else []

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter, handles in list(self._handles.items()):
                for handle in handles if parameter.requires_grad else ():
                    table = handle.hooks_dict_ref() or {}
                    if hook := table.get(handle.id):  # DDP removes those of its own parameters.
                        stack.callback(table.update, {handle.id: hook})
                        table[handle.id] = lambda *_: None  # Deleting it would change their order.
                        stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield


class SyncBatchNorms(Wrapper):
    """Makes these layers plain BatchNorm for a step. Exact BatchNorm pools over ranks itself."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._layers = [module for module in modules if isinstance(module, nn.SyncBatchNorm)]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = _local_version(type(layer))  # type: ignore[arg-type]
            yield


class _Local(nn.SyncBatchNorm):
    """Stands just before `SyncBatchNorm` among a layer's bases, where `super()` finds it too."""

    forward = BatchNorm.forward


@cache
def _local_version(kind: type) -> type:
    if issubclass(kind, _Local):
        return kind
    return type(kind.__name__, (_Local,) if kind is nn.SyncBatchNorm else (kind, _Local), {})
