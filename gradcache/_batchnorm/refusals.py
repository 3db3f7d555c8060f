"""BatchNorm that cannot be made exact."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from gradcache._errors import InexactError
from gradcache._model.batch_statistics import may_use_batch_statistics, uses_batch_statistics
from gradcache._model.inventory import Inventory
from gradcache._torch.autograd import in_forward_mode, in_functional_transform

MICRO = 'Or accept the statistics of each micro-batch with batch_norm="micro".'


def refusing_derivatives(normalize: Callable[[], Tensor]) -> Tensor:
    """For a forward that gets no backward pass from us, so that any other is the model's own."""

    def refuse(*_: Any) -> None:
        raise InexactError(
            "The forward differentiates through BatchNorm, or calls it under torch.func. That "
            "derivative depends on the whole batch, and cannot be taken in a micro-batch. Put "
            f"BatchNorm in eval mode for that call, or take the derivative before the step. {MICRO}"
        )

    if in_functional_transform() or in_forward_mode():
        refuse()
    result = normalize()
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(refuse)
    return result


def refuse_out_of_reach(modules: list[nn.Module]) -> None:
    """Calls that do not pass through Python on this thread cannot be intercepted."""
    for module in modules:
        if isinstance(module, ScriptModule) and uses_batch_statistics(module):
            raise InexactError(
                f"BatchNorm inside TorchScript cannot be made exact. Pass the eager model. {MICRO}"
            )
        is_spread = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if is_spread and may_use_batch_statistics(Inventory(module)):
            raise InexactError(
                "BatchNorm inside nn.DataParallel on several GPUs cannot be made exact. Pass "
                f"`model.module`, or use DistributedDataParallel. {MICRO}"
            )
