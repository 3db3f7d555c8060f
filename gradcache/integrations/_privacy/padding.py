"""Finds padding that depends on the batch and that the model does not mask.

Through such padding the longest record would change every other record's gradient. One batch
cannot show whether its length is fixed, so the first gets a warning, and a change is refused.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gradcache import _tree
from gradcache.integrations._privacy.history import History, UnsafeError
from gradcache.integrations._privacy.probe import Probe, differ
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import Report, ends_the_step

_SLACK = 10  # Inputs of two lengths get different kernels, which round differently.
_REMEDY = "Pad to a fixed length in `collate_fn`, or mask the padding in the model."


def check_padding(records: Records, probe: Probe, history: History, report: Report) -> None:
    tensors = {
        path: x
        for path, x in records.arrays.items()
        if isinstance(x, Tensor) and x.dim() > 1 and x.layout == torch.strided
    }
    new, changed = defaultdict(list), defaultdict(list)  # Paths, for each length.
    for path, tensor in tensors.items():
        if path not in history.lengths:
            history.lengths[path] = tensor.shape[1]
            if not tensor.is_floating_point():
                new[tensor.shape[1]].append(path)
        elif history.lengths[path] != tensor.shape[1]:
            changed[tensor.shape[1]].append(path)
    for paths in changed.values():
        if _reads_padding(records, paths, probe):
            raise UnsafeError(
                f"The length of {paths[0]} changes from batch to batch, and the model's output "
                "depends on its padding. So one long record would change the gradient of all "
                f"others, which breaks the privacy bound. {_REMEDY}"
            )
    for paths in new.values():
        if _reads_padding(records, paths, probe):
            report.doubts.append(
                f"The model's output depends on the padding of {paths[0]}. The reported epsilon "
                f"holds only if that length does not depend on the batch. {_REMEDY}"
            )


def _reads_padding(records: Records, paths: list[str], probe: Probe) -> bool:
    """Whether the two most padded records both give other outputs with less padding."""
    tensors = [records.arrays[path] for path in paths]
    length = tensors[0].shape[1]
    if records.count < 2 or any(x.numel() == 0 for x in tensors):
        return False
    sides = []
    for on_the_right in (True, False):
        runs = torch.stack([_run(x.flip(1) if on_the_right else x) for x in tensors]).amin(0)
        runs[runs == length] = 0  # Such a record is empty, or has no padding to be told apart.
        sides.append((int(runs.sum()), on_the_right, runs))
    _, on_the_right, runs = max(sides, key=lambda side: side[:2])
    for run, row in zip(*(each.tolist() for each in runs.topk(2)), strict=True):
        if run < 2:
            return False
        kept = slice(length - run + 1) if on_the_right else slice(run - 1, None)
        if not _changes(records.take([row]), [x[row : row + 1] for x in tensors], kept, probe):
            return False
    return True


def _run(tensor: Tensor) -> Tensor:
    """For each row, how many of its first entries are equal."""
    is_same = (tensor == tensor[:, :1]).reshape(*tensor.shape[:2], -1).all(2)
    return is_same.cumprod(1).sum(1).cpu()


def _changes(record: Any, padded: list[Tensor], kept: slice, probe: Probe) -> bool:
    def trim(item: Tensor) -> Tensor:
        is_padded = any(x.dtype == item.dtype and torch.equal(x, item) for x in padded)
        return item[:, kept].contiguous() if is_padded else item

    try:
        found = probe.outputs([record, _tree.map_tensors(trim, record)], with_randomness=False)
    except Exception as error:
        if ends_the_step(error):
            raise
        return False  # The model takes only one length, or fails on this record.
    pairs = zip(*found, strict=False) if found else ()
    return any(a.shape == b.shape and differ(a, b, _SLACK) for a, b in pairs)
