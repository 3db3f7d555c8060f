"""Things that are passed as `batches` by mistake.

What could be read in two ways is refused. Other mistakes are explained once the step has failed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._inputs.arrays import is_array
from gradcache._inputs.splitting import AutoSplit, MicroBatches
from gradcache._torch.tensors import base

_STREAMS = (
    "{name} holds {count} streams, but there is one model, so each was taken for one micro-batch. "
    "Pass the model once for each stream: `step((model, model), (first, second), loss_fn)`."
)
_PARTS = (
    "{name} holds {count} tensors, and each was taken for one micro-batch. If they are the parts "
    "of one batch, pass `gradcache.split((x, y), size)`."
)
_SAMPLES = (
    "{name} is a data set, so each sample was taken for one micro-batch. Pass "
    "`gradcache.split(dataset, size, collate=default_collate)`, or a DataLoader."
)


def check_stream(batches: Any, name: str) -> None:
    if type(batches) in (tuple, list) and len(batches) > 0:
        if _are_streams(batches, (MicroBatches, AutoSplit)):
            raise UsageError(_STREAMS.format(name=name, count=len(batches)))
        if _are_few_tensors(batches) and _is_one_tensor_repeated(batches):
            raise UsageError(_PARTS.format(name=name, count=len(batches)))
    elif isinstance(batches, TensorDataset):
        raise UsageError(_SAMPLES.format(name=name))


def explain_failure(batches: Any, name: str) -> str | None:
    """The likely cause of a failed step, if `batches` does not look like micro-batches."""
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        return _SAMPLES.format(name=name)
    if type(batches) not in (tuple, list):
        return None
    if _are_streams(batches, (MicroBatches, DataLoader, Iterator)):
        return _STREAMS.format(name=name, count=len(batches))
    if _are_few_tensors(batches):
        forms = {(len(x.shape), x.dtype) for x in batches}
        is_pair = type(batches) is tuple and len({tuple(x.shape) for x in batches}) > 1
        if len(forms) > 1 or is_pair or _is_one_tensor_repeated(batches):
            return _PARTS.format(name=name, count=len(batches))
    return None


def _is_one_tensor_repeated(batches: Any) -> bool:
    return type(batches) is tuple and len(set(map(id, batches))) == 1


def _are_streams(batches: Any, kinds: tuple[type, ...]) -> bool:
    return len(batches) > 0 and all(isinstance(each, kinds) for each in batches)


def _are_few_tensors(batches: Any) -> bool:
    return (
        2 <= len(batches) <= 3
        and all(is_array(x) and hasattr(x, "dtype") for x in batches)
        and len({x.shape[0] for x in batches}) == 1
    )


def refuse_zipped_streams(given: Any, streams: list[Any], sources: list[Any]) -> None:
    """With two towers, two streams of two micro-batches have the form of two zipped micro-batches.

    `streams` are the items of `given`, and `sources` what it zips, if it is a `zip`.
    """
    is_square = all(type(each) in (tuple, list) and len(each) == len(streams) for each in streams)
    if len(streams) < 2 or not is_square:
        return
    across, down = streams, list(zip(*streams, strict=True))
    if sources or (type(given) is tuple and all(type(each) is list for each in streams)):
        # `zip(*batches)` takes micro-batches apart, and those are no loaders or streams.
        is_zipped = not all(map(_could_be_a_micro_batch, sources))
        is_zipped |= _share(_cut_from, down) and not _share(_cut_from, across)
    else:
        is_zipped = not any(_share(x, across) and not _share(x, down) for x in (_cut_from, _form))
    if is_zipped:
        raise UsageError(
            f"With {len(streams)} towers, `batches` could be {len(streams)} streams, or as many "
            "zipped micro-batches. Pass a tuple with a list of micro-batches for each tower, as in "
            "`(split(x, 2), split(y, 2))`, and do not zip them."
        )


def sources_of(batches: Any) -> list[Any]:
    """What a `zip` reads from. Only an iterator over a list or a tuple tells its source."""
    sources = list(batches.__reduce__()[1]) if type(batches) is zip else []
    for index, iterator in enumerate(sources):
        with suppress(TypeError, LookupError, NotImplementedError):
            sources[index] = iterator.__reduce__()[1][0]
    return sources


def _could_be_a_micro_batch(source: Any) -> bool:
    return isinstance(source, (list, tuple)) and not isinstance(source, MicroBatches)


def _share(mark: Callable[[Tensor], Any], groups: list[Any]) -> bool:
    """Whether the micro-batches of each group have the same marks."""

    def marks(batch: Any) -> list[Any]:
        return [mark(item) for item in _tree.flatten(batch).items if isinstance(item, Tensor)]

    return all(marks(batch) == marks(group[0]) for group in groups for batch in group[1:])


def _cut_from(tensor: Tensor) -> object:
    whole = base(tensor)
    is_cut = whole.shape[1:] == tensor.shape[1:] and whole.shape != tensor.shape
    return id(whole) if is_cut else object()


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape[1:]
