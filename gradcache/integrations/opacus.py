"""Differentially private steps in a micro-batch's memory, with Opacus's optimizer and accountant.

Both functions take one batch of Opacus's Poisson loader and make one whole step: they clear the
gradients, add noise once, account once and step the optimizer. A record or a group that fails, or
whose gradient is not finite, is left out with a warning. docs/privacy.md has the argument.

The reported epsilon rests on three things that no code here can see:

- The batch is exactly one batch of the loader from `make_private`, without `rand_on_empty`.
- `collate_fn` treats each record alone. Padding is masked, or `forward=` gives it a fixed length.
- Losses, warnings and errors are not published, and a step that raised is not taken again.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradcache._arguments import Arguments
from gradcache._checks import allowing_opacus, refuse_unsupported
from gradcache._encoder import Encoder
from gradcache._errors import UsageError
from gradcache._inventory import Inventory
from gradcache._options import Forward, Options
from gradcache._process import shadowed
from gradcache._state.snapshot import State
from gradcache.integrations._extras import needs_extra
from gradcache.integrations._privacy import requirements
from gradcache.integrations._privacy.clipped_sum import ClippedSum
from gradcache.integrations._privacy.coupling import CouplingTest
from gradcache.integrations._privacy.examples import Examples
from gradcache.integrations._privacy.groups import Groups, assign
from gradcache.integrations._privacy.guard import guarding
from gradcache.integrations._privacy.history import history_of
from gradcache.integrations._privacy.leaves import Outsiders
from gradcache.integrations._privacy.losses import RecordLosses
from gradcache.integrations._privacy.padding import refuse_read_padding
from gradcache.integrations._privacy.probe import Probe
from gradcache.integrations._privacy.records import Records
from gradcache.integrations._privacy.report import Report

with needs_extra("opacus"):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

__all__ = ["group_step", "per_example_step"]


def per_example_step(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[..., Tensor],
    optimizer: Any,
    *,
    micro_batch: int,
    forward: Forward | None = None,
) -> Tensor:
    """Opacus's own step on `batch`, holding the per-sample gradients of one micro-batch.

    Args:
        model: From `PrivacyEngine.make_private`.
        batch: One whole batch of its loader, which may be empty. No record's part of it may depend
            on the others, so mask the padding or pad to a fixed length in `forward`.
        loss_fn: A mean or a sum over examples, as `loss_reduction` said. It is called on each
            example alone. A coupled loss is refused.
        optimizer: From `make_private` too.
        micro_batch: The most examples on the device at a time.
        forward: As in `gradcache.step`.

    Returns:
        The batch's loss, without the records that were left out. It is not private.
    """
    parts = _Parts(model, batch, loss_fn, optimizer, micro_batch, Options(forward), "record")
    records, total, report = parts.records, parts.total, parts.report
    requirements.refuse_batch_statistics(parts.inventory.modules)
    losses = RecordLosses(loss_fn, optimizer.loss_reduction, total.parameters, parts.outsiders)
    examples = Examples(parts.encoder, records, losses, total, parts.outsiders)
    with guarding("record", parts.inventory, parts.history, total, parts.outsiders):
        refuse_read_padding(records, parts.probe, parts.history, loss_fn)
        size = CouplingTest(records, examples, parts.probe, total).safe_size(micro_batch, report)
        loss = examples.add_all(size, report)
    total.release()
    report.deliver()
    return loss / max(records.count, 1) if optimizer.loss_reduction == "mean" else loss


def group_step(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[..., Tensor],
    optimizer: Any,
    *,
    groups: int,
    micro_batch: int,
    assignment: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """A private step for a loss that couples examples, by clipping each group's whole gradient.

    Each record goes to one of `groups` groups and is contrasted within it. With C the optimizer's
    `max_grad_norm`, a record moves the sum of the clipped gradients by at most 2 C. The noise has
    deviation `noise_multiplier` * 2 C, and the result is divided by `groups`.

    Args:
        batch: One whole batch of the private loader. No record's part of it may depend on the
            others, so mask the padding or pad to a fixed length in `forward`.
        groups: Their number, which must not depend on the batch.
        assignment: Each record's group. By default it is drawn uniformly. It must not depend on
            the other records, as a position in the batch does.
        options: For `gradcache.step`, such as `forward`. The rest is as in `per_example_step`.

    Returns:
        The mean loss of the groups that have records and were not left out. It is not private.
    """
    chosen = Options.of(options)
    if chosen.scaler is not None:
        raise UsageError(
            "A scaler would scale the gradients that are clipped. Leave `scaler` out, and use "
            "bfloat16 autocast."
        )
    if chosen.has_aux:
        raise UsageError(
            "`group_step` calls the loss once for each group, and returns no `aux`, which would "
            "not be private. Drop `has_aux`, and return the loss alone."
        )
    requirements.require_count("groups", groups)
    parts = _Parts(model, batch, loss_fn, optimizer, micro_batch, chosen, "group")
    records, total, report = parts.records, parts.total, parts.report
    units = Groups(model, records, loss_fn, chosen, total, parts.outsiders)
    members = assign(records.count, groups, assignment, optimizer.generator)
    with allowing_opacus(), shadowed(model, hooks_enabled=False):
        refuse_unsupported(parts.encoder.inventory)
        with guarding("group", parts.inventory, parts.history, total, parts.outsiders):
            refuse_read_padding(records, parts.probe, parts.history, loss_fn)
            loss = units.add_all(members, micro_batch, report)
    bound = 2 * optimizer.max_grad_norm
    total.release(max_grad_norm=bound, expected_batch_size=groups, loss_reduction="mean")
    report.deliver()
    return loss


class _Parts:
    """The objects that both steps need. Building them refuses what is not known to be safe."""

    def __init__(
        self,
        model: Any,
        batch: Any,
        loss_fn: Callable[..., Tensor],
        optimizer: Any,
        micro_batch: int,
        options: Options,
        unit: str,
    ) -> None:
        if not isinstance(model, GradSampleModule) or type(optimizer) is not DPOptimizer:
            raise UsageError(
                f"Got a {type(model).__name__} and a {type(optimizer).__name__}. Pass the model "
                "and the optimizer that PrivacyEngine.make_private returns in one process, with "
                "its default clipping and grad_sample_mode."
            )
        requirements.require_count("micro_batch", micro_batch)
        (stream,) = Arguments(model, [], loss_fn, options).streams()
        self.inventory = Inventory(model, stream.forward, loss_fn)
        requirements.require_known_setup(model, optimizer, self.inventory)
        self.history = history_of(optimizer)
        self.report = Report(unit, self.history)
        self.records = Records(batch, self.history)
        self.total, self.outsiders = ClippedSum(model, optimizer), Outsiders(optimizer.params)
        device = self.total.device if stream.device is None else stream.device
        self.encoder = Encoder(model, stream.forward, device)
        self.probe = Probe(self.encoder, State([self.inventory], [self.total.device]))
