"""Notices a loss that changes an encoder or a column before it calls the one on the other.

The cache was filled before the loss began, so it would answer as if there had been no change.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._compat import version
from gradcache._precision import autocast_dtype

_PLAIN = (bool, int, float, str, type(None))
_LONGEST = 64  # A longer container is data, such as a vocabulary, and only its length is compared.

Reading = dict[tuple[str, str], Any]


def read_encoder(encoder: nn.Module) -> Reading:
    """Modes, hooks, adapters, weights and other settings, by the module's path and their name."""
    found: Reading = {}
    for path, module in encoder.named_modules():
        found |= {(path, name): _summary(value) for name, value in vars(module).items()}
    kinds = {weight.device.type for weight in encoder.parameters()}
    found["", "autocast"] = [autocast_dtype(kind) for kind in sorted(kinds)]
    found["", "default dtype"] = torch.get_default_dtype()
    return found


def read_columns(columns: Sequence[Mapping[str, Any]]) -> Reading:
    return {
        (f"column {index}", key): _summary(value)
        for index, column in enumerate(columns)
        for key, value in column.items()
    }


def changes(before: Reading, after: Reading) -> Iterator[str]:
    for path, name in before | after:
        if before.get((path, name)) != after.get((path, name)):
            yield f"`{name.lstrip('_')}` of {path or 'the model'}"


def _summary(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return repr(value)  # So that NaN equals itself.
    if isinstance(value, Tensor):
        return id(value), value.requires_grad, version(value)
    if isinstance(value, (dict, list, tuple, set)):
        if len(value) > _LONGEST:
            return len(value)
        return [_summary(item) for item in (value.items() if isinstance(value, dict) else value)]
    return id(value)
