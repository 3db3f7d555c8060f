"""The options that `step`, `cached_loss` and `verify` share."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import nn

from gradcache._errors import UsageError, warn

Forward = Callable[[Any, Any], Any]
Models = nn.Module | Sequence[nn.Module]
Forwards = Forward | Sequence[Forward | None] | None
Device = torch.device | str | int | None
Devices = Device | Sequence[Device]
BatchNorm = Literal["exact", "micro"]
StateOption = Literal["exact", "micro"]
Memory = int | float | str | None
Offload = str | os.PathLike[str]

_NOT_DIRECTORIES = re.compile(r"cpu|host|ram|disk|nvme|gpu|cuda(:\d+)?|none|true|false|auto")
_LEAST_MEMORY = 1024  # Bytes. A smaller budget was probably meant in another unit.


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `step`, whose docstring explains them."""

    forward: Forwards = None
    device: Devices = None
    scaler: torch.amp.GradScaler | None = None
    batch_norm: BatchNorm = "exact"
    memory: Memory = None
    offload: Offload = "auto"
    progress: bool = False
    check: bool = True
    has_aux: bool = False
    state: StateOption = "exact"

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(Options)]
        if unknown := [name for name in options if name not in names]:
            raise UsageError(f"There is no option `{unknown[0]}`. The options are {names}.")
        return Options(**options)

    def __post_init__(self) -> None:
        if self.batch_norm not in ("exact", "micro"):
            raise UsageError(f'`batch_norm` must be "exact" or "micro", not {self.batch_norm!r}.')
        if self.state not in ("exact", "micro"):
            raise UsageError(f'`state` must be "exact" or "micro", not {self.state!r}.')
        if self.scaler is not None and not hasattr(self.scaler, "scale"):
            raise UsageError(f"`scaler` must be a torch.amp.GradScaler, not {self.scaler!r:.60}.")
        if isinstance(self.scaler, type):
            raise UsageError(
                f"`scaler` is the class {self.scaler.__name__}. Make one before the training loop, "
                'as in `scaler = torch.amp.GradScaler("cuda")`, and pass that.'
            )
        self._warn_of_mistakes()

    def _warn_of_mistakes(self) -> None:
        """These values work, but do not mean what they seem to."""
        offload, memory = self.offload, self.memory
        is_name = isinstance(offload, str) and offload != "auto"
        if is_name and _NOT_DIRECTORIES.fullmatch(str(offload).lower()):
            warn(
                f"offload={offload!r} names a directory, and tensors will wait in files there. "
                'For host memory, leave the default, "auto". If you mean the directory, write '
                f'"./{offload}".'
            )
        if isinstance(memory, (int, float)) and memory is not True and 1 <= memory < _LEAST_MEMORY:
            warn(
                f"memory={memory} is a number of bytes, which is too few to keep anything. Give a "
                f'unit, as in memory="{memory}GiB".'
            )
        for name in ("check", "progress", "has_aux"):
            if isinstance(value := getattr(self, name), str):
                warn(f"{name}={value!r} is a string, and counts as {bool(value)}. Pass a bool.")

    @property
    def pools_statistics(self) -> bool:
        return self.batch_norm != "micro"
