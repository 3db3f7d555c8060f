"""Sets a static DDP graph aside for one iteration.

The reducer of a static graph counts each parameter's gradients in its first iteration, replays
included, and with a wrong count it stops reducing, silently. So a dynamic reducer stands in for
it, with the same buckets and the same communication hook.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from gradcache._parallel.buckets import bucketed_parameters, sparse_parameters


@dataclass
class _Original:
    """What is needed to give a wrapper its static graph back."""

    parameters: list[Tensor]
    finds_unused: bool
    # The reducer and its logger, once they have counted. Until then replays would spoil the count,
    # so they are dropped, and made anew afterwards.
    counted: tuple[Any, Any] | None
    has_hook: bool
    waiting: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # See `keep_aside`.


_originals: weakref.WeakKeyDictionary[nn.Module, _Original] = weakref.WeakKeyDictionary()


def set_aside(module: Any, is_deferred: bool) -> bool:
    """Returns whether the graph was static until now. This does not communicate.

    A deferred gradient arrives in the user's backward pass, which may not reach every parameter.
    """
    if not module.static_graph:
        return False
    if set(module.parameters()).isdisjoint(module._module_parameters):
        return False  # `verify` is working on copies in float64, which the reducer does not see.
    buckets = bucketed_parameters(module)
    parameters = [parameter for bucket in reversed(buckets) for parameter in bucket]
    has_counted, hook = module._static_graph_delay_allreduce_enqueued, _hook_name(module)
    counted = (module.reducer, module.logger) if has_counted else None
    original = _Original(parameters, module.find_unused_parameters, counted, bool(hook))
    places = {parameter: index for index, parameter in enumerate(parameters)}
    indices = [[places[parameter] for parameter in bucket] for bucket in buckets]
    finds_unused = is_deferred or not all(parameter.requires_grad for parameter in parameters)
    with _trainable(parameters):
        reducer = dist.Reducer(
            parameters,
            indices,
            [module.bucket_bytes_cap] * len(buckets),
            module.process_group,
            _are_sparse(module, parameters),
            module.bucket_bytes_cap,
            finds_unused,
            module.gradient_as_bucket_view,
            _names(module, parameters),
        )
    reducer.set_logger(logger := dist.Logger(reducer))
    _register_hook(module, reducer, logger, hook)
    _originals[module], replaced = original, module.reducer
    vars(module).update(
        reducer=reducer, logger=logger, static_graph=False, find_unused_parameters=finds_unused
    )
    if not has_counted:
        replaced._remove_autograd_hooks()
    return True


def is_aside(module: Any) -> bool:
    return module in _originals


def keep_aside(module: Any, node: Any) -> None:
    """Have `put_back` do nothing until this autograd node has run, or has been freed.

    DDP ends a forward with a node of its own. If that found the graph static again, it would start
    the reduction of a first iteration.
    """
    if original := _originals.get(module):
        waiting, reference = original.waiting, weakref.ref(node)
        waiting.add(node)
        node.register_prehook(lambda _: waiting.discard(reference()))


def put_back(module: Any) -> None:
    """Undo `set_aside`, if that is in effect. This does not communicate."""
    if (original := _originals.get(module)) is None or original.waiting:
        return
    stand_in, hook, parameters = module.reducer, _hook_name(module), original.parameters
    module.find_unused_parameters = original.finds_unused
    if original.counted:
        module.reducer, module.logger = original.counted
    else:
        with _trainable(parameters):
            are_sparse, names = _are_sparse(module, parameters), _names(module, parameters)
            module._ddp_init_helper(parameters, are_sparse, names, True)
        module.reducer._set_static_graph()
        module.logger._set_static_graph()
    if not (original.counted and original.has_hook):
        _register_hook(module, module.reducer, module.logger, hook)
    module.static_graph = True
    del _originals[module]
    stand_in._remove_autograd_hooks()


def _are_sparse(module: nn.Module, parameters: list[Tensor]) -> list[bool]:
    sparse = sparse_parameters(module)
    return [parameter in sparse for parameter in parameters]


def _names(module: Any, parameters: list[Tensor]) -> dict[int, str]:
    """For DDP's own error messages."""
    names = {parameter: name for name, parameter in module.module.named_parameters()}
    return {index: names.get(parameter, "") for index, parameter in enumerate(parameters)}


def _hook_name(module: Any) -> str:
    """The logger has the only record of a built-in communication hook."""
    return module._get_ddp_logging_data().get("comm_hook", "")


def _register_hook(module: Any, reducer: Any, logger: Any, name: str) -> None:
    if not name:
        return
    logger._set_comm_hook_name(name)
    for hook, state in module._comm_hooks:
        dist._register_comm_hook(reducer, state, hook)
    for kind in dist.BuiltinCommHookType.__members__.values():
        if name == str(kind):
            dist._register_builtin_comm_hook(reducer, kind)
    steps = any(hasattr(p, "_in_backward_optimizers") for p in module._module_parameters)
    if steps and module._lazy_init_ran:
        reducer._set_optimizer_in_backward()


@contextmanager
def _trainable(parameters: list[Tensor]) -> Iterator[None]:
    """A reducer cannot be made for a parameter that has been frozen since the wrapping."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
