"""What each segment of a trace reads and leaves, and which of those tensors are kept.

With room for all segment boundaries, each segment runs once forward and once backward. With less,
only evenly spaced checkpoints are kept, and the backward pass recomputes the boundaries between two
of them (Chen et al., 2016).
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache._batchnorm.statistics import Statistics
from gradcache._batchnorm.trace import CustomFunction, Memory, Op, Symbol, Trace, Untraceable

CONVOLUTIONS = {
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
}
PRODUCTS = {*CONVOLUTIONS, F.linear}
# Their backward passes need the shapes of their arguments, and none of the values.
_LINEAR = {
    *(torch.cat, torch.concat, torch.add, torch.flatten, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.contiguous),
    *(Tensor.flatten, Tensor.view, Tensor.reshape, Tensor.transpose, Tensor.permute),
}
_CONCATENATIONS = torch.cat, torch.concat, torch.concatenate
_WORTH_SKIPPING = 2**20  # Arithmetic operations. Less is done sooner than it is intercepted.


@dataclass(eq=False)
class Segment:
    """The calls from one BatchNorm call up to the next. Sizes are those of one micro-batch."""

    ops: list[Op]
    draws: bool  # Whether it draws random numbers.
    reads: list[Symbol] = field(default_factory=list)  # From earlier segments.
    exports: list[Symbol] = field(default_factory=list)  # For later ones.
    overwrites: set[Symbol] = field(default_factory=set)  # Reads or inputs that need a copy.
    feeds: list[tuple[Statistics, Symbol]] = field(default_factory=list)  # Inputs of BatchNorm.
    frees: dict[Op, list[Symbol]] = field(default_factory=dict)  # After their last reader.
    skippable: set[Op] = field(default_factory=set)  # Costly, with results that no gradient needs.
    is_trainable: bool = False
    is_narrow: bool = False  # Whether it must run on one micro-batch at a time.
    made: int = 0  # The bytes of all tensors that it reads or makes.
    peak: int = 0  # The most of those bytes that are alive at once, without a graph.
    largest: int = 0


class Segments(list[Segment]):
    """A trace's segments, and which of them read each tensor that crosses a boundary."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(Segment(ops, n in trace.draws) for n, ops in enumerate(trace.segments))
        self.trace, self.insides = trace, _insides(trace)
        outputs = [value for value in trace.outputs if isinstance(value, Symbol)]
        self.readers: dict[Symbol, list[int]] = defaultdict(list)  # The later segments, in order.
        for index, segment in enumerate(self):
            final = outputs if segment is self[-1] else []
            read = dict.fromkeys([*(value for op in segment.ops for value in op.reads), *final])
            segment.reads = [value for value in read if value.segment < index]
            for value in segment.reads:
                self.readers[value].append(index)
        self.boundary_bytes = sum(value.nbytes for value in self.readers)
        for value in self.readers:
            self[value.segment].exports.append(value)
        for stats, segment in zip(trace.order, self[1:], strict=True):
            x = segment.ops[0].reads[0]
            self[x.segment].feeds.append((stats, x))
        for index, segment in enumerate(self):
            ends = segment.exports + (outputs if segment is self[-1] else [])
            segment.is_trainable = any(value.requires_grad for value in ends)
            segment.frees = _last_uses(segment.ops, set(ends))
            self._protect(index, {old.memory for op in segment.ops for old, _ in op.rewrites})
            _measure(segment, [*segment.reads, *(filter(None, trace.inputs) if index == 0 else ())])
            segment.is_narrow = segment.draws or not all(map(_can_be_stacked, segment.ops))
            if segment is not self[-1]:  # The last one's results are compared.
                segment.skippable = _skippable(segment.ops)
        self[-1].is_trainable |= any(
            getattr(output, "requires_grad", False) for output in trace.outputs
        )

    @property
    def plain_bytes(self) -> int:
        """What one micro-batch takes in plain training: its graph, and two gradients in flight."""
        held = max(self.trace.graph_bytes, *(segment.peak for segment in self))
        return held + 2 * max(segment.largest for segment in self)

    def _protect(self, index: int, written: set[Memory]) -> None:
        """A write reaches every view of its memory, but a stored view is a tensor of its own."""
        segment = self[index]
        if index == 0:
            segment.overwrites = {v for v in self.trace.inputs if v and v.memory in written}
        for memory in written:
            live = [
                value
                for value, readers in self.readers.items()
                if value.memory is memory and value.segment < index <= readers[-1]
            ]
            if len(live) > 1 or any(self.readers[value][-1] > index for value in live):
                raise Untraceable("it writes to a tensor of which a view crosses a BatchNorm call")
            segment.overwrites.update(live)


def _last_uses(ops: list[Op], ends: set[Symbol]) -> dict[Op, list[Symbol]]:
    last = {
        value: op
        for op in ops
        for value in (*op.reads, *op.results, *(new for _, new in op.rewrites))
    }
    frees = defaultdict(list)
    for value, op in last.items():
        if value not in ends:
            frees[op].append(value)
    return frees


