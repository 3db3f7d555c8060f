"""Calls the model on a few records for a test, and compares the outputs of two such calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._encoder import Encoder
from gradcache._precision import tolerance, without_autocast
from gradcache._state.snapshot import State, in_modes

Loss = Callable[..., Tensor] | None


class _Draws(TorchDispatchMode):
    """Notes the shape of every random tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.shapes.append([getattr(x, "shape", None) for x in _tree.flatten(result).items])
        return result


class Probe:
    """Calls that leave the random generators as they were."""

    def __init__(self, encoder: Encoder, state: State) -> None:
        self._encoder, self._random = encoder, state.random
        self._random.claim_all()  # The probe's draws must be repeated exactly.

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        start = self._random.capture()
        try:
            yield
        finally:
            self._random.restore(start)
            torch.clear_autocast_cache()  # A cast that was cached under `no_grad` has no graph.

    def outputs(
        self, batches: list[Any], with_randomness: bool = True, loss_fn: Loss = None
    ) -> list[list[Tensor]] | None:
        """Each batch's output tensors, or their loss, under the same random draws. Else None."""
        resting = dict.fromkeys(self._encoder.inventory.modules, False)
        for modes in ({}, resting) if with_randomness else (resting,):
            with in_modes(modes):
                calls = [self._call(batch, loss_fn) for batch in batches]
            if all(draws == calls[0][1] for _, draws in calls):
                return [tensors for tensors, _ in calls]
        return None

    def _call(self, batch: Any, loss_fn: Loss) -> tuple[list[Tensor], Any]:
        try:
            with without_autocast(self._encoder.device_type):  # Its rounding hides weak effects.
                return self._call_as_it_is(batch, loss_fn)
        except RuntimeError:  # The model may mix dtypes that only autocast reconciles.
            return self._call_as_it_is(batch, loss_fn)

    def _call_as_it_is(self, batch: Any, loss_fn: Loss) -> tuple[list[Tensor], Any]:
        draws = _Draws()
        with torch.no_grad(), self.rewinding():
            output = self._encoder.call_on_copy(batch, draws)
            with draws:
                output = output if loss_fn is None else call_loss(loss_fn, output)
            items = _tree.flatten(output).items
            drawn = draws.shapes, self._random.capture()
        return [item for item in items if isinstance(item, Tensor)], drawn


def differ(first: Tensor, second: Tensor, slack: float = 1) -> bool:
    """Whether two outputs differ by more than rounding, where neither is longer than the other."""
    if first.dim() != second.dim():
        return True
    with without_autocast(first.device.type):
        allowed = slack * tolerance([first.dtype], first.device)
    shared = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    first, second = (x[shared].cpu().to(torch.complex128) for x in (first, second))
    is_finite = first.isfinite()
    if not torch.equal(is_finite, second.isfinite()):
        return True
    return bool((first - second)[is_finite].norm() > allowed * first[is_finite].norm())
