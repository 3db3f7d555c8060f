"""A tape cut before each BatchNorm call: what each segment reads, leaves and costs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcache._batchnorm.recorded.tape import Memory, Op, Symbol, Tape, Untraceable
from gradcache._batchnorm.site import Site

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
_WORTH_SKIPPING = 2**20  # Arithmetic operations. Less is done sooner than it is intercepted.


@dataclass(eq=False)
class Segment:
    """The calls from one BatchNorm call up to the next. Sizes are those of one micro-batch."""

    ops: list[Op]
    draws: bool  # Whether it draws random numbers.
    reads: list[Symbol] = field(default_factory=list)  # From earlier segments.
    exports: list[Symbol] = field(default_factory=list)  # For later ones.
    overwrites: set[Symbol] = field(default_factory=set)  # Reads or inputs that need a copy.
    feeds: list[tuple[Site, Symbol]] = field(default_factory=list)  # Exports into a BatchNorm.
    frees: dict[Op, list[Symbol]] = field(default_factory=dict)  # After their last reader.
    skippable: set[Op] = field(default_factory=set)  # Costly, with results that no gradient needs.
    is_trainable: bool = False
    is_narrow: bool = False  # Whether it must run on one micro-batch at a time.
    arithmetic: int = 0  # The operations of its convolutions and linear layers.
    made: int = 0  # The bytes of all tensors that it reads or makes.
    peak: int = 0  # The most of those bytes that are alive at once, without a graph.
    largest: int = 0


class Plan:
    """A tape's segments, and which of them read each tensor that crosses a cut."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.segments = [
            Segment(ops, index in tape.random_segments) for index, ops in enumerate(tape.segments)
        ]
        outputs = [value for value in tape.outputs if isinstance(value, Symbol)]
        self.readers: dict[Symbol, list[int]] = defaultdict(list)  # The later segments, in order.
        for index, segment in enumerate(self.segments):
            final = outputs if segment is self.segments[-1] else []
            read = dict.fromkeys([*(value for op in segment.ops for value in op.reads), *final])
            segment.reads = [value for value in read if value.segment < index]
            for value in segment.reads:
                self.readers[value].append(index)
        self.cut_bytes = sum(value.nbytes for value in self.readers)
        for value in self.readers:
            self.segments[value.segment].exports.append(value)
        for site, segment in zip(tape.sites, self.segments[1:], strict=True):
            x = segment.ops[0].reads[0]
            self.segments[x.segment].feeds.append((site, x))
        for index, segment in enumerate(self.segments):
            ends = segment.exports + (outputs if segment is self.segments[-1] else [])
            segment.is_trainable = any(value.requires_grad for value in ends)
            segment.frees = _last_uses(segment.ops, set(ends))
            self._protect(index, {old.memory for op in segment.ops for old, _ in op.rewrites})
            _measure(segment, [*segment.reads, *(filter(None, tape.inputs) if index == 0 else ())])
            segment.is_narrow = segment.draws or any(map(_has_weights_of_its_own, segment.ops))
            if segment is not self.segments[-1]:  # The last one's results are compared.
                segment.skippable = _skippable(segment.ops)
        self.segments[-1].is_trainable |= any(
            getattr(output, "requires_grad", False) for output in tape.outputs
        )

    @property
    def plain_bytes(self) -> int:
        """What one micro-batch takes in plain training: its graph, and two gradients in flight."""
        held = max(self.tape.graph_bytes, *(segment.peak for segment in self.segments))
        return held + 2 * max(segment.largest for segment in self.segments)

    def _protect(self, index: int, written: set[Memory]) -> None:
        """A write reaches every view of its memory, but a stashed view is a tensor of its own."""
        segment = self.segments[index]
        if index == 0:
            segment.overwrites = {v for v in self.tape.inputs if v and v.memory in written}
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


def _has_weights_of_its_own(op: Op) -> bool:
    """Whether this is BatchNorm or an embedding with weights that the forward has computed.

    Each micro-batch then has its own. For a stack of tables, torch misplaces `padding_idx`.
    """
    is_batch_norm = isinstance(getattr(op.func, "__self__", None), Site)
    is_embedding = op.func in (F.embedding, torch.embedding)
    reads_a_table = is_embedding and any(value.dtype.is_floating_point for value in op.reads)
    return reads_a_table or (is_batch_norm and len(op.reads) > 1)


def _measure(segment: Segment, given: list[Symbol]) -> None:
    sizes: dict[Memory, int] = defaultdict(int)
    alive: Counter[Memory] = Counter()

    def note(values: list[Symbol]) -> None:
        for value in values:
            alive[value.memory] += 1
            sizes[value.memory] = max(sizes[value.memory], value.nbytes)

    note(given)
    for op in segment.ops:
        note([*op.results, *(new for _, new in op.rewrites)])
        segment.peak = max(segment.peak, sum(sizes[memory] for memory in +alive))
        alive.subtract(value.memory for value in segment.frees.get(op, ()))
        segment.arithmetic += _arithmetic(op)
    segment.made, segment.largest = sum(sizes.values()), max(sizes.values(), default=0)


def _arithmetic(op: Op) -> int:
    if op.func not in PRODUCTS or len(op.args) < 2 or len(op.args[1].shape) < 2:
        return 0
    return 2 * op.results[0].shape.numel() * op.args[1].shape[1:].numel()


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
