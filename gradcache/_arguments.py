"""Checks `step`'s models and streams, and pairs them as towers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from gradcache._batches.splitting import Stream
from gradcache._calling import accepts
from gradcache._errors import UsageError
from gradcache._tower import Tower


def make_towers(model: Any, batches: Any, forward: Any, device: Any) -> list[Tower]:
    if not isinstance(model, (tuple, list)):
        check_tower(model, batches, forward, "`batches`")
        return [Tower(model, batches, forward, device, "output")]
    is_streams = isinstance(batches, Iterable) and not (
        _is_one_batch(batches) or isinstance(batches, Stream)
    )
    streams = list(batches) if is_streams else []
    if not model or len(streams) != len(model):
        found = f"{len(streams)} items" if is_streams else _describe(batches)
        raise UsageError(
            f"With {len(model)} towers, `batches` must hold one stream of micro-batches for each, "
            f"but it is {found}. For example: "
            "`step((image_net, text_net), (split(images, 2), split(texts, 16)), loss_fn)`."
        )
    forwards = for_each(forward, "forward", len(model))
    devices = for_each(device, "device", len(model))
    for index, arguments in enumerate(zip(model, streams, forwards, strict=True)):
        check_tower(*arguments, f"`batches[{index}]`")
    return [
        Tower(
            model[index], streams[index], forwards[index], devices[index], f"tower {index} output"
        )
        for index in range(len(model))
    ]


def for_each(option: Any, name: str, count: int) -> Sequence[Any]:
    if not isinstance(option, (tuple, list)):
        return [option] * count
    if len(option) != count:
        raise UsageError(
            f"`{name}` has {len(option)} entries for {count} towers. Give one for each, or a "
            "single one for all."
        )
    return option


def _describe(batches: Any) -> str:
    return "one stream" if isinstance(batches, Stream) else f"one {type(batches).__name__}"


def _is_one_batch(batches: Any) -> bool:
    return isinstance(batches, (Mapping, str)) or hasattr(batches, "shape")


def check_tower(model: Any, batches: Any, forward: Any, name: str) -> None:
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
