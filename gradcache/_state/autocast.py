"""Autocast's state."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None if autocast is off."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


@contextmanager
def without_autocast(device_types: Iterable[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast keeps a cast of every leaf that requires a gradient, not only of the weights."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
