"""The base class: subclasses write the mathematics, `contrast` does the rest."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor, nn

from gradcache._distributed.collectives import Communicator, SpansRanks, communicator_for
from gradcache._distributed.gather import is_process_group
from gradcache._errors import UsageError
from gradcache._precision import without_autocast
from gradcache.losses import _arguments as arguments
from gradcache.losses import _chunks as chunks
from gradcache.losses import _fused as fused
from gradcache.losses import _ranks as ranks
from gradcache.losses._arguments import Features, Keys
from gradcache.losses._false_negatives import Margins, prepare_guide
from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Batch, Pairs, Term, masked_mean

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MAX_SCALE = 100  # CLIP's bound on a learned 1 / temperature.
_hits = chunks.PerLoss()  # Which anchors were right, over all of one call's uses of `contrast`.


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
    _chunk_rows = 256  # Anchors that are scored at once, unless `tile_size` is given.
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
        if (batch := chunks.running.get(self)) is not None:
            return batch.temperature
        if self.log_scale is None:
            return self._own_temperature(torch.float64, torch.device("cpu"))
        dtype = torch.promote_types(self.log_scale.dtype, torch.float32)
        return self._own_temperature(dtype, self.log_scale.device)

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._set_temperature(value)

    def _set_temperature(self, value: float) -> None:
        value = arguments.positive_number(value, "temperature")
        if self.log_scale is None:
            self._fixed_temperature = value  # not a buffer, which `.half()` would round
        elif value < 1 / MAX_SCALE:
            raise UsageError(
                f"A learnable temperature is clamped at {1 / MAX_SCALE}, so {value} would be "
                "ignored. Start higher, or use `learnable=False`."
            )
        else:
            nn.init.constant_(self.log_scale, -math.log(value))

    @ranks.failing_together
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._with_accuracy if self._reports_accuracy else super().__call__
        return call(*args, **kwargs)

    def _with_accuracy(self, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._with_accuracy)(*args, **kwargs)
        with _hits.set(self, []) as hits:
            value = super().__call__(*args, **kwargs)
        if not hits or not isinstance(value, Tensor):
            raise UsageError(
                f"`accuracy=True` needs {type(self).__name__}.forward to call `self.contrast`, "
                "which counts it, and to return one tensor. Do both, or leave the option out."
            )
        right, anchors = torch.cat(hits).sum(), sum(map(len, hits))
        if (group := self._communicator()) is not None:
            counts = group.gather_status("the accuracy", int(right), anchors)
            right, anchors = right.fill_(sum(n for n, _ in counts)), sum(n for _, n in counts)
        dtype = torch.promote_types(value.dtype, torch.float32)
        return value, {"accuracy": right.to(dtype) / max(anchors, 1)}

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Hook: say what is compared with what, by calling `contrast`. By default it is that."""
        return self.contrast(*args, **kwargs)

    def similarity(self, anchors: Any, candidates: Any) -> Tensor:
        """Hook: `[len(anchors), len(candidates)]` scores, each a function of its own two rows."""
        arguments.check_vectors(anchors, candidates)
        return anchors @ candidates.T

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
        given: dict[int, Any] = {ANCHORS: anchors, CANDIDATES: candidates, NEGATIVES: negatives}
        given = {n: side for n, side in given.items() if side is not None or n == ANCHORS}
        rows = {n: arguments.count_rows(side, ranks.SIDES[n]) for n, side in given.items()}
        embeddings = [arguments.parts(side)[0] for side in given.values()]
        # Half-precision cosines are too coarse: at a scale of 100, bf16 logits are off by 0.2.
        dtype = reduce(torch.promote_types, (x.dtype for x in embeddings), torch.float32)
        with without_autocast(embeddings[0].device.type):
            sides = {n: arguments.prepare(side, dtype, self.normalize) for n, side in given.items()}
            like = arguments.parts(sides[ANCHORS])[0]
            if logit_scale is None:
                temperature = self._own_temperature(dtype, like.device)
            else:
                temperature = arguments.scalar(logit_scale, "logit_scale", like).reciprocal()
            bias = self._own_bias(logit_scale is not None) if logit_bias is None else logit_bias
            guides = {} if guide is None else prepare_guide(guide, sides)
            terms = [(ANCHORS, CANDIDATES), (ANCHORS, NEGATIVES), *self._further_terms]
            order = ANCHORS, ANCHORS if candidates is None else CANDIDATES, NEGATIVES
            batch = Batch(
                sides=[sides.get(n) for n in order],
                counts=[[rows.get(n, 0)] for n in order],
                within=candidates is None,
                views=views,
                terms=[term for term in terms if negatives is not None or NEGATIVES not in term],
                symmetric=symmetric,
                temperature=temperature,
                bias=None if bias is None else arguments.scalar(bias, "logit_bias", like),
                margins=self._margins,
                guide=[guides.get(n) for n in order],
                tile_size=self.tile_size,
                group=(group := self._communicator()),
            )
            batch.match(labels, ids, negative_ids)
            if weights is not None:
                batch.weigh(weights)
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
        formula, scorer = FORMULAS.get(_function(self.anchor_loss)), self._scorer()
        hits = _hits.get(self)
        loss = fused.mean(self, batch, formula, scorer) if formula and scorer else None
        if loss is None:
            return chunks.mean(self, batch, hits)
        if hits is not None:
            chunks.count_hits(self, batch, hits)
        return loss

    def _scorer(self) -> fused.Scorer | None:
        """None if a subclass has changed how logits are made."""
        is_own = type(self).temperature is ContrastiveLoss.temperature
        return SCORERS.get(_function(self.similarity)) if is_own else None

    def _own_bias(self, has_logit_scale: bool) -> Tensor | float | None:
        return None

    def _own_temperature(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.log_scale is None:
            return torch.full((), self._fixed_temperature, dtype=dtype, device=device)
        log_scale = self.log_scale.reshape(())
        # `where`, so that a scale that starts exactly on the bound still gets its gradient.
        inside = log_scale <= math.log(MAX_SCALE)
        return log_scale.to(device, dtype).where(inside.to(device), math.log(MAX_SCALE)).neg().exp()


def _function(method: object) -> object:
    return getattr(method, "__func__", None)


# The fused equivalent of each built-in hook. An override is not here, so it is never fused.
FORMULAS: dict[object, fused.Formula] = {ContrastiveLoss.anchor_loss: "cross-entropy"}
SCORERS: dict[object, fused.Scorer] = {ContrastiveLoss.similarity: fused.dot_products}
