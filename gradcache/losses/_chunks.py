"""The general route: a loss's hooks, run on a chunk of rows at a time against all candidates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from gradcache._distributed.gather import last_status
from gradcache._errors import InexactError, UsageError
from gradcache._precision import LIMITS, distance, without_autocast
from gradcache._random import Randomness
from gradcache._reachable import Reachable
from gradcache.losses import _ranks as ranks
from gradcache.losses._arguments import describe, parts, side_by_side, take
from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Batch, Pairs, Term, masked_max


class PerLoss:
    """A value that one loss can read for the time of a call, although no module stores it."""

    def __init__(self) -> None:
        self._current: ContextVar[tuple[Any, Any]] = ContextVar("loss", default=(None, None))

    def get(self, loss: object) -> Any:
        owner, value = self._current.get()
        return value if owner is loss else None

    @contextmanager
    def set(self, loss: object, value: Any) -> Iterator[Any]:
        token = self._current.set((loss, value))
        try:
            yield value
        finally:
            self._current.reset(token)


running = PerLoss()  # The batch whose hooks are running, for its temperature and bias.


class _Direction:
    """This rank's anchors against all candidates, or in a symmetric loss also the reverse."""

    def __init__(self, loss: Any, batch: Batch, whole: Batch, terms: Sequence[Term]) -> None:
        self.loss, self.batch, self.whole, self.terms = loss, batch, whole, terms
        side, other = terms[0]
        self.positions = ranks.positions(batch, side)
        # This rank's rows that have a positive, and the number of such rows on all ranks.
        self.rows = torch.arange(len(self.positions), device=self.positions.device)
        self.count = batch.total(side)
        if batch.has_labels:
            own, others = whole.labels[side], whole.labels[other].sort().values
            matches = torch.searchsorted(others, own, right=True) - torch.searchsorted(others, own)
            is_anchor = matches > int(batch.within)
            self.rows, self.count = self.rows[is_anchor[self.positions]], int(is_anchor.sum())
        self.chunks = self.rows.split(batch.tile_size or loss._chunk_rows)

    def score(self, rows: Tensor, hits: list[Tensor] | None) -> tuple[Tensor, Pairs]:
        """The scores and pairs of these rows. `hits` learns which of them rank a positive first."""
        batch, pairs = self.batch, Pairs(self.whole, self.terms, self.positions[rows])
        if has_guide := batch.guide[ANCHORS] is not None:
            self._mask(pairs, self._blocks(lambda a, b: a @ b.T, "guide", rows))
        scores = self._blocks(self._similarity, "sides", rows)
        if hits is not None:
            # A tie is a miss, or a model that gives every sample one embedding would be right.
            rivals = slice(batch.total(self.terms[0][1]) + batch.total(NEGATIVES))
            masks = pairs.positive, pairs.negative
            best = [masked_max(scores.detach()[:, rivals], mask[:, rivals]) for mask in masks]
            hits.append(best[0] > best[1])
        # After the count, since a margin on the model's own scores hides all its mistakes.
        if batch.margins and not has_guide:
            self._mask(pairs, scores.detach())
        return scores, pairs

    def losses(self, rows: Tensor, pending: list[list[Tensor] | None]) -> Tensor:
        # Entered here, not by the caller, because the backward pass runs this method too.
        with without_autocast(rows.device.type), running.set(self.loss, self.batch):
            hits = pending.pop() if pending else None  # Only the first run counts.
            losses = self.loss.anchor_loss(*self.score(rows, hits))
        return self._checked("anchor_loss", losses, [len(rows)], "one loss for each anchor")

    def _mask(self, pairs: Pairs, scores: Tensor) -> None:
        pairs.negative &= ~(scores > self.batch.margins.limit(masked_max(scores, pairs.positive)))

    def _blocks(self, similarity: Callable[..., Tensor], name: str, rows: Tensor) -> Tensor:
        own, whole, blocks = getattr(self.batch, name), getattr(self.whole, name), []
        for side, other in self.terms:
            if (side, other) == (CANDIDATES, ANCHORS):  # A similarity takes the anchors first.
                blocks.append(similarity(whole[other], take(own[side], rows)).T)
            else:
                blocks.append(similarity(take(own[side], rows), whole[other]))
        return side_by_side(blocks)

    def _similarity(self, anchors: Any, candidates: Any) -> Tensor:
        shape = [len(parts(anchors)[0]), len(parts(candidates)[0])]
        scores = self.loss.similarity(anchors, candidates)
        return self._checked("similarity", scores, shape, "one score for each anchor and candidate")

    def _checked(self, hook: str, result: object, shape: list[int], meaning: str) -> Tensor:
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            raise UsageError(
                f"{type(self.loss).__name__}.{hook} must return {meaning}, shape {shape}, but "
                f"returned {describe(result)}. Leave the mean over anchors to the base class."
            )
        return result


