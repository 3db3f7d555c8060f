"""The Triton programs. This is the only module that imports Triton; `kernel` launches them.

Both reduce the rows of `scale * x @ y.T`. Columns are the rows of a second launch, with x and y
exchanged. Program (i, k) takes row tile i across the k-th `span` of columns, and writes only its
own rows of `out[k]`. So there are no atomics, and results repeat bit for bit.

Sizes are not specialised on, so the binary that passed the self-check is the one that runs.
"""

import triton
import triton.language as tl

_SIZES = ["n", "m", "span", "period"]


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which would shrink every logit. torch's products round."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        left, right = _round_to_tf32(left), _round_to_tf32(right)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def _slab(
    matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, features: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to `matrix[rows, features]`, and which of them lie inside `[count, WIDTH]`."""
    pointers = matrix + rows.to(tl.int64)[:, None] * WIDTH + features[None, :]
    return pointers, (rows < count)[:, None] & (features < WIDTH)[None, :]


@triton.jit
def _dot_products(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x[rows] @ y[columns].T`, DEPTH features at a time, so that any width fits on the chip."""
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        features = first + tl.arange(0, DEPTH)
        at_x, in_x = _slab(x, rows, n, features, WIDTH)
        at_y, in_y = _slab(y, columns, m, features, WIDTH)
        left, right = tl.load(at_x, in_x, 0.0), tl.load(at_y, in_y, 0.0)
        total = _add_product(total, left, tl.trans(right), PRECISION)
    return total


@triton.jit
def _kept(
    rows: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    period: tl.tensor,
    x_ids: tl.tensor,
    y_ids: tl.tensor,
) -> tl.tensor:
    """The pairs that exist and are not left out."""
    kept = (rows < n)[:, None] & (columns < m)[None, :]
    if period is not None:
        kept &= (rows % period)[:, None] != (columns % period)[None, :]
    if x_ids is not None:
        of_rows = tl.load(x_ids + rows, rows < n, 0)
        of_columns = tl.load(y_ids + columns, columns < m, 0)
        kept &= of_rows[:, None] != of_columns[None, :]
    return kept


@triton.jit
def _softmax(logits: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """A recomputed logit may round to more than its log-sum-exp. NaN passes through."""
    gap = logits - lse
    return tl.exp(tl.where(gap > 0, 0.0, gap))


@triton.jit(do_not_specialize=_SIZES)
def row_logsumexps(
    out: tl.tensor,  # [spans, n]
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    x_ids: tl.tensor,
    y_ids: tl.tensor,
    period: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The online softmax of Milakov and Gimelshein (2018): a running maximum and a running sum."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    start = tl.program_id(1) * span
    factor = tl.load(scale)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    shift = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    for first in range(start, tl.minimum(start + span, m), TILE):
        columns = first + tl.arange(0, TILE)
        logits = factor * _dot_products(x, y, rows, columns, n, m, WIDTH, TILE, DEPTH, PRECISION)
        logits = tl.where(_kept(rows, columns, n, m, period, x_ids, y_ids), logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(tl.abs(higher) == float("inf"), 0.0, higher)  # inf - inf is NaN.
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
        peak = higher
    tl.store(out + tl.program_id(1).to(tl.int64) * n + rows, shift + tl.log(total), rows < n)


@triton.jit(do_not_specialize=_SIZES)
def row_weighted_sums(
    out: tl.tensor,  # [spans, n, WIDTH], zeroed
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    x_ids: tl.tensor,
    y_ids: tl.tensor,
    x_lse: tl.tensor,
    x_weights: tl.tensor,
    y_lse: tl.tensor,
    y_weights: tl.tensor,
    period: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`G @ y`, where G adds up the weighted softmaxes of the sides whose `lse` is not None."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    start = tl.program_id(1) * span
    out += tl.program_id(1).to(tl.int64) * n * WIDTH
    factor = tl.load(scale)
    for first in range(start, tl.minimum(start + span, m), TILE):
        columns = first + tl.arange(0, TILE)
        logits = factor * _dot_products(x, y, rows, columns, n, m, WIDTH, TILE, DEPTH, PRECISION)
        slopes = tl.zeros((TILE, TILE), tl.float32)
        if x_lse is not None:
            of_rows = _softmax(logits, tl.load(x_lse + rows, rows < n, 0.0)[:, None])
            slopes += of_rows * tl.load(x_weights + rows, rows < n, 0.0)[:, None]
        if y_lse is not None:
            of_columns = _softmax(logits, tl.load(y_lse + columns, columns < m, 0.0)[None, :])
            slopes += of_columns * tl.load(y_weights + columns, columns < m, 0.0)[None, :]
        slopes = tl.where(_kept(rows, columns, n, m, period, x_ids, y_ids), slopes, 0.0)
        # Wide sums do not fit in registers, so they accumulate in `out`.
        for feature in range(0, WIDTH, DEPTH):
            features = feature + tl.arange(0, DEPTH)
            at_y, in_y = _slab(y, columns, m, features, WIDTH)
            at_out, in_out = _slab(out, rows, n, features, WIDTH)
            sums = tl.load(at_out, in_out, 0.0)
            sums = _add_product(sums, slopes, tl.load(at_y, in_y, 0.0), PRECISION)
            tl.store(at_out, sums, in_out)
        tl.debug_barrier()  # The next tile may load a sum in another thread than stored it.
