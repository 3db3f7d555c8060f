"""The samples behind micro-batches, and the function that collates them.

The whole batch is `collate(all samples)`, which need not be the micro-batches end to end. So the
audit and `verify` collate samples themselves.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from gradcache import _tree

Collate = Callable[[list[Any]], Any]
_MOST_KEPT = 2**25  # Bytes of a loader's micro-batches whose samples are kept, beyond two.


class Collation:
    """`collate`, with the samples of each micro-batch, or None for those that were not kept.

    `reread(start, stop)` stands in for the samples that only a loader's workers have seen.
    """

    def __init__(
        self, collate: Collate, reread: Callable[..., Any] | None = None, keeps_all: bool = False
    ) -> None:
        self._keeps_all = keeps_all
        self.collate, self.samples = collate, list[list[Any] | None]()
        self._reread, self._offset, self._bytes = reread, 0, 0

    def __call__(self, samples: list[Any]) -> Any:
        """Collate the next micro-batch."""
        is_kept = self._keeps_all or len(self.samples) < 2 or self._bytes < _MOST_KEPT
        self.samples.append(_shallow(samples) if is_kept else None)  # A collator may pop keys.
        batch = self.collate(samples)
        if not self._keeps_all:
            self._bytes += sum(x.nbytes for x in _tree.flatten(batch).items if type(x) is Tensor)
        return batch

    def split_off(self, count: int) -> "Collation":
        """The part for the next `count` micro-batches."""
        part = Collation(self.collate, self._reread)
        part.samples, self.samples = self.samples[:count], self.samples[count:]
        part._offset, self._offset, self._bytes = self._offset, self._offset + count, 0
        return part

    def part(self, key: Any) -> "Collation":
        """For one entry of each micro-batch."""
        part = copy.copy(self)
        part.collate = partial(_entry, self.collate, key)
        return part

    def samples_of(self, indices: list[int]) -> list[list[Any] | None]:
        """Reading them again may draw random numbers."""
        if self._reread is not None:
            return self._reread([self._offset + index for index in indices])
        return [self.samples[i] if i < len(self.samples) else None for i in indices]

    def collate_copies(self, samples: list[Any]) -> Any:
        tensors = (x for x in _tree.flatten(samples).items if isinstance(x, Tensor))
        # `deepcopy` alone would copy the whole data set of which a sample is a view.
        copies: dict[int, Any] = {id(x): x.detach().clone() for x in tensors}
        return self.collate([copy.deepcopy(sample, dict(copies)) for sample in samples])


def iterate(
    loader: Iterable[Any], keeps_all: bool = False
) -> tuple[Iterator[Any], Collation | None]:
    """The loader's batches, and their samples if it has a collator of its own."""
    inner = getattr(loader, "base_dataloader", loader)  # Accelerate wraps a loader.
    is_batched = isinstance(inner, DataLoader) and inner.batch_sampler is not None
    if not (isinstance(inner, DataLoader) and is_batched) or inner.collate_fn is default_collate:
        return iter(loader), None
    if inner.num_workers:
        return iter(loader), Collation(inner.collate_fn, partial(_reread, inner))
    collation = Collation(inner.collate_fn, keeps_all=keeps_all)
    return _recorded(loader, inner, collation), collation


def _recorded(loader: Iterable[Any], inner: DataLoader[Any], collation: Collation) -> Iterator[Any]:
    """An iterator takes the loader's collator when it starts, and keeps it."""
    inner.collate_fn = collation
    try:
        first = list(islice(batches := iter(loader), 1))
    finally:
        inner.collate_fn = collation.collate
    while first:
        yield first.pop()
    yield from batches


def _reread(loader: DataLoader[Any], indices: list[int]) -> list[list[Any] | None]:
    """Samples from a worker of our own and a copy of the sampler, so that the loader is untouched.

    They are other samples than the loader's if it shuffles, or has an iterable data set.
    """
    dataset, count = loader.dataset, len(indices)
    if isinstance(dataset, IterableDataset):
        chosen: dict[str, Any] = {"batch_size": loader.batch_size}
    else:
        sampler: Any = copy.deepcopy(loader.batch_sampler, {id(dataset): dataset})
        lists = enumerate(islice(sampler, max(indices) + 1))
        found = {index: each for index, each in lists if index in indices}
        chosen = {"batch_sampler": [found[i] for i in indices if i in found]}
    twin = DataLoader(
        dataset,
        num_workers=1,
        collate_fn=list,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator(),
        **chosen,
    )
    # Each tensor in shared memory would keep a file descriptor open.
    samples = [_tree.map_tensors(Tensor.clone, each) for each in islice(twin, count)]
    return samples + [None] * (count - len(samples))


def _entry(collate: Collate, key: Any, samples: list[Any]) -> Any:
    return collate(samples)[key]


def _shallow(value: Any) -> Any:
    """New lists and mappings around the same tensors and objects."""
    if type(value) in (list, tuple) and value and isinstance(value[0], (list, tuple, Mapping)):
        return type(value)(map(_shallow, value))
    if not isinstance(value, (list, Mapping)):
        return value
    value = copy.copy(value)
    for key in [k for k in value if type(value[k]) in (list, dict)] if type(value) is dict else ():
        value[key] = _shallow(value[key])
    return value
