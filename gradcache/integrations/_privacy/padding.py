"""Refuses padding that the model or the loss reads.

Through such padding the longest record would change every other record's gradient. One batch
cannot show that its length is fixed, so the result must not depend on that length at all. A model
that needs a fixed length passes if `forward=` pads to it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache.integrations._privacy.history import History, UnsafeError
from gradcache.integrations._privacy.probe import Probe, differ
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import ends_the_step

_SLACK = 10  # Inputs of two lengths get different kernels, which round differently.


def refuse_read_padding(
    records: Records, probe: Probe, history: History, loss_fn: Callable[..., Tensor]
) -> None:
    """Try dimension 1, and any later one whose size has changed since the first batch.

    The later ones are not always tried, because the dark border of an image looks like padding.
    """
    alike: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)  # By dimension and size.
    for path, x in records.arrays.items():
        if isinstance(x, Tensor) and x.layout == torch.strided and x.numel():
            first = history.shapes.setdefault(path, x.shape)
            for dim in range(1, x.dim()):
                if dim == 1 or first[dim : dim + 1] != x.shape[dim : dim + 1]:
                    alike[dim, x.shape[dim]][path] = x
    for (dim, _), tensors in alike.items():
        if _reads_padding(records, list(tensors.values()), dim, probe, loss_fn):
            raise UnsafeError(
                f"The result depends on the padding of {next(iter(tensors))}. If its length comes "
                "from the longest record, that record changes the gradient of all others, which "
                "breaks the privacy bound. Mask the padding in the model and the loss. Or pad to "
                "a fixed length inside `forward=`, even if `collate_fn` does so too, as in "
                "`F.pad(ids, (0, 128 - ids.shape[1]))`."
            )


def _reads_padding(
    records: Records, tensors: list[Tensor], dim: int, probe: Probe, loss_fn: Callable[..., Tensor]
) -> bool:
    """Whether the two most padded records give another result with less padding."""
    rows, spare, start = _most_padded([x.movedim(dim, 1) for x in tensors])
    if not spare:
        return False

    def changes(members: list[int], loss: Callable[..., Tensor] | None = None) -> bool:
        def trim(item: Tensor) -> Tensor:
            if not any(x.dtype == item.dtype and torch.equal(x[members], item) for x in tensors):
                return item
            return item.narrow(dim, start, item.shape[dim] - spare).contiguous()

        batch = records.take(members)
        return _differ([batch, _tree.map_tensors(trim, batch)], probe, loss)

    # Outputs for each token have two shapes, so only the loss tells whether their padding counts.
    return all(changes([row]) for row in rows) or changes(rows, loss_fn)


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


def _differ(batches: list[Any], probe: Probe, loss_fn: Callable[..., Tensor] | None) -> bool:
    try:
        found = probe.outputs(batches, with_randomness=False, loss_fn=loss_fn)
    except Exception as error:
        if ends_the_step(error):
            raise
        return False  # The model takes only one length, or fails on this record.
    pairs = zip(*found, strict=False) if found else ()
    return any(a.shape == b.shape and differ(a, b, _SLACK) for a, b in pairs)
