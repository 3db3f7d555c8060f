"""Runs of `step` and of plain autograd on one model and batch, each undone afterwards.

The reference is one call of the model on the whole batch, and shares no code with the step's cache.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.graph import get_gradient_edge

from gradcache import _tree
from gradcache._arguments import Arguments
from gradcache._assembly import Assembly, take_step
from gradcache._audit.draws import FixedDraws
from gradcache._calling import call_loss_with_aux, call_model
from gradcache._compat import (
    BatchNorm,
    buffers_of,
    next_sequence_number,
    parameter_table,
    run_backward,
)
from gradcache._errors import UsageError
from gradcache._graphs import Graph
from gradcache._inputs import packing, rows
from gradcache._inputs.collating import iterate
from gradcache._inputs.loaders import unshared, without_refills
from gradcache._inputs.splitting import AutoSplit, MicroBatches, split
from gradcache._options import Forward
from gradcache._precision import autocast_dtype, without_autocast
from gradcache._state.buffers import TensorCopies
from gradcache._state.snapshot import in_modes
from gradcache._transaction import open_transaction

Outcome = dict[str, Tensor | None]  # The loss, the gradients and the state, by name.


class _Stream:
    """One tower's micro-batches and its whole batch. `reference` says what that is, if anything."""

    def __init__(self, source: Any, whole: Any) -> None:
        if isinstance(source, AutoSplit):  # The batch fits, so it would not be cut.
            source = split(source.batch, 2, collate=source.collate)
        if not isinstance(source, MicroBatches):
            batches, collation = iterate(source, keeps_all=True)
            source = MicroBatches(list(unshared(without_refills(batches))), collation)
        # Backward passes must not reach, and free, the graph that made an input.
        cut_off = cache(lambda x: x.detach().requires_grad_() if x.requires_grad else x)
        self._batches, self._samples, self.inputs = copy.copy(source), list[Any](), list[Tensor]()
        self._batches[:] = [_tree.map_tensors(cut_off, batch) for batch in source]
        tensors = [x for x in _tree.flatten([*self._batches]).items if isinstance(x, Tensor)]
        self.reference = "the full batch"
        if whole is None and source.collation:
            self._samples = source.collation.samples_of(list(range(len(source))))
        if self._samples and all(self._samples):
            self.reference += " of collated samples"
        elif whole is None and any(map(packing.origin_of, tensors)):
            self._samples, whole = [], packing.whole_batch(source)
        elif whole is None:
            self._samples, whole = [], rows.join(self._batches)
            self.inputs = [tensor for tensor in dict.fromkeys(tensors) if tensor.requires_grad]
            self.reference += "" if source.is_in_order else " of joined micro-batches"
        self._whole = _tree.map_tensors(cut_off, whole)
        self.reference *= whole is not None or bool(self._samples)

    def batches(self) -> MicroBatches:
        """Samples are collated anew, because a collator's draws may be held still now."""
        if self._samples and (collation := self._batches.collation):
            self._batches[:] = map(collation.collate_copies, self._samples)
        return self._batches

    def whole(self) -> Any:
        if self._samples and (collation := self._batches.collation):
            return collation.collate_copies([x for samples in self._samples for x in samples])
        return rows.join(self._batches) if self.inputs else self._whole


