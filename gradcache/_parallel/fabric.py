"""Lightning Fabric: a step does what `fabric.backward` would do.

A module that Fabric has set up raises an error in any other backward pass, if the precision has
work to do there. That work is to scale the loss for float16.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gradcache._errors import InexactError
from gradcache._process import SharedSetting
from gradcache._ranks.wrapper import Wrapper

_PACKAGES = "lightning.fabric", "lightning_fabric"
# The classes whose part in `fabric.backward` is known: they scale the loss, or do nothing.
_KNOWN = {"Strategy", "Precision", "MixedPrecision", "FSDPPrecision"}


class Fabric(Wrapper):
    """All modules of a step that Fabric has set up."""

    def __init__(self, modules: list[Any], packages: list[ModuleType], has_scaler: bool) -> None:
        self._packages, self._has_scaler, self._is_replay = packages, has_scaler, False
        self._strategies = [module._strategy for module in modules]
        scalers = {getattr(strategy.precision, "scaler", None) for strategy in self._strategies}
        self._scalers = {each if each and each.is_enabled() else None for each in scalers}
        self.scales_loss = any(self._scalers)

    @staticmethod
    def among(modules: list[nn.Module], has_scaler: bool) -> list[Wrapper]:
        """With `has_scaler`, the step was given a scaler, and scales the loss with that alone."""
        packages = [each for name in _PACKAGES if (each := sys.modules.get(f"{name}.wrappers"))]
        kinds = tuple(package._FabricModule for package in packages)
        found = [module for module in modules if isinstance(module, kinds)] if kinds else []
        return [Fabric(found, packages, has_scaler)] if found else []

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A deferred replay runs in the user's backward pass, which Fabric is right to check."""
        with ExitStack() as stack:
            for package in [] if self._is_replay else self._packages:
                stack.enter_context(_in_backward(package).held())
            yield

    def scale(self, loss: Tensor) -> Tensor:
        for strategy in self._strategies:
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
        self._is_replay = True
        return loss


@cache
def _in_backward(package: ModuleType) -> SharedSetting:
    """The flag by which a module's hook knows that it runs in `fabric.backward`."""
    flag = package, "_in_fabric_backward"
    return SharedSetting(partial(getattr, *flag), partial(setattr, *flag), True)


def _refuse_own_backward(part: Any, *methods: str) -> None:
    for method in methods:
        owner = next(kind for kind in type(part).__mro__ if method in vars(kind))
        if not (owner.__name__ in _KNOWN and owner.__module__.startswith(_PACKAGES)):
            raise InexactError(
                f"Fabric's backward pass goes through {owner.__name__}.{method}, which `step` "
                "would skip. Use `fabric.backward(gradcache.cached_loss(...))`."
            )
