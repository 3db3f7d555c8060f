"""DistributedDataParallel: silent while the micro-batches run, then one iteration of its own.

`no_sync` would not do. Under it DDP still broadcasts buffers, so a rank that has failed would leave
the others waiting, and the last replay may miss parameters.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import InexactError
from gradcache._model.graphs import Survey
from gradcache._parallel.handover import loss_with_gradients
from gradcache._ranks.communicator import is_alone
from gradcache._ranks.wrapper import Wrapper
from gradcache._state.gradients import Gradients
from gradcache._torch.autograd import after_backward

_suspended: list[DistributedDataParallel] = []
_registered: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()


class DDP(Wrapper):
    """One DDP module. It `encloses` a step that runs inside its own forward."""

    watches_accumulators = True

    def __init__(self, module: DistributedDataParallel, encloses: bool) -> None:
        for option, is_used in {
            "mixed_precision": module.mixed_precision is not None,
            "delay_all_reduce_named_params": bool(module._delay_all_reduce_params),
            'optimize_ddp="python_reducer"': module._use_python_reducer
            and module not in _suspended,
            "join()": module._join_config.enable,
        }.items():
            if is_used:
                raise InexactError(
                    f"DDP's {option} reduces gradients in its own way, and cannot be combined with "
                    "replays. Leave it out: `step` handles autocast and ranks of uneven size."
                )
        self._module, self._encloses = module, encloses
        self.process_group, self.syncs = module.process_group, module.require_backward_grad_sync
        self._arrivals: list[bool] = []  # Gains an entry when a backward pass reaches a parameter.
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)

    @staticmethod
    def among(modules: list[nn.Module]) -> list[Wrapper]:
        enclosing = DistributedDataParallel._get_active_ddp_module()
        found = dict.fromkeys([*modules, enclosing])
        return [DDP(m, m is enclosing) for m in found if isinstance(m, DistributedDataParallel)]

    def prepare(self) -> None:
        """Replace `static_graph` by `find_unused_parameters`, for good. All ranks do so.

        A static graph counts each parameter's gradients in its first iteration, replays included.
        With a wrong count it stops reducing, silently.
        """
        if self._module.static_graph and torch.is_grad_enabled() and not is_alone():
            self._module.static_graph, self._module.find_unused_parameters = False, True
            _renew_reducer(self._module)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """With this flag, DDP does nothing before or after its module's forward."""
        module = self._module
        before, module._use_python_reducer = module._use_python_reducer, True
        _suspended.append(module)
        try:
            yield
        finally:
            _suspended.pop()
            module._use_python_reducer = before
            # Only `verify` and rehearsals get here with a static graph, which must not count them.
            is_counting = module.static_graph and not module._static_graph_delay_allreduce_enqueued
            if is_counting and not before and torch.is_grad_enabled():
                _renew_reducer(module)

    def reduce(self, gradients: Gradients) -> None:
        """Average `.grad` through DDP's own buckets, so that communication hooks apply."""
        if not (parameters := _reducible(self._module)):
            return
        sparse = {
            module.weight
            for module in self._module.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        for parameter in parameters:
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if parameter in sparse else zeros
        loss = loss_with_gradients(parameters, [None] * len(parameters))
        _as_output(self._module, loss).backward()

    def not_reduced(self, leaves: list[Tensor], is_spent: bool) -> list[Tensor]:
        named, ignored = self._module.module.named_parameters(), self._module.parameters_to_ignore
        handled: set[Tensor] = {parameter for name, parameter in named if name in ignored}
        handled.update([] if is_spent else _reducible(self._module))
        return [leaf for leaf in leaves if leaf not in handled]

    def check_deferral(self, survey: Survey) -> None:
        if survey.has_reentrant_checkpoint:
            raise InexactError(
                "Under DDP, `cached_loss` cannot replay reentrant activation checkpointing. Pass "
                "use_reentrant=False to the checkpoints, or use `step`."
            )

    def defer(self, loss: Tensor) -> Tensor:
        parameters, arrivals = _reducible(self._module), self._arrivals
        nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks += [node.register_hook(lambda *_: arrivals.append(True)) for node in nodes]
        return _as_output(self._module, loss) if parameters and not self._encloses else loss

    def before_replay(self) -> bool:
        """DDP reduces once after a forward. A pass that has reached a parameter used that up."""
        _remove(self._hooks)
        return bool(self._arrivals)

    def after_replay(self, unused: list[Tensor]) -> None:
        """Drop the zeros that DDP will give to the unused parameters when the pass ends."""

        def drop() -> None:
            for leaf in without_gradient:
                if leaf.grad is not None and not leaf.grad.to_dense().any():
                    leaf.grad = None

        if without_gradient := [leaf for leaf in unused if leaf.grad is None]:
            after_backward(drop)


def as_forward(module: DistributedDataParallel, call: Callable[[], Tensor]) -> Tensor:
    """Treat `call`, which uses the wrapped module or its parts directly, as a forward."""
    with module._inside_ddp_forward():
        output = call()
    return _as_output(module, output)


def _as_output(module: DistributedDataParallel, output: Tensor) -> Tensor:
    """Treat `output` as the result of a forward: DDP reduces when it is backpropagated."""
    before, module._use_python_reducer = module._use_python_reducer, False
    try:
        module._pre_forward(None)
        return module._post_forward(output)
    finally:
        module._use_python_reducer = before


def _reducible(module: DistributedDataParallel) -> list[Tensor]:
    """The trainable parameters in DDP's buckets; none if it would wait for one frozen since."""
    if module not in _registered:
        buckets = module.reducer._get_zeros_like_grad_buckets()
        _registered[module] = [p for bucket in buckets for p in bucket.parameters()]
    trainable = [parameter for parameter in _registered[module] if parameter.requires_grad]
    would_wait = len(trainable) < len(_registered[module]) and not module.find_unused_parameters
    return [] if would_wait else trainable


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _renew_reducer(module: Any) -> None:
    module.reducer._remove_autograd_hooks()
    parameters, is_sparse = module._build_params_for_reducer()
    names = module._build_debug_param_to_name_mapping(parameters)
    module._ddp_init_helper(parameters, is_sparse, names, module.static_graph)
    if module.static_graph:
        module.reducer._set_static_graph()
    for hook, state in module._comm_hooks:
        dist._register_comm_hook(module.reducer, state, hook)
    _registered.pop(module, None)
