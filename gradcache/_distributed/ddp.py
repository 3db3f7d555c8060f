"""DistributedDataParallel: silent while the micro-batches run, then one iteration of its own.

`no_sync` would not do. Under it DDP still broadcasts buffers, so a rank that has failed would leave
the others waiting, and the last replay may miss parameters.

The reducer of a static graph counts each parameter's gradients in its first iteration, replays
included, and with a wrong count it stops reducing, silently. So a dynamic reducer stands in for it.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradcache._compat import after_backward
from gradcache._distributed import _compat
from gradcache._distributed.collectives import Communicator, is_alone, members
from gradcache._distributed.wrapper import KnownGradients, Wrapper, refuse_any
from gradcache._errors import InexactError
from gradcache._state.gradients import Gradients

_registered: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()  # In its buckets.
# For a static graph that is set aside: how to put it back, and the nodes that must run before that.
_aside: WeakKeyDictionary[nn.Module, tuple[Callable[[Any], None], WeakSet]] = WeakKeyDictionary()


class DDP(Wrapper):
    """One DDP module. It `encloses` a step that runs inside its own forward."""

    watches_accumulators = True

    def __init__(self, module: DistributedDataParallel, encloses: bool, is_deferred: bool) -> None:
        options = {"mixed_precision": module.mixed_precision, **_compat.hidden_options(module)}
        if options.pop("join()"):
            raise InexactError(
                "DDP's join() answers for a rank that has run out of batches, and cannot do so in "
                "a step. Take equally many steps on all ranks; their rows may differ. If the "
                "block has ended, wrap the model again, because DDP keeps no sign of that."
            )
        refuse_any(options, "DDP", ": `step` handles autocast and ranks of uneven size")
        self._module, self._encloses, self.roots = module, encloses, [module]
        named, names = module.module.named_parameters(), module.parameters_to_ignore
        self.ignored = {x for name, x in named if name in names} if names else set()
        self._is_training, self._is_deferred = torch.is_grad_enabled(), is_deferred
        self._owes_static_graph = False  # Whether it is for this step to put one back.
        self.process_group, self.syncs = module.process_group, module.require_backward_grad_sync
        self._arrivals: list[bool] = []  # Gains an entry when a backward pass reaches a parameter.
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close)

    @staticmethod
    def among(modules: list[nn.Module], is_deferred: bool) -> list[Wrapper]:
        enclosing = _compat.enclosing_ddp()
        found = dict.fromkeys([*modules, enclosing])
        wrapped = (module for module in found if isinstance(module, DistributedDataParallel))
        return [DDP(module, module is enclosing, is_deferred) for module in wrapped]

    def prepare(self, ranks: Communicator | None) -> None:
        """Broadcast the buffers if these ranks are DDP's own, unless the enclosing forward has."""
        _compat.initialize_ddp(self._module)
        if self._is_training and not is_alone():
            self.bucketed = dict.fromkeys(_reducible(self._module))
        broadcast = None if self._encloses else _compat.buffer_broadcast(self._module)
        if ranks and broadcast and set(members(self.process_group)) <= set(members(ranks.group)):
            ranks.gather_status("DDP's broadcast of buffers")
            with ranks.communicating():
                broadcast()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        module, is_pending = self._module, False
        if self._is_training and module.static_graph and _compat.has_own_parameters(module):
            _set_aside(module, self._is_deferred)
            self._owes_static_graph = True
            self._arrivals.append(True)  # Any reducer that waited for this loss has gone.
        try:
            with _compat.silenced(module):
                yield
            is_pending = self._is_deferred  # Its gradient has yet to reach DDP.
        finally:
            if self._owes_static_graph and not is_pending:
                _put_back(module)

    def after_backward(self, gradients: Gradients | None) -> None:
        """Average `.grad` through DDP's own buckets, so that communication hooks apply."""
        if gradients is not None:
            self._owes_static_graph = True  # Even if a cached loss set it aside, and was dropped.
        if gradients is not None and self.bucketed:
            sparse = _sparse_parameters(self._module)
            for parameter in (x for x in self.bucketed if x.grad is None):
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if parameter in sparse else zeros
            loss = KnownGradients.apply([None] * len(self.bucketed), *self.bucketed)
            _as_output(self._module, loss).backward()
        elif not self._is_deferred:
            self._end_forward()

    def _end_forward(self) -> None:
        """What DDP does for the buffers after a forward, for a step that it will not reduce."""
        if not self._encloses:
            if broadcast := _compat.buffer_broadcast(self._module, after_forward=True):
                broadcast()
            self._module.require_forward_param_sync = self.syncs

    def defer(self, loss: Tensor) -> Tensor:
        arrivals = self._arrivals = []
        for node in (get_gradient_edge(parameter).node for parameter in self.bucketed):
            self._hooks.enter_context(node.register_hook(lambda *_: arrivals.append(True)))
        if self.bucketed and not self._encloses:
            return _as_output(self._module, loss)
        if self._encloses and self._module in _aside:
            _keep_aside(self._module, loss.grad_fn)
        self._end_forward()
        return loss

    def before_replay(self) -> bool:
        """DDP reduces once after a forward. A pass that has reached a parameter used that up."""
        self._hooks.close()
        return bool(self._arrivals)

    def after_replay(self, unused: list[Tensor]) -> None:
        """Drop the zeros that DDP will give to the unused parameters when the pass ends."""

        def drop() -> None:
            for leaf in without_gradient:
                if leaf.grad is not None and not leaf.grad.to_dense().any():
                    leaf.grad = None

        if without_gradient := [leaf for leaf in unused if leaf.grad is None]:
            after_backward(drop)
        after_backward(partial(_put_back, self._module))


