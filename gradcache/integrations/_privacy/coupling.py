"""Tests, before a step, whether one example's gradient depends on other examples.

The test runs on blocks of records that do not overlap, until two agree. So where there are two
blocks, one record alone cannot bring about a refusal.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from gradcache.integrations._privacy.clipped_sum import ClippedSum
from gradcache.integrations._privacy.examples import Examples
from gradcache.integrations._privacy.history import UnsafeError
from gradcache.integrations._privacy.losses import ROW_REMEDY, NotSeparable
from gradcache.integrations._privacy.probe import Probe, differ
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import Report, ends_the_step

_BLOCKS = 3
_MOST_ROWS = 8  # In a block.
_MIXED_OUTPUT = (
    "An output of the forward depends on several examples, so clipping each example does not give "
    f"the reported epsilon. {ROW_REMEDY}"
)
_MIXED_GRADIENT = (
    "One example's gradient lands in several of Opacus's rows, so it would be clipped in several "
    "parts. Give every layer the examples on dimension 0, and all layers in the same order."
)


class CouplingTest:
    """Decides how many records may share a call of the model."""

    def __init__(
        self, records: Records, examples: Examples, probe: Probe, total: ClippedSum
    ) -> None:
        self._records, self._examples, self._probe, self._total = records, examples, probe, total

    def safe_size(self, size: int, report: Report) -> int:
        """`size` if the tests pass, and 1, which needs no test, if they leave a doubt."""
        blocks = list(islice(self._blocks(size), _BLOCKS))
        faults, passes = list[str](), 0
        for block, is_alike in blocks:
            fault = self._try(block, is_alike, size)
            passes += fault == ""
            faults += [fault] if fault else []
            if max(passes, len(faults)) == 2:
                break
        if len(faults) == 2 or (faults and len(blocks) == 1):
            raise UnsafeError(faults[0])
        report.doubts += [f"Each record was computed alone, because: {each}" for each in faults]
        return size if passes and not faults else 1

    def _blocks(self, size: int) -> Iterator[tuple[list[int], bool]]:
        """Sets of records, and whether they have one shape, as those of a micro-batch do."""
        rest = []
        for alike in sorted(self._records.alike(), key=len, reverse=True):
            rows = max(2, min(size, _MOST_ROWS, len(alike) // _BLOCKS))
            while len(alike) >= rows:
                yield alike[:rows], True
                alike = alike[rows:]
            rest += alike
        yield from ((rest[start : start + 2], False) for start in range(0, len(rest) - 1, 2))

    def _try(self, block: list[int], is_alike: bool, size: int) -> str | None:
        """The fault, "" for none, or None if the test could not be made."""
        try:
            is_mixed = self._mixes_outputs(block) if is_alike else None
            if is_mixed:
                return _MIXED_OUTPUT
            with self._probe.rewinding():
                fault = self._fault_in_backward(block, shares_calls=is_alike and size > 1)
            return fault or (None if is_mixed is None else "")
        except NotSeparable as error:
            return str(error)
        except Exception as error:
            if ends_the_step(error):
                raise
            return None
        finally:
            self._total.forget_pass()

    def _fault_in_backward(self, block: list[int], shares_calls: bool) -> str | None:
        """Opacus need not keep records apart that will never share a call."""
        if not shares_calls:
            self._examples.run(block[:1])
            return self._examples.loss_coupling(block)
        result = self._examples.run(block, only_the_first=True)
        return _MIXED_GRADIENT if _rows_with_a_gradient(result.gradients) > 1 else result.coupling

    def _mixes_outputs(self, block: list[int]) -> bool | None:
        """Whether either half's outputs move when the other half is replaced."""
        count, half = len(block), len(block) // 2
        front, back = block[:half] + block[:1] * (count - half), block[-1:] * half + block[half:]
        found = self._probe.outputs([self._records.take(each) for each in (block, front, back)])
        if found is None:
            return None
        for others, kept in zip(found[1:], (slice(half), slice(half, None)), strict=True):
            for first, second in zip(found[0], others, strict=True):
                rows = kept if first.shape[:1] == second.shape[:1] == (count,) else ...
                if differ(first[rows], second[rows]):
                    return True
        return False


def _rows_with_a_gradient(gradients: list[Tensor]) -> int:
    """A row that is not finite does not count, because zero times its record's NaN is NaN."""
    norms = torch.stack([g.reshape(len(g), -1).norm(dim=1).cpu().double() for g in gradients])
    return int(((norms > 0).any(0) & norms.isfinite().all(0)).sum())
