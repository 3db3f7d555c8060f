"""What earlier steps have shown about a private optimizer's set-up."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from gradcache._errors import InexactError


class UnsafeError(InexactError):
    """The set-up breaks the privacy bound, so leaving out one unit is no remedy."""


@dataclass
class History:
    """Facts about the loader and the code. None of them enters a gradient."""

    holds_records: dict[str, bool] = field(default_factory=dict)  # For each list in the batch.
    parts: int | None = None  # The length of a batch that is a list.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # In the first batch.
    has_worked: bool = False  # Whether any unit has been computed.
    refusals: dict[Hashable, str] = field(default_factory=dict)  # For each set-up.


_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def history_of(optimizer: Any) -> History:
    return _histories.setdefault(optimizer, History())
