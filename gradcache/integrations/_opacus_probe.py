"""Tests whether a record's outputs depend on other records, directly or through its padding.

Through padding, the longest record would change every other record's gradient. One batch cannot
show that its length is fixed, so the result must not depend on that length at all. A model that
needs a fixed length passes if `forward=` pads to it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._compat import DispatchMode
from gradcache._precision import distance, tolerance, without_autocast
from gradcache._process import eagerly
from gradcache._state.snapshot import State, in_modes
from gradcache.integrations._opacus_records import Records
from gradcache.integrations._opacus_step import PrivateStep, UnsafeError

_SLACK = 10  # Inputs of two lengths get different kernels, which round differently.


class Probe:
    """Calls the model on a few of a batch's records, and leaves the generators as they were."""

    def __init__(self, step: PrivateStep, records: Records) -> None:
        self._step, self._records = step, records
        self._random = State([step.reachable], [step.device]).random
        self._random.claim_all()  # The probe's draws must be repeated exactly.

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        start = self._random.capture()
        try:
            yield
        finally:
            self._random.restore(start)
            torch.clear_autocast_cache()  # A cast that was cached under `no_grad` has no graph.

    def mixes_outputs(self, block: list[int]) -> bool | None:
        """Whether either half's outputs move when the other half is replaced. None if unknown."""
        count, half = len(block), len(block) // 2
        front, back = block[:half] + block[:1] * (count - half), block[-1:] * half + block[half:]
        batches = [self._records.take(each) for each in (block, front, back)]
        if not (found := self._outputs(batches) or self._outputs(batches, in_eval_mode=True)):
            return None
        for others, kept in zip(found[1:], (slice(half), slice(half, None)), strict=True):
            for first, second in zip(found[0], others, strict=True):
                rows = kept if first.shape[:1] == second.shape[:1] == (count,) else ...
                if _differ(first[rows], second[rows]):
                    return True
        return False

    def refuse_read_padding(self) -> None:
        """Try dimension 1, and any later one whose size has changed since the first batch.

        The later ones are not always tried, because an image's dark border looks like padding.
        """
        alike: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)  # By dim and size.
        for path, x in self._records.arrays.items():
            if isinstance(x, Tensor) and x.layout == torch.strided and x.numel():
                first = self._step.history.shapes.setdefault(path, x.shape)
                for dim in range(1, x.dim()):
                    if dim == 1 or first[dim : dim + 1] != x.shape[dim : dim + 1]:
                        alike[dim, x.shape[dim]][path] = x
        for (dim, _), tensors in alike.items():
            if self._reads_padding(list(tensors.values()), dim):
                raise UnsafeError(
                    f"The result depends on the padding of {next(iter(tensors))}. If its length "
                    "comes from the longest record, that record changes the gradient of all "
                    "others, which breaks the privacy bound. Mask the padding in the model and the "
                    "loss. Or pad to a fixed length inside `forward=`, even if `collate_fn` does "
                    "so too, as in `F.pad(ids, (0, 128 - ids.shape[1]))`."
                )

    def _reads_padding(self, tensors: list[Tensor], dim: int) -> bool:
        """Whether the two most padded records give another result with less padding."""
        rows, spare, start = _most_padded([x.movedim(dim, 1) for x in tensors])

        def changes(members: list[int], of_loss: bool = False) -> bool:
            def trim(item: Tensor) -> Tensor:
                if any(x.dtype == item.dtype and torch.equal(x[members], item) for x in tensors):
                    return item.narrow(dim, start, item.shape[dim] - spare).contiguous()
                return item

            batch, found = self._records.take(members), None
            batches = [batch, _tree.map_tensors(trim, batch)]
            with self._step.surviving_errors():  # It takes only one length, or the record fails.
                found = self._outputs(batches, in_eval_mode=True, of_loss=of_loss)
            pairs = zip(*found, strict=False) if found else ()
            return any(a.shape == b.shape and _differ(a, b, _SLACK) for a, b in pairs)

        # Outputs for each token have two shapes, so only the loss tells if their padding counts.
        return spare > 0 and (all(changes([row]) for row in rows) or changes(rows, of_loss=True))

    def _outputs(
        self, batches: list[Any], in_eval_mode: bool = False, of_loss: bool = False
    ) -> list[list[Tensor]] | None:
        """Each batch's output tensors, or their loss, if all made the same random draws."""
        encoder = self._step.encoder

        def call(batch: Any) -> tuple[list[Tensor], Any]:
            with torch.no_grad(), eagerly(), self.rewinding():
                output = encoder.call_on_copy(batch, draws := _Draws())
                with draws:
                    output = call_loss(self._step.loss_fn, output) if of_loss else output
                return tensors_in(output), (draws.shapes, self._random.capture())

        def call_precisely(batch: Any) -> tuple[list[Tensor], Any]:
            # Autocast's rounding hides weak effects, but the model may mix dtypes that need it.
            with suppress(RuntimeError), without_autocast(encoder.device_type):
                return call(batch)
            return call(batch)

        with in_modes(dict.fromkeys(encoder.reachable.modules if in_eval_mode else (), False)):
            outputs, draws = zip(*map(call_precisely, batches), strict=True)
        return list(outputs) if all(each == draws[0] for each in draws) else None


