"""A model with its stream of micro-batches, and what the replay must know about each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from gradcache import _tree
from gradcache._batches import per_sample
from gradcache._cache.latents import Latents
from gradcache._cache.unpacking import Unpacking
from gradcache._calling import call_model
from gradcache._device import cudagraphs, transfer
from gradcache._errors import UsageError
from gradcache._model import graphs
from gradcache._model.reach import Reach
from gradcache._refusals.outputs import refuse_samples_second
from gradcache._refusals.refills import without_refills
from gradcache._stash import Stash, Stored
from gradcache._state.buffers import Buffers, Values, power_iteration_vectors
from gradcache._state.generators import RandomState

Forward = Callable[[Any, Any], Any]


@dataclass(eq=False)
class MicroBatch:
    index: int
    inputs: list[Any]
    structure: _tree.Node | None
    rows: int | None
    shapes: tuple[torch.Size, ...]
    protect: bool = True  # Until a pass has shown that the model leaves its input alone.
    random: RandomState = field(default_factory=list)  # As the first pass found it.
    clock: int = 0  # The number of its first autograd node.
    is_done: bool = False  # Whether it was backpropagated without a replay.

    arrived: list[Any] | None = None  # The inputs as they came, until the next ones are read.

    @property
    def elements(self) -> int:
        return sum(map(torch.Size.numel, self.shapes))

    def leaves(self) -> list[Any]:
        if self.arrived is not None:  # This saves fetching back what was just put away.
            leaves, self.arrived = self.arrived, None
            return leaves
        loaded = {leaf: leaf.load() for leaf in self.inputs if type(leaf) is Stored}
        return [loaded[leaf] if type(leaf) is Stored else leaf for leaf in self.inputs]


class Tower:
    def __init__(
        self,
        model: nn.Module,
        source: Iterable[Any],
        forward: Forward | None,
        device: Any,
        name: str,
    ) -> None:
        self.model = model
        self.source = source
        self.forward = forward or call_model
        self.has_custom_forward = forward is not None
        self.device = resolve_device(model, device)
        self.reach = Reach(model, forward)
        self.latents = Latents(name, self.reach.modules, length_hint(source))
        self.batches: list[MicroBatch] = []
        self.unpacking = Unpacking()
        self.is_repeatable = False  # Whether it is proven that a replay needs no check.
        self.proxies: dict[Tensor, Tensor] = {}  # For each input that needs a gradient, a leaf.
        self.buffers: Buffers  # As this tower's first pass found them.
        self._once: list[Values] = []
        self._graph_sizes: set[int] = set()
        self._materialize()
        if cudagraphs.in_use() and isinstance(source, (list, tuple)):
            self.source = cudagraphs.rescue_inputs(self.source)

    def begin(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self._once = [Values(power_iteration_vectors(self.reach.modules))]

    def start_over(self) -> None:
        """Forget the model's calls so far, but not the micro-batches."""
        self.buffers.restore()
        self.latents = Latents(self.latents.name, self.reach.modules, len(self.batches))
        self._graph_sizes.clear()
        for batch in self.batches:
            batch.protect = True

    @contextmanager
    def advancing_once(self, buffers: list[Tensor]) -> Iterator[None]:
        """Every call of the model finds these buffers as they are now."""
        self._once.append(Values(buffers))
        try:
            yield
        finally:
            self._once.pop()

    def read(self, stash: Stash | None = None) -> Iterator[MicroBatch]:
        """The micro-batches. The user's iterable is read once, and recorded for the replay."""
        if self.batches:
            yield from self.batches
            return
        # What a list holds stays in memory anyway. What a loader made is ours to put away.
        stash = None if isinstance(self.source, (list, tuple)) else stash
        for batch in self.source if stash is None else without_refills(self.source):
            self.batches.append(self._record(batch, stash))
            del batch
            yield self.batches[-1]
            self.batches[-1].arrived = None
        if not self.batches:
            raise UsageError(
                "There are no micro-batches. Pass at least one. A generator is empty the second "
                "time it is read, so make a new one for each step."
            )

    def _record(self, batch: Any, stash: Stash | None) -> MicroBatch:
        leaves, structure = _tree.flatten(batch)
        self.unpacking.note(leaves)
        shapes = tuple(
            [leaf.shape for leaf in leaves if type(leaf) is Tensor and not leaf.is_nested]
        )
        rows = None
        stored: dict[int, Stored] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                if leaf.dim() and not leaf.is_nested:
                    rows = max(rows or 0, leaf.shape[0])
                if leaf.requires_grad and torch.is_grad_enabled():
                    # Whatever made this input is backpropagated once, after all replays.
                    leaves[position] = self.proxies.setdefault(leaf, leaf.detach().requires_grad_())
                elif stash is not None and id(leaf) not in stored and self._can_wait(leaf):
                    stored[id(leaf)] = stash.put(leaf, compact=False)
        inputs = [stored.get(id(leaf), leaf) for leaf in leaves]
        arrived = leaves if stored else None
        return MicroBatch(len(self.batches), inputs, structure, rows, shapes, arrived=arrived)

    def _can_wait(self, leaf: Tensor) -> bool:
        """Whether it can wait in the stash. One from a device needs a device to go back to."""
        return type(leaf) is Tensor if leaf.is_cpu else self.device is not None

    def feed(self, batches: Iterable[transfer.W]) -> Iterator[tuple[transfer.W, list[Any]]]:
        return transfer.feed(batches, self.device)

    def call(
        self, batch: MicroBatch, inputs: list[Any], mode: Any = None
    ) -> tuple[list[Any], _tree.Node | None]:
        """Call the model. Both passes do it here, with gradients on, so they take the same path."""
        for values in self._once:
            values.restore()
        with mode or nullcontext():
            output = self.forward(self.model, _tree.unflatten(inputs, batch.structure))
        if batch.protect and torch.is_grad_enabled():
            batch.protect = any(x._version for x in inputs if isinstance(x, Tensor))
        inputs.clear()
        return _tree.flatten(output)

    def is_novel(self, batch: MicroBatch) -> bool:
        """Whether the graph just made is worth a survey: the model may have taken another path.

        The second micro-batch always is, because it shows what it shares with the first.
        """
        size = graphs.clock() - batch.clock
        is_known = size in self._graph_sizes and batch.index > 1
        self._graph_sizes.add(size)
        return not is_known

    def sample_untrimmed(self) -> None:
        """Call the model on up to two short rows at their original width, for `unpacking`."""
        batch = self.batches[-1]
        whole = _tree.unflatten(self.unpacking.untrimmed(batch.leaves()), batch.structure)
        rows = per_sample.count(whole)
        (few,) = per_sample.cut(whole, rows, [min(2, rows)], list(range(min(2, rows))))
        norms = [m for m in self.reach.modules if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        with torch.no_grad():
            self.unpacking.sample = _tree.flatten(self._call_aside(few, norms))[0]

    def _call_aside(self, batch: Any, in_eval_mode: list[Any]) -> Any:
        """A call that is no part of either pass, and leaves the buffers as they are."""
        leaves, structure = _tree.flatten(batch)
        modes, buffers = [module.training for module in in_eval_mode], Buffers(self.reach.modules)
        try:
            for module in in_eval_mode:
                module.training = False
            inputs = transfer.load(leaves, self.device, protect=True)
            return self.forward(self.model, _tree.unflatten(inputs, structure))
        finally:
            buffers.restore()
            for module, mode in zip(in_eval_mode, modes, strict=True):
                module.training = mode

    def join(self) -> Any:
        joined = self.latents.join([batch.rows for batch in self.batches], self.unpacking.arrange)
        for column in self.latents.columns.values():
            refuse_samples_second(column, [batch.shapes for batch in self.batches])
        return joined

    def _materialize(self) -> None:
        """Initialise lazy modules beforehand: that draws random numbers which no replay would."""
        modules = self.reach.modules
        if not any(
            isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules
        ):
            return
        rest = iter(self.source)
        for first in rest:
            self.source = chain([first], rest)
            self._call_aside(first, modules)
            return


def resolve_device(model: nn.Module, device: Any) -> torch.device | None:
    if device is not None:
        try:
            return torch.empty(0, device=device).device  # With its index filled in.
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(
                f"device={device!r} cannot be used: {error}. Leave it out to use the model's."
            ) from error
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)
