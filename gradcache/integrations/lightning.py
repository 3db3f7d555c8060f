"""Lightning: return `cached_loss` from `training_step`, and keep the large batch on the host."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradcache.integrations._extras import needs_extra

with needs_extra("lightning"):
    from lightning.pytorch import LightningModule

__all__ = ["HostBatches"]


class HostBatches(LightningModule):
    """A LightningModule whose training, validation and test steps get their batch on the host.

    `cached_loss` then moves one micro-batch at a time. Subclass this in place of `LightningModule`,
    or mix it in before another base: `class Model(HostBatches, Base)`.
    """

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if self.trainer.predicting:
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        if isinstance(wrapper := self.trainer.model, DistributedDataParallel):
            wrapper.device_ids = None  # Or its forward would move the batch after all.
        return batch
