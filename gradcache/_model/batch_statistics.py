"""Whether a model may use batch statistics, found without running it."""

from torch import nn
from torch.jit import ScriptModule

from gradcache._model.inventory import Inventory
from gradcache._torch.modules import BatchNorm


def uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, BatchNorm) or (
        isinstance(module, ScriptModule) and "BatchNorm" in getattr(module, "original_name", "")
    )
    return is_norm and (module.training or getattr(module, "running_mean", None) is None)


def may_use_batch_statistics(inventory: Inventory) -> bool:
    """A layer does, or some code names `batch_norm`. A wrong yes costs one extra forward."""
    return "batch_norm" in inventory.names or any(map(uses_batch_statistics, inventory.modules))
