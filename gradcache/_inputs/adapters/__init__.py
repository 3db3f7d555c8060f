"""Layouts in which a sample is not one row of dimension 0.

Each module has `read`, which returns a `Reading` or None, and `join`, which undoes the cutting.
None imports the library whose layout it knows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gradcache._inputs.adapters import flat_text, graphs, images, positions
from gradcache._inputs.adapters.reading import Reading


def read(value: Any, path: str) -> list[Reading]:
    if not isinstance(value, Mapping):
        return [graphs.read(value, path)] if graphs.is_batch(value) else []
    text = flat_text.read(value, path) or positions.read(value)
    found = (text, *(images.read(value, path, kind, text) for kind in images.KINDS))
    return [reading for reading in found if reading is not None]


def join(pieces: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """The joined entries that the adapters take care of."""
    return {**(flat_text.join(pieces) or positions.join(pieces)), **images.join(pieces)}
