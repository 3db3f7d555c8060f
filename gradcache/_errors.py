"""The library's errors. Each message gives the cause and the remedy."""

import inspect
import warnings

import torch


class GradCacheError(Exception):
    """Base of every error that gradcache raises."""


class UsageError(GradCacheError, ValueError):
    """An argument, a batch, an output or a loss that cannot be used as it is."""


class InexactError(GradCacheError, RuntimeError):
    """The step would not have given the full batch's result."""


class OutOfMemoryError(GradCacheError, torch.OutOfMemoryError):
    """No size of micro-batch fits."""


class NonFiniteError(GradCacheError, FloatingPointError):
    """A latent or the loss is NaN or infinite."""


class StorageError(GradCacheError, OSError):
    """What must wait in a file could not be written or read, as when the disk is full."""


def warn(message: str) -> None:
    """A warning that points at the line which called into gradcache."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "gradcache":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
