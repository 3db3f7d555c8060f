"""The library's errors. Each message gives the cause and the remedy."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch


class GradCacheError(Exception):
    """The base of every error that gradcache raises. The step that raised it has been undone."""


class GradCacheWarning(UserWarning):
    """The category of every warning that gradcache gives."""


class UsageError(GradCacheError, ValueError):
    """An argument, a batch, an output or a loss that cannot be used as it is."""


class InexactError(GradCacheError, RuntimeError):
    """The step would not have given the full batch's result."""


class StartOver(InexactError):
    """The step has learnt something about the model too late. It is undone, and tried once more."""


class OutOfMemoryError(GradCacheError, torch.OutOfMemoryError):
    """No size of micro-batch fits."""


class NonFiniteError(GradCacheError, FloatingPointError):
    """A latent or the loss is NaN or infinite."""


class StorageError(GradCacheError, OSError):
    """What must wait in a file could not be written or read, as when the disk is full."""


# cuDNN swallows a failed allocation and reports that no engine is left. The last two are limits on
# the size of one tensor, which a smaller micro-batch also keeps.
_TOO_LARGE = (
    "out of memory",
    "can't allocate memory",
    "ALLOC_FAILED",
    "unable to find an engine",
    "CUDNN_STATUS_NOT_SUPPORTED",
    "canUse32BitIndexMath",
    "Invalid buffer size",
)


def is_too_large(error: BaseException) -> bool:
    """Whether the device failed because of the size of its work. Most libraries only say so."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _TOO_LARGE)
    )


@contextmanager
def blaming_the_loss() -> Iterator[None]:
    """Mark any error in here as the loss's, for `is_from_the_loss`."""
    try:
        yield
    except Exception as error:
        vars(error)["_gradcache_in_loss"] = True
        raise


def is_from_the_loss(error: BaseException) -> bool:
    return "_gradcache_in_loss" in vars(error)


def callers_line() -> str:
    """The innermost line of the user's or a model's code that is running, as " at file:line"."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package not in ("gradcache", "torch", "contextlib"):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


_warned: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


def warn_once(about: tuple[object, str], message: str) -> None:
    """Warn once for each model and topic."""
    model, topic = about
    if topic not in _warned.setdefault(model, set()):
        _warned[model].add(topic)
        warn(message)


def warn(message: str) -> None:
    """A warning that points at the line which called into gradcache."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "gradcache":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GradCacheWarning, stacklevel=level)
