"""Makes the audit's calls of the model, which leave no trace."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from gradcache import _tree
from gradcache._audit.deterministic import DeterministicMode, Observations
from gradcache._audit.draws import USUAL, FixedDraws
from gradcache._audit.messages import UNCUT, CannotAudit, RefusedByAudit
from gradcache._audit.samples import private_copy
from gradcache._audit.sketches import Change, diverted, fingerprint, gradient
from gradcache._cache.cache import freed
from gradcache._cache.outputs import by_name, is_plain_data
from gradcache._compat import (
    BatchNorm,
    as_plain_tensors,
    batch_counters,
    buffer_table,
    buffers_of,
    is_persistent,
    next_sequence_number,
    storage_key,
)
from gradcache._distributed.collectives import alone, is_known_to_all
from gradcache._errors import is_too_large
from gradcache._graphs import Graph
from gradcache._inputs import rows
from gradcache._options import Options
from gradcache._precision import (
    Limits,
    Precision,
    autocast_dtype,
    without_autocast,
    without_cast_cache,
)
from gradcache._process import eagerly
from gradcache._reachable import uses_batch_statistics
from gradcache._state.buffers import Slot
from gradcache._state.snapshot import Snapshot
from gradcache._tensors import is_dense, is_freed
from gradcache._tower import Tower

_FEW_VALUES = 2**20  # Several times this many fit anywhere.
_NO_GRAPH = "The audit's call keeps no saved tensor."

Make = Callable[[], Any]  # Makes a batch, to which the model may write.
Place = tuple[int, Any]  # The number of one of the reachable tables, and a key in it.
VARIABLE = -1  # In place of a table's number, for a variable of a closure or a module.


@dataclass
class Result:
    """One call's outputs without their graph, and what else the call has shown."""

    outputs: dict[str, Any]
    structure: _tree.Node | None
    trainable: set[str]
    rows: int
    shapes: tuple[torch.Size, ...]  # Of its inputs.
    state: dict[Slot, Change]
    left: dict[Place, Any]  # Fingerprints of the values that it left in attributes.
    seen: Observations
    limits: Limits
    is_random: bool  # Whether it made draws of torch's that were not held still.
    unheld: list[bytes]  # Where other such draws left their generators.
    changes_attributes: bool
    gradient: Tensor  # A row with a linear sketch of each weight's gradient, if it was asked for.