def _can_be_stacked(op: Op) -> bool:
    """A custom function cannot, nor BatchNorm or an embedding with weights that were computed.

    Each micro-batch then has its own. For a stack of tables, torch misplaces `padding_idx`.
    """
    is_batch_norm = isinstance(getattr(op.func, "__self__", None), Statistics)
    is_embedding = op.func in (F.embedding, torch.embedding)
    reads_a_table = is_embedding and any(value.dtype.is_floating_point for value in op.reads)
    is_custom = isinstance(op.func, CustomFunction)
    return not (is_custom or reads_a_table or (is_batch_norm and len(op.reads) > 1))


def _measure(segment: Segment, given: list[Symbol]) -> None:
    sizes: dict[Memory, int] = defaultdict(int)
    alive: Counter[Memory] = Counter()

    def note(values: list[Symbol]) -> None:
        for value in values:
            alive[value.memory] += 1
            sizes[value.memory] = max(sizes[value.memory], value.nbytes)

    note(given)
    if segment.reads:  # `vmap` holds its arguments to the end: all but the input of BatchNorm.
        note([*(v for v in given if v is not segment.ops[0].args[0]), *segment.ops[0].results])
    for op in segment.ops:
        note([*op.results, *(new for _, new in op.rewrites)])
        segment.peak = max(segment.peak, sum(sizes[memory] for memory in +alive))
        alive.subtract(value.memory for value in segment.frees.get(op, ()))
    segment.made, segment.largest = sum(sizes.values()), max(sizes.values(), default=0)


def _arithmetic(op: Op) -> int:
    if op.func not in PRODUCTS or len(op.args) < 2 or len(op.args[1].shape) < 2:
        return 0
    return 2 * op.results[0].shape.numel() * op.args[1].shape[1:].numel()


def _is_pointwise(op: Op) -> bool:
    return len(op.args) > 1 and op.args[1].shape[2:].numel() == 1


def _skippable(ops: list[Op]) -> set[Op]:
    """The products whose results leave the segment without passing through anything non-linear."""
    needed: set[Memory] = set()
    found = set()
    for op in reversed(ops):
        is_needed = any(value.memory in needed for value in op.results)
        if not is_needed and _arithmetic(op) >= _WORTH_SKIPPING:
            found.add(op)
        if is_needed or op.func not in _LINEAR:
            needed.update(value.memory for value in op.reads)
    return found


class Inside(NamedTuple):
    """A tensor that is also a slice of a concatenation, and need not be stored beside it."""

    part: Symbol
    whole: Symbol
    dim: int
    start: int


def _insides(trace: Trace) -> dict[Symbol, list[Inside]]:
    """For each concatenation: its arguments, and the earlier ones of a run of its arguments."""
    ops = [op for segment in trace.segments for op in segment]
    written = {old.memory for op in ops for old, _ in op.rewrites}
    atoms: dict[tuple[Symbol, int], list[Symbol]] = {}  # Of a concatenation on a dimension.
    found = defaultdict(list)
    for op in (op for op in ops if op.func in _CONCATENATIONS and op.args):
        (whole,), dim = op.results, (*op.args[1:], *op.kwargs.values(), 0)[0]
        forms = {(x.dtype, *x.order) for x in (*op.reads, whole)}
        is_copied = list(op.args[0]) == op.reads and len(forms) == 1 and type(dim) is int
        if not is_copied or written.intersection(x.memory for x in (*op.reads, whole)):
            continue
        dim %= len(whole.shape)
        own = [atom for value in op.reads for atom in atoms.get((value, dim), [value])]
        runs = [(x, run) for (x, other), run in atoms.items() if other == dim]
        for part, run in (*runs, *((atom, [atom]) for atom in own)):
            if run[0] in own and own[(first := own.index(run[0])) :][: len(run)] == run:
                start = sum(atom.shape[dim] for atom in own[:first])
                found[whole].append(Inside(part, whole, dim, start))
        atoms[whole, dim] = own
    return found


@dataclass
class Pass:
    """Takes all micro-batches through a chain of segments, with nothing stored in between.

    A "forward" pass pools what its last segment feeds to BatchNorm, and a "backward" pass
    backpropagates through its last segment. A "recompute" pass only stores values for later ones.
    """

    kind: Literal["forward", "recompute", "backward"]
    chain: list[int]
    loads: list[Symbol]
    stores: list[Symbol] = field(default_factory=list)
    fetches: list[Symbol] = field(default_factory=list)  # Loaded instead of being computed again.
    drops: list[Symbol] = field(default_factory=list)  # What is no longer stored afterwards.
    merges: list[Inside] = field(default_factory=list)  # What is then kept inside its stores.
    is_repeat: bool = False  # Whether it starts from the very tensors that the forward pass did.


