"""Whether one sample's output depends on the others, in a model that may also be random."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcache import _tree
from gradcache._verify.trial import Trial, are_equal, join, plain_output


def mixes_samples(trial: Trial, allowed: float, is_stateful: bool) -> bool:
    """Replace some samples, keep the seed and the shapes, and count the output rows that change.

    Samples also meet in a buffer that is updated and then read, which `step` defines in its own
    way. So in a stateful model, mixing counts only where a gradient crosses between samples.
    """
    return any(
        _mixes(trial, index, _largest(stream), allowed, is_stateful)
        for index, stream in enumerate(trial.streams)
    )


def _mixes(trial: Trial, index: int, batch: Any, allowed: float, is_stateful: bool) -> bool:
    rows = _rows_of(batch)
    if rows < 2:
        return False
    replaced = rows // 2
    order = [*range(rows - replaced), *range(replaced)]
    other = _tree.map_tensors(lambda x: x[order] if x.shape[:1] == (rows,) else x, batch)
    with _outputs(trial, index, batch) as (first, _):
        buffers = trial.state_buffers()
    with _outputs(trial, index, other) as (second, _):
        if all(
            _changed(a, b, allowed) <= replaced / rows for a, b in zip(first, second, strict=True)
        ):
            return False
        is_stateful &= not are_equal(buffers, trial.state_buffers())  # A counter holds no data.
    return not is_stateful or _gradient_crosses(trial, index, batch)


def _gradient_crosses(trial: Trial, index: int, batch: Any) -> bool:
    """Whether one output row has a gradient in several input rows; true if that cannot be told."""
    batch = _tree.map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), batch)
    with _outputs(trial, index, batch) as (outputs, inputs):
        row = [(x[0] * torch.rand_like(x[0])).sum() for x in outputs if x.requires_grad]
        if not (row and inputs):
            return True
        torch.autograd.backward(row, inputs=inputs)
        grads = (x.grad.reshape(len(x), -1) for x in inputs if x.grad is not None and x.dim())
        return any(grad.any(dim=1).sum() > 1 for grad in grads)


def _largest(stream: list[Any]) -> Any:
    joined = join(stream)
    return max(stream, key=_rows_of) if joined is None else joined


def _rows_of(batch: Any) -> int:
    tensors = (leaf for leaf in _tree.flatten(batch)[0] if isinstance(leaf, Tensor))
    return max((len(tensor) for tensor in tensors if tensor.dim()), default=0)


@contextmanager
def _outputs(trial: Trial, index: int, batch: Any) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """A tower's real outputs with BatchNorm switched off, and its differentiable inputs."""
    with trial.undone([[batch]] * len(trial.streams)) as (parts, transaction), FixedStatistics():
        tower = parts.towers[index]
        leaves = _tree.flatten(plain_output(tower, parts.caches[index], transaction)).items
        outputs = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
        yield outputs, list(tower.reader.proxies.values())


class FixedStatistics(TorchFunctionMode):
    """BatchNorm may mix samples. Here it takes a mean of 0 and a variance of 1 instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs["training"]:
            like = args[0] if kwargs["weight"] is None else kwargs["weight"]
            mean = like.new_zeros(args[0].shape[1])
            args, kwargs = (args[0], mean, mean + 1), {**kwargs, "training": False}
        return func(*args, **kwargs)


def _changed(first: Tensor, second: Tensor, allowed: float) -> float:
    """The share of rows that differ."""
    if first.shape != second.shape or len(first) < 2:
        return 0.0
    first, second = (x.detach().reshape(len(x), -1).cpu().double() for x in (first, second))
    return int(((first - second).norm(dim=1) > allowed * first.norm(dim=1)).sum()) / len(first)
