"""Calls one model on its micro-batches so that each call can be repeated: invariant 1."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import length_hint
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradcache import _cudagraphs
from gradcache._cache.outputs import flatten_output
from gradcache._compat import next_sequence_number, version
from gradcache._distributed.ranks import Ranks
from gradcache._encoder import Encoder, Mode
from gradcache._graphs import Graph
from gradcache._inputs import transfer
from gradcache._inputs.reader import MicroBatch, Reader
from gradcache._memory.kept_graphs import KeptGraphs
from gradcache._random import RandomState
from gradcache._state.buffers import Slot, TensorCopies
from gradcache._state.gradients import forbidding_writes
from gradcache._state.moving import MovingState, Rule
from gradcache._state.snapshot import Snapshot, State, in_modes
from gradcache._tree import Flat

T = TypeVar("T")
Loaded = tuple[MicroBatch, list[Any]]  # A micro-batch with its items on the device.
# For these models it pays to walk every graph, which shows the replays that may be skipped.
_with_unreached_leaves: WeakSet[nn.Module] = WeakSet()


class FirstCall(NamedTuple):
    """The random state and autograd's sequence number before a micro-batch's first call."""

    random: RandomState
    began: int


class Auditor(Protocol):
    """Makes extra calls, at moments when no graph is in the way."""

    def before_first_pass(self, tower: "Tower") -> None:
        """It may give the reader another stream."""

    def on_arrival(self, tower: "Tower", arrived: Sequence[MicroBatch]) -> None:
        """Told of micro-batches before their first calls."""

    def after_first_pass(self, tower: "Tower", ends_were_equal: bool) -> None:
        """Decides how the outputs are joined."""


class Tower:
    """An encoder with its stream of micro-batches, for one step.

    Every call of the model in a step is one of three kinds: a `first_call`, a `repeat_call` of
    one, or an `extra_call` that leaves no trace. All run with gradients on if the step does, so
    that they take the same path through the model.

    `inspect(outputs, micro-batch index, sequence number)` sees each graph of a new kind.
    """

    def __init__(
        self,
        encoder: Encoder,
        reader: Reader,
        state: State,
        ranks: Ranks,
        inspect: Callable[[list[Any], int, int], Graph],
        audit: Auditor,
        progress: bool,
    ) -> None:
        self.encoder, self.reader, self.random = encoder, reader, state.random
        self.modules, self.batches = encoder.reachable.modules, reader.batches
        self.is_training = torch.is_grad_enabled()
        self.first_calls: dict[MicroBatch, FirstCall] = {}
        self.state, self.ranks, self._inspect, self._progress = state, ranks, inspect, progress
        self._audit, self._has_read, self._seen = audit, False, 0
        self._pinned: list[TensorCopies] = []  # Buffers that are put back before every call.
        self.rules: Mapping[Slot, Rule] = {}  # For the state that the forward moves.
        self.constant_norms: Container[Any] = ()  # The BatchNorm calls that see no sample.
        self.sample_dim = 0  # Of its inputs.
        self.is_linear = False  # Whether a gradient of zero is known to stay zero on its way back.
        self.written: Container[Slot] = ()  # The state that the forward is known to write to.
        self._paths: dict[MicroBatch, Hashable] = {}  # Equal for graphs that reach the same leaves.
        self._notes_paths = self.is_training and encoder.model in _with_unreached_leaves
        self._read_only: set[MicroBatch] = set()  # A call has left their inputs unchanged.
        self._graph_sizes: set[int] = set()
        self._reached: set[Tensor] = set()  # The leaves of the graphs that were inspected.
        self._carried: RandomState | None = None  # As a replay left it, if checkpoints have gaps.
        self._is_in_order = self._is_last_of_pass = False

    def begin(self, start: Snapshot) -> None:
        """Forget any calls so far. `start` must show the present state."""
        self.start = start
        self._last_called: MicroBatch | None = None
        self.moving = MovingState(self.modules, start.buffers)
        for record in (self.first_calls, self._read_only, self._graph_sizes):
            record.clear()

    @contextmanager
    def advancing_once(self, buffers: list[Tensor]) -> Iterator[None]:
        """In here, every call finds these buffers as they are now, so they advance only once."""
        self._pinned.append(TensorCopies(buffers))
        try:
            yield
        finally:
            self._pinned.pop()

    def read_all(self, start: Snapshot) -> list[MicroBatch]:
        """Read the whole stream, for a schedule that does not go through it in one pass."""
        self.begin(start)
        self._before_reading()
        batches = list(self._read(put_away=True))
        self._audit.on_arrival(self, batches)
        return batches

    def _read(self, put_away: bool) -> Iterator[MicroBatch]:
        """A step that starts over reads no loader again, so it skips what the loader has drawn."""
        for batch in self.reader.read(put_away):
            if batch.index == self._seen and not self.reader.is_in_memory:
                if batch.drawn:
                    self.random.restore(batch.drawn)
                batch.drawn = self.random.capture()
                self._seen += 1
            yield batch

    def _before_reading(self) -> None:
        if not self._has_read:
            self._audit.before_first_pass(self)
        self._has_read = True

    def first_pass(self, kept: KeptGraphs) -> Iterator[Loaded]:
        """Read and load each micro-batch in turn. Kept graphs make way for its input and graph."""

        def arrivals() -> Iterator[MicroBatch]:
            for batch in self._read(put_away=self.is_training):
                kept.make_room(batch.kind, batch.elements)
                if not is_listed:
                    self._audit.on_arrival(self, (batch,))
                yield batch

        # A loader is not read ahead, because it may draw between two calls.
        self._is_in_order = is_listed = self.reader.is_in_memory
        self._before_reading()
        if is_listed:
            self._audit.on_arrival(self, list(self.reader.read()))
        for batch, inputs in self.track(self.load(arrivals()), "encode", self.reader):
            kept.make_room(batch.kind, batch.elements)  # Again, as a device loads one ahead.
            yield batch, inputs
            if not self.is_training and batch.index > 1 and not (batch.origins or is_listed):
                batch.release()  # Nothing will be replayed.
        self.wait_for_other_ranks()

    def repeat_pass(self, batches: Sequence[MicroBatch], label: str = "replay") -> Iterator[Loaded]:
        """Load some of the stream again, with buffers and generators as each first call had.

        Buffers are put back once, and then evolve as they did the first time (invariant 1).
        """
        self.start.buffers.restore()
        self._carried = [] if self._has_gaps(batches) else None
        for batch, inputs in self.track(self.load(batches), label, batches):
            if self._carried:  # A backward pass may have drawn since the last call.
                self.random.rewind(self._carried)
            self.random.rewind(self.first_calls[batch].random)
            self._is_last_of_pass = batch is batches[-1]
            yield batch, inputs

    def _has_gaps(self, batches: Sequence[MicroBatch]) -> bool:
        return self.random.has_gaps(self.first_calls[batch].random for batch in batches)

    def may_skip(self, batches: Sequence[MicroBatch]) -> bool:
        """Whether some of these replays can be left out, and the others still be right."""
        if not (batches and self.is_linear) or self.ranks.in_lockstep or self._has_gaps(batches):
            return False
        return not self.moving.goes_in_order(self.written)

    def needed_for_zeros(self, skipped: list[MicroBatch]) -> list[MicroBatch]:
        """Those that may reach a leaf without a gradient so far. Plain autograd gives it zeros."""
        leaves = {*self.encoder.reachable.weights, *self._reached, *self.reader.proxies.values()}
        grads = [leaf.grad for leaf in leaves if leaf.requires_grad]
        if any(grad is not None and grad.is_sparse for grad in grads):
            return skipped  # A sparse gradient lists its zeros, and an optimizer acts on those.
        if all(grad is not None for grad in grads):
            return []
        _with_unreached_leaves.add(self.encoder.model)
        done = {self._paths.get(batch) for batch in set(self.batches).difference(skipped)} - {None}
        return [batch for batch in skipped if self._paths.get(batch) not in done]

    def load(self, batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        """The model gets copies, until it has shown that it does not write to its input."""
        return transfer.feed(batches, self.encoder.device, self._read_only)

    def load_copy(self, batch: MicroBatch) -> list[Any]:
        return transfer.load(batch.load(), self.encoder.device, protect=True)

    def first_call(self, batch: MicroBatch, inputs: list[Any], mode: Mode = None) -> Flat:
        if self.encoder.device is None:  # The inputs stay on whichever devices they came from.
            for tensor in (item for item in inputs if isinstance(item, Tensor)):
                self.random.include(tensor.device)
        self.ranks.before_forward()
        if batch.index == 0:  # A schedule may make several first passes. The last one counts.
            self.moving.forget()
        elif self.rules:
            self._collect_state()
        self._last_called = batch
        # Replays in order carry the generators on, so a later checkpoint may leave some out.
        random = self.random.checkpoint(quick=self._is_in_order and batch.index > 2)
        began = next_sequence_number()
        self.first_calls[batch] = FirstCall(random, began)
        outputs = self._call(batch, inputs, mode)
        # A graph with a new number of nodes took another path. The second micro-batch's graph is
        # always inspected, because it shows what is shared with the first.
        size = next_sequence_number() - began
        if self.is_training and (size not in self._graph_sizes or batch.index < 2):
            self._graph_sizes.add(size)
            self._reached.update(self._inspect(outputs.items, batch.index, began).leaves)
        if self._notes_paths:
            graph = Graph(outputs.items, began)
            # A custom function, such as a reentrant checkpoint, may reach leaves out of sight.
            if not any(isinstance(node, BackwardCFunction) for node in graph.nodes):
                self._paths[batch] = size, frozenset(graph.leaves)
        return outputs

    def _collect_state(self) -> None:
        """This comes after the audit, which may run between the first two calls."""
        self.moving.follow(self.rules)
        if self.moving and self._last_called:
            self.moving.collect(self._last_called.count(self.sample_dim))

    def end_first_pass(self) -> None:
        """Leave the state as one call on the whole batch would, and audit what is still open."""
        if len(self.batches) > 1:
            self._collect_state()
        self._audit.after_first_pass(self, ends_were_equal=self.moving.finish())
        self.wait_for_other_ranks()

    def repeat_call(self, batch: MicroBatch, inputs: list[Any], mode: Mode = None) -> Flat:
        """For a micro-batch from `repeat_pass`."""
        self.ranks.before_forward()
        if not self._is_last_of_pass:
            return self._call(batch, inputs, mode)
        with forbidding_writes([*self.state.weights, *self._reached]):  # Once a pass is enough.
            return self._call(batch, inputs, mode)

    def _call(self, batch: MicroBatch, inputs: list[Any], mode: Mode) -> Flat:
        for copies in self._pinned:
            copies.restore()
        self.moving.rewind()
        _cudagraphs.begin_call()
        output = self.encoder.call(inputs, batch.structure, mode)
        is_unknown = self.is_training and batch not in self._read_only
        if is_unknown and not any(version(x) for x in inputs if isinstance(x, Tensor)):
            self._read_only.add(batch)
        elif is_unknown:
            batch.note_write(inputs)
        if self._carried is not None:
            self._carried = self.random.checkpoint(quick=True)
        inputs.clear()  # The graph alone decides how long they stay on the device.
        return flatten_output(output)

    @contextmanager
    def leaving_no_trace(self, in_eval_mode: Iterable[nn.Module] = ()) -> Iterator[Snapshot]:
        """The place for extra calls. Afterwards, all that they have changed is put back."""
        self.ranks.come_to_rest()  # FSDP1 keeps its own state in the modules' attributes.
        with in_modes(dict.fromkeys(in_eval_mode, False)), self.state.preserved() as before:
            try:
                yield before
            finally:
                self.ranks.come_to_rest()

    def extra_call(self, batch: Any, mode: Mode = None, protect: bool = True) -> Flat:
        """The output for any batch. Call this inside `leaving_no_trace`."""
        self.ranks.before_forward()
        return flatten_output(self.encoder.call_on_copy(batch, mode, protect))

    def filler_calls(self) -> Iterator[Flat]:
        """Where every call communicates: repeat a micro-batch while any other rank has work."""
        while self.ranks.others_have_work():
            with self.leaving_no_trace():
                yield flatten_output(self.encoder.call_on_copy(self.batches[0].whole()))

    def wait_for_other_ranks(self) -> None:
        """Keep the others company in their remaining calls without a backward pass."""
        for outputs in self.filler_calls():
            del outputs

    def track(self, items: Iterable[T], label: str, like: Any, unit: str = "micro-batch") -> Any:
        """The progress bar, if wanted: over `items`, and as long as `like` if that is known."""
        if not self._progress:
            return items
        from tqdm.auto import tqdm

        return tqdm(items, label, total=length_hint(like) or None, leave=False, unit=unit)