class _Draws(DispatchMode):
    """Notes the shape of every random tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.shapes.append([getattr(x, "shape", None) for x in _tree.flatten(result).items])
        return result


def tensors_in(value: Any) -> list[Tensor]:
    return [item for item in _tree.flatten(value).items if isinstance(item, Tensor)]


def _differ(first: Tensor, second: Tensor, slack: float = 1) -> bool:
    """Whether two outputs differ by more than rounding, where neither is longer than the other."""
    if first.dim() != second.dim():
        return True
    with without_autocast(first.device.type):
        allowed = slack * tolerance([first.dtype], first.device)
    shared = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
    wide = torch.promote_types(first.dtype, torch.float64)  # One large record must not overflow.
    return distance(first[shared].cpu().to(wide), second[shared].cpu().to(wide)) > allowed


def _most_padded(tensors: list[Tensor]) -> tuple[list[int], int, int]:
    """Two rows, how much of dimension 1 both can spare, and where the rest of it starts."""
    # A tensor that is the same for all records, such as their positions, shows no padding.
    tensors = [x for x in tensors if not all(torch.equal(row, x[0]) for row in x)]
    best: tuple[list[int], int, int] = [], 0, 0
    for edge in (-1, 0) if tensors else ():
        runs = torch.tensor([[_run(row, row[edge], edge) for row in x] for x in tensors]).amin(0)
        runs[runs == tensors[0].shape[1]] = 0  # Such a record has no padding to be told apart.
        lengths, rows = (each.tolist() for each in runs.topk(2))
        spare = lengths[1] - 1  # One entry stays, because it may mark the end of the record.
        if spare > best[1] and any(_is_padding(x, rows, edge) for x in tensors):
            best = rows, spare, spare if edge == 0 else 0
    return best


def _is_padding(tensor: Tensor, rows: list[int], edge: int) -> bool:
    """Whether two rows end in one value, which mostly occurs in such runs and not by chance."""
    value, other = tensor[rows, edge]
    if not torch.equal(value, other):
        return False
    in_runs = sum(_run(row, value, edge) for row in tensor)
    return 2 * in_runs > sum(int(_matches(row, value).sum()) for row in tensor)


def _run(row: Tensor, value: Tensor, edge: int) -> int:
    """How many entries have this value from the row's start on, or its end if `edge` is -1."""
    matches = _matches(row, value)
    return int((matches.flip(0) if edge else matches).cumprod(0).sum())


def _matches(row: Tensor, value: Tensor) -> Tensor:
    """It takes one row at a time, so that the memory does not grow with the batch."""
    return (row == value).reshape(len(row), -1).all(1)
