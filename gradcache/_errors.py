"""The library's errors. Each message gives the cause and the remedy."""


class GradCacheError(Exception):
    """Base of every error that gradcache raises."""


class UsageError(GradCacheError, ValueError):
    """An argument, a batch, an output or a loss that cannot be used as it is."""


class InexactError(GradCacheError, RuntimeError):
    """The step would not have given the full batch's result."""


class NonFiniteError(GradCacheError, FloatingPointError):
    """A latent or the loss is NaN or infinite."""


class StorageError(GradCacheError, OSError):
    """What must wait in a file could not be written or read, as when the disk is full."""