class Probe:
    """Calls a tower's model, and perhaps its backward pass, with everything else held still.

    Attributes:
        dtype: The least precision to compute in, or None for the model's own.
        level: The constant for random draws, or None for real draws.
        written: The state that any call has written to, even if its values stayed the same.
        has_drawn: Whether any call has made draws other than dropout's.
        is_thorough: Whether state that may differ between micro-batches is never taken as equal.
        room: How many micro-batches fit, without a graph, in the memory of one with its graph.
        cost: The calls so far, in units of a micro-batch's.
    """

    def __init__(self, tower: Tower, name: str, precision: Precision, options: Options) -> None:
        self.tower, self.name, self.precision, self.options = tower, name, precision, options
        self.state, ranks = tower.state, tower.ranks
        self.in_lockstep = ranks.in_lockstep
        self.dtype: torch.dtype | None = None
        self.level: float | None = USUAL
        self.in_eval_mode, self.sample_dim, self.cost = False, 0, 0
        self.room = math.inf
        self.has_drawn = self.is_thorough = False
        self.written: set[Slot] = set()
        weights, modules = tower.encoder.reachable.weights, tower.modules
        self._weights = [x for x in weights if not (ranks.in_lockstep and ranks.owns(x))]
        self._owned = {id(x): n for n, x in enumerate((*buffers_of(modules), *weights))}
        self._tables = {id(table): n for n, table in enumerate(tower.encoder.reachable.tables)}
        self._scales: dict[Hashable, Tensor] = {}
        self._most_rows = max(batch.rows or 0 for batch in tower.batches)
        self._drawn: set[int] = set()  # Generators that the model or its collator has moved.
        self._held: list[Slot] = []
        self._shares_graph = self._needs_graph = False

    def call(
        self,
        make: Make,
        grads: Mapping[str, Tensor] | None = None,
        after: Make | None = None,
        rewound: Iterable[Slot] = (),
    ) -> Result:
        """Call the model, and backpropagate `grads` from the outputs that they name.

        With `after`, the model is called on that batch first, and only the `rewound` state is put
        back before the second call.
        """
        while True:  # A call may show that it has to be made in another way.
            known = self._held, self._generators()
            try:
                with self._leaving_no_trace() as before:
                    if after is not None:
                        running = self._call(before, after, grads).seen.running
                        buffers = filter(is_dense, buffers_of(self.tower.modules))
                        before.buffers.copies.restore(
                            x for x in buffers if storage_key(x) in running
                        )
                        self.state.random.restore(before.random)
                        for slot in rewound:
                            before.buffers.restore_slot(self.tower.modules, slot)
                    result = self._call(before, make, grads)
            except RuntimeError as error:  # The forward may take a derivative.
                if self._needs_graph or "saved tensor" not in str(error).lower():
                    raise
                self._needs_graph = True
                continue
            if self.options.state == "micro" and after is None:
                self._held = sorted({*self._held, *result.state})
            if not self.level or known == (self._held, self._generators()):
                return result

    @contextmanager
    def using(self, **attributes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)

    def warm_up(self) -> Result:
        """An ordinary call, so that no cache out of our reach is filled by an unusual one."""
        with self.using(level=None, _needs_graph=True):
            result = self.call(partial(private_copy, self.tower.batches[0]))
        given, made = sum(map(torch.Size.numel, result.shapes)), result.seen.sizes or [0]
        alive = given + 2 * max(made)  # The input, and one operation's two sides.
        if alive > _FEW_VALUES and not self.in_lockstep:
            self.room = (given + sum(made) + max(made)) / alive / (2 if self.is_half else 1)
        return result

    @property
    def is_half(self) -> bool:
        """Whether the model computes in 16 bits."""
        device_type = self.tower.encoder.device_type
        return self.precision.has_half_weights or autocast_dtype(device_type) is not None

    def place_of(self, slot: Slot) -> Place:
        return self._tables[id(buffer_table(self.tower.modules[slot.module]))], slot.name

    def _generators(self) -> list[Any]:
        return self.state.random.outside_torch(self._drawn)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[Snapshot]:
        """Every call starts from the state that the step found."""
        modules = self.tower.modules
        resting = [m for m in modules if self.in_eval_mode and not isinstance(m, BatchNorm)]
        # Scripted BatchNorm cannot be given fixed statistics in any other way.
        scripted = (m for m in modules if isinstance(m, torch.jit.ScriptModule))
        resting += filter(uses_batch_statistics, scripted)
        with ExitStack() as stack:
            stack.enter_context(eagerly())  # New shapes must not make it compile again.
            stack.enter_context(alone())
            stack.enter_context(without_cast_cache())
            stack.enter_context(diverted([x for x in self._weights if x.requires_grad]))
            yield stack.enter_context(self.tower.leaving_no_trace(resting))

    def _call(self, before: Snapshot, make: Make, grads: Mapping[str, Tensor] | None) -> Result:
        random, tower = self.state.random, self.tower
        draws = None
        if self.level is not None:
            draws = FixedDraws(random, self._generators(), self.level, bool(self._held))
        with draws or nullcontext():  # A collator may draw too.
            batch = make()
        mode, written = self._mode(before, draws)
        inputs = [x for x in _tree.flatten(batch).items if is_dense(x)]
        shapes = tuple(x.shape for x in inputs)
        count = rows.count_or_largest(batch, self.sample_dim)
        self.cost += 1 + bool(grads) + (count > self._most_rows)
        held = [_tree.map_tensors(mode.widen, batch) if self.dtype else batch]
        del batch, inputs
        variables = tower.encoder.reachable.variables()
        keeps_graph, began = bool(grads) or self._needs_graph, next_sequence_number()
        # Gradients stay on without a graph, so that the model takes its usual path.
        try:
            with nullcontext() if keeps_graph else saved_tensors_hooks(_drop, _refuse_to_unpack):
                flat = tower.extra_call(held.pop(), mode, protect=False)
        finally:
            if draws:
                draws.hold()
                self.has_drawn |= bool(draws.draws)
        outputs, graph = by_name(flat, self.name), Graph(flat.items, began)
        self.precision.note_graph(graph.nodes)  # The step may not have seen a graph yet.
        self._shares_graph |= bool(graph.borrowed)
        moved = random.moved_since(before.random) - random.spared
        unheld = moved - self._drawn if draws else moved
        self._drawn |= {index for index in moved if random.outside_torch([index])}
        device = tower.encoder.device or torch.device("cpu")
        with without_autocast(device.type) if self.dtype else nullcontext():
            limits = self.precision.limits([self.dtype] if self.dtype else mode.seen.dtypes, device)
        # Only attributes start anew in each call. Elsewhere, a whole number may count the calls.
        attributes = {id(vars(module)) for module in tower.modules}
        result = Result(
            {name: _copy(name, item) for name, item in outputs.items()},
            flat.structure,
            {name for name, x in outputs.items() if isinstance(x, Tensor) and x.requires_grad},
            count,
            shapes,
            self._changes(before, written, mode.seen),
            {
                (self._tables[id(table)], key): mark
                for table, key, value in before.left_behind()
                if id(table) in self._tables
                and (mark := fingerprint(value, id(table) in attributes))
            },
            mode.seen,
            limits,
            is_random=bool(unheld),
            unheld=draws.unheld if draws else [],
            changes_attributes=bool(before.changed_modules()),
            gradient=torch.zeros(0),
        )
        for name, value in tower.encoder.reachable.variables().items():
            if value is not variables.get(name) and (mark := fingerprint(value, False)):
                result.left[VARIABLE, name] = mark
        if grads:
            pairs = [(outputs[name], grads[name]) for name in result.trainable & grads.keys()]
            with without_autocast(*self.state.device_types):
                result.gradient = gradient(pairs, graph, self._weights, mode, self._shares_graph)
        return result

    def _mode(
        self, before: Snapshot, draws: FixedDraws | None
    ) -> tuple[DeterministicMode, set[Tensor]]:
        modules, written = self.tower.modules, set[Tensor]()
        state = (x for x in (*self._weights, *buffers_of(modules)) if is_dense(x) and x.numel())
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in state:
            by_storage.setdefault(storage_key(tensor), []).append(tensor)

        def before_write(target: Tensor) -> None:
            if tensors := by_storage.pop(storage_key(target), None) if is_dense(target) else None:
                written.update(tensors)
                self.state.track(tensor for tensor in tensors if isinstance(tensor, nn.Parameter))
                before.buffers.copies.include(tensors)

        def as_it_was(value: Any) -> Any:
            """With state="micro", a sample may affect others through the state, so that is held."""
            for slot in self._held if is_dense(value) else ():
                old, new = before.buffers.tensor(modules, slot), slot.get(modules)
                if old is not None and storage_key(value) == storage_key(old):
                    before.buffers.copies.restore([old])
                elif (
                    old is not None
                    and value is new
                    and not _is_cache(slot, modules, old, cast(Tensor, new))
                ):
                    return old
            return value

        hooks = before_write, as_it_was if self._held else None
        mode = DeterministicMode(
            draws, self.dtype, self._scales, self._owned, *hooks, self.in_lockstep
        )
        return mode, written

    def _changes(
        self, before: Snapshot, written: set[Tensor], seen: Observations
    ) -> dict[Slot, Change]:
        """BatchNorm's own state is left out, because the option `batch_norm` decides on that."""
        modules, found = self.tower.modules, {}
        counters = set(batch_counters(modules))
        for slot in before.buffers.slots(modules):
            end, start = slot.get(modules), before.buffers.value(modules, slot)
            if end is None or end in counters or storage_key(end) in seen.running:
                continue
            if end in written:
                self.written.add(slot)
            if before.buffers.has_changed(modules, slot):
                self.written.add(slot)
                found[slot] = Change.of(end.detach().to_dense(), start)
        return found


