"""Things that are passed as `batches` by mistake, and that could also be micro-batches.

What could work is never refused: it gets a warning, or an explanation once the step has failed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gradcache._errors import UsageError, warn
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
ZIPPED = "Pass the streams side by side, as in `(split(x, 2), split(y, 2))`, and do not zip them."


def check_stream(batches: Any, name: str) -> None:
    if type(batches) in (tuple, list) and len(batches) > 0:
        if isinstance(batches[0], AutoSplit) or isinstance(batches[-1], AutoSplit):
            raise UsageError(_STREAMS.format(name=name, count=len(batches)))
        if _are_streams(batches, (MicroBatches,)):
            warn(_STREAMS.format(name=name, count=len(batches)))
        elif _are_few_tensors(batches) and _is_one_tensor_repeated(batches):
            warn(_PARTS.format(name=name, count=len(batches)))
    elif isinstance(batches, TensorDataset):
        warn(_SAMPLES.format(name=name))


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


def refuse_zipped_streams(batches: Any) -> None:
    """With two towers, `zip` of two streams of two micro-batches has the form of two streams."""
    sources: list[Any] = []
    if type(batches) is zip:
        with suppress(TypeError, LookupError):  # Only an iterator over a list tells its list.
            sources = [each.__reduce__()[1][0] for each in batches.__reduce__()[1]]
    if len(sources) > 1 and all(isinstance(source, MicroBatches) for source in sources):
        raise UsageError(f"With towers, `batches` must hold one stream for each. {ZIPPED}")


def warn_of_zipped_streams(streams: list[Any]) -> None:
    """Once they are in a list, only their memory shows it: each tensor's rows run across them."""
    is_square = all(type(each) in (tuple, list) and len(each) == len(streams) for each in streams)
    if is_square and all(isinstance(x, Tensor) for each in streams for x in each):
        bases = [tuple(id(base(x)) for x in each) for each in streams]
        is_cut = streams[0][0] is not streams[-1][0] and base(streams[0][0]) is not streams[0][0]
        if is_cut and len(set(bases)) == 1 and len(set(bases[0])) > 1:
            warn(f"`batches` looks like zipped micro-batches, and was taken for streams. {ZIPPED}")