class Runs:
    """The model, the loss and the micro-batches that `verify` was given."""

    def __init__(self, given: Arguments, whole: Any) -> None:
        towers, wholes = given.streams(), whole if given.has_towers else [whole]
        wholes = [None] * len(towers) if whole is None else wholes
        if not isinstance(wholes, (tuple, list)) or len(wholes) != len(towers):
            raise UsageError(
                f"With {len(towers)} towers, `whole` must be a tuple with the full batch of each."
            )
        self._streams = [_Stream(x.batches, each) for x, each in zip(towers, wholes, strict=True)]
        references = dict.fromkeys(stream.reference for stream in self._streams)
        self.reference = "" if "" in references else " and ".join(references)
        # A scaler would only multiply both sides.
        self._given, self.options = given, replace(given.options, scaler=None)
        self._forwards, self.is_checked = [tower.forward for tower in towers], given.options.check
        self._named = {f"tower {i}: " if towers[1:] else "": t.model for i, t in enumerate(towers)}
        if isinstance(given.loss_fn, nn.Module):
            self._named["loss: "] = given.loss_fn
        self.state = self._assemble(batch_norm="micro").state
        self._drawn: set[int] = set()  # The generators that the forward was seen to move.

    def _assemble(self, **options: Any) -> Assembly:
        forward = self._forwards if self._given.has_towers else self._forwards[0]
        chosen = replace(self.options, **{"check": self.is_checked, "forward": forward, **options})
        arguments = self._given.with_streams([stream.batches() for stream in self._streams])
        parts = Assembly(arguments._replace(options=chosen), remembers_audit=False)
        parts.state.random.claim_all()  # Both sides must start from the same random state.
        return parts

    def side_by_side(self) -> tuple[Outcome, Outcome, bool] | None:
        """The step's outcome, plain autograd's, and whether any draws had to be held still."""
        modules, random = self.state.modules, self.state.random
        resting = {module: False for module in modules if not isinstance(module, BatchNorm)}

        def fixed() -> FixedDraws:
            return FixedDraws(random, random.outside_torch(self._drawn))

        for modes, draws in (({}, None), ({}, fixed), (resting, fixed), (resting, None)):
            with in_modes(modes):
                theirs: Outcome = {}
                with suppress(RuntimeError) if draws else nullcontext():  # A constant may not do.
                    theirs = self._outcome(partial(self._plain, draws() if draws else None))
                loss = theirs.get("loss")
                if loss is not None and (loss.isfinite().all() or not draws):
                    return self.step(draws() if draws else None), theirs, bool(modes or draws)
        return None

    def step(self, draws: FixedDraws | None = None, **options: Any) -> Outcome:
        def run() -> Tensor:  # A graph made before the call is kept for the other runs.
            with draws or nullcontext():
                return take_step(self._assemble(**options), frees_shared_graph=False)

        return self._outcome(run)

    def _plain(self, draws: FixedDraws | None) -> Tensor | None:
        """None if the forward draws random numbers."""
        encoders = [tower.encoder for tower in self._assemble(batch_norm="micro").towers]
        random, began, outputs = self.state.random, next_sequence_number(), []
        with draws or nullcontext():
            start = random.capture()
            for encoder, stream in zip(encoders, self._streams, strict=True):
                outputs.append(encoder.call_on_copy(stream.whole()))
                if autocast_dtype(encoder.device_type):
                    outputs[-1] = _tree.map_tensors(_out_of_half, outputs[-1])
            if draws:
                draws.hold()
            self._drawn |= (moved := random.moved_since(start))
            if moved or (draws and draws.unheld):
                return None
            given = tuple(outputs) if self._given.has_towers else outputs[0]
            loss, _ = call_loss_with_aux(self._given.loss_fn, given, self.options.has_aux)
            # Activation checkpointing would move the state a second time, and `step` does not.
            state = TensorCopies(buffers_of(self.state.modules))
            if loss.requires_grad:
                roots, grads = [get_gradient_edge(loss)], [torch.ones_like(loss)]
                with without_autocast(*self.state.device_types):
                    run_backward(roots, grads, bool(Graph([loss], began).borrowed), None)
        state.restore()
        return loss

    def _outcome(self, run: Callable[[], Tensor | None]) -> Outcome:
        """Start from no gradients, and undo more than a rollback does: weights and attributes."""
        parts = self._assemble(batch_norm="micro")
        leaves = [*parts.state.weights, *(x for stream in self._streams for x in stream.inputs)]
        trainable = [leaf for leaf in leaves if leaf.requires_grad]
        opened = open_transaction(parts.state, parts.ranks, diverted=trainable, undo=True)
        with opened, parts.state.preserved() as before:
            before.buffers.copies.include(parts.state.weights)
            if (loss := run()) is None:
                return {}
            names = {
                x: f"tensor {index} of shape {list(x.shape)}" for index, x in enumerate(leaves)
            }
            for prefix, part in reversed(self._named.items()):
                named = *part.named_parameters(), *part.named_buffers()
                names |= {tensor: prefix + name for name, tensor in named}
            found = {"loss": loss.detach(), **{f"{names[x]}.grad": x.grad for x in trainable}}
            unmoved = {x for x in leaves if torch.equal(x, before.buffers.copies.values.get(x, x))}
            for tensor in (tensor for tensor in names if tensor not in unmoved):
                found[names[tensor]] = tensor.detach().clone()
                if not tensor.requires_grad and tensor.grad is not None:
                    found[f"the grad of {names[tensor]}"] = tensor.grad.clone()
            return found

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        modules, weights = self.state.modules, self.state.weights
        with ExitStack() as stack:
            # Converting a parameter drops the node that adds to its `.grad`, and a wrapper's hook.
            may_be_wrapped = dist.is_available() and dist.is_initialized()
            stand_ins = _replace_parameters(modules, stack) if may_be_wrapped else {}
            inputs = (tensor for stream in self._streams for tensor in stream.inputs)
            for tensor in {*weights, *inputs, *buffers_of(modules)}.difference(stand_ins):
                if tensor.is_leaf:
                    stack.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = double(tensor.data)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            stack.enter_context(without_autocast(*self.state.device_types))
            self._forwards = [partial(_on_doubles, each or call_model) for each in self._forwards]
            yield


def _on_doubles(forward: Forward, model: nn.Module, batch: Any) -> Any:
    return forward(model, _tree.map_tensors(cache(double), batch))


def double(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return tensor


def _out_of_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _replace_parameters(modules: list[nn.Module], stack: ExitStack) -> dict[Tensor, nn.Parameter]:
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for table in map(parameter_table, modules):
        for name, weight in [(name, x) for name, x in table.items() if x is not None]:
            if weight not in stand_ins:
                stand_ins[weight] = nn.Parameter(double(weight.detach()), weight.requires_grad)
            stack.callback(table.__setitem__, name, weight)
            table[name] = stand_ins[weight]
    return stand_ins