class CheckpointPlan:
    """The passes that keep one boundary in every `spacing`. Sizes are for one micro-batch.

    The boundaries between two checkpoints are recomputed together if the plan `stores_spans`, and
    otherwise for each segment anew. A plan that `saves_traffic` to a GPU's host also leaves out the
    tensors that are much larger than those they are computed from.
    """

    def __init__(
        self,
        segments: Segments,
        is_training: bool,
        spacing: int,
        stores_spans: bool,
        saves_traffic: bool,
    ) -> None:
        self.segments = segments
        self._stores_spans, self._saves_traffic = stores_spans, saves_traffic
        reruns = self._expanding_segments() if saves_traffic else set()
        storable = {value: None for value in segments.readers if value.segment not in reruns}
        self.forward: list[Pass] = []
        for index, segment in enumerate(segments):
            chain, loads = self._route(segment.reads, storable)
            stores = [value for value in segment.exports if value in storable]
            self.forward.append(Pass("forward", [*chain, index], loads, stores))
        trainable = [n for n, each in enumerate(segments) if each.is_trainable and is_training]
        self._wanted = {v: n for n in trainable for v in self.forward[n].loads}  # And until when.
        held = {v for v, last in self._wanted.items() if v.segment // spacing < last // spacing}
        held -= self._bottlenecks()
        for each in self.forward:
            each.merges = [x for v in each.stores if v in held for x in segments.insides.get(v, ())]
        self.backward: list[list[Pass]] = [[] for _ in segments]
        for index in reversed(trainable):
            self.backward[index] = self._go_back(index, held)
        self._find_drops_and_peak([*self.forward, *(p for ps in self.backward[::-1] for p in ps)])

    def _expanding_segments(self) -> set[int]:
        """Those that leave over twice what they read. Each reader runs them again for itself."""
        chosen: set[int] = set()
        for index, segment in enumerate(self.segments[1:-1], 1):
            is_chained = any(value.segment in chosen for value in segment.reads)
            readers = {n for value in segment.exports for n in self.segments.readers[value]}
            is_cheap = len(readers) == 1 and not (segment.is_narrow or is_chained)
            if is_cheap and _bytes(segment.exports) > 2 * _bytes(segment.reads):
                chosen.add(index)
        return chosen

    def _bottlenecks(self) -> set[Symbol]:
        """What a DenseNet's layers make of their shared input with one cheap, narrowing product.

        It outweighs that input several times, so it is recomputed (Pleiss et al., 2017).
        """
        shared = {inside.part for found in self.segments.insides.values() for inside in found}
        return {
            value
            for segment in self.segments
            if len(segment.reads) == len(segment.exports) == 1 and segment.reads[0] in shared
            if all(_is_pointwise(op) for op in segment.ops if op.func in PRODUCTS)
            for value in segment.exports
            if value not in shared and value not in self.segments.insides
        }

    def _route(
        self, values: Iterable[Symbol], held: Container[Symbol]
    ) -> tuple[list[int], list[Symbol]]:
        """The segments to run for these values, and what to load of those that are `held`."""
        chain: set[int] = set()
        loads, pending = dict[Symbol, None](), list(values)
        while pending:
            if (value := pending.pop()) in held:
                loads[value] = None
            elif value.segment not in chain:
                chain.add(value.segment)
                pending += self.segments[value.segment].reads
        return sorted(chain), [value for value in loads if value.segment not in chain]

    def _go_back(self, index: int, held: set[Symbol]) -> list[Pass]:
        segment, passes = self.segments[index], []
        if self._stores_spans and not held.issuperset(needs := self.forward[index].loads):
            span = self._route(needs, held)[0]
            stores = [v for v in self._wanted if v.segment in span and v not in held]
            passes.append(Pass("recompute", *self._route(stores, held), stores))
            held.update(stores)
        chain, loads = self._route(segment.reads, held)
        fed = list(dict.fromkeys(value for _, value in segment.feeds))
        fetches = segment.skippable and held.issuperset(fed) and not self._saves_traffic
        last = Pass("backward", [*chain, index], loads, fetches=fed if fetches else [])
        last.is_repeat = not passes and last.chain == self.forward[index].chain
        return [*passes, last]

    def _find_drops_and_peak(self, passes: list[Pass]) -> None:
        needed: set[Symbol] = set()
        for each in reversed(passes):
            each.stores = [value for value in each.stores if value in needed]
            each.drops = [v for v in (*each.loads, *each.fetches) if v not in needed]
            needed.difference_update(each.stores)
            needed.update(each.loads, each.fetches)
        self.peak = 0
        homes: dict[Symbol, Symbol] = {}  # Each stored value, and the one whose memory it is in.
        gradients: set[Symbol] = set()
        for each in passes:
            if each.kind == "backward":
                gradients.update(v for v in self.segments[each.chain[-1]].reads if v.requires_grad)
            homes |= {value: value for value in each.stores}
            self.peak = max(self.peak, _bytes(set(homes.values())) + _bytes(gradients))
            each.merges = [x for x in each.merges if x.part in homes and x.whole in homes]
            homes |= {x.part: x.whole for x in each.merges}
            for value in each.drops:
                homes.pop(value, None)
            if each.kind == "backward":
                gradients.difference_update(self.segments[each.chain[-1]].exports)


def _bytes(values: Iterable[Symbol]) -> int:
    return sum(value.nbytes for value in values)
