"""Calls the user's loss on the joined outputs, once it is known that its gradient can be right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcache import _checks
from gradcache._audit import Audit
from gradcache._cache.cache import Cache
from gradcache._calling import call_loss_with_aux
from gradcache._compat import next_sequence_number
from gradcache._distributed.ranks import Ranks
from gradcache._errors import InexactError, UsageError, blaming_the_loss
from gradcache._graphs import Graph, GraphInfo
from gradcache._inputs.packing import refuse_lost_order
from gradcache._reachable import Reachable
from gradcache._tower import Tower


@dataclass(eq=False)
class Objective:
    """The loss as a function of the caches."""

    loss_fn: Callable[..., Any]
    reachable: Reachable  # The loss's.
    towers: list[Tower]
    caches: list[Cache]
    audits: list[Audit]
    ranks: Ranks
    graph_info: GraphInfo
    takes_tuple: bool  # Whether the loss gets one argument for each tower.
    must_be_finite: bool
    pools_statistics: bool
    has_aux: bool
    aux: Any = None  # What `loss_fn` returned beside the loss.

    def __call__(self) -> Tensor:
        began, ranks = next_sequence_number(), self.ranks
        outputs = tuple(map(Cache.join, self.caches, (audit.layouts for audit in self.audits)))
        tensors = [cached for cache in self.caches for cached in cache.tensors.values()]
        for tower, cache in zip(self.towers, self.caches, strict=True):
            if not (tower.batches[0].origins or tower.reader.is_in_order):
                joined = (x for x in cache.tensors.values() if x.layout.kind == "rows")
                refuse_lost_order([rows for rows, _ in x.layout.sizes(x.shapes)] for x in joined)
        check = _checks.OutputCheck(tensors, self.must_be_finite)
        if ranks.communicator:  # Look before the loss spreads one rank's NaN to all.
            check.conclude()
            ranks.gather_status("the loss")
        given = outputs if self.takes_tuple else outputs[0]
        with blaming_the_loss(), self._confined_to_the_caches(), ranks.watching_loss():
            loss, self.aux = call_loss_with_aux(self.loss_fn, given, self.has_aux)
        check.conclude(loss)
        if ranks.group.is_late and self.pools_statistics:
            _checks.refuse_unpooled_batch_norm(tower.encoder.reachable for tower in self.towers)
        if self.towers[0].is_training:
            graph = self._check_graph(loss, began)
            _checks.refuse_side_channels(graph.borrowed, self.towers, tensors, began)
        ranks.gather_status("the loss's gradient")
        return loss

    @contextmanager
    def _confined_to_the_caches(self) -> Iterator[None]:
        """Refuse a loss that needs more of the models than their joined outputs."""
        for audit in self.audits:
            _checks.refuse_shared_variables(audit.activations, self.loss_fn)
        # The guard slows the loss down, so it is for audited steps and code that names `grad`.
        is_guarded = "grad" in self.reachable.names or any(audit.has_run for audit in self.audits)
        activations = self.activations()
        try:
            guard = _checks.GradientGuard(self._sources) if is_guarded else nullcontext()
            with _checks.hiding(activations), guard:
                yield
        except Exception as error:
            is_about_types = isinstance(error, UsageError) and isinstance(
                error.__cause__, TypeError
            )
            reasons = [str(refusal) for cache in self.caches for refusal in cache.refusals.values()]
            if reasons and (is_about_types or "Placeholder" in str(error)):
                raise UsageError(
                    f"{error}\nPart of the output could not be joined: {reasons[0]}"
                ) from error
            if activations and "Placeholder" in str(error):
                raise InexactError(_checks.SIDE_CHANNEL) from error
            raise

    def activations(self) -> list[_checks.Entry]:
        pairs = zip(self.audits, self.towers, strict=True)
        return [x for audit, tower in pairs for x in _checks.entries(audit.activations, tower)]

    def _sources(self) -> set[Tensor]:
        return self.graph_info.reached | {x for tower in self.towers for x in tower.reader.proxies}

    def _check_graph(self, loss: Tensor, began: int) -> Graph:
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on anything trainable. Look for frozen parameters, "
                "and for `.detach()`, `.item()` or `torch.no_grad()` in the model or the "
                "loss. The result of `step` is detached too: inside a loss, use `cached_loss`. "
                "To evaluate without gradients, call `step` under `torch.no_grad()`."
            )
        graph = self.graph_info.add([loss], began)
        for wrapper in self.ranks.wrappers:
            wrapper.check_loss(graph)
        if self.ranks.communicator and self.pools_statistics:
            _checks.refuse_local_batch_norm(graph, began)
        return graph
