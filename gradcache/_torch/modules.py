"""The tables in which a module keeps its buffers, parameters and hooks, and torch's base layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution

__all__ = ["BatchNorm", "Convolution"]

_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[kind] for kind in _HOOKS if kind in vars(module)]


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """These modules' own buffers, without those of their submodules."""
    return [x for module in modules for x in module._buffers.values() if x is not None]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def contents_of(module: nn.Module) -> list[Any]:
    """A module's parameters, submodules, forward hooks and the attributes that its author set."""
    return [
        *module._parameters.values(),
        *module._modules.values(),
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *attributes_of(module),
    ]


def attributes_of(module: nn.Module) -> list[Any]:
    """Those that its author set."""
    return [item for key, item in vars(module).items() if key not in _INTERNALS]


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if this is its result."""
    children = module._modules  # A scripted module's has no `get`.
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def batch_counters(modules: Iterable[nn.Module]) -> list[Tensor]:
    name = "num_batches_tracked"
    counters = (module._buffers[name] for module in modules if name in module._buffers)
    return [counter for counter in counters if counter is not None]


def is_recomputed_weight(module: nn.Module, name: str) -> bool:
    """Whether weight norm, spectral norm or pruning sets this attribute anew in each forward."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def hooks_of(modules: Iterable[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Each hook that runs with these modules, after a name for what it is on."""
    for kind in _HOOKS:
        for hook in getattr(nn.modules.module, f"_global{kind}").values():
            yield "every module", hook
        for module in modules:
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
