"""A first pass in larger pieces, where that is provably the same computation.

A first pass keeps no activations, so a deep model can take several micro-batches in the memory that
the replay needs for one, with fewer launches. The proof is a list: a plain `nn.Sequential` of
torch's own layers that treat each row alone, draw nothing and keep no state.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._cache.rounding import uses_tf32
from gradcache._model.hooks import hooks_of
from gradcache._run import Run
from gradcache._state.autocast import autocast_dtype
from gradcache._tower import MicroBatch, Tower

# Each layer, with the fewest dimensions at which the first is a batch of independent rows.
_ROW_WISE: dict[type, int] = {
    **dict.fromkeys([nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid], 1),
    **dict.fromkeys([nn.LeakyReLU, nn.ELU, nn.Hardswish, nn.Embedding], 1),
    **dict.fromkeys([nn.Linear, nn.GroupNorm, nn.LayerNorm, nn.Flatten], 2),
    **dict.fromkeys([nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d], 3),
    **dict.fromkeys([nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d], 4),
    **dict.fromkeys([nn.Conv3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d], 5),
}


def encode(run: Run, tower: Tower) -> int:
    """Cache the outputs of all micro-batches but the last, if possible. Returns how many."""
    if not _is_candidate(run, tower):
        return 0
    *batches, _ = tower.read()
    factor = _factor(tower, batches[0])
    if factor < 2:
        return 0
    tower.is_repeatable = True
    for batch in batches:
        run.state.record(batch, [])
    groups = [_Group(batches[start : start + factor]) for start in range(0, len(batches), factor)]
    with torch.no_grad():
        for group, inputs in run.track(tower.feed(groups), "encode", groups):
            outputs = tower.model(torch.cat(inputs))
            inputs.clear()
            for piece in outputs.split([batch.rows for batch in group.batches]):
                tower.latents.add([piece], None)
            del outputs
    for batch in batches:
        batch.protect = False  # No first layer that writes to its input gets here.
    return len(batches)


class _Group:
    protect = False

    def __init__(self, batches: list[MicroBatch]) -> None:
        self.batches = batches

    def leaves(self) -> list[Any]:
        return [batch.inputs[0] for batch in self.batches]


def _is_candidate(run: Run, tower: Tower) -> bool:
    source, device = tower.source, tower.device
    if type(tower.model) is not nn.Sequential or tower.has_custom_forward or device is None:
        return False
    if (
        not run.training
        or run.is_deferred
        or run.budget.limit is not None
        or run.ranks.sharded
        or not isinstance(source, (list, tuple))
    ):
        return False
    # In half precision, other kernels would round visibly otherwise than the replay's.
    if autocast_dtype(device.type) or not run.state.dtypes <= {torch.float32, torch.float64}:
        return False
    if torch.float32 in run.state.dtypes and _may_use_tf32(tower.model, device):
        return False
    first = source[0] if len(source) > 3 else None
    return (
        type(first) is Tensor
        and all(
            type(x) is Tensor and not x.requires_grad and x.layout == torch.strided for x in source
        )
        and all(x.shape == first.shape and x.dtype == first.dtype for x in source[:-1])
        and all(type(m) is nn.Sequential or type(m) in _ROW_WISE for m in tower.model.modules())
        and not any("forward" in vars(m) or m._compiled_call_impl for m in tower.model.modules())
        and not any(hooks_of(tower.reach.modules))
    )


def _may_use_tf32(model: nn.Module, device: torch.device) -> bool:
    has_convolution = any(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules())
    return uses_tf32(device, "matmul") or (has_convolution and uses_tf32(device, "conv"))


def _factor(tower: Tower, batch: MicroBatch) -> int:
    """How many micro-batches fit in what the graph of one is sure to hold; 0 without a proof."""
    batch.protect = True
    ((_, (x,)),) = tower.feed([batch])
    given, saved, widest = x, 0, 0
    with torch.no_grad():
        for layer in _layers(tower.model):
            if not _is_row_wise(layer, x):
                return 0
            y = layer(x)
            saved += x.nbytes * any(weight.requires_grad for weight in layer.parameters())
            widest, x = max(widest, x.nbytes + y.nbytes), y
    # The pieces and their join last through the pass, and a kernel may copy what it reads.
    return 0 if given._version else saved // (2 * given.nbytes + 2 * widest)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _layers(child)
    else:
        yield module


def _is_row_wise(layer: Any, x: Tensor) -> bool:
    return (
        x.dim() >= _ROW_WISE[type(layer)]
        and x.dim() > len(getattr(layer, "normalized_shape", ()))
        and getattr(layer, "start_dim", 1) >= 1
        and getattr(layer, "max_norm", None) is None
        and not getattr(layer, "return_indices", False)
    )
