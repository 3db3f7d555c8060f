"""Module hooks, which run Python that a shortcut would skip."""

from collections.abc import Iterable, Iterator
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
