"""Checks that hold for every layout that `split` knows."""

from gradcache import _tree, split
from gradcache._inputs import rows
from tests.support.reference import assert_close, assert_matches, coupled


def assert_splits(model, batch, forward, size=2, **how):
    """The step is exact, and each micro-batch can be counted, cut and joined in its turn."""
    pieces = split(batch, size, **how)
    assert len(pieces) > 1
    assert_matches(model, pieces, coupled, lambda m: coupled(forward(m, batch)), forward=forward)
    if how:
        return pieces
    assert_close(forward(model, rows.join(pieces)), forward(model, batch))
    for piece in pieces:
        flat = _tree.flatten(piece)  # A step keeps it in this form.
        assert_cuts_again(model, _tree.unflatten(*flat), forward)
    return pieces


def assert_cuts_again(model, piece, forward):
    expected = forward(model, piece)
    count = rows.count(piece)
    assert count == len(expected)
    singles = rows.cut(piece, count, [1] * count, list(range(count))[::-1])
    for single, row in zip(singles, expected.flip(0), strict=True):
        assert rows.count(single) == 1
        assert_close(forward(model, single)[0], row)
    assert_close(forward(model, rows.join(singles)), expected.flip(0))
    (first,) = rows.cut(piece, count, [1], [0])
    assert_close(forward(model, first), expected[:1])
