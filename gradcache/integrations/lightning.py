"""Lightning: return `cached_loss` from `training_step`, and keep the large batch on the host.

Lightning comes as two packages, `lightning.pytorch` and `pytorch_lightning`. They have the same
code, but the trainer of each takes only its own `LightningModule`.
"""

import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import UsageError
from gradcache.integrations import needs_extra

with needs_extra("lightning"):
    try:
        from lightning.pytorch import LightningModule
    except ModuleNotFoundError:
        if not find_spec("pytorch_lightning"):
            raise
        from pytorch_lightning import LightningModule

__all__ = ["HostBatches"]


class _KeepsBatches:
    """The hook of `HostBatches`, without a base from either package."""

    trainer: Any

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if self.trainer.predicting:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)  # type: ignore[misc]
        if isinstance(wrapper := self.trainer.model, DistributedDataParallel):
            wrapper.device_ids = None  # Or its forward would move the batch after all.
        return batch


class HostBatches(_KeepsBatches, LightningModule):
    """A LightningModule whose training, validation and test steps get their batch on the host.

    `cached_loss` then moves one micro-batch at a time. Subclass this in place of `LightningModule`,
    or mix it in before another base: `class Model(HostBatches, Base)`.

    The subclass belongs to `pytorch_lightning` if its other base does. Without such a base, it
    does if its file has imported `pytorch_lightning` and not `lightning`.

    >>> import torch
    >>> from gradcache import cached_loss, split
    >>> class Model(HostBatches):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.encoder = torch.nn.Linear(4, 2)
    ...
    ...     def training_step(self, batch):
    ...         return cached_loss(self.encoder, split(batch, 2), torch.var)
    >>> Model().training_step(torch.randn(8, 4)).backward()
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        other = getattr(sys.modules.get("pytorch_lightning"), "LightningModule", LightningModule)
        if other is LightningModule:
            return
        has_our_base = any(issubclass(b, LightningModule) for b in _other_bases(cls))
        if issubclass(cls, other) and has_our_base:
            raise UsageError(
                f"{cls.__name__} has bases from both `lightning` and `pytorch_lightning`, and no "
                "trainer takes that. For `pytorch_lightning`, declare the class that names "
                "HostBatches as `class Model(HostBatches, pytorch_lightning.LightningModule)`."
            )
        if issubclass(cls, other) or (not has_our_base and _imports_only_the_other(cls)):
            bases = [_KeepsBatches if base is HostBatches else base for base in cls.__bases__]
            if not issubclass(cls, other):
                bases.insert(bases.index(_KeepsBatches) + 1, other)
            cls.__bases__ = tuple(bases)


def _other_bases(cls: type) -> list[type]:
    return [base for base in cls.__bases__ if base is not HostBatches]


def _imports_only_the_other(cls: type) -> bool:
    """Looks at the class's own file, since any library may have loaded either package."""
    values = list(getattr(sys.modules.get(cls.__module__), "__dict__", {}).values())
    names = [each.__name__ for each in values if issubclass(type(each), ModuleType)]
    classes = [each for each in values if issubclass(type(each), type)]
    names += [each.__module__ for each in classes if each.__name__ == "Trainer"]
    packages = {name.partition(".")[0] for name in names}
    return "pytorch_lightning" in packages and "lightning" not in packages
