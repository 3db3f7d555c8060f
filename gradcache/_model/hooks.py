"""Module hooks, which run Python that a shortcut would skip."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooks_of(modules: Iterable[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Each hook, with a name for what it is on."""
    for kind in _KINDS:
        yield from (
            ("every module", h) for h in getattr(nn.modules.module, f"_global{kind}").values()
        )
    for module in modules:
        for kind in _KINDS:
            yield from ((f"a {type(module).__name__}", h) for h in getattr(module, kind).values())


@contextmanager
def hooks_removed(modules: Iterable[nn.Module], package: str) -> Iterator[None]:
    """In here, the forward hooks that a package has put on these modules do not run."""
    tables = [t for m in modules for t in (m._forward_pre_hooks, m._forward_hooks) if t]
    saved = [dict(table) for table in tables]
    try:
        for table, hooks in zip(tables, saved, strict=True):
            for key, hook in hooks.items():
                if getattr(hook, "__module__", "").startswith(package):
                    del table[key]
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.clear()
            table.update(hooks)
