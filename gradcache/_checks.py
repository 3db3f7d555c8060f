"""Refusals that a model's modules, its graphs or its outputs call for in every step."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcache import _tree
from gradcache._audit.probe import VARIABLE, Place
from gradcache._cache.cached_output import CachedOutput
from gradcache._cache.outputs import placeholder
from gradcache._compat import (
    is_recomputed_weight,
    result_shape,
    sequence_number,
    took_batch_statistics,
)
from gradcache._errors import InexactError, NonFiniteError
from gradcache._graphs import Graph
from gradcache._reachable import Reachable, may_use_batch_statistics, variables_of
from gradcache._tensors import fetch
from gradcache._tower import Tower

Entry = tuple[Any, Any]  # A dictionary or a list, and a key in it.
SIDE_CHANNEL = (
    "The loss reads a value that the forward pass left in an attribute or a hook, such as an "
    "auxiliary loss. That holds the last micro-batch's value only. Return it with one row for each "
    "sample, as in `forward=lambda m, b: (m(b), m.features)`, and use it inside `loss_fn`."
)
THROUGH_THE_MODEL = (
    "The loss takes a gradient with respect to the model's weights or inputs, but its graph ends "
    "at the cached outputs. Take a gradient for each sample inside `forward=` and return it, or "
    "read `.grad` after the step."
)
_opacus_allowed = ContextVar("opacus_allowed", default=False)


@contextmanager
def allowing_opacus() -> Iterator[None]:
    """For the one caller that clips and noises the gradient itself."""
    token = _opacus_allowed.set(True)
    try:
        yield
    finally:
        _opacus_allowed.reset(token)


def refuse_unsupported(reachable: Reachable) -> None:
    is_private = any(hasattr(leaf, "grad_sample") for leaf in reachable.weights)
    if is_private and torch.is_grad_enabled() and not _opacus_allowed.get():
        raise InexactError(
            "This model is wrapped by Opacus. Clipping each sample's replayed gradient does not "
            "give the reported epsilon, because one record changes every other record's term. Use "
            "`group_step` or `per_example_step` from gradcache.integrations.opacus."
        )
    for module in reachable.modules:
        if (
            getattr(module, "scale_grad_by_freq", False)
            and module.get_parameter("weight").requires_grad
        ):
            raise InexactError(
                "An embedding with scale_grad_by_freq=True would count words in each micro-batch, "
                "not in the batch. Switch that option off."
            )


def refuse_unseen_batch_norm(graph: Graph, since: int) -> None:
    """For a micro-batch's graph, which shows a call that the search of the model's code missed."""
    for node in _batch_norms(graph, since):
        if result_shape(node)[0] > 1:  # Instance norm is BatchNorm of one row.
            raise InexactError(
                "The model takes batch statistics in a place where gradcache cannot pool them. "
                "Call `F.batch_norm` from a module's `forward`, or accept the statistics of each "
                'micro-batch with batch_norm="micro".'
            )


def refuse_local_batch_norm(graph: Graph, since: int) -> None:
    """For the loss's graph, where there are several ranks."""
    pending, seen = list(_batch_norms(graph, since)), {None}
    while pending:
        if (node := pending.pop()) in seen or _is_all_gather(node):
            continue
        if (
            isinstance(getattr(node, "cached", None), CachedOutput)
            and not node.cached.layout.is_shared
        ):
            raise InexactError(
                "The loss takes BatchNorm statistics of this rank's rows alone. Move that layer "
                'into the model, apply it after `gradcache.gather`, or accept batch_norm="micro".'
            )
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]


def refuse_unpooled_batch_norm(models: Iterable[Reachable]) -> None:
    """For a step that learnt of the other ranks only when its loss communicated."""
    if any(map(may_use_batch_statistics, models)):
        raise InexactError(
            "The loss spans several ranks, but the step could not know that until it called the "
            "loss, so BatchNorm has seen this rank's rows alone. Pass the wrapper as the model, "
            "with `forward=` to choose a tower; or use a loss from gradcache.losses that was made "
            'before the step; or accept batch_norm="micro".'
        )


def _is_all_gather(node: Any) -> bool:
    """Ours, torch's or another library's; not the `Tensor.gather` that indexes."""
    return "gather" in node.name().lower() and not node.name().startswith("GatherBackward")


def _batch_norms(graph: Graph, since: int) -> Iterator[Any]:
    return (
        node
        for node in graph.nodes
        if took_batch_statistics(node) and sequence_number(node) >= since
    )


class OutputCheck:
    """Starts its tests on the device, and waits for their results only in `conclude`."""

    def __init__(self, tensors: list[CachedOutput], must_be_finite: bool) -> None:
        self._tensors, self._must_be_finite = tensors, must_be_finite
        self._shared = [cached for cached in tensors if cached.layout.is_shared]
        trainable = [c for c in tensors if must_be_finite and c.last_trainable is not None]
        self._faults = [cached.varies().any() for cached in self._shared]
        self._faults += [~cached.values().isfinite().all() for cached in trainable]

    def conclude(self, loss: Tensor | None = None) -> None:
        losses = [loss] if loss is not None and self._must_be_finite else []
        found = fetch([*self._faults, *(~loss.isfinite().all() for loss in losses)])
        if any(found[len(self._shared) :]):
            is_padded = any(cached.layout.is_placeholder for cached in self._tensors)
            raise NonFiniteError(
                next(self._non_finite(), None)
                or f"The loss is {losses[0].item()}, although the latents are finite. Look in the "
                "loss for a division by zero, a logarithm of zero or an overflow."
                + " Padded tokens are zeros here, so use `F.normalize` or mask them first."
                * is_padded
            )
        for cached in (c for c, varies in zip(self._shared, found, strict=False) if varies):
            raise cached.not_shared()

    def _non_finite(self) -> Iterator[str]:
        # Outputs without a graph come last, because their infinities may be a mask's.
        for cached in sorted(self._tensors, key=lambda cached: cached.last_trainable is None):
            for index, piece in enumerate(cached.pieces()):
                for position in (~torch.atleast_1d(piece).isfinite()).nonzero()[:1]:
                    row = "" if cached.layout.is_shared else f", row {int(position[0])}"
                    yield (
                        f"{cached.name} is NaN or infinite in micro-batch {index}{row} (counting "
                        "from 0). Check that sample and the weights, and apply any -inf mask in "
                        "the loss. For float16, pass a GradScaler as `scaler=`, which skips such "
                        "steps."
                    )


