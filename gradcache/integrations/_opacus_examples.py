"""Computes each record's gradient with Opacus's hooks, so that records do not couple (rule 1).

The loss is called on each record's outputs alone. The forward gets a micro-batch, so it is tested
first, on blocks of records that do not overlap, until two agree. So where there are two blocks, one
record alone cannot bring about a refusal.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._calling import call_loss
from gradcache._errors import InexactError
from gradcache._graphs import Graph
from gradcache._inputs import rows
from gradcache._precision import distance, tolerance, without_autocast
from gradcache._process import shadowed
from gradcache.integrations._opacus_probe import Probe, tensors_in
from gradcache.integrations._opacus_records import Records
from gradcache.integrations._opacus_step import PrivateStep, UnsafeError

_BLOCKS = 3
_MOST_ROWS = 8  # In a block.
_ROW_REMEDY = (
    "Return one row for each example, such as logits and labels, and leave the mean to `loss_fn`. "
    "For negatives or other mixing, use gradcache.integrations.opacus.group_step."
)

_MIXED_OUTPUT = (
    "An output of the forward depends on several examples, so clipping each example does not give "
    f"the reported epsilon. {_ROW_REMEDY}"
)

_MIXED_GRADIENT = (
    "One example's gradient lands in several of Opacus's rows, so it would be clipped in several "
    "parts. Give every layer the examples on dimension 0, and all layers in the same order."
)


class NotSeparable(InexactError):
    """The work on several records cannot be taken apart into one share for each."""


class Forward(NamedTuple):
    """What a call of the model and the loss on some records gave."""

    roots: list[Tensor]  # The trainable outputs.
    seeds: list[Tensor]  # The gradient of the sum of the records' own losses, for each root.
    losses: Tensor
    coupling: str | None  # Why the loss of these records is not the sum of their own.


class Examples:
    """The records of one batch, each as a unit of its own."""

    def __init__(self, step: PrivateStep, records: Records, probe: Probe) -> None:
        self._step, self._records, self._probe = step, records, probe

    def add_all(self, size: int) -> Tensor:
        """Add every record's clipped gradient, and return the sum of their losses.

        Only records of one shape share a call, so padding in the forward cannot couple them.
        """
        with shadowed(self._step.model, hooks_enabled=False):  # Opacus must not see the loss.
            size, loss = self._safe_size(size), torch.zeros((), device=self._step.device)
            for alike in self._records.alike():
                for start in range(0, len(alike), size):
                    loss = loss + self._add(alike[start : start + size])
        return loss

    def _add(self, members: list[int]) -> Tensor | float:
        forward, gradients = None, None
        with self._step.surviving_errors(leaves_out=len(members) == 1):
            gradients = self._backward(forward := self._call(members))
        if forward is None or gradients is None:
            del forward  # Or its graph would stay alive.
            # One record's error must not take its neighbours out of the sum.
            return sum(self._add([member]) for member in members) if len(members) > 1 else 0.0
        is_finite = self._step.add(gradients)
        if forward.coupling:
            self._step.doubts.append(f"Each record got its own loss. {forward.coupling}")
        return forward.losses.to(is_finite.device)[is_finite].sum()

    def _call(self, members: list[int]) -> Forward:
        step, count = self._step, len(members)
        with shadowed(step.model, hooks_enabled=True):
            outputs = step.encoder.call_on_copy(self._records.take(members))
        given = _tree.map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), outputs)
        if count > 1 and all(len(x) != count for x in tensors_in(given) if x.dim()):
            raise NotSeparable(f"The forward's output depends on several examples. {_ROW_REMEDY}")
        pieces = [given] if count == 1 else rows.cut(given, count, [1] * count)
        losses, own = torch.stack(list(map(self._loss, pieces))), set(_trainable(given))
        others = [leaf for leaf in Graph([losses], since=0).leaves if leaf not in own]
        if not step.private.isdisjoint(others):
            raise UnsafeError(
                "The loss uses the model's parameters, and Opacus cannot tell which example that "
                "gradient belongs to. Call every layer in `forward=`, and leave a penalty on the "
                "weights to the optimizer's `weight_decay`."
            )
        step.note_leaves(others)
        seeds, losses = _gradients(losses.sum(), given), losses.detach()
        coupling = self._coupling(given, losses, seeds) if count > 1 else None
        return Forward(_trainable(outputs), seeds, losses, coupling)

    def _loss(self, outputs: Any) -> Tensor:
        """The loss gets copies, because it may write to its arguments."""
        return call_loss(self._step.loss_fn, _tree.map_tensors(torch.clone, outputs)).reshape(())

    def _coupling(self, given: Any, losses: Tensor, seeds: list[Tensor]) -> str | None:
        """Why the loss of all these records is not the sum of their own. None if it seems to be."""
        reduction = self._step.optimizer.loss_reduction
        loss = self._loss(given) * (len(losses) if reduction == "mean" else 1)
        errors = [distance(loss.detach(), losses.sum(), floor=float(losses.abs().sum()))]
        errors += map(distance, _gradients(loss, given), seeds)
        allowed = tolerance([x.dtype for x in (loss, *seeds)], loss.device)
        if not (losses.isfinite().all() and loss.isfinite() and any(x > allowed for x in errors)):
            return None
        return (
            f"The loss is not a plain {reduction} over examples, as the loss_reduction given to "
            "make_private says. If one record changes other records' terms (negatives, class "
            "weights, a mean over all tokens), clipping each example's share of it does not give "
            "the reported epsilon. Use gradcache.integrations.opacus.group_step for such a loss."
        )

    def _backward(self, forward: Forward) -> list[Tensor]:
        """Each parameter's gradient, with a row for each record."""
        step, model = self._step, self._step.model

        def rearrange(**arguments: Any) -> Any:
            # Opacus undoes a mean by multiplying, whose rounding would depend on the neighbours.
            return type(model).rearrange_grad_samples(
                model, **arguments | {"loss_reduction": "sum"}
            )

        step.note_leaves(Graph(forward.roots, since=0).leaves)
        hooks = shadowed(model, hooks_enabled=True, rearrange_grad_samples=rearrange)
        with hooks, without_autocast(step.encoder.device_type):
            torch.autograd.backward(forward.roots, forward.seeds)
        return [_rows(parameter, len(forward.losses)) for parameter in step.parameters]

    # The test for mixed records.

    def _safe_size(self, size: int) -> int:
        """`size` if the tests pass, and 1, which needs no test, if they leave a doubt."""
        blocks = list(islice(self._blocks(size), _BLOCKS))
        faults, passes = list[str](), 0
        for block, is_alike in blocks:
            with self._step.surviving_errors():
                fault = self._fault(block, is_alike, size)
                passes += fault == ""
                faults += [fault] if fault else []
            self._step.forget_pass()
            if max(passes, len(faults)) == 2:
                break
        if len(faults) == 2 or (faults and len(blocks) == 1):
            raise UnsafeError(faults[0])
        self._step.doubts += [f"Each record was computed alone, because: {x}" for x in faults]
        return size if passes and not faults else 1

    def _blocks(self, size: int) -> Iterator[tuple[list[int], bool]]:
        """Sets of records, and whether they have one shape, as those of a micro-batch do."""
        rest = []
        for alike in sorted(self._records.alike(), key=len, reverse=True):
            rows = max(2, min(size, _MOST_ROWS, len(alike) // _BLOCKS))
            while len(alike) >= rows:
                yield alike[:rows], True
                alike = alike[rows:]
            rest += alike
        yield from ((rest[start : start + 2], False) for start in range(0, len(rest) - 1, 2))

    def _fault(self, block: list[int], is_alike: bool, size: int) -> str | None:
        """The fault, "" for none, or None if the test could not be made."""
        if is_mixed := self._probe.mixes_outputs(block) if is_alike else None:
            return _MIXED_OUTPUT
        try:
            with self._probe.rewinding():
                if is_alike and size > 1:
                    forward = self._call(block)
                    seeds = [_first_row(seed, len(block)) for seed in forward.seeds]
                    if _rows_with_a_gradient(self._backward(forward._replace(seeds=seeds))) > 1:
                        return _MIXED_GRADIENT
                else:  # Opacus need not keep records apart that will never share a call.
                    self._backward(self._call(block[:1]))
                    forward = self._call(block)
        except NotSeparable as error:
            return str(error)
        return forward.coupling or (None if is_mixed is None else "")


def _trainable(outputs: Any) -> list[Tensor]:
    return [x for x in tensors_in(outputs) if x.requires_grad]


def _gradients(loss: Tensor, outputs: Any) -> list[Tensor]:
    with without_autocast(loss.device.type):
        return list(torch.autograd.grad(loss, _trainable(outputs), materialize_grads=True))


def _first_row(seed: Tensor, count: int) -> Tensor:
    is_per_record = seed.shape[:1] == (count,)
    return torch.cat([seed[:1], torch.zeros_like(seed[1:])]) if is_per_record else seed


def _rows(parameter: Any, count: int) -> Tensor:
    rows = getattr(parameter, "grad_sample", None)
    if rows is None and parameter.grad is None:  # These records took a branch without it.
        return parameter.new_zeros(count, *parameter.shape)
    if not isinstance(rows, Tensor):
        raise NotSeparable(
            f"Opacus made no gradient for each example of a parameter of shape "
            f"{tuple(parameter.shape)}. Use it only by calling its layer in training mode, and use "
            "the result of every such call."
        )
    if len(rows) != count:
        raise NotSeparable(
            f"Opacus made {len(rows)} gradients for {count} examples, so an example would be "
            "clipped in several parts. Give every layer one row for each example, position "
            "embeddings too. Do not stack views along dimension 0: call the model once for each."
        )
    return rows


def _rows_with_a_gradient(gradients: list[Tensor]) -> int:
    """A row that is not finite does not count, because zero times its record's NaN is NaN."""
    norms = torch.stack([g.reshape(len(g), -1).norm(dim=1).cpu().double() for g in gradients])
    return int(((norms > 0).any(0) & norms.isfinite().all(0)).sum())
