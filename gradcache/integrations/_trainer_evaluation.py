"""Evaluates with a loss that couples the rows, so that no copy of a sample may reach it.

Accelerate fills a loader's last batch with copies, so that all ranks have as many samples. The
`Trainer` drops only the copies' predictions. Here that batch's loss is taken without them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import Subset
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from gradcache._distributed.collectives import alone
from gradcache._errors import InexactError
from gradcache._process import shadowed
from gradcache.integrations._trainer_data import Dealt, filling_shard


class Means:
    """Weighted means of named scalars, over batches and ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, float]] = {}

    def add(self, metrics: dict[str, Tensor], weight: float) -> None:
        for name, value in metrics.items():
            total, count = self._sums.get(name, (0, 0))
            self._sums[name] = total + weight * value, count + weight

    def take(self) -> dict[str, float]:
        """The means since the last call. All ranks must make it, but their names may differ."""
        own = [(name, total.item(), count) for name, (total, count) in self._sums.items()]
        self._sums = {}
        totals, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, total, count in gather_object(own):
            totals[name] += total
            counts[name] += count
        return {name: totals[name] / counts[name] for name in totals}


class Evaluation(Trainer):
    """For a `Trainer` whose `compute_loss` calls `loss_fn` and sets `_metrics`."""

    loss_fn: Callable[..., Any]
    _metrics: dict[str, Tensor]
    _has_metrics: bool
    _means: Means
    _tail: Subset[Any] | None = None  # All ranks' samples of a last batch that is filled.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._means = Means()
        with ExitStack() as stack:
            if shard := filling_shard(dataloader):
                batches = _Drawn(shard.batch_sampler)
                ranks = 1 if shard.split_batches else shard.num_processes
                last = [*chain.from_iterable(batches[-(len(batches) % ranks or ranks) :])]
                is_short = len(last) < dataloader.total_batch_size
                tail = Subset(dataloader.dataset, last if is_short else [])
                stack.enter_context(shadowed(shard, batch_sampler=batches))
                stack.enter_context(shadowed(self, _tail=tail))
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", "eval")
        for name, mean in self._means.take().items() if self._has_metrics else ():
            output.metrics.setdefault(f"{prefix}_{name}", mean)
        return output

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, **_: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        """The predictions are the tensors with rows that the loss was given."""
        of_tail = self._loss_of_tail(model, inputs)
        if prediction_loss_only and of_tail is not None:
            return of_tail, None, None
        inputs = self._prepare_inputs(inputs)
        result = self.compute_loss(model, inputs, return_outputs=not prediction_loss_only)
        if of_tail is None:
            self._means.add(self._metrics, self._rows_in_evaluation())
        if prediction_loss_only:
            return result, None, None
        loss, outputs = result
        loss = loss if of_tail is None else of_tail
        rows = len(outputs[0])
        outputs = tuple(output for output in outputs if len(output) == rows)
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        # Without labels the Trainer would not call `compute_metrics`.
        labels = torch.zeros(rows, dtype=torch.long) if labels is None else labels
        return loss, outputs if len(outputs) > 1 else outputs[0], labels.to(loss.device)

    def _loss_of_tail(self, model: nn.Module, inputs: Any) -> Tensor | None:
        """The loss of the real samples, if this is a short last batch on several ranks."""
        accelerator, loader = self.accelerator, self.callback_handler.eval_dataloader
        rank, ranks = accelerator.process_index, accelerator.num_processes
        if not getattr(loader, "end_of_dataloader", False):
            return None
        samples = loader.dataset.tail if isinstance(loader.dataset, Dealt) else self._tail
        # The Trainer keeps `remainder` predictions of the last batch, and weights its loss by it.
        if samples is None:
            _refuse_unknown_filling(loader, ranks)
            if ranks == 1 and loader.remainder == -1:
                loader.remainder = find_batch_size(inputs) or -1
            return None
        loader.remainder = count = len(samples)
        if not count:
            return None
        # If a rank would have no sample, each takes all. Only its loss is alone then, because a
        # sharded model needs all ranks.
        is_shared = count >= ranks
        own = range(count * rank // ranks, count * (rank + 1) // ranks)
        rows = own if is_shared else range(count)
        batch = self._prepare_inputs(loader.collate_fn([samples[row] for row in rows]))
        with shadowed(self, loss_fn=self.loss_fn if is_shared else partial(_alone, self.loss_fn)):
            loss = self.compute_loss(model, batch)
        self._means.add(self._metrics, len(rows) if is_shared else count / ranks)
        return accelerator.reduce(loss * (len(rows) / count), "sum") if is_shared else loss

    def _rows_in_evaluation(self) -> float:
        """The weight that the Trainer gives this rank's loss of the present batch."""
        loader = self.callback_handler.eval_dataloader
        if getattr(loader, "end_of_dataloader", False) and loader.remainder > 0:
            return loader.remainder / self.accelerator.num_processes
        return self.args.eval_batch_size


class _Drawn(list[Any]):
    """One pass of a batch sampler, drawn in advance. The next pass might have another order."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)
        self.batch_size = sampler.batch_size


def _refuse_unknown_filling(loader: Any, ranks: int) -> None:
    """At the last batch of a stream that Accelerate deals itself, as in a subclass's loader."""
    dataset, is_filled = loader.dataset, False
    if isinstance(loader, DataLoaderDispatcher):
        is_filled = not loader._drop_last and loader.remainder % ranks != 0
    elif type(dataset) is IterableDatasetShard and not dataset.drop_last:
        rows = loader.batch_size * ranks
        is_filled = not isinstance(dataset.dataset, Sized) or len(dataset.dataset) % rows != 0
    if is_filled:
        raise InexactError(
            "This loader can fill its last batch with copies, which the loss would take for "
            "negatives. Make it with `drop_last=True`, or let CachedTrainer make the loader."
        )


def _alone(loss_fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with alone():
        return loss_fn(*args, **kwargs)
