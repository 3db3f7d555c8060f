"""The fast route: each segment of a trace runs on all micro-batches before the next one does.

The trace proposes the statistics, and the real model confirms them: it is called with the pooled
statistics, and must give the trace's outputs. Only those calls have lasting effects.
"""

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradcache._backward import Backward
from gradcache._batchnorm.budget import Budget
from gradcache._batchnorm.intercept import CallTable, Intercept, refusing_derivatives
from gradcache._batchnorm.plan import Segments
from gradcache._batchnorm.record import Externals, Recorder
from gradcache._batchnorm.run import Bucket
from gradcache._batchnorm.statistics import Call, Statistics
from gradcache._batchnorm.trace import SCALARS, Captured, Trace, Untraceable
from gradcache._cache.cache import Cache
from gradcache._compat import buffer_table, hooks_of, is_recomputed_weight
from gradcache._errors import is_too_large
from gradcache._inputs import subclasses
from gradcache._inputs.reader import MicroBatch
from gradcache._precision import Precision, without_cast_cache
from gradcache._state.snapshot import Snapshot
from gradcache._tensors import is_plain
from gradcache._tower import Tower
from gradcache._tree import Flat

_MOST_RECORDINGS = 3
_DISAGREES = "its forward did something else with the batch's statistics than with provisional ones"


class Traced:
    """The schedule with a trace for each shape if `is_shared`, or else for each micro-batch."""

    def __init__(
        self,
        tower: Tower,
        cache: Cache,
        calls: CallTable,
        budget: Budget,
        precision: Precision,
        is_shared: bool,
    ) -> None:
        self._tower, self._cache, self._calls = tower, cache, calls
        self._budget, self._precision, self._is_shared = budget, precision, is_shared
        own = (*tower.encoder.reachable.weights, *_attributes(tower).values())
        self._externals = Externals(WeakIdKeyDictionary())
        self._externals.readers.update((x, -1) for x in own if isinstance(x, Tensor))
        # Whether the forward does more than compute. Pruning's and weight norm's hooks do not.
        hooks = (type(hook).__module__ for _, hook in hooks_of(tower.modules))
        self._has_effects = not all(name.startswith("torch.nn.utils") for name in hooks)

    def encode(self, start: Snapshot) -> None:
        tower = self._tower
        tower.begin(start)
        traces, before = self._record_all(), tower.random.capture()
        if not self._calls:
            return
        self._order = next(iter(traces)).order
        if any(trace.order != self._order for trace in traces):
            raise Untraceable("its micro-batches take different ways through its BatchNorm layers")
        if self._is_shared and self._has_effects and any(trace.draws for trace in traces):
            raise Untraceable("its effects must follow the draws of micro-batches run in order")
        groups = [(Segments(trace), len(batches)) for trace, batches in traces.items()]
        plans, room = self._budget.claim(groups, tower.is_training)
        self._buckets = [
            Bucket(plan, batches, tower, self._budget.store, room, not self._is_shared)
            for plan, batches in zip(plans, traces.values(), strict=True)
        ]
        self._places = {b: (each, n) for each in self._buckets for n, b in enumerate(each.batches)}
        indices = range(len(self._order) + 1)
        with without_cast_cache():
            for index in tower.track(indices, "encode", indices, "segment"):
                self._advance(index)
        if not self._is_shared:
            tower.random.restore(before)
        self._confirm()

    def _advance(self, index: int) -> None:
        """Run one segment, and pool what it feeds to BatchNorm or cache the outputs in order."""
        passes = {bucket: bucket.advance(bucket.plan.forward[index]) for bucket in self._buckets}
        for batch in self._tower.batches:
            bucket, _ = self._places[batch]
            if index == len(self._order):
                self._cache.add(next(passes[bucket])[1])
            if batch is bucket.batches[-1]:
                deque(passes[bucket], maxlen=0)
        if index < len(self._order):
            self._order[index].pool()

    def _record_all(self) -> dict[Trace, list[MicroBatch]]:
        """Each trace, with the micro-batches that it serves."""
        groups: dict[Hashable, list[MicroBatch]] = {}
        for batch in self._tower.batches:
            groups.setdefault(_signature(batch) if self._is_shared else batch, []).append(batch)
        for _ in range(_MOST_RECORDINGS):
            traces = {}
            with self._tower.leaving_no_trace():
                for batches in groups.values():
                    if (trace := self._record(batches[0])) is None:
                        break
                    traces[trace] = batches
                else:
                    return traces
        raise Untraceable("each forward uses other tensors that it got out of sight")

    def _record(self, batch: MicroBatch) -> Trace | None:
        """None if this recording has learnt something that it needed to know from its start."""
        tower = self._tower
        inputs, before = tower.load_copy(batch), _attributes(tower) if self._is_shared else {}
        for item in inputs:
            if isinstance(item, Tensor) and not is_plain(subclasses.plain(item)):
                raise Untraceable(f"its input holds a {type(item).__name__}")
        label = _remove_labels(inputs) if self._is_shared else None
        recorder = Recorder(tower, self._calls, batch, self._externals, self._is_shared)
        try:
            recorder.record(inputs)
        except Exception as error:
            if label is None or is_too_large(error):
                raise
            raise Untraceable(f"it needs its input to be a {label} ({error})") from error
        if self._is_shared:
            self._note_effects(before)
        for func in (op.func for ops in recorder.trace.segments for op in ops):
            if isinstance(func, Captured):
                func.value = self._budget.store.put(func())
        return None if recorder.has_news else recorder.trace

    def _note_effects(self, attributes: dict[tuple[Any, str], Any]) -> None:
        """A forward that counts its calls may act on the count, so it cannot share a trace."""
        self._has_effects |= bool(self._externals.written)
        for key, value in _attributes(self._tower).items():
            old = attributes.get(key)
            if not (isinstance(value, SCALARS) and type(old) is type(value)):
                self._has_effects |= old is not value
            elif old is not value and old != value:
                raise Untraceable(f"each forward changes the attribute {key[1]}")

    def _confirm(self) -> None:
        """Call the real model with the batch's statistics, and move the running statistics.

        Every micro-batch is called if the forward has effects or has a trace of its own. A shared
        trace is checked on its last micro-batch, which is not the one that was recorded.
        """
        tower, after = self._tower, self._tower.random.capture()
        last = max((bucket.batches for bucket in self._buckets), key=len)[-1]
        updates: dict[Statistics, Call] = {}
        for batch in tower.batches if self._has_effects or not self._is_shared else [last]:
            self._confirm_one(*self._places[batch], updates)
        for stats in self._order:
            stats.update_running_statistics(updates[stats])
        if self._is_shared:
            tower.random.restore(after)

    def _confirm_one(self, bucket: Bucket, number: int, updates: dict[Statistics, Call]) -> None:
        tower, batch = self._tower, bucket.batches[number]
        expected = enumerate(self._order, 1)

        def handler(stats: Statistics, call: Call) -> Tensor:
            index, due = next(expected, (0, None))
            if stats is not due:
                raise Untraceable(_DISAGREES)
            if self._is_shared:
                bucket.rewind(number, index)
            updates[stats] = call.without_input()
            return refusing_derivatives(lambda: stats.normalize(*call.arguments))

        inputs = tower.load_copy(batch)
        if self._is_shared:
            bucket.rewind(number, 0)
            outputs = tower.first_call(batch, inputs, Intercept(self._calls, batch, handler))
        else:  # Python may have read provisional values, so the calls themselves are compared.
            recorder = Recorder(tower, self._calls, batch, self._externals, False, handler)
            outputs = recorder.record(inputs, repeats=bucket.trace)
            if not recorder.trace.equals(bucket.trace):
                raise Untraceable(_DISAGREES)
        is_checked = batch is bucket.batches[-1]
        if next(expected, None) or (is_checked and not self._agrees(bucket, number, outputs)):
            raise Untraceable(_DISAGREES)

    def _agrees(self, bucket: Bucket, number: int, outputs: Flat) -> bool:
        if self._cache.agrees(bucket.batches[number].index, outputs):
            return True
        # In 16 bits or TF32, a deep network can amplify the other rounding of a wide chunk.
        tensors = [x for x in outputs.items if isinstance(x, Tensor)]
        is_coarse = any(self._precision.is_coarse(x.dtype, x.device) for x in tensors)
        if not (is_coarse and self._is_shared and outputs.structure == bucket.trace.structure):
            return False
        return all(map(self._is_close, bucket.run_alone(number).items, outputs.items))

    def _is_close(self, ours: Any, real: Any) -> bool:
        if not (isinstance(ours, Tensor) and isinstance(real, Tensor)):
            return isinstance(real, SCALARS) and type(ours) is type(real) and ours == real
        allowed = self._precision.tolerance(real.dtype, real.device)
        ours, real = (torch.nan_to_num(x.detach().float(), 0, 0, 0) for x in (ours, real))
        return ours.shape == real.shape and bool((ours - real).norm() <= allowed * real.norm())

    def backward_kept(self, backward: Backward) -> None:
        """This route keeps no graph."""

    def replay(self, backward: Backward, is_last: bool) -> None:
        indices = range(len(self._order), -1, -1)
        with without_cast_cache():
            for index in self._tower.track(indices, "replay", indices, "segment"):
                stats = self._order[index - 1] if index else None
                if stats and stats.needs_gradient:
                    stats.start_sums()
                for bucket in self._buckets:
                    for each in bucket.plan.backward[index]:
                        if each.kind == "recompute":
                            deque(bucket.advance(each), maxlen=0)
                        else:
                            bucket.backpropagate(each, backward, self._cache)
                if stats and stats.needs_gradient:
                    backward.through_model(*stats.finish_sums())


def _remove_labels(inputs: list[Any]) -> str | None:
    """Replace tensor subclasses with plain tensors, and return the name of one if there is any.

    A shared trace cannot see Python read an input's metadata, which differ between micro-batches.
    On a plain tensor such a read fails.
    """
    labelled = {id(item): item for item in inputs if subclasses.is_labelled(item)}
    for item in labelled.values():
        plain = subclasses.plain(item)
        if hasattr(item, "as_tensor"):  # MONAI's way to drop the metadata reads none of them.
            plain.as_tensor = weakref.ref(plain)
        inputs[:] = [plain if other is item else other for other in inputs]
    return next((type(item).__name__ for item in labelled.values()), None)


def _attributes(tower: Tower) -> dict[tuple[Any, str], Any]:
    """The modules' attributes and buffers. A list or a dictionary is given by its length."""
    return {
        (module, name): len(value) if isinstance(value, (list, dict)) else value
        for module in tower.modules
        for name, value in (*vars(module).items(), *buffer_table(module).items())
        if not (isinstance(value, Tensor) and is_recomputed_weight(module, name))
    }


def _signature(batch: MicroBatch) -> Hashable:
    """Everything about a micro-batch that Python can see without reading a tensor's values."""
    leaves = batch.load()
    first = {id(leaf): position for position, leaf in reversed(list(enumerate(leaves)))}
    parts: list[Any] = [repr(batch.structure)]
    for leaf in leaves:
        if is_plain(subclasses.plain(leaf)):
            parts.append((type(leaf), leaf.shape, leaf.dtype, leaf.requires_grad, first[id(leaf)]))
        elif isinstance(leaf, SCALARS):
            parts.append((type(leaf), leaf))
        elif hasattr(leaf, "to"):
            raise Untraceable(f"its input holds a {type(leaf).__name__}")
        else:
            parts.append(id(leaf))
    return tuple(parts)
