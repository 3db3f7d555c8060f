"""Saves a loss's own parameters with each checkpoint, which sentence-transformers does not do."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from gradcache.integrations._trainer.loss_file import LOSS_FILE, read_state, write_state


class SavesLoss(TrainerCallback):
    """Writes `get_state()` into each checkpoint, and reads it back when training resumes."""

    def __init__(self, get_state: Callable[[], dict[str, Tensor]], name: str) -> None:
        self.get_state, self._name = get_state, name

    def _file(self, args: Any, state: Any) -> Path:
        return Path(args.output_dir, f"checkpoint-{state.global_step}", self._name)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            write_state(self._file(args, state), self.get_state())

    @torch.no_grad()
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.global_step:
            return
        own, remedy = self.get_state(), "and the `output_dir` that the checkpoint was saved with"
        saved = read_state(self._file(args, state), own, remedy)
        for key, value in own.items():
            value.copy_(saved[key])


def ensure_saving(trainer: Trainer, get_state: Callable[[], dict[str, Tensor]]) -> None:
    """Add the callback, under a name that is free, unless the user has given it to the trainer."""
    others = [each for each in trainer.callback_handler.callbacks if isinstance(each, SavesLoss)]
    if all(each.get_state != get_state for each in others):
        name = f"loss.{len(others)}.pt" if others else LOSS_FILE
        trainer.add_callback(SavesLoss(get_state, name))
