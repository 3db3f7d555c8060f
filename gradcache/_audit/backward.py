"""Tests that the gradient of a few samples in one call is the sum of their gradients in two."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcache._audit import forms, messages
from gradcache._audit.forms import distance
from gradcache._audit.messages import Mismatch
from gradcache._audit.probe import Probe, Result
from gradcache._audit.samples import Sample
from gradcache._joining.form import Form

# Powers of two, so that a linear backward pass scales without rounding. float16 would underflow.
_SMALL, _SMALL_IN_FLOAT16 = 2**-30, 2**-8
_MOST_ORDERS = 4
_FEW_ACTIVATIONS = 2**16  # A graph of this many values fits anywhere.

Grads = dict[int, Tensor]  # By the position of an output.


class BackwardTest:
    """Backpropagates one random gradient through the whole, and its shares through the pieces."""

    def __init__(
        self,
        probe: Probe,
        sample: Sample,
        whole: Result,
        pieces: Sequence[Result],
        names: list[str],
    ) -> None:
        self._probe, self._sample, self._pieces, self._names = probe, sample, pieces, names
        self._whole, generator = whole, torch.Generator().manual_seed(0)
        self._grads = {
            place: torch.randn(x.shape, generator=generator, device="cpu").to(x)
            for place in sorted(pieces[0].trainable | pieces[1].trainable)
            for x in [whole.items[place]]
        }
        self._small = _SMALL_IN_FLOAT16 if torch.float16 in whole.mode.dtypes else _SMALL
        self._first_share: Grads = {}
        self.is_repeatable = False

    def run(self, found: dict[int, list[Form]], limit: float) -> dict[int, list[Form]]:
        """The forms that are left, since gradients tell orders apart that equal values cannot."""
        if not (self._probe.can_differentiate and self._grads):
            return found
        found = self._without_hidden_reductions(found, limit)
        least = 1.0
        for choice in range(min(_MOST_ORDERS, max(len(found[place]) for place in self._grads))):
            chosen = {p: found[p][min(choice, len(found[p]) - 1)] for p in self._grads}
            is_open = any(len(found[place]) > 1 for place in self._grads)
            least = min(least, apart := self._compare(chosen, limit, is_open))
            if apart <= limit:
                return found | {p: found[p][found[p].index(form) :] for p, form in chosen.items()}
        raise Mismatch(messages.BACKWARD, distance=least)

    def _without_hidden_reductions(
        self, found: dict[int, list[Form]], limit: float
    ) -> dict[int, list[Form]]:
        """Behind a layer of zeros, a mean over the samples has one value but not one gradient."""
        shared = {p: grad for p, grad in self._grads.items() if found[p][0].kind == "shared"}
        for place in shared if shared and self._differs_by_piece(shared) > limit / 4 else ():
            if len(shared) == 1 or self._differs_by_piece({place: shared[place]}) > limit / 4:
                found = found | {place: found[place][1:]}  # It can still be a sum.
                if not found[place]:
                    raise Mismatch(messages.REDUCTION, name=self._names[place])
        for place, grad in shared.items():
            # Zero in value and gradient, it is more likely a sum of no terms than a constant.
            is_open = len(found[place]) > 1
            if is_open and not self._gradient(self._sample.pieces[0], {place: grad}).any():
                found = found | {place: found[place][::-1]}
        return found

    def _differs_by_piece(self, grads: Grads) -> float:
        return distance(*(self._gradient(piece, grads) for piece in self._sample.pieces))

    def _compare(self, chosen: dict[int, Form], limit: float, is_open: bool) -> float:
        whole, left, right = self._shares(chosen)
        self._first_share, sample = left, self._sample
        again = self._probe.call(sample.pieces[0], left)
        assert again.gradient is not None
        outputs = [
            (again.items[p], self._pieces[0].items[p], self._pieces[1].items[p]) for p in left
        ]
        self.is_repeatable = all(distance(now, before) == 0 for now, before, _ in outputs)
        # A loss that the backward pass attaches would drown in a gradient of ordinary size.
        small = self._gradient(sample.pieces[0], self._scaled(left))
        is_linear = distance(small / self._small, again.gradient) <= limit / 4
        is_hidden = any(chosen[p].kind == "rows" and not again.items[p].any() for p in left)
        is_large = sum(shape.numel() for shape in self._whole.mode.shapes) > _FEW_ACTIVATIONS
        if sample.is_oversized and is_large and is_linear and not (is_open or is_hidden):
            return 0.0  # Nothing calls for a graph that is larger than a micro-batch's.
        summed = again.gradient + self._gradient(sample.pieces[1], right)
        apart = distance(summed, self._gradient(sample.whole, whole))
        if is_linear:
            return apart
        summed = small + self._gradient(sample.pieces[1], self._scaled(right))
        return max(apart, distance(summed, self._gradient(sample.whole, self._scaled(whole))))

    def _shares(self, chosen: dict[int, Form]) -> tuple[Grads, Grads, Grads]:
        """The gradient for the whole's outputs, and each piece's share as a step would give it."""
        whole, left, right = {}, {}, {}
        for place, form in chosen.items():
            layout, grad = forms.layout_of(form, self._sample.size), self._grads[place]
            shares = layout.split(grad, [piece.items[place].shape for piece in self._pieces])
            whole[place], left[place] = grad, shares[0]
            if form.kind != "shared":
                right[place] = shares[1]
            if form.is_stand_in:  # The loss must ignore this padding, so it has no gradient.
                width = grad.shape[0 if form.dim else 1]
                whole[place] = replace(layout, width=width).join(shares)
        return whole, left, right

    def _gradient(self, batch: object, grads: Grads) -> Tensor:
        gradient = self._probe.call(batch, grads).gradient
        assert gradient is not None
        return gradient

    def refuse_python_state(self, tolerance: float) -> None:
        """The replay check sees outputs only, and a layer of zeros can hide a change from it."""
        if not self._first_share:
            return
        try:
            first, replay = self._probe.with_replay(self._sample.pieces[0], self._first_share)
        except RuntimeError:  # With real draws, its outputs may have other shapes.
            return
        assert first.gradient is not None and replay.gradient is not None
        is_unseen = self._probe.had_zero_weights or all(
            distance(replay.items[place], first.items[place]) <= tolerance for place in self._grads
        )
        if is_unseen and (apart := distance(replay.gradient, first.gradient)) > 2 * tolerance:
            raise Mismatch(messages.STATE, is_proven=True, distance=apart)

    def _scaled(self, grads: Grads) -> Grads:
        return {place: grad * self._small for place, grad in grads.items()}