def _directions(loss: Any, batch: Batch) -> list[_Direction]:
    directions = [batch.terms, *([[(CANDIDATES, ANCHORS)]] if batch.symmetric else [])]
    whole = ranks.whole(batch, {side for terms in directions for _, side in terms})
    return [_Direction(loss, batch, whole, terms) for terms in directions]


def mean(loss: Any, batch: Batch, hits: list[Tensor] | None) -> Tensor:
    """This rank's share of the mean of `loss.anchor_loss`."""
    if batch.group is not None and torch.is_grad_enabled():
        # A hook may fail in one rank's backward pass.
        inputs = [batch.temperature, *parts(batch.sides[ANCHORS])]
        batch.gathered.append(last_status(batch.group, inputs))
    means = []
    for direction in _directions(loss, batch):
        chunks = [partial(direction.losses, rows, [hits]) for rows in direction.chunks]
        if len(chunks) > 1 and torch.is_grad_enabled():
            devices = [batch.temperature.device]
            random = Randomness(Reachable(loss).generators, devices, spares_others=True)
            chunks = [partial(_recomputed, chunk, direction, random) for chunk in chunks]
        losses = torch.cat([chunk() for chunk in chunks])
        if batch.weights is not None:
            losses = losses * batch.weights[direction.rows]
        means.append(losses.sum() / max(direction.count, 1))
    return (means[0] + means[1]) / 2 if batch.symmetric else means[0]


@torch.no_grad()
def count_hits(loss: Any, batch: Batch, hits: list[Tensor]) -> None:
    """Count the accuracy in a pass of its own, for a loss that was computed without its hooks."""
    for direction in _directions(loss, batch):
        for rows in direction.chunks:
            direction.score(rows, hits)


def _recomputed(chunk: Callable[[], Tensor], direction: _Direction, random: Randomness) -> Tensor:
    """`checkpoint` for hooks, which may draw random numbers, keep state or fail."""
    start, first, group = random.checkpoint(), None, direction.batch.group

    def checked() -> Tensor:
        nonlocal first
        if first is None:
            first = (losses := chunk()).detach().clone()
            if random.spared & random.moved_since(start):  # By the hooks, or by another thread?
                with torch.no_grad():
                    random.drawn_by(chunk)
            return losses
        with ExitStack() as stack:
            if group is not None:
                stack.enter_context(group.sharing_errors())
            stack.callback(random.restore, random.capture())
            random.restore(start)
            losses = chunk()
            # Not bitwise: some GPU reductions add in a different order each time.
            if distance(losses.detach(), first) > LIMITS[first.dtype].replay:
                raise InexactError(
                    f"{type(direction.loss).__name__}'s hooks gave other values when a chunk was "
                    "recomputed for the backward pass, so the gradient would be wrong. Keep "
                    "`similarity` and `anchor_loss` free of state that changes before `backward()`"
                    ", and draw random numbers from torch; or set `tile_size` to at least the "
                    "number of anchors, which recomputes nothing."
                )
        return losses

    with set_checkpoint_early_stop(False):  # An early stop would skip the comparison.
        return checkpoint(checked, use_reentrant=False, preserve_rng_state=False)
