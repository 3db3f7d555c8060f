"""Under the Hugging Face Trainer: learn which right half belongs to each left half of a digit.

python examples/with_trainer.py
"""

import argparse
import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn
from transformers import TrainingArguments

from gradcache.integrations.transformers import CachedTrainer
from gradcache.losses import CLIPLoss

BATCH, MICRO_BATCH = 256, 32


def tower() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))


def main(epochs: int = 20) -> tuple[float, float]:
    """The loss on held-out digits, before and after."""
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images, dtype=torch.float32) / 16
    rows = [{"left": digit[:, :4].flatten(), "right": digit[:, 4:].flatten()} for digit in digits]
    towers = {"left": tower(), "right": tower()}

    with tempfile.TemporaryDirectory() as directory:
        args = TrainingArguments(
            directory,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            dataloader_drop_last=True,
            num_train_epochs=epochs,
            learning_rate=5e-3,
        )
        trainer = CachedTrainer(
            nn.ModuleDict(towers),
            args,
            train_dataset=rows[BATCH:],
            eval_dataset=rows[:BATCH],
            loss_fn=CLIPLoss(temperature=0.2, learnable=True),
            towers=towers,
            micro_batch=MICRO_BATCH,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        return before, trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("held-out loss: {:.2f} before, {:.2f} after".format(*main()))
