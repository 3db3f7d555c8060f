"""DistributedDataParallel: silent while the micro-batches run, then one iteration of its own.

`no_sync` would not do. Under it DDP still broadcasts buffers, so a rank that has failed would leave
the others waiting, and the last replay may miss parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import InexactError
from gradcache._parallel.handover import loss_with_gradients


def refuse_unsupported(wrapper: DistributedDataParallel) -> None:
    for option, is_used in {
        "mixed_precision": wrapper.mixed_precision is not None,
        "delay_all_reduce_named_params": bool(wrapper._delay_all_reduce_params),
        'optimize_ddp="python_reducer"': wrapper._use_python_reducer and wrapper not in _bypassed,
        "join()": wrapper._join_config.enable,
    }.items():
        if is_used:
            raise InexactError(
                f"DDP's {option} reduces gradients in its own way, and cannot be combined with "
                "replays. Leave it out: `step` handles autocast and ranks of uneven size."
            )


_bypassed: list[DistributedDataParallel] = []
_registered: WeakKeyDictionary[DistributedDataParallel, list[Tensor]] = WeakKeyDictionary()


@contextmanager
def bypassed(wrapper: DistributedDataParallel) -> Iterator[None]:
    """With this flag, DDP does nothing before or after its module's forward."""
    before, wrapper._use_python_reducer = wrapper._use_python_reducer, True
    _bypassed.append(wrapper)
    try:
        yield
    finally:
        _bypassed.pop()
        wrapper._use_python_reducer = before
        # Only `verify` and rehearsals get here with a static graph, which must not count them.
        is_counting = wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued
        if is_counting and not before and torch.is_grad_enabled():
            _renew_reducer(wrapper)


def as_output(wrapper: DistributedDataParallel, output: Tensor) -> Tensor:
    """Treat `output` as the result of a forward: DDP reduces when it is backpropagated."""
    before, wrapper._use_python_reducer = wrapper._use_python_reducer, False
    try:
        wrapper._pre_forward(None)
        return wrapper._post_forward(output)
    finally:
        wrapper._use_python_reducer = before


def as_forward(wrapper: DistributedDataParallel, call: Callable[[], Tensor]) -> Tensor:
    """Treat `call`, which uses the wrapped module or its parts directly, as a forward."""
    with wrapper._inside_ddp_forward():
        output = call()
    return as_output(wrapper, output)


def registered(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The parameters that were trainable when it was made. It reduces no others."""
    if wrapper not in _registered:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        _registered[wrapper] = [p for bucket in buckets for p in bucket.parameters()]
    return _registered[wrapper]


def ignored(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The parameters that the user has told it to leave alone, because each rank has its own."""
    return [
        p for name, p in wrapper.module.named_parameters() if name in wrapper.parameters_to_ignore
    ]


def can_reduce(wrapper: DistributedDataParallel) -> bool:
    """It would wait for the gradient of a parameter that has been frozen since."""
    flags = [parameter.requires_grad for parameter in registered(wrapper)]
    return any(flags) and (all(flags) or wrapper.find_unused_parameters)


def keep_none(unused: list[Tensor]) -> None:
    """From inside a backward pass: drop the zeros that DDP will give these when it ends."""

    def drop() -> None:
        for leaf in unused:
            if leaf.grad is not None and not leaf.grad.to_dense().any():
                leaf.grad = None

    if unused:
        after_backward(drop)


def after_backward(callback: Callable[[], Any]) -> None:
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # Twice, to come after DDP's own callback.


class Arrivals:
    """Notes whether a backward pass reaches these wrappers' parameters.

    DDP reduces once after a forward. If another pass has used that up, it will not for a later one.
    """

    def __init__(self, wrappers: list[DistributedDataParallel]) -> None:
        self._seen: set[bool] = set()
        note = partial(lambda seen, *_: seen.add(True), self._seen)
        parameters = (p for wrapper in wrappers for p in registered(wrapper) if p.requires_grad)
        self._handles = [get_gradient_edge(p).node.register_hook(note) for p in parameters]

    def close(self) -> bool:
        while self._handles:
            self._handles.pop().remove()
        return bool(self._seen)


def reduce(wrapper: DistributedDataParallel) -> None:
    """Average what is in `.grad` through DDP's own buckets, so that communication hooks apply."""
    parameters = [p for p in registered(wrapper) if p.requires_grad]
    sparse = {
        module.weight
        for module in wrapper.module.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in parameters:
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if parameter in sparse else zeros
    as_output(wrapper, loss_with_gradients(parameters, [None] * len(parameters))).backward()


def make_dynamic(wrapper: DistributedDataParallel) -> None:
    """Replace `static_graph` by `find_unused_parameters`, for good. All ranks must do so.

    A static graph counts each parameter's gradients in its first iteration, replays included. With
    a wrong count it stops reducing, silently.
    """
    if wrapper.static_graph:
        wrapper.static_graph, wrapper.find_unused_parameters = False, True
        _renew_reducer(wrapper)


def _renew_reducer(wrapper: Any) -> None:
    wrapper.reducer._remove_autograd_hooks()
    parameters, is_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, is_sparse, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper.reducer._set_static_graph()
    for hook, state in wrapper._comm_hooks:
        dist._register_comm_hook(wrapper.reducer, state, hook)
    _registered.pop(wrapper, None)
