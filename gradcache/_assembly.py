"""Builds the objects of one step from its arguments, and runs the engine on them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from operator import length_hint
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcache import _engine
from gradcache._arguments import Arguments
from gradcache._audit import Audit, Records
from gradcache._backward import Backward
from gradcache._batchnorm import ExactBatchNorm
from gradcache._cache.cache import Cache
from gradcache._cache.replay_check import ReplayCheck, ReplayError
from gradcache._checks import refuse_unseen_batch_norm, refuse_unsupported
from gradcache._compat import buffers_of
from gradcache._distributed import (
    find_ranks,
    find_reachable,
    refuse_bypassed_wrapper,
    refuse_replicate,
)
from gradcache._distributed.collectives import is_alone
from gradcache._distributed.others import Fabric
from gradcache._distributed.ranks import Ranks
from gradcache._encoder import Encoder
from gradcache._engine import Schedule, TwoPass
from gradcache._errors import StartOver, is_too_large
from gradcache._graphs import Graph, GraphInfo
from gradcache._inputs.reader import Reader
from gradcache._memory.kept_graphs import KeptGraphs, parse_memory
from gradcache._memory.limits import has_own_memory, spare_bytes
from gradcache._memory.store import OffloadStore
from gradcache._objective import Objective
from gradcache._precision import Precision, autocast_dtype
from gradcache._reachable import may_use_batch_statistics
from gradcache._state.gradients import Gradients
from gradcache._state.snapshot import State
from gradcache._state.weights import WeightWatch
from gradcache._tower import Tower
from gradcache._transaction import open_transaction

T = TypeVar("T")

# For a model that has run out of memory by borrowing: the share of it that may be borrowed now.
_shares: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


class Assembly:
    """The objects of one step. Only the entry points see this; each object gets what it needs.

    Args:
        is_deferred: The backward pass comes later, inside the user's own.
        is_dry_run: The step will be undone, so its values do not matter.
        keeps_graphs: False drops even the last micro-batch's graph before the loss.
        remembers_audit: False audits the models now, whatever is known about them.
    """

    def __init__(
        self,
        arguments: Arguments,
        *,
        is_deferred: bool = False,
        is_dry_run: bool = False,
        keeps_graphs: bool = True,
        remembers_audit: bool = True,
    ) -> None:
        model, _, loss_fn, options = arguments
        self.is_training, self.is_dry_run = torch.is_grad_enabled(), is_dry_run
        self._is_deferred, self._options = is_deferred, options
        self._records = None if remembers_audit else Records()
        self.scaler = options.scaler if options.scaler and options.scaler.is_enabled() else None
        self.ranks = find_ranks(
            model, options.forward, loss_fn, options.pools_statistics, is_deferred
        )
        self._arguments = arguments
        self._keeps_graphs = keeps_graphs and self.is_training and not self.ranks.in_lockstep
        self.starts = 1  # Or more, if it has started over.
        self.failure = ""  # Why it last started over, unless that was for lack of memory.
        self._may_retry, self._has_run_out = True, False
        with self.ranks.preparing_wrappers():
            self._open_streams()
            self._build()

    def _open_streams(self) -> None:
        """Make what outlasts a new start."""
        self._streams = streams = self._arguments.streams()
        self.store, self._readers = OffloadStore(self._options.offload), []
        self._encoders = [Encoder(s.model, s.forward, s.device, find_reachable) for s in streams]
        for encoder, stream in zip(self._encoders, streams, strict=True):
            refuse_unsupported(encoder.reachable)
            refuse_bypassed_wrapper(encoder.reachable.weights, self.ranks)
            refuse_replicate(encoder.reachable.modules)
            self._readers.append(Reader(stream.batches, self.store, encoder.device is not None))
            encoder.initialize_lazy_modules(self._readers[-1])
        reachables = [each.reachable for each in self._encoders]
        reachables.append(find_reachable(self._arguments.loss_fn))
        devices = filter(None, (each.device for each in self._encoders))
        self.state = State(reachables, devices, spares_others=self._options.check)
        self._of_the_loss = reachables[-1]
        self.ranks.wrappers += Fabric.among(self.state.modules, self.scaler is not None)

    def _build(self) -> None:
        self._build_towers()
        self._build_schedules()
        self.objective = Objective(
            self._arguments.loss_fn,
            self._of_the_loss,
            self.towers,
            self.caches,
            self.audits,
            self.ranks,
            self.graph_info,
            takes_tuple=self._arguments.has_towers,
            must_be_finite=self.is_training and not (self.is_dry_run or self._skips_overflow()),
            pools_statistics=self._options.pools_statistics,
            has_aux=self._options.has_aux,
        )

    def _build_towers(self) -> None:
        options, state = self._options, self.state
        self.graph_info, self.weights = GraphInfo(state.weights), WeightWatch(state.weights)
        self.check = ReplayCheck(Precision(state.weights, state.modules), options.check)
        self.kept = KeptGraphs(
            parse_memory(options.memory, self._encoders[0].device, state.weights),
            resident=[*state.weights, *buffers_of(state.modules)],
            device=self._encoders[0].device,
            keeps_any=self._keeps_graphs,
            writes_weights=partial(_moves_state, self.weights, state),
            needs_replay=partial(_has_unregistered, self.ranks, self.graph_info),
        )
        findings = self.graph_info, self.weights, self.check.precision, self.ranks
        self.towers, self.caches, self.audits = list[Tower](), list[Cache](), list[Audit]()
        for encoder, reader, stream in zip(
            self._encoders, self._readers, self._streams, strict=True
        ):
            inspect = partial(_inspect, encoder, *findings, options.pools_statistics)
            modules, fills = encoder.reachable.modules, self.ranks.in_lockstep
            cache = Cache(stream.name, modules, length_hint(reader), self.check, fills)
            self.caches.append(cache)
            known = self.check.precision, self.weights, self.kept, options, self._records
            audit = Audit(cache, *known, is_dry_run=self.is_dry_run)
            self.audits.append(audit)
            hooks = inspect, audit
            self.towers.append(Tower(encoder, reader, state, self.ranks, *hooks, options.progress))

    def _build_schedules(self) -> None:
        options = self._options
        pooling = [
            tower
            for tower in self.towers
            if options.pools_statistics and may_use_batch_statistics(tower.encoder.reachable)
        ]
        self._borrowers = [tower.encoder for tower in pooling if self._may_borrow(tower.encoder)]
        self.schedules: list[Schedule] = []
        for tower, cache in zip(self.towers, self.caches, strict=True):
            plain = TwoPass(tower, cache, self.kept)
            if tower in pooling:
                needs = self.store, self.ranks, self.graph_info, self.check
                memory = self._budget(tower.encoder) // len(pooling)
                room = memory, len(pooling) - pooling.index(tower)
                self.schedules.append(ExactBatchNorm(plain, *needs, *room))
            else:
                self.schedules.append(plain)

    def _may_borrow(self, encoder: Encoder) -> bool:
        """Whether exact BatchNorm takes free memory unasked. In lockstep it could not recover."""
        is_ruled_out = self._has_run_out or self.ranks.in_lockstep
        return self._options.memory is None and has_own_memory(encoder.device) and not is_ruled_out

    def _budget(self, encoder: Encoder) -> int:
        if encoder not in self._borrowers:
            return self.kept.limit
        return int(_shares.get(encoder.model, 1) * spare_bytes(encoder.device, self.state.weights))

    @property
    def schedule_of(self) -> dict[Tower, Schedule]:
        return dict(zip(self.towers, self.schedules, strict=True))

    def retrying(self, work: Callable[[], T]) -> T:
        """Start over if a failure has shown how to do better. `work` undoes itself after one."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (self._may_retry and self._learn_from(error)):
                    raise
                self.failure = "" if is_too_large(error) else str(error)
            self.starts += 1
            for _, proxy in self.proxies:
                proxy.grad = None
            with self.ranks.sharing_errors():
                self._build()
            gc.collect()  # A traceback's frames hold activations, and may be part of a cycle.
            self.store.leave_device()

    def _learn_from(self, error: BaseException) -> bool:
        if any(batch.is_released for reader in self._readers for batch in reader.batches):
            return False
        if is_too_large(error):  # Borrowed memory must never be why a step fails.
            for model in {encoder.model for encoder in self._borrowers}:
                _shares[model] = _shares.get(model, 1) / 2
            self._has_run_out = True
            return bool(self._borrowers)
        return isinstance(error, StartOver) and self.starts <= len(self.towers) + 1

    @contextmanager
    def suspecting_spared_generators(self) -> Iterator[None]:
        """A replay may differ because the model draws so rarely that the audit has not seen it."""
        try:
            yield
        except ReplayError as error:
            random = self.state.random
            if not (moved := random.spared & random.moved_since(self.towers[0].start.random)):
                raise
            for audit in self.audits:
                audit.record.generators |= moved
            raise StartOver(str(error)) from None

    def end_retries(self) -> None:
        """What comes next cannot be undone and repeated, as a hook that steps an optimizer."""
        self._may_retry = False

    def _skips_overflow(self) -> bool:
        """Whether a gradient scaler will detect an overflow itself, and skip the update."""
        in_float16 = torch.float16 in map(autocast_dtype, self.state.device_types)
        return (
            self.scaler is not None
            or any(wrapper.scales_loss for wrapper in self.ranks.wrappers)
            or (self._is_deferred and in_float16)
        )

    @property
    def proxies(self) -> list[tuple[Tensor, Tensor]]:
        """Each input that requires a gradient, with the leaf that stands in for it."""
        return [pair for tower in self.towers for pair in tower.reader.proxies.items()]

    def without_inputs(self, leaves: list[Tensor]) -> list[Tensor]:
        """Leave out the leaves that are this rank's own data, whose gradient is not averaged."""
        found = Graph([tensor for pair in self.proxies for tensor in pair], since=0).leaves
        own = {leaf for leaf in found if not isinstance(leaf, nn.Parameter)}
        return [leaf for leaf in leaves if leaf not in own]

    def backward(self, gradients: Gradients, frees_shared_graph: bool = False) -> Backward:
        is_watched = any(wrapper.watches_accumulators for wrapper in self.ranks.wrappers)
        return Backward(
            *(self.state, gradients, self.graph_info, self.weights, self.check),
            *(self.ranks, self.proxies),
            frees_shared_graph=frees_shared_graph and not self.ranks.in_lockstep,
            bypasses_accumulators=self._is_deferred and is_watched,
        )

    def with_aux(self, loss: Tensor) -> Any:
        """What the user's call returns."""
        return (loss, self.objective.aux) if self._options.has_aux else loss

    def close(self) -> None:
        self.kept.clear()


