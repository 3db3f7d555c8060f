"""DistributedDataParallel: silent while the micro-batches run, then one iteration of its own.

`no_sync` would not do. Under it DDP still broadcasts buffers, so a rank that has failed would leave
the others waiting, and the last replay may miss parameters.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from gradcache._compat import after_backward
from gradcache._errors import InexactError
from gradcache._graphs import Survey
from gradcache._parallel import static_graph
from gradcache._parallel.buckets import bucketed_parameters, sparse_parameters
from gradcache._parallel.handover import loss_with_gradients
from gradcache._ranks.communicator import Communicator, is_alone
from gradcache._ranks.span import members
from gradcache._ranks.wrapper import Wrapper
from gradcache._state.gradients import Gradients

_suspended: list[DistributedDataParallel] = []
_registered: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()
_ended_joins: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class DDP(Wrapper):
    """One DDP module. It `encloses` a step that runs inside its own forward."""

    watches_accumulators = True

    def __init__(self, module: DistributedDataParallel, encloses: bool, is_deferred: bool) -> None:
        for option, is_used in {
            "mixed_precision": module.mixed_precision is not None,
            "delay_all_reduce_named_params": bool(module._delay_all_reduce_params),
            'optimize_ddp="python_reducer"': module._use_python_reducer
            and module not in _suspended,
        }.items():
            if is_used:
                raise InexactError(
                    f"DDP's {option} reduces gradients in its own way, and cannot be combined with "
                    "replays. Leave it out: `step` handles autocast and ranks of uneven size."
                )
        if _is_joining(module):
            raise InexactError(
                "DDP's join() answers for a rank that has run out of batches, and cannot do so in "
                "a step. Take equally many steps on all ranks; their rows may differ. If the "
                "block has ended, delete the variable that holds its `Join` object."
            )
        self._module, self._encloses, self.roots = module, encloses, [module]
        named, names = module.module.named_parameters(), module.parameters_to_ignore
        self._ignored: set[Tensor] = {x for name, x in named if name in names} if names else set()
        self._is_training, self._is_deferred = torch.is_grad_enabled(), is_deferred
        self._owes_static_graph = False  # Whether it is for this step to put one back.
        self.process_group, self.syncs = module.process_group, module.require_backward_grad_sync
        self._arrivals: list[bool] = []  # Gains an entry when a backward pass reaches a parameter.
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)

    @staticmethod
    def among(modules: list[nn.Module], is_deferred: bool) -> list[Wrapper]:
        enclosing = DistributedDataParallel._get_active_ddp_module()
        found = dict.fromkeys([*modules, enclosing])
        wrapped = (module for module in found if isinstance(module, DistributedDataParallel))
        return [DDP(module, module is enclosing, is_deferred) for module in wrapped]

    def ignores(self, leaf: Tensor) -> bool:
        return leaf in self._ignored

    def prepare(self) -> None:
        """Let DDP take over the optimizers that step in the backward pass, as a forward does."""
        if not self._module._lazy_init_ran:
            self._module._lazy_init()
        if self._is_training and not is_alone():
            _reducible(self._module)  # It is remembered, while the wrapper has its own reducer.

    def synchronize(self, ranks: Communicator) -> None:
        """Broadcast the buffers, unless the enclosing forward has."""
        if self._encloses or not self._module._check_sync_bufs_pre_fwd():
            return
        if set(members(self.process_group)) <= set(members(ranks.group)):
            ranks.meet("DDP's broadcast of buffers")
            with ranks.communicating():
                self._module._sync_buffers()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """With this flag, DDP does nothing before or after its module's forward."""
        module = self._module
        before, is_pending = module._use_python_reducer, False
        _suspended.append(module)
        try:
            module._use_python_reducer = True
            if self._is_training and static_graph.set_aside(module, self._is_deferred):
                self._owes_static_graph = True
                if self._hooks:  # The reducer that waited for this loss has gone.
                    self._arrivals.append(True)
            yield
            is_pending = self._is_deferred  # Its gradient has yet to reach DDP.
        finally:
            _suspended.remove(module)
            module._use_python_reducer = before
            if self._owes_static_graph and not is_pending:
                static_graph.put_back(module)

    def after_backward(self) -> None:
        if not (self._is_deferred or (self.syncs and _reducible(self._module))):
            self._end_forward()

    def _end_forward(self) -> None:
        """What DDP does for the buffers after a forward, for a step that it will not reduce."""
        if not self._encloses:
            if self._module._check_sync_bufs_post_fwd():
                self._module._sync_buffers()
            self._module.require_forward_param_sync = self.syncs

    def reduce(self, gradients: Gradients) -> None:
        """Average `.grad` through DDP's own buckets, so that communication hooks apply."""
        self._owes_static_graph = True  # Even if a cached loss set it aside, and was dropped.
        if not (parameters := _reducible(self._module)):
            return
        sparse = sparse_parameters(self._module)
        for parameter in parameters:
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if parameter in sparse else zeros
        loss = loss_with_gradients(parameters, [None] * len(parameters))
        _as_output(self._module, loss).backward()

    def not_reduced(self, leaves: list[Tensor], is_spent: bool) -> list[Tensor]:
        handled = set() if is_spent else set(_reducible(self._module))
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
        if parameters and not self._encloses:
            return _as_output(self._module, loss)
        if self._encloses:
            static_graph.keep_aside(self._module, loss.grad_fn)
        self._end_forward()
        return loss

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
        after_backward(partial(static_graph.put_back, self._module))


def as_forward(module: DistributedDataParallel, call: Callable[[], Tensor]) -> Tensor:
    """Treat `call`, which uses the wrapped module or its parts directly, as a forward."""
    if module._check_sync_bufs_pre_fwd():
        module._sync_buffers()
    with module._inside_ddp_forward():
        output = call()
    return _as_output(module, output)


def _as_output(module: DistributedDataParallel, output: Tensor) -> Tensor:
    """Treat `output` as the result of a forward: DDP reduces when it is backpropagated."""
    before, syncs_buffers = module._use_python_reducer, module.require_forward_param_sync
    try:
        module._use_python_reducer = False
        try:
            module.require_forward_param_sync = False  # They were broadcast before the first pass.
            module._pre_forward(None)
        finally:
            module.require_forward_param_sync = syncs_buffers
        marked = module._post_forward(output)
        # DDP's own node would act on a static graph that has come back before the backward pass.
        return output if static_graph.is_aside(module) else marked
    finally:
        module._use_python_reducer = before


def _reducible(module: DistributedDataParallel) -> list[Tensor]:
    """The trainable parameters in DDP's buckets; none if it would wait for one frozen since."""
    if module not in _registered:
        buckets = bucketed_parameters(module)
        _registered[module] = [parameter for bucket in buckets for parameter in bucket]
    trainable = [parameter for parameter in _registered[module] if parameter.requires_grad]
    would_wait = len(trainable) < len(_registered[module]) and not module.find_unused_parameters
    return [] if would_wait else trainable


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _is_joining(module: DistributedDataParallel) -> bool:
    """DDP's flag stays set after a `join()` block. The only sign of its end is that it is freed."""
    config = module._join_config
    if not config.enable or _ended_joins.get(module) is config:
        return False
    joins = (x for x in gc.get_objects() if issubclass(type(x), Join))
    if any(module in getattr(join, "_joinables", ()) for join in joins):
        return True
    _ended_joins[module] = config  # So that the search is made once.
    return False
