"""A tape cut before each BatchNorm call: what each segment reads, and what must be kept."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradcache._batchnorm.site import Site
from gradcache._batchnorm.tape import Memory, Op, Symbol, Tape, Untraceable


@dataclass
class Segment:
    """The calls from one BatchNorm call up to the next."""

    ops: list[Op]
    reads: list[Symbol] = field(default_factory=list)  # From earlier segments.
    exports: list[Symbol] = field(default_factory=list)  # For later ones.
    overwrites: set[Symbol] = field(default_factory=set)  # Reads or inputs that need a copy.
    feeds: list[tuple[Site, Symbol]] = field(
        default_factory=list
    )  # Exports that enter a BatchNorm.
    frees: dict[Op, list[Symbol]] = field(
        default_factory=dict
    )  # After the op that last reads them.
    is_trainable: bool = False


class Plan:
    """A tape's segments, and which of them read each tensor that crosses a cut."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.segments = [Segment(ops) for ops in tape.segments]
        outputs = [value for value in tape.outputs if isinstance(value, Symbol)]
        self.readers: dict[Symbol, list[int]] = defaultdict(list)  # The later segments, in order.
        for index, segment in enumerate(self.segments):
            final = outputs if segment is self.segments[-1] else []
            read = dict.fromkeys([*(value for op in segment.ops for value in op.reads), *final])
            segment.reads = [value for value in read if value.segment < index]
            for value in segment.reads:
                self.readers[value].append(index)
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
        self.segments[-1].is_trainable |= any(
            getattr(output, "requires_grad", False) for output in tape.outputs
        )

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

    def loads(self, index: int, stride: int) -> list[Symbol]:
        """What replaying a segment takes from the stash, if every `stride`-th cut is kept."""
        start = index - index % stride
        chain = self.segments[start : index + 1]
        return list(
            dict.fromkeys(v for segment in chain for v in segment.reads if v.segment < start)
        )

    def kept(self, stride: int) -> dict[Symbol, int]:
        """The values that the backward pass loads, each with the last segment to do so."""
        trainable = [index for index, segment in enumerate(self.segments) if segment.is_trainable]
        return {
            value: index for index in reversed(trainable) for value in self.loads(index, stride)
        }

    def widest_cut(self) -> int:
        sizes = [0] * len(self.segments)
        for value, readers in self.readers.items():
            for cut in range(value.segment + 1, readers[-1] + 1):
                sizes[cut] += value.nbytes
        return max(sizes)


def choose_stride(plans: Iterable[tuple[Plan, int]], room: int) -> tuple[int, int]:
    """Keep as many cuts as fit, given each plan's number of micro-batches: (stride, bytes).

    Besides the kept values, the stash holds the values or the gradients of the cut being worked on.
    """
    plans = list(plans)
    working = sum(count * plan.widest_cut() for plan, count in plans)
    needs = {}
    for stride in range(1, len(plans[0][0].segments) + 1):
        kept = sum(count * value.nbytes for plan, count in plans for value in plan.kept(stride))
        needs[stride] = kept + working
        if needs[stride] <= room:
            break
    stride = min(needs, key=needs.__getitem__)
    return stride, needs[stride]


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
