"""`SyncBatchNorm`, which would exchange the statistics of every micro-batch with other ranks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from gradcache._compat import BatchNorm
from gradcache._ranks.wrapper import Wrapper


class SyncBatchNorms(Wrapper):
    """Makes these layers plain BatchNorm for a step. Exact BatchNorm pools over ranks itself."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._layers = [module for module in modules if isinstance(module, nn.SyncBatchNorm)]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        classes = [type(layer) for layer in self._layers]
        try:
            for layer in self._layers:
                layer.__class__ = _local_version(type(layer))  # type: ignore[arg-type]
            yield
        finally:
            for layer, kind in zip(self._layers, classes, strict=True):
                layer.__class__ = kind


class _Local(nn.SyncBatchNorm):
    """Stands just before `SyncBatchNorm` among a layer's bases, where `super()` finds it too."""

    forward = BatchNorm.forward


@functools.cache
def _local_version(kind: type) -> type:
    if issubclass(kind, _Local):
        return kind
    return type(kind.__name__, (_Local,) if kind is nn.SyncBatchNorm else (kind, _Local), {})
