"""Whether a model may use batch statistics, found without running it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.jit import ScriptModule

from gradcache._model.reach import Reach


def uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) or (
        isinstance(module, ScriptModule) and "BatchNorm" in getattr(module, "original_name", "")
    )
    return is_norm and (module.training or getattr(module, "running_mean", None) is None)


@contextmanager
def without_sync_batch_norm(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In here, `SyncBatchNorm` is plain BatchNorm and involves no other rank."""
    forward = nn.SyncBatchNorm.forward
    if any(isinstance(module, nn.SyncBatchNorm) for module in modules):
        nn.SyncBatchNorm.forward = nn.modules.batchnorm._BatchNorm.forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


def may_use_batch_statistics(reach: Reach) -> bool:
    """A layer does, or some code names `batch_norm`. A wrong yes costs one extra forward."""
    return "batch_norm" in reach.names or any(map(uses_batch_statistics, reach.modules))
