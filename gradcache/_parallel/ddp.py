"""DistributedDataParallel: silent while the micro-batches run, then one iteration of its own.

`no_sync` would not do. Under it DDP still broadcasts buffers, so a rank that has failed would leave
the others waiting; a static graph asserts; and the last replay may miss parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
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
    return any(flags) and (
        all(flags) or (wrapper.find_unused_parameters and not wrapper.static_graph)
    )


def keep_none(unused: list[Tensor]) -> None:
    """From inside a backward pass: drop the zeros that DDP will give these when it ends."""

    def drop() -> None:
        for leaf in unused:
            if leaf.grad is not None and not leaf.grad.to_dense().any():
                leaf.grad = None

    queue = torch.autograd.Variable._execution_engine.queue_callback
    if unused:
        queue(lambda: queue(drop))  # Twice, to come after DDP's own callback.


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
    forget_static_graph(wrapper)


def forget_static_graph(wrapper: DistributedDataParallel) -> None:
    """A static graph counts each parameter's gradients in its first iteration, replays included.

    So each step is made a first iteration, which reduces whatever it counted.
    """
    if wrapper.static_graph and wrapper._static_graph_delay_allreduce_enqueued:
        wrapper.reducer._reset_state()
        wrapper._static_graph_delay_allreduce_enqueued = False
