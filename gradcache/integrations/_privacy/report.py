"""Holds back what one record can bring about until the step has been taken (rule 2)."""

import traceback

from gradcache._errors import NonFiniteError, StorageError, is_too_large, warn
from gradcache.integrations._privacy.history import History, UnsafeError

_TAKEN = "The step was noised and counted as usual. This message is not private."


def ends_the_step(error: Exception) -> bool:
    """Whether an error is the set-up's or the machine's, and so not one unit's."""
    return isinstance(error, (UnsafeError, StorageError)) or is_too_large(error)


class Report:
    """The units that were left out, and the doubts about the others. `unit` names one of them."""

    def __init__(self, unit: str, history: History) -> None:
        self._unit, self._history = unit, history
        self._first_error: Exception | None = None
        self._errors = self.non_finite = self.computed = 0
        self.doubts: list[str] = []

    def leave_out(self, error: Exception) -> None:
        if isinstance(error, NonFiniteError):
            self.non_finite += 1
            return
        self._errors += 1
        if self._first_error is None:
            traceback.clear_frames(error.__traceback__)  # They hold the unit's graph.
            self._first_error = error

    def deliver(self) -> None:
        """Warn of everything, and raise an error that is likely to be the program's own."""
        self._history.has_worked |= self.computed > 0
        for doubt in dict.fromkeys(self.doubts):
            warn(f"{doubt} {_TAKEN}")
        if self.non_finite:
            warn(
                f"Left out {self.non_finite} {self._unit}(s) whose gradient is NaN or infinite. "
                f"Check the records and the weights. {_TAKEN}"
            )
        if (error := self._first_error) is not None:
            cause = f"{type(error).__name__}: {error}"
            warn(f"Left out {self._errors} {self._unit}(s) that failed, with {cause!r}. {_TAKEN}")
            if self._errors > 1 or not self._history.has_worked:
                raise error
