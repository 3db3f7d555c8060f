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

import torch
from torch import Tensor, nn

from gradcache._assembly import Assembly, take_step
from gradcache._backward import Backward
from gradcache._checks import allowing_opacus, refuse_unsupported
from gradcache._errors import UsageError
from gradcache._inputs.splitting import MicroBatches
from gradcache._options import Forward, Options
from gradcache._process import shadowed
from gradcache._random import RandomState
from gradcache._reachable import uses_batch_statistics
from gradcache.integrations import needs_extra
from gradcache.integrations._opacus_examples import Examples
from gradcache.integrations._opacus_probe import Probe
from gradcache.integrations._opacus_records import Records
from gradcache.integrations._opacus_step import PrivateStep, UnsafeError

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

    >>> from opacus import PrivacyEngine
    >>> from torch.utils.data import DataLoader, TensorDataset
    >>> net, records = nn.Linear(4, 2), TensorDataset(torch.randn(64, 4))
    >>> model, optimizer, loader = PrivacyEngine().make_private(
    ...     module=net,
    ...     optimizer=torch.optim.SGD(net.parameters(), 0.1),
    ...     data_loader=DataLoader(records, batch_size=32),
    ...     noise_multiplier=1.0,
    ...     max_grad_norm=1.0,
    ... )
    >>> for batch in loader:
    ...     loss = per_example_step(model, batch, torch.mean, optimizer, micro_batch=8)
    """
    _check_arguments(model, optimizer, micro_batch=micro_batch)
    step = PrivateStep("record", model, loss_fn, optimizer, Options(forward))
    records = Records(batch, step.history)
    for module in filter(uses_batch_statistics, step.reachable.modules):
        raise UnsafeError(
            f"A {type(module).__name__} takes statistics of several examples, so clipping each "
            "example does not give the reported epsilon. Use GroupNorm or LayerNorm, or "
            "gradcache.integrations.opacus.group_step with track_running_stats=False."
        )
    with step.guarded():
        (probe := Probe(step, records)).refuse_read_padding()
        loss = Examples(step, records, probe).add_all(micro_batch)
    step.release()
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
        model, optimizer: From one call of `PrivacyEngine.make_private`.
        batch: One whole batch of the private loader. No record's part of it may depend on the
            others, so mask the padding or pad to a fixed length in `forward`.
        loss_fn: The loss of one group's joined outputs, as in `gradcache.step`.
        groups: Their number, which must not depend on the batch.
        micro_batch: The most records on the device at a time.
        assignment: Each record's group. By default it is drawn uniformly. It must not depend on
            the other records, as a position in the batch does.
        options: For `gradcache.step`, such as `forward`. Not `scaler` or `has_aux`.

    Returns:
        The mean loss of the groups that have records and were not left out. It is not private.

    >>> from opacus import PrivacyEngine
    >>> from torch.utils.data import DataLoader, TensorDataset
    >>> net, records = nn.Linear(4, 2), TensorDataset(torch.randn(64, 4))
    >>> model, optimizer, loader = PrivacyEngine().make_private(
    ...     module=net,
    ...     optimizer=torch.optim.SGD(net.parameters(), 0.1),
    ...     data_loader=DataLoader(records, batch_size=32),
    ...     noise_multiplier=1.0,
    ...     max_grad_norm=1.0,
    ... )
    >>> for batch in loader:
    ...     loss = group_step(model, batch, torch.var, optimizer, groups=2, micro_batch=8)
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
    _check_arguments(model, optimizer, groups=groups, micro_batch=micro_batch)
    step = PrivateStep("group", model, loss_fn, optimizer, chosen)
    records = Records(batch, step.history)
    members = _assign(records.count, groups, assignment, optimizer.generator)
    with allowing_opacus(), shadowed(model, hooks_enabled=False):
        refuse_unsupported(step.encoder.reachable)
        with step.guarded():
            Probe(step, records).refuse_read_padding()
            found = [_add_group(step, records, rows, micro_batch) for rows in members if rows]
    bound = 2 * optimizer.max_grad_norm
    step.release(max_grad_norm=bound, expected_batch_size=groups, loss_reduction="mean")
    losses = [loss for loss in found if loss is not None]
    return torch.stack(losses).mean() if losses else torch.zeros(())


def _check_arguments(model: Any, optimizer: Any, **counts: Any) -> None:
    if not isinstance(model, GradSampleModule) or type(optimizer) is not DPOptimizer:
        raise UsageError(
            f"Got a {type(model).__name__} and a {type(optimizer).__name__}. Pass the model and "
            "the optimizer that PrivacyEngine.make_private returns in one process, with its "
            "default clipping and grad_sample_mode."
        )
    for name, value in counts.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
            raise UsageError(f"`{name}` must be a whole number of at least 1, but is {value!r}.")


def _assign(count: int, groups: int, assignment: Tensor | None, generator: Any) -> list[list[int]]:
    """The records of each group."""
    if assignment is None:
        device = "cpu" if generator is None else generator.device
        assignment = torch.randint(groups, (count,), generator=generator, device=device)
    assignment = torch.as_tensor(assignment)
    numbers = assignment.tolist()
    if assignment.shape != (count,) or any(n not in range(groups) for n in numbers):
        raise UsageError(f"`assignment` must hold {count} whole numbers from 0 to {groups - 1}.")
    members: list[list[int]] = [[] for _ in range(groups)]
    for row, number in enumerate(numbers):
        members[int(number)].append(row)
    return members


def _add_group(step: PrivateStep, records: Records, rows: list[int], size: int) -> Tensor | None:
    """Add one group's clipped gradient, and return its loss, unless it is left out."""
    loss = None
    with step.surviving_errors(leaves_out=True):
        pieces = (records.take(rows[start : start + size]) for start in range(0, len(rows), size))
        loss = _Group(step, MicroBatches(pieces, is_in_order=True)).run()
    if loss is None:
        return None
    gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in step.parameters)
    # To Opacus, the group is one sample.
    return loss if step.add([gradient.to_dense()[None] for gradient in gradients]) else None


class _Group(Assembly):
    """One group's step. It has an audit of its own, whose result would carry data (rule 1)."""

    def __init__(self, step: PrivateStep, batches: MicroBatches) -> None:
        super().__init__(step.arguments.with_streams([batches]), remembers_audit=False)
        self._step = step
        self._drawn: RandomState | None = None  # Where the first pass left the generators.

    def run(self) -> Tensor:
        try:
            return take_step(self)
        except Exception:
            if self._drawn:  # After the rollback, the noise would reuse this group's draws.
                self.state.random.claim_all()
                self.state.random.restore(self._drawn)
            raise

    def backward(self, *args: Any, **kwargs: Any) -> Backward:
        self._drawn = self.state.random.capture()
        self._step.note_leaves(self.graph_info.trainables)
        return super().backward(*args, **kwargs)

    def close(self) -> None:
        self._drawn = self._drawn or self.state.random.capture()
        super().close()
