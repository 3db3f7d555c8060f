"""Runs of one model and batch in several ways, each undone afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import _tree
from gradcache._arguments import make_towers
from gradcache._batches import per_sample
from gradcache._batches.packing import origin_of, whole_batch
from gradcache._batches.splitting import AutoSplit, split
from gradcache._calling import call_loss
from gradcache._engine import take_step
from gradcache._model import graphs
from gradcache._model.batch_statistics import may_use_batch_statistics, uses_batch_statistics
from gradcache._options import Models, Options
from gradcache._refusals.refills import without_refills
from gradcache._run import Run
from gradcache._state.buffers import Values, power_iteration_vectors
from gradcache._tower import Tower
from gradcache._verify import float64


@dataclass
class Outcome:
    loss: Tensor
    grads: dict[str, Tensor | None]
    buffers: dict[str, Tensor]
    is_random: bool = False
    is_stateful: bool = False


class Trial:
    def __init__(
        self, model: Models, batches: Any, loss_fn: Callable[..., Tensor], options: dict[str, Any]
    ) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.options: dict[str, Any] = {
            **options,
            "scaler": None,
        }  # It would only multiply both sides.
        settings = Options.of(self.options)
        towers = make_towers(model, batches, settings.forward, settings.device)
        self.streams = [[_cut_off(batch) for batch in _read(tower.source)] for tower in towers]
        self.device = towers[0].device or torch.device("cpu")
        state = self._run(self.streams, batch_norm="micro").state
        inputs = (
            x for x in _tree.flatten(self.streams)[0] if isinstance(x, Tensor) and x.requires_grad
        )
        self.modules, self.leaves = state.modules, [*state.leaves, *inputs]
        self._norms = [m for m in self.modules if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        has_statistics = any(map(uses_batch_statistics, self.modules))
        self.has_micro_statistics = has_statistics and settings.batch_norm == "micro"
        may_pool = any(may_use_batch_statistics(tower.reach) for tower in towers)
        self.has_pooled_statistics = may_pool and settings.batch_norm == "exact"
        parts = {
            f"tower {index}: " if towers[1:] else "": t.model for index, t in enumerate(towers)
        }
        self._parts = {**parts, "loss: ": loss_fn} if isinstance(loss_fn, nn.Module) else parts

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {leaf.dtype for leaf in self.leaves if leaf.is_floating_point() or leaf.is_complex()}

    def step(self) -> Outcome:
        with self.undone(self.streams):
            return self._outcome(take_step(self._run(self.streams)))

    def slope_error(self) -> float:
        """How far the loss's slope along `step`'s gradient is from what that gradient says."""
        with self.undone(self.streams):
            take_step(self._run(self.streams))
            grads = {leaf: leaf.grad.to_dense() for leaf in self.leaves if leaf.grad is not None}
        length = sum(float(grad.norm()) ** 2 for grad in grads.values()) ** 0.5
        distance = max(torch.finfo(dtype).eps for dtype in self.dtypes) ** 0.4
        losses = []
        for sign in (1, -1):
            with self.undone(self.streams), torch.no_grad():
                for leaf, grad in grads.items():
                    leaf.data.add_(grad, alpha=sign * distance / (length or 1))
                losses.append(float(take_step(self._run(self.streams))))
        return abs((losses[0] - losses[1]) / (2 * distance) - length) / (length or 1)

    def in_order(self) -> Outcome:
        """Plain autograd on each micro-batch in turn."""
        return self._plain(self.streams)

    def full_batch(self) -> Outcome | None:
        """Plain autograd on the joined micro-batches, if they can be joined."""
        joined = [join(stream) for stream in self.streams]
        return (
            None if any(batch is None for batch in joined) else self._plain([[b] for b in joined])
        )

    def _plain(self, streams: list[list[Any]]) -> Outcome:
        with self.undone(streams) as run:
            before, clock = self.state_buffers(), graphs.clock()
            outputs = tuple(self.forward(run, tower) for tower in run.towers)
            is_random = run.state.random.capture() != run.state.random.start
            after = self.state_buffers()
            loss = call_loss(self.loss_fn, outputs if run.has_towers else outputs[0])
            run.state.survey([loss], clock)
            # Checkpointing would move these a second time, and `step` does not.
            statistics = Values(buffer for norm in self._norms for buffer in norm.buffers())
            if loss.requires_grad:
                run.state.backward([loss], [None])
                run.state.deliver_to_inputs(run.proxies)
            statistics.restore()
            outcome = self._outcome(loss)
        outcome.is_random = is_random
        outcome.is_stateful = not are_equal(before, after)
        return outcome

    @staticmethod
    def forward(run: Run, tower: Tower) -> Any:
        """A tower's joined output, with every graph kept."""
        tower.begin(run.state.buffers)
        outputs = []
        for batch, inputs in tower.feed(tower.read()):
            run.state.record(batch, inputs)
            leaves, structure = tower.call(batch, inputs)
            tower.latents.add(leaves, structure)
            outputs.append(leaves)
        run.end_first_pass(tower)
        tower.join()  # Checks the outputs, and finds out which are shared.
        joined = list(outputs[-1])
        for position, column in tower.latents.columns.items():
            if not column.shared:
                rows = [leaves[position] for leaves in outputs]
                joined[position] = column.widen(
                    per_sample.concatenate(rows) if rows[1:] else rows[0]
                )
                joined[position] = tower.unpacking.arrange(position, column, joined[position])
        return _tree.unflatten(joined, tower.latents.structure)

    @contextmanager
    def undone(self, streams: list[list[Any]]) -> Iterator[Run]:
        """Start from no gradients, and undo more than a rollback does: weights and attributes."""
        with torch.enable_grad():
            run = self._run(streams, batch_norm="micro")
            attributes = [(m, vars(m).copy()) for m in self.modules if m not in run.ranks.wrappers]
            weights = Values(self.leaves)
            try:
                run.state.gradients.watch(self.leaves)  # Takes their hooks off, too.
                for leaf in self.leaves:
                    if leaf.requires_grad:
                        leaf.grad = None
                with run.ranks.aside():
                    yield run
            finally:
                run.state.roll_back()
                weights.restore()
                for module, saved in attributes:
                    vars(module).clear()
                    vars(module).update(saved)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Eval mode for all but BatchNorm."""
        modes = [module.training for module in self.modules]
        try:
            for module in self.modules:
                module.training &= module in self._norms
            yield
        finally:
            for module, mode in zip(self.modules, modes, strict=True):
                module.training = mode

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        leaves, streams = self.leaves, self.streams
        try:
            with float64.converted(self.modules, leaves) as self.leaves:
                self.streams = [[_tree.map_tensors(float64.double, b) for b in s] for s in streams]
                with torch.autocast(self.device.type, enabled=False):
                    yield
        finally:
            self.leaves, self.streams = leaves, streams

    def _batches(self, streams: list[list[Any]]) -> Any:
        return streams if isinstance(self.model, (tuple, list)) else streams[0]

    def _run(self, streams: list[list[Any]], **overrides: Any) -> Run:
        options = Options(**{**self.options, **overrides})
        run = Run(self.model, self._batches(streams), self.loss_fn, options)
        run.state.frees_shared_graph = False  # The other runs need it, and so does the user.
        return run

    def state_buffers(self) -> list[Tensor]:
        """Copies of the buffers that `step` advances once for each micro-batch."""
        once = set(power_iteration_vectors(self.modules))
        return [
            buffer.detach().to_dense().nan_to_num()
            for module in self.modules
            if module not in self._norms
            for buffer in module.buffers(recurse=False)
            if buffer not in once
        ]

    def _outcome(self, loss: Tensor) -> Outcome:
        names: dict[Tensor, str] = {}
        buffers: dict[str, Tensor] = {}
        for prefix, part in self._parts.items():
            for name, parameter in part.named_parameters():
                names.setdefault(parameter, prefix + name)
            buffers |= {prefix + name: b.detach().clone() for name, b in part.named_buffers()}
        for index, leaf in enumerate(self.leaves):
            names.setdefault(leaf, f"tensor {index} of shape {list(leaf.shape)}")
        grads = {name: leaf.grad for leaf, name in names.items() if leaf.requires_grad}
        return Outcome(loss.detach(), grads, buffers)


def join(stream: list[Any]) -> Any:
    """The batch that these micro-batches were cut from, or None."""
    if not any(map(origin_of, _tree.flatten(stream)[0])):
        return per_sample.join(stream)
    return whole_batch(stream)


def are_equal(left: list[Tensor], right: list[Tensor]) -> bool:
    return len(left) == len(right) and all(map(torch.equal, left, right))


def _read(source: Any) -> Any:
    """The batch fits, so an automatic size would leave nothing to verify."""
    return split(source.batch, 2) if isinstance(source, AutoSplit) else without_refills(source)


def _cut_off(batch: Any) -> Any:
    """Backward passes must not reach, and free, the graph that made an input."""
    return _tree.map_tensors(lambda x: x.detach().requires_grad_() if x.requires_grad else x, batch)