class Attempts:
    """Runs calls that the model may reject, and remembers why the first one failed."""

    def __init__(self) -> None:
        self._reasons: list[str] = []

    @property
    def reason(self) -> str:
        return next(iter(self._reasons), UNCUT)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            if is_known_to_all(error) or isinstance(error, RefusedByAudit):
                raise
            reason = next(iter(str(error).splitlines()), "")
            if is_too_large(error):
                reason = "two samples do not fit on the device, even without a graph"
            elif not isinstance(error, CannotAudit):
                reason = f"it failed on a few samples ({type(error).__name__}: {reason:.200})"
            self._reasons.append(reason)
            return None


def _is_cache(slot: Slot, modules: list[nn.Module], old: Tensor, new: Tensor) -> bool:
    return old.shape != new.shape and not is_persistent(modules[slot.module], slot.name)


def _drop(tensor: Tensor) -> None:
    return None


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError(_NO_GRAPH)


def _copy(name: str, item: Any) -> Any:
    if not isinstance(item, Tensor):  # An object, such as a cache, could keep the graph alive.
        return item if is_plain_data(item) else None
    if is_dense(item) and is_freed(item):  # Reading it would crash.
        raise freed(name)
    with as_plain_tensors():
        return item.detach().as_subclass(Tensor).clone() if is_dense(item) else None