def as_forward(module: nn.Module, call: Callable[[], Tensor]) -> Tensor:
    """Treat `call`, which uses the wrapped module or its parts directly, as a forward."""
    if broadcast := _compat.buffer_broadcast(module):
        broadcast()
    with _compat.inside_forward(module):
        output = call()
    return _as_output(module, output)


def _as_output(module: nn.Module, output: Tensor) -> Tensor:
    """DDP's own node would act on a static graph that has come back before the backward pass."""
    marked = _compat.as_output(module, output)
    return output if module in _aside else marked


def _reducible(module: DistributedDataParallel) -> list[Tensor]:
    """The trainable parameters in DDP's buckets; none if it would wait for one frozen since."""
    if module not in _registered:  # Reading the buckets allocates a copy of the gradients.
        _registered[module] = [parameter for bucket in _buckets(module) for parameter in bucket]
    trainable = [parameter for parameter in _registered[module] if parameter.requires_grad]
    would_wait = len(trainable) < len(_registered[module]) and not module.find_unused_parameters
    return [] if would_wait else trainable


def _buckets(module: nn.Module) -> list[list[Tensor]]:
    if (buckets := _compat.buckets(module)) is None:
        raise InexactError(
            "This model has sparse gradients, and parameters were frozen or unfrozen after DDP "
            "was made, so it is not known which ones DDP reduces. Wrap the model again."
        )
    return buckets


def _sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those of which DDP expects a sparse gradient."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return {layer.weight for layer in module.modules() if isinstance(layer, kinds) and layer.sparse}


def _set_aside(module: nn.Module, is_deferred: bool) -> None:
    """A deferred gradient arrives in the user's backward pass, which may miss some parameters."""
    buckets = _buckets(module)
    finds_unused = is_deferred or not all(x.requires_grad for bucket in buckets for x in bucket)
    undo = _compat.make_graph_dynamic(module, buckets, _sparse_parameters(module), finds_unused)
    _aside[module] = undo, WeakSet()


def _keep_aside(module: nn.Module, node: Any) -> None:
    """Have `_put_back` do nothing until this autograd node has run, or has been freed.

    DDP ends a forward with a node of its own. If that found the graph static again, it would start
    the reduction of a first iteration.
    """
    (_, waiting), reference = _aside[module], weakref.ref(node)
    waiting.add(node)
    node.register_prehook(lambda _: waiting.discard(reference()))


def _put_back(module: nn.Module) -> None:
    if module in _aside and not _aside[module][1]:
        undo, _ = _aside.pop(module)
        undo(module)
