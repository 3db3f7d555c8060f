"""The base class: subclasses write the mathematics, `contrast` does the rest."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn

from gradcache._distributed.collectives import Communicator, SpansRanks, communicator_for
from gradcache._distributed.gather import is_process_group
from gradcache._errors import UsageError
from gradcache._precision import without_autocast
from gradcache.losses import _ranks as ranks
from gradcache.losses import _stripes as stripes
from gradcache.losses._accuracy import open_tally, with_accuracy
from gradcache.losses._batch import Batch, anchor_weights
from gradcache.losses._false_negatives import Margins, prepare_guide
from gradcache.losses._features import (
    Features,
    check_vectors,
    count_rows,
    dot_products,
    parts,
    prepare,
    score_dtype,
)
from gradcache.losses._fused import formulas
from gradcache.losses._masked import masked_mean
from gradcache.losses._pairs import Keys, Pairs, Term, match
from gradcache.losses._temperature import (
    MAX_SCALE,
    from_logit_bias,
    from_logit_scale,
    positive_number,
    running_batch,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class ContrastiveLoss(nn.Module, SpansRanks):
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
        temperature: What scores are divided by; the initial value if `learnable`. Each loss has
            a default of its own; here it is 0.07.
        learnable: Train `log_scale`, the logarithm of 1 / temperature. As in CLIP, the scale is
            clamped at 100.
        normalize: Scale embeddings to unit length, so that scores are cosines.
        tile_size: How many rows are scored at once. It changes memory and speed only.
        distributed: Under `torch.distributed`, the batch is the rows of all ranks, or of this
            process group. Inside a step, True means the ranks over which the model's wrapper
            averages. Each must call the loss, and gets the whole batch's. If False, the batch is
            this rank's rows and nothing is communicated.
        absolute_margin: Leave out the negatives that score above the anchor's best positive less
            this margin, since they are probably matches too.
        relative_margin: Likewise, with the margin as a share of that positive's absolute score.
        accuracy: Return `(loss, {"accuracy": share})`, for `step(..., has_aux=True)`. It is the
            share of anchors that score a positive above all their negatives.
    """

    log_scale: nn.Parameter | None
    _default_temperature = 0.07
    _stripe = 256  # anchors scored at once, unless `tile_size` is given
    # Private, because subclasses have attributes such as `margin` and `accuracy` of their own.
    _margins = Margins()
    _reports_accuracy = False
    _further_terms: tuple[Term, ...] = ()

    def __init__(
        self,
        temperature: float | None = None,
        *,
        learnable: bool = False,
        normalize: bool = True,
        tile_size: int | None = None,
        distributed: "bool | ProcessGroup" = True,
        absolute_margin: float | None = None,
        relative_margin: float | None = None,
        accuracy: bool = False,
    ) -> None:
        super().__init__()
        if tile_size is not None and (not isinstance(tile_size, int) or tile_size < 1):
            raise UsageError(
                f"`tile_size` is a number of anchors, but got {tile_size!r}. Pass a positive "
                "integer, or None for the default."
            )
        if not isinstance(distributed, bool) and not is_process_group(distributed):
            raise UsageError(
                "`distributed` must be True, False or a process group that this rank belongs to, "
                f"but got {distributed!r}. For a device mesh, pass `mesh.get_group()`."
            )
        self.distributed = distributed
        self.normalize = normalize
        self.tile_size = tile_size
        self._margins = Margins(absolute_margin, relative_margin)
        self._reports_accuracy = accuracy
        # Checkpoints depend on this name, meaning and shape. Sharding refuses 0-d parameters.
        self.register_parameter("log_scale", nn.Parameter(torch.zeros(1)) if learnable else None)
        self._set_temperature(self._default_temperature if temperature is None else temperature)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(default := vars(cls).get("temperature"), (int, float)):
            cls._default_temperature = default
            delattr(cls, "temperature")  # It would hide the property.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "temperature" and type(self).temperature is ContrastiveLoss.temperature:
            self._set_temperature(value)  # nn.Module would register a parameter, unchecked.
        else:
            super().__setattr__(name, value)

    @property
    def temperature(self) -> Tensor:
        """A 0-d tensor. Inside a hook it is the call's: 1 / `logit_scale` if that was given."""
        if (batch := running_batch(self)) is not None:
            return batch.temperature
        if self.log_scale is None:
            return self._own_temperature(torch.float64, torch.device("cpu"))
        return self._own_temperature(score_dtype([self.log_scale]), self.log_scale.device)

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._set_temperature(value)

    def _set_temperature(self, value: float) -> None:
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        group, call = self._communicator(), super().__call__
        if self._reports_accuracy:
            call = partial(with_accuracy, self, group, call)
        if group is None:
            return call(*args, **kwargs)
        return ranks.on_all(group, call, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Hook: say what is compared with what, by calling `contrast`. By default it is that."""
        return self.contrast(*args, **kwargs)

    def similarity(self, anchors: Any, candidates: Any) -> Tensor:
        """Hook: `[len(anchors), len(candidates)]` scores, each a function of its own two rows."""
        check_vectors(anchors, candidates)
        return dot_products(anchors, candidates)

    def anchor_loss(self, scores: Tensor, pairs: Pairs) -> Tensor:
        """Hook: `[rows]` losses from `[rows, candidates]` scores, not yet divided by temperature.

        By default, the cross-entropy of the softmax over valid candidates, averaged over positives.
        """
        # Masking first would give a learnable temperature a NaN gradient.
        logits = (scores / self.temperature).masked_fill_(~pairs.valid, -math.inf)
        return -masked_mean(logits.log_softmax(1), pairs.positive)

    @final
    @ranks.failing_together
    def contrast(
        self,
        anchors: Features,
        candidates: Features | None = None,
        *,
        negatives: Features | None = None,
        views: int = 1,
        labels: Keys | None = None,
        ids: Keys | None = None,
        negative_ids: Tensor | None = None,
        weights: Tensor | None = None,
        guide: Sequence[Tensor] | None = None,
        symmetric: bool = False,
        logit_scale: Tensor | float | None = None,
        logit_bias: Tensor | float | None = None,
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
            negative_ids: One integer for each of `negatives`, which hides it from the anchors that
                have that id.
            weights: One number for each sample, which multiplies its loss before the mean.
            guide: Another model's `[rows, width]` embeddings of each side that is given. Their
                cosines decide, in place of the scores, which negatives break the margins.
            symmetric: Average with the loss of the transposed scores (without `negatives`).
            logit_scale: Replaces 1 / temperature for this call.
            logit_bias: Replaces the bias of a loss that has one.
        """
        group = self._communicator()
        rows = count_rows(anchors, "anchors")
        device = parts(anchors)[0].device
        matching = match(
            rows,
            None if candidates is None else count_rows(candidates, "candidates"),
            extra=None if negatives is None else count_rows(negatives, "negatives"),
            views=views,
            labels=labels,
            ids=ids,
            extra_ids=negative_ids,
            further_terms=self._further_terms,
            device=device,
            may_be_empty=group is not None,
        )
        sides = anchors, candidates, negatives
        dtype = score_dtype(side for side in sides if side is not None)
        if weights is not None:
            weights = anchor_weights(weights, matching, symmetric).to(device, dtype)
        # Half-precision cosines are too coarse: at a scale of 100, bf16 logits are off by 0.2.
        with without_autocast(device.type):
            if logit_scale is None:
                temperature = self._own_temperature(dtype, device)
            else:
                temperature = from_logit_scale(logit_scale, dtype, device)
            if logit_bias is None:
                logit_bias = self._own_bias(logit_scale is not None)
            bias = None if logit_bias is None else from_logit_bias(logit_bias, dtype, device)
            anchors = prepare(anchors, dtype, self.normalize)
            candidates = None if candidates is None else prepare(candidates, dtype, self.normalize)
            negatives = None if negatives is None else prepare(negatives, dtype, self.normalize)

            batch = Batch(
                anchors,
                candidates,
                negatives,
                matching,
                symmetric,
                temperature,
                bias,
                self.tile_size,
                weights,
                None if guide is None else prepare_guide(guide, sides, dtype),
                self._margins,
            )
            return self._mean(batch) if group is None else ranks.mean(group, batch, self._mean)

    def extra_repr(self) -> str:
        if self.log_scale is not None:
            return f"learnable=True, normalize={self.normalize}"
        return f"temperature={self._fixed_temperature}, normalize={self.normalize}"

    def _communicator(self) -> Communicator | None:
        """The ranks that this loss spans."""
        if self.distributed is False:
            return None
        return communicator_for(None if self.distributed is True else self.distributed)

    def _mean(self, batch: Batch) -> Tensor:
        """The mean over anchors; of a batch that is spread over ranks, this rank's share of it."""
        # The compiler cannot trace the loops over tiles. Ask here and not in `contrast`: it may run
        # that function eagerly, and still compile this one.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._mean)(batch)
        formula = FORMULAS.get(getattr(self.anchor_loss, "__func__", None))
        tally = open_tally(self)
        if formula is None or not self._scores_as_built_in():
            return stripes.mean(self, batch, tally, foreign=True)
        for side in (batch.candidates, batch.negatives):
            check_vectors(batch.anchors, batch.anchors if side is None else side)
        loss = formula(batch) if batch.can_be_fused else None
        if loss is None:
            return stripes.mean(self, batch, tally, foreign=False)
        if tally is not None:
            stripes.count_hits(self, batch, tally)
        return loss

    def _scores_as_built_in(self) -> bool:
        return (
            getattr(self.similarity, "__func__", None) is _SIMILARITY
            and type(self).temperature is ContrastiveLoss.temperature
        )

    def _own_bias(self, has_logit_scale: bool) -> Tensor | float | None:
        return None

    def _own_temperature(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.log_scale is None:
            return torch.full((), self._fixed_temperature, dtype=dtype, device=device)
        log_scale = self.log_scale.reshape(())
        # `where`, so that a scale that starts exactly on the bound still gets its gradient.
        inside = log_scale <= math.log(MAX_SCALE)
        return log_scale.to(device, dtype).where(inside.to(device), math.log(MAX_SCALE)).neg().exp()


_SIMILARITY = ContrastiveLoss.similarity
# The fused equivalent of each built-in `anchor_loss`. An override is not here, so is never fused.
FORMULAS: dict[object, Callable[[Batch], Tensor | None]] = {
    ContrastiveLoss.anchor_loss: formulas.cross_entropy
}
