"""Keeps a trainer's batches on the host, and deals the samples of a stream to the ranks.

A stream may have another order in each process, so ranks that each took a slice of their own copy
would share samples. Accelerate therefore lets the first rank read for all, but it sends the whole
batch through the device.
"""

import functools
import io
import pickle
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, IterableDatasetShard
from torch import Tensor
from torch import distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from gradcache import _tree
from gradcache._errors import UsageError
from gradcache._process import shadowed

_BATCH_OPTIONS = "batch_size", "collate_fn", "pin_memory"
_WORKER_OPTIONS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class HostLoading(Trainer):
    """A `Trainer` whose batches reach `compute_loss` on the host."""

    def _get_dataloader(
        self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any
    ) -> Any:
        with shadowed(self.accelerator, device_placement=False):
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        if isinstance(dataset, IterableDataset) and self.accelerator.num_processes > 1:
            reads_once = self.accelerator.dispatch_batches is None
            if reads_once or not is_training:
                dealt = Dealt(dataset, loader, reads_once, is_training)
                options = {name: getattr(loader, name) for name in _BATCH_OPTIONS}
                loader = DataLoaderShard(dealt, **options)
                if (key := kwargs.get("dataloader_key")) in getattr(self, "_eval_dataloaders", {}):
                    self._eval_dataloaders[key] = loader
        elif is_training and (shard := filling_shard(loader)):
            # The filling is the epoch's first samples, so it must not be in the first batch.
            count = len(getattr(shard.batch_sampler, "sampler", ()))
            if 0 < count < loader.total_batch_size:
                raise _too_few_samples(count, loader.total_batch_size)
        return loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        if not self.is_deepspeed_enabled:
            return inputs
        dtype = self.accelerator.state.deepspeed_plugin.hf_ds_config.dtype()  # Of its weights.
        return _tree.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def filling_shard(loader: Any) -> Any:
    """The loader's batch sampler, if it fills the last batch with copies for the sake of ranks."""
    shard = getattr(loader, "batch_sampler", None)
    if not isinstance(shard, BatchSamplerShard) or shard.num_processes == 1:
        return None
    return shard if shard.batch_size and shard.even_batches and not shard.drop_last else None


class Dealt(IterableDatasetShard):
    """This rank's samples. A short last batch is cut evenly, and filled to equal parts.

    With `reads_once`, the first rank reads for all. Otherwise each rank reads its own copy.

    Attributes:
        tail: In evaluation, all ranks' samples of the short last batch, without the filling.
    """

    def __init__(self, dataset: Any, like: Any, reads_once: bool, is_training: bool) -> None:
        super().__init__(dataset, like.batch_size, False, dist.get_world_size(), dist.get_rank())
        self._reads_once, self._is_training = reads_once, is_training
        self._seeds = torch.Generator()  # Or the rank that reads would draw more than the others.
        self._reader = DataLoader(
            dataset,
            like.batch_size,
            collate_fn=_pickle_each if reads_once else list,
            generator=self._seeds,
            **{name: getattr(like, name) for name in _WORKER_OPTIONS},
        )
        self.epoch = 0
        self.tail: list[Any] = []

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.num_processes)

    def __iter__(self) -> Iterator[Any]:
        self.tail, rounds = [], self._rounds()
        while True:
            own, tail = _scatter(rounds) if self._reads_once else next(rounds)[self.process_index]
            self.tail = tail or self.tail
            yield from own
            if len(own) < self.batch_size:
                return

    def _rounds(self) -> Iterator[list[tuple[list[Any], list[Any]]]]:
        """For each batch, each rank's samples and the tail. After the end, these are empty."""
        ranks, first = self.num_processes, list[Any]()
        self._seeds.manual_seed((torch.initial_seed() + self.epoch) % 2**64)
        generator = getattr(self.dataset, "generator", None)
        if not self._reads_once and isinstance(generator, torch.Generator):
            generator.manual_seed(self.epoch)  # Accelerate gives the copies one order in this way.
        samples = chain.from_iterable(self._reader)
        while True:
            batch = list(islice(samples, ranks * self.batch_size))
            size = -(-len(batch) // ranks)
            missing = ranks * size - len(batch)
            if missing and not first and self._is_training:
                raise _too_few_samples(len(batch), ranks * size)
            first = first or batch[:ranks]
            is_tail = len(batch) < ranks * self.batch_size and not self._is_training
            filled, tail = batch + (first * ranks)[:missing], batch if is_tail else []
            yield [(filled[rank * size : (rank + 1) * size], tail) for rank in range(ranks)]


def _too_few_samples(count: int, needed: int) -> UsageError:
    return UsageError(
        f"The training set has {count} samples, and the ranks' batch needs {needed}. It would be "
        "filled with copies, which a loss takes for negatives. Lower "
        "`per_device_train_batch_size` until one batch of all ranks fits into the training set."
    )


def _scatter(rounds: Iterator[list[Any]]) -> list[list[Any]]:
    """The first rank sends each its part of the next round, or the error that it met."""
    parts, error, received = None, None, list[Any]([None])
    if dist.get_rank() == 0:
        try:
            parts = next(rounds)
        except Exception as caught:
            parts, error = [f"{type(caught).__name__}: {caught}"] * dist.get_world_size(), caught
    dist.scatter_object_list(received, parts, src=0, group=_host_group(dist.group.WORLD))
    if error is not None:
        raise error
    if isinstance(received[0], str):
        raise UsageError(f"Rank 0 reads the data set for all ranks, and failed. {received[0]}")
    return [list(map(pickle.loads, samples)) for samples in received[0]]


@functools.lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """A group of all ranks whose messages do not pass through a device."""
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


def _pickle_each(samples: list[Any]) -> list[bytes]:
    """As bytes, samples leave a worker without taking a file descriptor for each tensor."""
    files = [io.BytesIO() for _ in samples]
    try:
        for file, sample in zip(files, samples, strict=True):
            _Pickler(file).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Rank 0 reads an iterable data set for all ranks, and cannot send a sample: {error}. "
            "Yield samples that can be pickled. Or, if every process reads them in the same order, "
            'set accelerator_config={"dispatch_batches": False}.'
        ) from error
    return [file.getvalue() for file in files]


class _Pickler(pickle.Pickler):
    """Pickles a view by itself. torch would write the whole tensor that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented
