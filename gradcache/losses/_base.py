"""The base class: subclasses write the mathematics, `contrast` does the rest."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn

from gradcache._errors import UsageError
from gradcache.losses._features import (
    Features,
    count_rows,
    describe,
    dot_products,
    parts,
    prepare,
    score_dtype,
    take,
    without_autocast,
)
from gradcache.losses._masked import masked_mean
from gradcache.losses._pairs import Keys, Matching, Pairs, match
from gradcache.losses._recompute import recomputed
from gradcache.losses._temperature import (
    MAX_SCALE,
    call_temperature,
    from_logit_scale,
    positive_number,
    running_temperature,
)

_TILE_SIZE = 256


class ContrastiveLoss(nn.Module):
    """A mean over anchors, computed for a few anchors at a time against all candidates.

    As it stands this is InfoNCE in one direction. Override `anchor_loss`, `similarity` or `forward`
    for another loss; its memory is linear in the batch size too.

    >>> class Triplet(ContrastiveLoss):
    ...     def anchor_loss(self, scores, pairs):
    ...         hardest = scores.masked_fill(~pairs.negative, -2).amax(1)
    ...         return (hardest - (scores * pairs.positive).sum(1) + 0.2).relu()
    >>> Triplet()(torch.eye(2), torch.eye(2).flip(0))
    tensor(1.2000)

    Args:
        temperature: What scores are divided by; the initial value if `learnable`.
        learnable: Train `log_scale`, the logarithm of 1 / temperature. As in CLIP, the scale is
            clamped at 100.
        normalize: Scale embeddings to unit length, so that scores are cosines.
        tile_size: How many anchors are scored at once. It changes memory and speed only.
    """

    log_scale: nn.Parameter | None

    def __init__(
        self,
        temperature: float = 0.07,
        *,
        learnable: bool = False,
        normalize: bool = True,
        tile_size: int | None = None,
    ) -> None:
        super().__init__()
        if tile_size is not None and (not isinstance(tile_size, int) or tile_size < 1):
            raise UsageError(
                f"`tile_size` is a number of anchors, but got {tile_size!r}. Pass a positive "
                "integer, or None for the default."
            )
        self.normalize = normalize
        self.tile_size = tile_size
        # Checkpoints depend on this name, meaning and shape. FSDP2 refuses 0-d parameters.
        self.register_parameter("log_scale", nn.Parameter(torch.zeros(1)) if learnable else None)
        self.temperature = temperature

    @property
    def temperature(self) -> Tensor:
        """A 0-d tensor. Inside a hook it is the call's: 1 / `logit_scale` if that was given."""
        running = running_temperature(self)
        if running is not None:
            return running
        if self.log_scale is None:
            return self._own_temperature(torch.float64, torch.device("cpu"))
        return self._own_temperature(score_dtype([self.log_scale]), self.log_scale.device)

    @temperature.setter
    def temperature(self, value: float) -> None:
        value = positive_number(value, "temperature")
        if self.log_scale is None:
            self._fixed_temperature = value  # not a buffer, which `.half()` would round
        elif value < 1 / MAX_SCALE:
            raise UsageError(
                f"A learnable temperature is clamped at {1 / MAX_SCALE}, so {value} would be "
                "ignored. Start higher, or use `learnable=False`."
            )
        else:
            nn.init.constant_(self.log_scale, -math.log(value))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Hook: say what is compared with what, by calling `contrast`. By default it is that."""
        return self.contrast(*args, **kwargs)

    def similarity(self, anchors: Any, candidates: Any) -> Tensor:
        """Hook: `[len(anchors), len(candidates)]` scores, each a function of its own two rows."""
        for side in (anchors, candidates):
            if not isinstance(side, Tensor) or side.ndim != 2:
                raise UsageError(
                    f"The default similarity takes [rows, width] tensors, but got {describe(side)}."
                    " Pool each sample to one vector, or override `similarity`."
                )
        if anchors.shape[1] != candidates.shape[1]:
            raise UsageError(
                f"The embeddings have widths {anchors.shape[1]} and {candidates.shape[1]}. "
                "Project them to the same width, or override `similarity`."
            )
        return dot_products(anchors, candidates)

    def anchor_loss(self, scores: Tensor, pairs: Pairs) -> Tensor:
        """Hook: `[rows]` losses from `[rows, candidates]` scores, not yet divided by temperature.

        By default, the cross-entropy of the softmax over valid candidates, averaged over positives.
        """
        # Masking first would give a learnable temperature a NaN gradient.
        logits = (scores / self.temperature).masked_fill_(~pairs.valid, -math.inf)
        return -masked_mean(logits.log_softmax(1), pairs.positive)

    @final
    def contrast(
        self,
        anchors: Features,
        candidates: Features | None = None,
        *,
        negatives: Features | None = None,
        views: int = 1,
        labels: Keys | None = None,
        ids: Keys | None = None,
        symmetric: bool = False,
        logit_scale: Tensor | float | None = None,
    ) -> Tensor:
        """The mean of `anchor_loss` over the anchors that have a positive; 0 if none has.

        Args:
            anchors: `[N, ..., D]` embeddings, or a tuple that starts with them: `(tokens, mask)`.
            candidates: Likewise; row i matches row i. If None, anchors are compared with each
                other, never with themselves.
            negatives: Further candidates that match no anchor. Their scores come last.
            views: The anchors are `torch.cat` of this many views, whose rows i match each other.
            labels: One integer for each sample, or a pair for (anchors, candidates). Equal labels
                match, in place of equal row numbers.
            ids: In the same form. Samples with equal ids are never each other's negatives.
            symmetric: Average with the loss of the transposed scores (without `negatives`).
            logit_scale: Replaces 1 / temperature for this call.
        """
        rows = count_rows(anchors, "anchors")
        device = parts(anchors)[0].device
        matching = match(
            rows,
            None if candidates is None else count_rows(candidates, "candidates"),
            extra=0 if negatives is None else count_rows(negatives, "negatives"),
            views=views,
            labels=labels,
            ids=ids,
            device=device,
        )
        dtype = score_dtype(side for side in (anchors, candidates, negatives) if side is not None)
        with without_autocast(device):
            if logit_scale is None:
                temperature = self._own_temperature(dtype, device)
            else:
                temperature = from_logit_scale(logit_scale, dtype, device)
            anchors = prepare(anchors, dtype, self.normalize)
            candidates = (
                anchors if candidates is None else prepare(candidates, dtype, self.normalize)
            )
            negatives = None if negatives is None else prepare(negatives, dtype, self.normalize)

        def score_rows(rows: slice | Tensor) -> Tensor:
            tile = take(anchors, rows)
            scores = self._scores(tile, candidates)
            if negatives is None:
                return scores
            return torch.cat([scores, self._scores(tile, negatives)], dim=1)

        def score_columns(columns: slice | Tensor) -> Tensor:
            # Not `similarity(candidates, anchors)`, which differs for an asymmetric similarity.
            return self._scores(anchors, take(candidates, columns)).T

        tiled_mean = self._tiled_mean
        if torch.compiler.is_compiling():  # it cannot trace a tile's per-call temperature
            tiled_mean = torch.compiler.disable(tiled_mean)
        loss = tiled_mean(score_rows, matching, temperature)
        if symmetric:
            loss = (loss + tiled_mean(score_columns, matching.transposed(), temperature)) / 2
        return loss

    def extra_repr(self) -> str:
        if self.log_scale is not None:
            return f"learnable=True, normalize={self.normalize}"
        return f"temperature={self._fixed_temperature}, normalize={self.normalize}"

    def _tiled_mean(
        self, score: Callable[[slice | Tensor], Tensor], matching: Matching, temperature: Tensor
    ) -> Tensor:
        def tile(rows: slice, index: Tensor) -> Tensor:
            # Entered here, not by the caller, because the backward pass runs this function too.
            with without_autocast(index.device), call_temperature(self, temperature):
                scores = score(rows if matching.complete else index)  # a slice copies nothing
                losses = self.anchor_loss(scores, Pairs(matching, index))
            self._check_shape("anchor_loss", losses, [len(index)], "one loss for each anchor")
            return losses

        index = matching.anchors_with_a_positive()
        size = self.tile_size or _TILE_SIZE
        if len(index) <= size:
            return tile(slice(None), index).sum() / max(len(index), 1)

        hooks = self if self._overrides_mathematics() else None
        losses = []
        for start in range(0, len(index), size):
            rows = slice(start, start + size)
            if torch.is_grad_enabled():
                losses.append(recomputed(partial(tile, rows), index[rows], hooks))
            else:
                losses.append(tile(rows, index[rows]))
        return torch.cat(losses).mean()

    def _scores(self, anchors: Features, candidates: Features) -> Tensor:
        scores = self.similarity(anchors, candidates)
        shape = [len(parts(anchors)[0]), len(parts(candidates)[0])]
        self._check_shape("similarity", scores, shape, "one score for each anchor and candidate")
        return scores

    def _check_shape(self, hook: str, result: object, shape: list[int], meaning: str) -> None:
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            raise UsageError(
                f"{type(self).__name__}.{hook} must return {meaning}, shape {shape}, but returned "
                f"{describe(result)}. Leave the mean over anchors to the base class."
            )

    def _own_temperature(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.log_scale is None:
            return torch.full((), self._fixed_temperature, dtype=dtype, device=device)
        log_scale = self.log_scale.reshape(())
        # `where`, so that a scale that starts exactly on the bound still gets its gradient.
        inside = log_scale <= math.log(MAX_SCALE)
        return log_scale.to(device, dtype).where(inside.to(device), math.log(MAX_SCALE)).neg().exp()

    def _overrides_mathematics(self) -> bool:
        return any(
            getattr(getattr(self, hook), "__func__", None) is not getattr(ContrastiveLoss, hook)
            for hook in ("similarity", "anchor_loss")
        )
