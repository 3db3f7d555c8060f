"""The state that one call's phases share, and the parts of them that `_engine` leaves out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from operator import length_hint
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradcache._arguments import make_towers
from gradcache._cache.checks import ReplayCheck, check_latents
from gradcache._cache.rounding import Precision
from gradcache._calling import call_loss
from gradcache._device import cudagraphs, cudnn, heap
from gradcache._device.budget import Budget, parse_memory
from gradcache._errors import UsageError, blaming_the_loss
from gradcache._model import graphs
from gradcache._model.reach import Reach
from gradcache._options import Models, Options
from gradcache._parallel import Ranks
from gradcache._refusals.batch_norm import refuse_local_batch_norm, refuse_unseen_batch_norm
from gradcache._refusals.models import refuse_partitioned, refuse_unsupported
from gradcache._refusals.moving_weights import refuse_moving_weights, warn_of_moving_weights
from gradcache._refusals.side_channels import refuse_side_channels
from gradcache._stash import Stash
from gradcache._state.transaction import State
from gradcache._tower import MicroBatch, Tower

T = TypeVar("T")


class Run:
    def __init__(
        self, model: Models, batches: Any, loss_fn: Callable[..., Tensor], options: Options
    ) -> None:
        self.ranks = Ranks(model, options.forward, loss_fn, options.batch_norm == "exact")
        try:
            with self.ranks.together():
                if self.ranks.sharded:
                    self.ranks.meet("the start of the step")
                    self.ranks.sharded.prepare()
                self._set_up(model, batches, loss_fn, options)
        except BaseException:
            if self.ranks.sharded:
                self.ranks.sharded.release()
            raise

    def _set_up(
        self, model: Models, batches: Any, loss_fn: Callable[..., Tensor], options: Options
    ) -> None:
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise UsageError(
                f"`loss_fn` must be a function or a loss object, such as `CLIPLoss()`, but is "
                f"{loss_fn!r:.60}."
            )
        heap.retain_freed_memory()
        self.options = options
        self.loss_fn = loss_fn
        self.training = torch.is_grad_enabled()
        self.scaler = options.scaler if options.scaler and options.scaler.is_enabled() else None
        engine = self.ranks.engine
        self.allows_overflow = bool(self.scaler or (engine and engine.scales_loss))  # They find it.
        self.towers = make_towers(model, batches, options.forward, options.device)
        self.has_towers = isinstance(model, (tuple, list))
        for tower in self.towers:
            refuse_unsupported(tower, self.ranks.owns)
        self.state = State(
            [*(tower.reach for tower in self.towers), Reach(loss_fn)],
            [tower.device for tower in self.towers if tower.device is not None],
        )
        self.state.proxies = [tower.proxies for tower in self.towers]
        self.check = ReplayCheck(Precision(self.state.dtypes, self.state.modules), options.check)
        limit = parse_memory(options.memory, self.towers[0].device, self.state.leaves)
        buffers = (
            b for module in self.state.modules for b in module._buffers.values() if b is not None
        )
        resident = chain(self.state.leaves, buffers)
        self.budget = Budget(limit if self.training else None, resident, self.towers[0].device)
        self.is_deferred = False  # If so, anything can happen before the replay.
        self.is_rehearsal = False  # If so, it is undone at the end, and any values will do.
        self.stash = Stash(options.offload)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Everything in here takes effect on all ranks, or is undone on all."""
        state, ranks = self.state, self.ranks
        with ranks.aside(), ExitStack() as stack:
            ranks.begin_step(state.gradients)
            stack.enter_context(state)
            stack.callback(self.close)
            stack.enter_context(cudagraphs.marking_steps())
            with ranks.together():
                yield
                if self.training and not self.is_rehearsal:
                    state.deliver_to_inputs(self.proxies)
                ranks.meet("the end of the step")
            if self.is_rehearsal:
                state.roll_back()
            elif self.training:
                if ranks.is_parallel:
                    ranks.reduce(self.replicated(state.gradients.leaves), state.gradients)
                state.gradients.deliver()

    def survey(self, tower: Tower, batch: MicroBatch, outputs: list[Any]) -> graphs.Graph:
        graph = self.state.survey(outputs, batch.clock)
        refuse_partitioned(graph.leaves, self.ranks.owns)
        if batch.index == 0:
            self.state.watch_idle(x for x in tower.reach.leaves if not self.ranks.owns(x))
            if self.budget.limit is not None and self.state.written():
                self.budget.limit = None  # The next forward's write would spoil this graph.
        self.check.precision.note_graph(graph.nodes)
        cudnn.note_convolutions(tower, graph.nodes)
        return graph

    def close(self) -> None:
        self.budget.clear()
        self.stash.close()

    def replicated(self, leaves: list[Tensor]) -> list[Tensor]:
        """The trainable leaves that every rank has a copy of, in the same order: not its inputs."""
        inputs = [tensor for pair in self.proxies for tensor in pair]
        own = {x for x in graphs.Graph(inputs, since=0).leaves if not isinstance(x, nn.Parameter)}
        return [x for x in leaves if x.numel() and not (x in own or self.ranks.is_sharded(x))]

    def scale(self, loss: Tensor) -> Tensor:
        return self.ranks.scale(self.scaler.scale(loss) if self.scaler else loss)

    @property
    def proxies(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for tower in self.towers for pair in tower.proxies.items()]

    def evaluate_loss(self) -> Tensor:
        """The loss of the joined outputs, once it is known that its gradient can be right."""
        clock = graphs.clock()
        outputs = tuple(tower.join() for tower in self.towers)
        caches = [tower.latents for tower in self.towers]
        finite = self.training and not (self.allows_overflow or self.is_rehearsal)
        moved = self.state.find_moved()
        if self.is_rehearsal:
            refuse_moving_weights(moved, 'split(batch, "auto")')
        warn_of_moving_weights(moved, self.towers[0].model)
        if self.ranks.group:  # Before the loss spreads one rank's NaN to all.
            check_latents(caches, [], finite)
            self.ranks.meet("the loss")
        if self.ranks.sharded:
            self.ranks.sharded.expose_roots()
        with blaming_the_loss():
            loss = call_loss(self.loss_fn, outputs if self.has_towers else outputs[0])
        check_latents(caches, [loss], finite)
        if self.training:
            self._survey_loss(loss, clock)
        self.ranks.meet("the loss's gradient")
        return loss

    def _survey_loss(self, loss: Tensor, clock: int) -> None:
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on anything trainable. Look for frozen parameters, "
                "and for `.detach()`, `.item()` or `torch.no_grad()` in the model or the "
                "loss. To evaluate without gradients, call `step` under `torch.no_grad()`."
            )
        graph = self.state.survey([loss], clock)
        if self.ranks.sharded:
            self.ranks.sharded.refuse_unreduced_reads(graph)
        if self.ranks.group and self.options.batch_norm == "exact":
            refuse_local_batch_norm(graph, clock)
        refuse_side_channels(graph.borrowed, self.towers, clock)

    def arrivals(self, tower: Tower, skip: int) -> Iterator[MicroBatch]:
        """The micro-batches for the first pass. Each makes room before it goes to the device."""
        for batch in islice(tower.read(self.stash if self.training else None), skip, None):
            self.budget.make_room((tower, batch.shapes), batch.elements)
            yield batch

    def first_pass(self, tower: Tower, batch: MicroBatch, inputs: list[Any]) -> None:
        """Call the model, cache its output, and keep its graph for as long as there is room."""
        kind = tower, batch.shapes
        self.budget.make_room(kind, batch.elements)
        if cudagraphs.in_use():  # torch would record a CUDA graph for each graph that is kept.
            self.budget.clear()
            cudagraphs.begin_call()
        self.state.record(batch, inputs)
        self.ranks.before_forward()
        outputs, structure = tower.call(batch, inputs)
        self.budget.end_forward()
        tower.latents.add(outputs, structure)
        if not self.training:
            if batch.index > 0 and not tower.unpacking.is_packed:  # Or it may be called again.
                batch.inputs = []  # Nothing will be replayed.
            return
        if tower.is_novel(batch):
            graph = self.survey(tower, batch, outputs)
            if self.options.batch_norm == "exact" and batch.index > 0:
                refuse_unseen_batch_norm(graph, batch.clock)
        if self.options.keeps_graphs and not self.ranks.in_lockstep:
            self.budget.keep(batch, outputs, outputs, kind)

    def end_first_pass(self, tower: Tower) -> None:
        if tower.unpacking.needs_sample(list(tower.latents.columns.values())):
            random = self.state.random.capture()
            self.ranks.before_forward()
            tower.sample_untrimmed()
            self.state.random.restore(random)

    def track(
        self, items: Iterable[T], label: str, like: Any, unit: str = "micro-batch"
    ) -> Iterable[T]:
        """The progress bar, if wanted: over `items`, and as long as `like` if that is known."""
        if not self.options.progress:
            return items
        from tqdm.auto import tqdm

        return tqdm(items, label, total=length_hint(like) or None, leave=False, unit=unit)
