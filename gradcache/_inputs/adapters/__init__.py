"""Layouts in which a sample is not one row of dimension 0.

Each module has `read`, which returns a `Reading` or None, and `join`, which undoes the cutting.
None imports the library whose layout it knows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gradcache._inputs.adapters import graphs, images, text
from gradcache._inputs.arrays import Reading


def read(value: Any, path: str) -> list[Reading]:
    if not isinstance(value, Mapping):
        return [graphs.read(value, path)] if graphs.is_batch(value) else []
    tokens = text.read(value, path) or text.read_positions(value)
    found = (tokens, *(images.read(value, path, kind, tokens) for kind in images.KINDS))
    return [reading for reading in found if reading is not None]


def join(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """The joined entries that the adapters take care of."""
    return {**(text.join(pieces) or text.join_positions(pieces)), **images.join(pieces)}
