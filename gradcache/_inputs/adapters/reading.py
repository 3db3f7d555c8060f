"""What an adapter says about a part of a batch."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

COLLATE = "pass a list of samples and a collate function: `split(samples, size, collate=fn)`."


class Reading(NamedTuple):
    """How many samples a part holds, and how to take some of them.

    An adapter for a mapping takes care of `keys` alone, and its `take` returns those entries. The
    other entries are cut as usual. An adapter for an object has no keys, and returns an object.
    """

    rows: int
    take: Callable[[Sequence[int]], Any]
    keys: Collection[Any] = ()
    lengths: Sequence[int] = ()  # Each sample's number of tokens, if they lie end to end.
