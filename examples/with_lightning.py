"""Under Lightning: learn which right half belongs to each left half of a handwritten digit.

python examples/with_lightning.py
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gradcache
from gradcache.integrations.lightning import HostBatches

BATCH, MICRO_BATCH = 256, 32


def tower() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))


class Halves(HostBatches):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = tower(), tower()
        self.loss_fn = gradcache.losses.CLIPLoss(temperature=0.2, learnable=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        streams = [gradcache.split(half, MICRO_BATCH) for half in batch]
        return gradcache.cached_loss((self.left, self.right), streams, self.loss_fn)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main(epochs: int = 20) -> tuple[float, float]:
    """The loss on held-out digits, before and after."""
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images, dtype=torch.float32) / 16
    left, right = (half.flatten(1) for half in digits.chunk(2, dim=2))
    train = DataLoader(TensorDataset(left[BATCH:], right[BATCH:]), BATCH, True, drop_last=True)
    held_out = DataLoader(TensorDataset(left[:BATCH], right[:BATCH]), BATCH)

    model = Halves()
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    before = trainer.validate(model, held_out, verbose=False)[0]["loss"]
    trainer.fit(model, train, held_out)
    return before, trainer.validate(model, held_out, verbose=False)[0]["loss"]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("held-out loss: {:.2f} before, {:.2f} after".format(*main()))
