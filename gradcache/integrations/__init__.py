"""Adapters for other libraries. `import gradcache` imports none of them."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradcache._errors import GradCacheError


class MissingExtraError(GradCacheError, ImportError):
    """An integration was imported without the library that it adapts."""


@contextmanager
def needs_extra(module: str) -> Iterator[None]:
    """Wraps an integration's imports."""
    extra = module.replace("_", "-")
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"gradcache.integrations.{module} needs the package {error.name!r}. Install the "
            f'`{extra}` extra: pip install "/path/to/gradcache[{extra}]".'
        ) from error