def refuse_side_channels(
    borrowed: Sequence[Any], towers: Sequence[Tower], tensors: Sequence[CachedOutput], end: int
) -> None:
    """`borrowed` are the nodes that the loss shares with graphs from before the number `end`.

    A value left in an attribute or by a hook is overwritten by each micro-batch, so the loss
    would see the last one's alone.
    """
    for cached in tensors:
        if cached.was_differentiated:
            raise InexactError(
                f"The loss takes a gradient with respect to {cached.name}, from which the model "
                "computes another output. The cache does not know how they are related. Return "
                "the first alone, and compute the other in the loss."
            )
    if not borrowed:
        return
    beginnings = [sorted(call.began for call in tower.first_calls.values()) for tower in towers]
    stops = [*(starts[0] for starts in beginnings[1:]), end]
    for tower, starts, stop in zip(towers, beginnings, stops, strict=True):
        weights = _recomputed_weights(tower)
        times = [sequence_number(node) for node in borrowed if node not in weights]
        read = {bisect_right(starts, time) - 1 for time in times if starts[0] <= time < stop}
        if len(starts) - 1 in read and len(read) < len(tower.batches):
            raise InexactError(SIDE_CHANNEL)


def _recomputed_weights(tower: Tower) -> set[Any]:
    """The nodes of weights that each forward computes anew, the same for every micro-batch."""
    return {
        value.grad_fn
        for module in tower.modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and is_recomputed_weight(module, name)
    }


def entries(activations: Iterable[Place], tower: Tower) -> list[Entry]:
    """Where the last micro-batch has left values that depend on its samples."""
    found: list[Entry] = []
    tables = tower.encoder.reachable.tables if activations else []
    for number, key in activations:
        table = tables[number] if 0 <= number < len(tables) else None
        if isinstance(table, dict) and key in table:
            found.append((table, key))
        elif isinstance(table, list) and len(table) < key * len(tower.batches):
            found += [(table, index) for index in range(len(table))]  # It has not kept them all.
    return [(table, key) for table, key in found if _holds_numbers(table[key])]


def refuse_shared_variables(activations: Iterable[Place], loss_fn: Any) -> None:
    """A global or nonlocal variable cannot be hidden, but the loss's code shows that it is used."""
    left = {name for number, name in activations if number == VARIABLE}
    for name, value in variables_of(loss_fn) if left and isinstance(loss_fn, FunctionType) else ():
        if name in left and _holds_numbers(value):
            raise InexactError(SIDE_CHANNEL)


def _holds_numbers(value: Any) -> bool:
    items = _tree.flatten(value).items
    return any(type(item) in (int, float) or hasattr(item, "dtype") for item in items)


@contextmanager
def hiding(activations: list[Entry]) -> Iterator[None]:
    """In here, any use of these values is refused."""
    hidden = []
    for table, key in activations:
        is_tensor = isinstance(value := table[key], Tensor)
        table[key] = placeholder(InexactError(SIDE_CHANNEL), is_tensor)
        hidden.append((table, key, value, table[key]))
    try:
        yield
    finally:
        for table, key, value, stand_in in hidden:
            entries = table if isinstance(table, dict) else dict(enumerate(table))
            if entries.get(key) is stand_in:  # The loss may have called the model itself.
                table[key] = value


def nodes_in_variables(activations: Iterable[Place], tower: Tower) -> list[Any]:
    """The graphs of the activations that cannot be replaced by `refuse_backward_through`."""
    names = [name for number, name in activations if number == VARIABLE]
    values = tower.encoder.reachable.variables() if names else {}
    items = _tree.flatten([values.get(name) for name in names]).items
    return [item.grad_fn for item in items if isinstance(item, Tensor) and item.grad_fn]


def refuse_backward_through(activations: list[Entry]) -> None:
    """These values can still be logged, but no longer be backpropagated."""

    def guarded(tensor: Tensor) -> Tensor:
        return _Refusal.apply(tensor.detach().requires_grad_()) if tensor.requires_grad else tensor

    for table, key in activations:
        table[key] = _tree.map_tensors(guarded, table[key])


class _Refusal(torch.autograd.Function):
    """The identity, with a backward pass that refuses."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise InexactError(SIDE_CHANNEL)


class GradientGuard(TorchFunctionMode):
    """Refuses a derivative of the cached outputs with respect to what they were computed from."""

    def __init__(self, sources: Callable[[], set[Tensor]]) -> None:
        super().__init__()
        self._sources = sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and not self._sources().isdisjoint(args[1]):
            nodes = Graph(args[0], since=0).nodes
            if any(isinstance(getattr(node, "cached", None), CachedOutput) for node in nodes):
                raise InexactError(THROUGH_THE_MODEL)
        return func(*args, **(kwargs or {}))
