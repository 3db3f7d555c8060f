"""The options that `step`, `cached_loss` and `verify` share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch
from torch import nn

from gradcache._errors import UsageError
from gradcache._tower import Forward

Models = nn.Module | Sequence[nn.Module]
Forwards = Forward | Sequence[Forward | None] | None
Device = torch.device | str | int | None
Devices = Device | Sequence[Device]
BatchNorm = Literal["exact", "micro"]
Memory = int | float | str | None
Offload = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    forward: Forwards = None
    device: Devices = None
    scaler: torch.amp.GradScaler | None = None
    batch_norm: BatchNorm = "exact"
    memory: Memory = None
    offload: Offload = "auto"
    progress: bool = False
    check: bool = True
    keeps_graphs: bool = field(default=True, kw_only=True)  # Only `sizing` switches this off.

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Options":
        names = [option.name for option in fields(Options) if not option.kw_only]
        if unknown := [name for name in options if name not in names]:
            raise UsageError(f"There is no option `{unknown[0]}`. The options are {names}.")
        return Options(**options)

    def __post_init__(self) -> None:
        if self.batch_norm not in ("exact", "micro"):
            raise UsageError(f'`batch_norm` must be "exact" or "micro", not {self.batch_norm!r}.')
        if self.scaler is not None and not hasattr(self.scaler, "scale"):
            raise UsageError(f"`scaler` must be a torch.amp.GradScaler, not {self.scaler!r:.60}.")
