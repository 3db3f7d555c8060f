"""Sums over all negatives, and their gradients, from square tiles of the matrix of logits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Batch, PerSide
from gradcache.losses._ring import Message, circulate

LOG2_E = math.log2(math.e)  # `exp2` is up to four times as fast as `exp`, more on underflow.
# Shifted sums within e**±62 leave float32 room for terms that matter and for their reciprocals.
_RANGE = 62
_HEADROOM = 50


class _Tile(NamedTuple):
    """Some anchors against some candidates. The next tile overwrites both matrices."""

    logits: Tensor  # -inf for the pairs that are no negatives.
    scratch: Tensor
    rows: slice
    columns: Message  # The candidates' "vectors", and whatever was sent with them.
    total: Tensor | None  # The candidates' part of the result, if this tile adds to it.


def softmax(batch: Batch, grads: PerSide, weights: Tensor, kept: Tensor | None) -> list[Tensor]:
    """For each direction, the log-sum-exp of each anchor's negatives; -inf if it has none.

    A softmax's denominator is that and `exp(kept)`. A second pass over the tiles adds to `grads`
    the gradient of the denominators' weighted logarithms.

    If one shift suits the whole matrix, each logit needs one exponential, which its row and its
    column share. Otherwise each row and column is shifted by its own maximum.
    """

    def with_kept(negatives: list[Tensor]) -> list[Tensor]:
        return negatives if kept is None else [x.logaddexp(kept) for x in negatives]

    shift = _shift(batch, weights)
    totals = with_kept(negatives := _logsumexps(batch, shift))
    if shift is not None:
        underflows = (torch.cat(totals) < shift - _RANGE).any()
        if any(batch.exchange("the range of a loss's sums", int(underflows))):
            shift, totals = None, with_kept(negatives := _logsumexps(batch, None))
    if grads[ANCHORS] is None:
        return negatives
    totals = [x.masked_fill(x.isneginf(), 0) for x in totals]
    factors = None if shift is None else (weights * (shift - totals[0]).exp())[:, None]

    def add_gradient(tile: _Tile) -> None:
        logits, of = tile.logits, tile.columns
        if shift is None or factors is None:
            slopes = (logits - totals[0][tile.rows, None]).exp_().mul_(weights[tile.rows, None])
            if "total" in of:
                slopes += logits.sub_(of["total"]).exp_().mul_(of["weight"])
        elif "total" in of:
            of_columns = of["weight"] * (shift - of["total"]).exp()
            torch.add(factors[tile.rows], of_columns, out=tile.scratch)
            slopes = logits.exp2_().mul_(tile.scratch)
        else:
            slopes = logits.exp2_().mul_(factors[tile.rows])
        _add_products(batch, grads, tile, slopes)

    both = {"total": totals[-1], "weight": weights} if batch.symmetric or batch.within else {}
    _visit(batch, CANDIDATES, add_gradient, grads[CANDIDATES], shift=shift, message=both)
    _visit(batch, NEGATIVES, add_gradient, grads[NEGATIVES], shift=shift)
    return negatives


def _shift(batch: Batch, weights: Tensor) -> int | None:
    """One shift under which no logit overflows, unless the numbers lie too far apart for that."""

    def largest(values: Tensor) -> Tensor:
        return values.max() if len(values) else values.new_zeros(())

    lengths = [torch.linalg.vector_norm(x, dim=1) for x in batch.sides if x is not None]
    anchors, candidates = largest(lengths[0]), largest(torch.cat(lengths[1:]))
    if batch.group is not None:  # These anchors also meet other ranks' candidates, and the reverse.
        anchors = candidates = anchors.maximum(candidates)
    bound, weight = float(anchors * candidates / batch.temperature), float(largest(weights.abs()))
    fits = bound < _HEADROOM + _RANGE and (weight == 0 or 1e-9 < weight < 1e9)
    shifts = batch.exchange("a loss's shift", max(0, round(bound) - _HEADROOM) if fits else -1)
    return max(shifts) if min(shifts) >= 0 else None


def _logsumexps(batch: Batch, shift: int | None) -> list[Tensor]:
    blank = -math.inf if shift is None else 0
    sums = batch.temperature.new_full([1 + batch.symmetric, len(batch.sides[ANCHORS])], blank)

    def add_sums(tile: _Tile) -> None:
        values = tile.logits if shift is None else tile.logits.exp2_()
        for dim, total in ((1, sums[0, tile.rows]), (0, tile.total)):
            if total is not None and shift is None:
                torch.logaddexp(total, values.logsumexp(dim), out=total)
            elif total is not None:
                total += values.sum(dim)

    of_columns = sums[-1] if batch.symmetric or batch.within else None
    _visit(batch, CANDIDATES, add_sums, of_columns, shift=shift, in_logs=shift is None)
    _visit(batch, NEGATIVES, add_sums, None, shift=shift)
    return list(sums if shift is None else sums.log() + shift)


def softplus_sum(batch: Batch, grads: PerSide) -> tuple[Tensor, Tensor]:
    """The sum of softplus(logit + bias) over the negatives, and its derivative in the bias.

    The gradient, which is added to `grads`, needs nothing from other tiles. So one pass will do.
    """
    sums = [batch.temperature.new_zeros(2)]

    def add(tile: _Tile) -> None:
        total = _softplus_sum(tile.logits.add_(batch.bias), tile.scratch)
        sums.append(torch.stack([total, tile.logits.sigmoid_().sum()]))
        if grads[ANCHORS] is not None:
            _add_products(batch, grads, tile, tile.logits)

    _visit(batch, CANDIDATES, add, grads[CANDIDATES])
    total, slope = torch.stack(sums).sum(0)
    return total, slope


def _softplus_sum(logits: Tensor, scratch: Tensor) -> Tensor:
    """softplus(z) = max(z, 0) + log(1 + x), where x = exp(-|z|).

    On a CPU the logarithms would cost more than the matrix products. Two of them make one without
    loss of precision, since (1 + x)(1 + y) = 1 + (x + y + xy).
    """
    total = torch.clamp(logits, min=0, out=scratch).sum()
    x = torch.abs(logits, out=scratch).mul_(-LOG2_E).exp2_().view(-1)
    for _ in range(6 if x.is_cpu else 0):  # Each x is at most 1, so the products stay below 2**64.
        if len(x) % 2 == 0:
            x, y = x.view(2, -1)
            x.addcmul_(x, y).add_(y)
    return total + x.log1p_().sum()


def _add_products(batch: Batch, grads: PerSide, tile: _Tile, slopes: Tensor) -> None:
    """Pass the gradient of a tile's logits on to its anchors and candidates."""
    grads[ANCHORS][tile.rows].addmm_(slopes, tile.columns["vectors"])
    if tile.total is not None:
        tile.total.addmm_(slopes.T, batch.sides[ANCHORS][tile.rows])


def _visit(
    batch: Batch,
    side: int,
    work: Callable[[_Tile], None],
    total: Tensor | None,
    *,
    shift: int | None = None,
    message: Message | None = None,
    in_logs: bool = False,
) -> None:
    """Call `work` on the tiles of this rank's anchors against all ranks' rows of `side`.

    With a `shift`, the logits are shifted and in base 2. `total` and `message` have a row for each
    of this rank's rows of `side`, and reach the other ranks by the ring.
    """
    if not batch.total(side):
        return
    a, counts, rank, ids = batch.sides[ANCHORS], batch.counts[side], batch.rank, batch.ids
    scale = (1 if shift is None else LOG2_E) / batch.temperature
    # On a CPU a tile should stay in cache. Elsewhere it should outlast a kernel launch.
    size = batch.tile_size or (512 if a.is_cpu else 4096)
    buffers = a.new_empty(2, min(size, len(a)) * min(size, max(counts)))
    # In a symmetric matrix a tile serves for its mirror image, so half the tiles will do.
    is_mirrored = batch.within and side == CANDIDATES
    period = len(a) // (1 if batch.has_labels else batch.views)  # Between the views of a sample.

    def visit(owner: int, visitor: Message, answer: Any) -> None:
        last_row, first_column = len(a), 0
        if is_mirrored and 2 * abs(rank - owner) == len(counts):
            # Opposite ranks hold each other's rows, so each takes half of the pairs.
            last_row = len(a) // 2 if rank < owner else len(a)
            first_column = 0 if rank < owner else counts[owner] // 2
        is_triangle = is_mirrored and owner == rank
        for rows in spans(0, last_row, size):
            scaled = a[rows] * scale
            for columns in spans(rows.start if is_triangle else first_column, counts[owner], size):
                of = {name: x[columns] for name, x in visitor.items()}
                shape = len(scaled), len(of["vectors"])
                logits, scratch = (x[: math.prod(shape)].view(shape) for x in buffers)
                torch.mm(scaled, of["vectors"].T, out=logits)
                if shift:
                    logits.sub_(shift * LOG2_E)
                if owner == rank and side == CANDIDATES:  # A positive is on its anchor's rank.
                    _leave_out_diagonals(logits, rows.start - columns.start, period)
                if "ids" in of:
                    logits.masked_fill_(ids[ANCHORS][rows, None] == of["ids"], -math.inf)
                adds = answer is not None and not (is_triangle and rows == columns)
                work(_Tile(logits, scratch, rows, of, answer[columns] if adds else None))

    own = {"vectors": batch.sides[side], "ids": ids[side], **(message or {})}
    own = {name: x for name, x in own.items() if x is not None}
    hops = len(counts) // 2 if is_mirrored else None
    circulate(batch.group, counts, own, visit, total, in_logs=in_logs, hops=hops)


def _leave_out_diagonals(logits: Tensor, offset: int, period: int) -> None:
    """The diagonal at `offset`, and those that lie a multiple of `period` away from it."""
    diagonals = range(1 - logits.shape[0], logits.shape[1])
    for diagonal in diagonals[(offset - diagonals.start) % period :: period]:
        logits.diagonal(diagonal).fill_(-math.inf)


def spans(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
