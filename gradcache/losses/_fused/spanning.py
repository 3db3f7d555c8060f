"""The quadratic terms when the candidates are spread over ranks.

A block here is this rank's anchors against its own candidates. Its `period` concerns those alone,
since a positive is always on its anchor's rank. Other ranks' candidates visit by the ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradcache.losses._fused import routes, sigmoid
from gradcache.losses._fused.block import Block, Sides
from gradcache.losses._fused.ring import Parcel, Reply, Ring

_Key = tuple[int, int]  # Names a piece: the owner of its candidates, and a number.
# Gets a piece of the matrix, the anchors in it, and the parcel and answer of its candidates.
_Work = Callable[[_Key, Block, slice, Parcel, Tensor | None], None]


@dataclass(frozen=True)
class Spanning:
    """A route for one block. It runs the usual routes on each rank's candidates in turn."""

    ring: Ring
    _routes: dict[_Key, routes.Route] = field(default_factory=dict)

    def logsumexps(self, block: Block) -> Sides:
        of_rows = block.a.new_full([len(block.a)], -math.inf)
        of_columns = block.a.new_full([len(block.candidates)], -math.inf)

        def work(key: _Key, piece: Block, rows: slice, _: Parcel, answer: Tensor | None) -> None:
            self._routes[key] = routes.choose(piece)
            for total, part in zip(
                (of_rows[rows], answer), self._routes[key].logsumexps(piece), strict=True
            ):
                if total is not None and part is not None:
                    torch.logaddexp(total, part, out=total)

        reply = Reply(of_rows if block.b is None else of_columns, torch.logaddexp, -math.inf)
        self._visit(block, {}, work, reply if block.b is None or block.columns else None)
        return of_rows, of_columns if block.columns else None

    def weighted_sums(self, block: Block, lse: Sides, weights: Sides) -> Sides:
        for_a = block.a.new_zeros(block.a.shape)
        for_b = None
        if block.b is not None and block.b.requires_grad:
            for_b = block.b.new_zeros(block.b.shape)
        side = 0 if block.b is None else 1
        statistics = {"lse": lse[side], "weights": weights[side]}

        def work(key: _Key, piece: Block, rows: slice, of: Parcel, answer: Tensor | None) -> None:
            of = of if piece.columns else {}
            sums = self._routes[key].weighted_sums(
                piece, (lse[0][rows], of.get("lse")), (weights[0][rows], of.get("weights"))
            )
            for_a[rows] += sums[0]
            if answer is not None and sums[1] is not None:
                answer += sums[1]

        returning = for_a if block.b is None else for_b
        parcel = {name: x for name, x in statistics.items() if x is not None}
        self._visit(block, parcel, work, None if returning is None else Reply(returning))
        return for_a, for_b

    def softplus_sum(self, block: Block, bias: Tensor, gradients: bool) -> tuple[Tensor, ...]:
        """As `sigmoid.softplus_sum`, but `G.T @ a` is summed over all ranks' anchors."""
        a, b = block.a, block.candidates
        total, slope = a.new_zeros(()), a.new_zeros(())
        for_a, for_b = (x.new_zeros(x.shape if gradients else 0) for x in (a, b))

        def work(key: _Key, piece: Block, rows: slice, _: Parcel, answer: Tensor | None) -> None:
            sums = sigmoid.softplus_sum(piece, bias, gradients)
            for whole, part in zip((total, for_a, answer, slope), sums, strict=False):
                if whole is not None:
                    whole += part

        self._visit(block, {}, work, Reply(for_b) if gradients and b.requires_grad else None)
        return (total, for_a, for_b, slope) if gradients else (total,)

    @torch.no_grad()
    def class_sums(self, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the sum and the number of all ranks' rows that have its label."""
        names, classes = labels.unique(return_inverse=True)
        # A last class takes the labels that this rank lacks.
        sums, sizes = z.new_zeros(len(names) + 1, z.shape[1]), labels.new_zeros(len(names) + 1)

        def visit(owner: int, parcel: Parcel, _: Tensor | None) -> None:
            theirs = parcel["labels"]
            index = torch.searchsorted(names, theirs).where(torch.isin(theirs, names), len(names))
            sums.index_add_(0, index, parcel["z"])
            sizes.index_add_(0, index, torch.ones_like(index))

        self.ring.circulate({"z": z, "labels": labels}, visit)
        return sums[classes], sizes[classes]

    def _visit(self, block: Block, parcel: Parcel, work: _Work, reply: Reply | None) -> None:
        """In a symmetric matrix a piece serves for its mirror image, so half the ring will do."""
        rank, size = self.ring.group.rank, self.ring.group.size
        mirrored = block.b is None
        parcel = parcel | {"b": block.candidates}
        if block.ids is not None:
            parcel["ids"] = block.ids[1]

        def visit(owner: int, visitor: Parcel, answer: Tensor | None) -> None:
            for number, (rows, columns) in enumerate(self._pieces(owner, mirrored)):
                part = {name: x[columns] for name, x in visitor.items()}
                piece = block
                if owner != rank:
                    piece = replace(
                        block,
                        a=block.a[rows],
                        b=part["b"],
                        period=0,
                        ids=None if block.ids is None else (block.ids[0][rows], part["ids"]),
                        columns=block.columns or mirrored,
                    )
                if len(piece.a) and len(piece.candidates):
                    its_answer = None if answer is None else answer[columns]
                    work((owner, number), piece, rows, part, its_answer)

        self.ring.circulate(parcel, visit, reply, size // 2 if mirrored else None)

    def _pieces(self, owner: int, mirrored: bool) -> list[tuple[slice, slice]]:
        """Which of its rows this rank scores against which of `owner`'s."""
        rank, counts, everything = self.ring.group.rank, self.ring.counts, slice(None)
        if owner == rank or not mirrored:
            return [(everything, everything)]
        top, bottom = slice(counts[rank] // 2), slice(counts[rank] // 2, None)
        if 2 * abs(rank - owner) != len(counts):  # Halves take no more memory than the next case.
            return [(top, everything), (bottom, everything)]
        # Opposite ranks hold each other's rows, so each takes half of the pairs.
        return [
            (top, everything) if rank < owner else (everything, slice(counts[owner] // 2, None))
        ]
