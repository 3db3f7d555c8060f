"""The arguments of `step`, `cached_loss` and `verify`, checked and paired up for each tower.

What could be read in two ways is refused. Other mistakes are explained once the step has failed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gradcache import _tree
from gradcache._calling import accepts
from gradcache._compat import base
from gradcache._errors import UsageError, is_too_large
from gradcache._inputs.arrays import is_array
from gradcache._inputs.splitting import AutoSplit, MicroBatches, with_its_collation
from gradcache._options import Device, Forward, Options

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


class Stream(NamedTuple):
    """One tower's arguments, and what errors call its output."""

    model: nn.Module
    batches: Any
    forward: Forward | None
    device: Device
    name: str


class Arguments(NamedTuple):
    """One call's arguments, as the user gave them."""

    model: Any
    batches: Any
    loss_fn: Callable[..., Any]
    options: Options

    @property
    def has_towers(self) -> bool:
        return isinstance(self.model, (tuple, list))

    def with_streams(self, streams: list[Any]) -> "Arguments":
        """The same call on other micro-batches, given for each tower."""
        return self._replace(batches=streams if self.has_towers else streams[0])

    @contextmanager
    def explaining_mistakes(self) -> Iterator[None]:
        """Around a whole call: refuse a sure mistake in `batches`, and blame a likely one."""
        model, batches = self.model, self.batches
        given = {"`batches`": batches}
        if self.has_towers:
            is_paired = type(batches) in (tuple, list) and len(batches) == len(model) > 0
            given = {f"`batches[{i}]`": each for i, each in enumerate(batches if is_paired else ())}
        for name, stream in given.items():
            _check_stream(stream, name)
        try:
            yield
        except Exception as error:
            causes = (_explain_failure(stream, name) for name, stream in given.items())
            if is_too_large(error) or (cause := next(filter(None, causes), None)) is None:
                raise
            raise UsageError(f"{cause} The step failed with: {error}") from error

    def streams(self) -> list[Stream]:
        model, batches, loss_fn, options = self
        if not _are_models(model) and _are_models(batches):
            raise UsageError(
                "The model comes first, and the micro-batches second: "
                "`step(model, batches, loss_fn)`."
            )
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise UsageError(
                f"`loss_fn` must be a function or a loss object, such as `CLIPLoss()`, but is "
                f"{loss_fn!r:.60}."
            )
        if not self.has_towers:
            forward, device = options.forward, options.device
            return [_checked(Stream(model, batches, forward, device, "output"), "`batches`")]  # type: ignore[arg-type]
        is_one = _is_one_batch(batches) or isinstance(
            batches, (MicroBatches, AutoSplit, DataLoader)
        )
        sources = _sources_of(batches)
        streams = list(batches) if isinstance(batches, Iterable) and not is_one else None
        if not model or streams is None or len(streams) != len(model):
            found = _describe(batches) if streams is None else f"{len(streams)} items"
            raise UsageError(
                f"With {len(model)} towers, `batches` must hold one stream of micro-batches for "
                f"each, but it is {found}. For example: "
                "`step((image_net, text_net), (split(images, 2), split(texts, 16)), loss_fn)`. "
                "For a loader of pairs, pass `zip(*batches)`."
            )
        _refuse_zipped_streams(batches, streams, sources)
        forwards = for_each(options.forward, "forward", len(model))
        devices = for_each(options.device, "device", len(model))
        return [
            _checked(Stream(*each, name=f"tower {index} output"), f"`batches[{index}]`")
            for index, each in enumerate(zip(model, streams, forwards, devices, strict=True))
        ]


def for_each(option: Any, name: str, count: int, things: str = "towers") -> Sequence[Any]:
    if not isinstance(option, (tuple, list)):
        return [option] * count
    if len(option) != count:
        raise UsageError(
            f"`{name}` has {len(option)} entries for {count} {things}. Give one for each, or "
            "a single one for all."
        )
    return option


def _describe(batches: Any) -> str:
    is_stream = isinstance(batches, (MicroBatches, AutoSplit, DataLoader))
    return "one stream" if is_stream else f"one {type(batches).__name__}"


def _are_models(value: Any) -> bool:
    each = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(item, nn.Module) for item in each)


def _is_one_batch(batches: Any) -> bool:
    return isinstance(batches, (Mapping, str)) or hasattr(batches, "shape")


def _checked(stream: Stream, name: str) -> Stream:
    model, batches, forward, *_ = stream
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"The model must be an nn.Module, or a tuple of them, but is a {type(model).__name__}. "
            "To call a method, pass the module and `forward=lambda model, b: model.encode(b)`."
        )
    is_container = type(model) in (nn.ModuleList, nn.ModuleDict) and "forward" not in vars(model)
    if forward is None and is_container:
        raise UsageError(
            f"A {type(model).__name__} cannot be called. Pass towers as a tuple, or say how to "
            "call it with `forward=`."
        )
    if _is_one_batch(batches) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise UsageError(
            f"{name} must be an iterable of micro-batches, but is one {type(batches).__name__}. "
            "Cut a large batch with `gradcache.split(batch, size)`."
        )
    if forward is not None and not (
        callable(forward) and accepts(forward, (model, None), {}, inside=False)
    ):
        raise UsageError(
            f"`forward` must be a function of (model, micro_batch), but is {forward!r:.60}."
        )
    return stream._replace(batches=with_its_collation(batches))


def _check_stream(batches: Any, name: str) -> None:
    if type(batches) in (tuple, list) and len(batches) > 0:
        if _are_streams(batches, (MicroBatches, AutoSplit)):
            raise UsageError(_STREAMS.format(name=name, count=len(batches)))
        if _are_few_tensors(batches) and _is_one_tensor_repeated(batches):
            raise UsageError(_PARTS.format(name=name, count=len(batches)))
    elif isinstance(batches, TensorDataset):
        raise UsageError(_SAMPLES.format(name=name))


def _explain_failure(batches: Any, name: str) -> str | None:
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


def _refuse_zipped_streams(given: Any, streams: list[Any], sources: list[Any]) -> None:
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


def _sources_of(batches: Any) -> list[Any]:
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
