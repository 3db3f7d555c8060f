"""Whether a model may use batch statistics, found without running it."""

from torch import nn
from torch.jit import ScriptModule

from gradcache._errors import InexactError
from gradcache._tower import Tower

MICRO = 'Or accept the statistics of each micro-batch with batch_norm="micro".'


def uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) or (
        isinstance(module, ScriptModule) and "BatchNorm" in getattr(module, "original_name", "")
    )
    return is_norm and (module.training or getattr(module, "running_mean", None) is None)


def may_use_batch_statistics(tower: Tower) -> bool:
    """A layer does, or some code names `batch_norm`. A wrong yes costs one extra forward."""
    return "batch_norm" in tower.reach.names or any(map(uses_batch_statistics, tower.reach.modules))


def refuse_out_of_reach(tower: Tower) -> None:
    """Calls that do not pass through Python on this thread cannot be intercepted."""
    for module in tower.reach.modules:
        if isinstance(module, ScriptModule) and uses_batch_statistics(module):
            raise InexactError(
                f"BatchNorm inside TorchScript cannot be made exact. Pass the eager model. {MICRO}"
            )
        is_spread = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if is_spread and any(map(uses_batch_statistics, module.modules())):
            raise InexactError(
                "BatchNorm inside nn.DataParallel on several GPUs cannot be made exact. Pass "
                f"`model.module`, or use DistributedDataParallel. {MICRO}"
            )
