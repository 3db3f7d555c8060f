"""The arguments of `step`, `cached_loss` and `verify`, checked and paired up for each tower."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader

from gradcache._calling import accepts
from gradcache._errors import UsageError, is_too_large
from gradcache._inputs import slips
from gradcache._inputs.splitting import AutoSplit, MicroBatches, with_its_collation
from gradcache._options import Device, Forward, Options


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
    def explaining_slips(self) -> Iterator[None]:
        """Around a whole call: warn of a likely slip in `batches`, and blame it for a failure."""
        model, batches = self.model, self.batches
        given = {"`batches`": batches}
        if self.has_towers:
            is_paired = type(batches) in (tuple, list) and len(batches) == len(model) > 0
            given = {f"`batches[{i}]`": each for i, each in enumerate(batches if is_paired else ())}
        for name, stream in given.items():
            slips.check_stream(stream, name)
        try:
            yield
        except Exception as error:
            causes = (slips.explain_failure(stream, name) for name, stream in given.items())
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
        sources = slips.sources_of(batches)
        streams = list(batches) if isinstance(batches, Iterable) and not is_one else None
        if not model or streams is None or len(streams) != len(model):
            found = _describe(batches) if streams is None else f"{len(streams)} items"
            raise UsageError(
                f"With {len(model)} towers, `batches` must hold one stream of micro-batches for "
                f"each, but it is {found}. For example: "
                "`step((image_net, text_net), (split(images, 2), split(texts, 16)), loss_fn)`. "
                "For a loader of pairs, pass `zip(*batches)`."
            )
        slips.refuse_zipped_streams(batches, streams, sources)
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