def _moves_state(weights: WeightWatch, state: State) -> bool:
    return state.moves or bool(weights.written())


def _has_unregistered(ranks: Ranks, graph_info: GraphInfo) -> bool:
    """Whether the latest graph has a leaf that only a replay can tell from a hidden weight."""
    leaves, graph_info.latest = graph_info.latest, []
    return ranks.communicator is not None and any(map(ranks.is_unregistered, leaves))


def _inspect(
    encoder: Encoder,
    graph_info: GraphInfo,
    weights: WeightWatch,
    precision: Precision,
    ranks: Ranks,
    pools_statistics: bool,
    outputs: list[Any],
    index: int,
    began: int,
) -> Graph:
    """Learn what a micro-batch's graph shows, and refuse what would make the gradient wrong."""
    graph = graph_info.add(outputs, began)
    refuse_bypassed_wrapper(graph.leaves, ranks)
    precision.note_graph(graph.nodes)
    if index == 0:  # A change to a weight that the graph reaches would show in the replay.
        unreached = (x for x in encoder.reachable.weights if x not in graph_info.reached)
        weights.watch_values((x for x in unreached if not ranks.owns(x)), in_full=False)
    elif pools_statistics:
        refuse_unseen_batch_norm(graph, began)
    return graph


def take_step(parts: Assembly, frees_shared_graph: bool = True) -> Tensor:
    """Add the gradient to `.grad`, unless this is a dry run, and return the detached loss."""
    with closing(parts.store):
        return parts.retrying(partial(_attempt, parts, frees_shared_graph))


def _attempt(parts: Assembly, frees_shared_graph: bool) -> Tensor:
    ranks, takes_effect = parts.ranks, parts.is_training and not parts.is_dry_run
    wrappers = ranks.wrappers if parts.is_training and not is_alone() else []
    watched = parts.state.weights if parts.is_training else []
    diverted = [leaf for wrapper in wrappers for leaf in wrapper.summed_apart]
    opened = open_transaction(parts.state, ranks, watched, diverted, undo=parts.is_dry_run)
    with opened as transaction, closing(parts):
        gradients = transaction.gradients
        with ranks.all_or_none("the step"):
            loss = _engine.compute_loss(parts.schedule_of, parts.objective, transaction)
            value = loss.detach().clone()
            if parts.is_training:
                for scaler in filter(None, (parts.scaler, *wrappers)):
                    loss = scaler.scale(loss)
                backward = parts.backward(gradients, frees_shared_graph and takes_effect)
                with parts.suspecting_spared_generators():
                    _engine.backpropagate(parts.schedules, backward, loss)
                if takes_effect:
                    backward.through_inputs()
        parts.end_retries()
        if takes_effect:
            ranks.reduce(parts.without_inputs(gradients.leaves), gradients)
            gradients.deliver()
    return value
