"""`verify`: run `step` and plain autograd side by side, and explain any difference.

The reference is one call of the model on the whole batch, and shares no code with the step's cache.
"""

import copy
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gradcache import _tree
from gradcache._arguments import Arguments
from gradcache._assembly import Assembly
from gradcache._audit.draws import FixedDraws
from gradcache._audit.messages import RefusedByAudit
from gradcache._calling import call_loss_with_aux
from gradcache._errors import GradCacheError, InexactError, NonFiniteError, UsageError
from gradcache._guard import guarded
from gradcache._inputs import packing, rows
from gradcache._inputs.collating import Collation, iterate
from gradcache._inputs.refills import without_refills
from gradcache._inputs.splitting import AutoSplit, MicroBatches, split
from gradcache._inputs.storages import unshared
from gradcache._model.batch_statistics import uses_batch_statistics
from gradcache._model.graphs import Graph
from gradcache._options import Models, Options
from gradcache._precision import LIMITS, autocast_dtype, distance, tolerance, without_autocast
from gradcache._ranks.communicator import alone
from gradcache._state.buffers import TensorCopies
from gradcache._state.snapshot import in_modes
from gradcache._stepping import take_step
from gradcache._torch.autograd import clock, run_backward
from gradcache._torch.modules import BatchNorm, buffers_of, parameter_table
from gradcache._transaction import open_transaction

MICRO = '{option}="micro" treats each micro-batch on its own. Use "exact".'
BACKWARD = (
    "the backward pass is not a sum over micro-batches. Look for a hook or a custom autograd "
    "function that clips, normalises or adds noise to an activation's gradient, or reads a counter."
)
FORWARD = (
    "the joined outputs are not the full batch's output. Look for a result that depends on the "
    "number of rows or on padding that split(tokens=...) trims, a loss that reads the model's "
    "attributes, Python state that each forward changes, or micro-batches that do not make up "
    "`whole` in its order."
)
STATE = (
    "the forward moves its state once for each micro-batch. Leave the audit on, with check=True."
)
QUIET = "Random layers were switched off, and other draws fixed, for this comparison."
NOT_JOINED = "The micro-batches cannot be joined. Pass the full batch as `whole=`."
RANDOM = "The model makes random draws that cannot be held still, even in eval mode."


@dataclass(repr=False)
class Report:
    """The result of `verify`. `ok` is the verdict, and printing it gives the details."""

    reference: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    allowed: float = 0.0
    cause: str | None = None
    notes: list[str] = field(default_factory=list)
    as_given: dict[str, float] = field(default_factory=dict)  # If `errors` are float64's.

    @property
    def ok(self) -> bool:
        return self.cause is None and not self.faults

    @property
    def conclusive(self) -> bool:
        """Whether one call on the full batch was compared."""
        return bool(self.errors)

    @property
    def faults(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.allowed]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.faults:
            verdict = (
                f"NOT OK: {len(self.faults)} of {len(self.errors)} values differ from plain "
                f"autograd on {self.reference} by more than {self.allowed:.0e}."
            )
        elif self.ok and self.conclusive:
            verdict = f"OK: step equals plain autograd on {self.reference}, up to rounding."
        else:
            verdict = "INCONCLUSIVE: step runs, but was not compared." if self.ok else "NOT OK."
        paragraphs = [verdict, *[f"Likely cause: {self.cause}"] * bool(self.cause), *self.notes]
        lines = [textwrap.fill(line, 100) for text in paragraphs for line in text.splitlines()]
        return "\n".join([*lines, *self._table()])

    def _table(self) -> list[str]:
        if not (self.errors if self.ok else self.faults):  # Equal values explain no fault.
            return []
        width, faults = max(map(len, [*self.errors, "relative error"])), set(self.faults)
        columns = {"as given": self.as_given or self.errors}
        if self.as_given:
            columns["in float64"] = self.errors
        lines = ["", f"{'relative error':<{width}}" + "".join(f"{title:>12}" for title in columns)]
        for name in self.errors:
            cells = "".join(f"{column.get(name, math.nan):>12.1e}" for column in columns.values())
            lines.append(f"{name:<{width}}{cells}{'  differs' if name in faults else ''}")
        return lines


def verify(
    model: Models,
    batches: Iterable[Any],
    loss_fn: Callable[..., Any],
    *,
    whole: Any = None,
    **options: Any,
) -> Report:
    """Compare `step` with plain autograd, on a batch small enough for plain autograd.

    Takes `step`'s arguments. Weights, gradients, buffers and random state are left as they were.
    Both sides run again in float64 where the model allows it, which tells rounding from a fault.
    It involves no other rank.

    Args:
        whole: The full batch, or with towers one for each. By default it is the collated samples
            where a collator is known, and otherwise the joined micro-batches.

    Returns:
        A report. `.ok` says that no fault was found, and `.conclusive` that the full batch was
        compared. Printing it lists every parameter and buffer.

    >>> from gradcache import split
    >>> batches = split(torch.randn(8, 4), 2)
    >>> verify(torch.nn.Linear(4, 3), batches, lambda z: (z @ z.T).logsumexp(1).mean()).ok
    True
    """
    return guarded(_verify, Arguments(model, batches, loss_fn, Options.of(options)), whole)


def _verify(arguments: Arguments, whole: Any) -> Report:
    with alone(), arguments.explaining_slips(), torch.enable_grad():
        runs = _Runs(arguments, whole)
        try:
            refusal = runs.refusal()
            report = runs.report()
        except (InexactError, NonFiniteError) as error:
            return Report(cause=f"`step` refuses this model. {error}")
        if report.conclusive and report.allowed > LIMITS[torch.float64].outputs:
            try:
                with runs.in_float64():
                    report = replace(runs.report(), as_given=report.errors)
            except (RuntimeError, TypeError, GradCacheError) as error:
                report.notes.append(
                    f"It does not run in float64 ({str(error).splitlines()[0]:.80}), so a fault "
                    f"smaller than {report.allowed:.0e} would pass for rounding, and rounding may "
                    "pass for a fault. If this device has no float64, verify a copy on the CPU."
                )
    if refusal and arguments.options.check:
        report.cause = f"`step` refuses this model. {refusal}"
    elif refusal and report.faults:
        report.cause = refusal
    return report


class _Stream:
    """One tower's micro-batches and its whole batch, which can be made again for each run."""

    def __init__(self, source: Any, whole: Any) -> None:
        if isinstance(
            source, AutoSplit
        ):  # The batch fits, so "auto" would leave nothing to verify.
            source = split(source.batch, 2, collate=source.collate)
        if not isinstance(source, MicroBatches):
            batches, collation = iterate(source, keeps_all=True)
            source = MicroBatches(list(unshared(without_refills(batches))), collation)
        self._batches, self._whole, self._samples = source, whole, list[Any]()
        self.reference, collation = "the full batch", source.collation
        if whole is None and collation:
            self._samples = collation.samples_of(list(range(len(source))))
        self.items = [x for x in _tree.flatten([*source]).items if isinstance(x, Tensor)]
        self.is_joined = False
        if self._samples and all(self._samples):
            self.reference = "the full batch of collated samples"
        elif whole is None:
            self._samples, self.is_joined = [], not any(map(packing.origin_of, self.items))
            self._whole = rows.join(source) if self.is_joined else packing.whole_batch(source)
            if self.is_joined and not source.is_in_order:
                self.reference = "the full batch of joined micro-batches"

    def batches(self, convert: Callable[[Tensor], Tensor]) -> MicroBatches:
        batches, given = copy.copy(self._batches), self._batches.collation
        batches[:] = [_tree.map_tensors(convert, batch) for batch in batches]
        if given:
            batches.collation = Collation(
                lambda x: _tree.map_tensors(convert, given.collate_copies(x))
            )
            batches.collation.samples = self._samples or given.samples
        if batches.collation and self._samples:  # A collator's draws may be held still now.
            batches[:] = map(batches.collation.collate, self._samples)
        return batches

    def whole(self, convert: Callable[[Tensor], Tensor]) -> Any:
        whole, collation = self._whole, self._batches.collation
        if collation and self._samples:
            whole = collation.collate_copies([x for samples in self._samples for x in samples])
        if self.is_joined:  # From the same leaves, so that the inputs' gradients can be compared.
            return rows.join(self.batches(convert))
        return _tree.map_tensors(convert, whole)

    @property
    def has_whole(self) -> bool:
        return bool(self._samples) or self._whole is not None


class _Runs:
    """Runs of one model and batch in several ways, each undone afterwards."""

    def __init__(self, given: Arguments, whole: Any) -> None:
        towers, wholes = given.streams(), whole if given.has_towers else [whole]
        wholes = [None] * len(towers) if whole is None else wholes
        if not isinstance(wholes, (tuple, list)) or len(wholes) != len(towers):
            raise UsageError(
                f"With {len(towers)} towers, `whole` must be a tuple with the full batch of each."
            )
        self._streams = [_Stream(x.batches, each) for x, each in zip(towers, wholes, strict=True)]
        # A scaler would only multiply both sides.
        self._arguments = given._replace(options=replace(given.options, scaler=None))
        self._named = {f"tower {i}: " if towers[1:] else "": t.model for i, t in enumerate(towers)}
        if isinstance(given.loss_fn, nn.Module):
            self._named["loss: "] = given.loss_fn
        self._dtype: torch.dtype | None = None
        self._draws: Callable[[], FixedDraws] | None = None
        self._inputs: dict[Tensor, Tensor] = {}  # Those that require gradients, and their leaves.
        self._is_checked = given.options.check
        self._state = self._assemble().state
        self._state.random.claim_all()

    def _convert(self, tensor: Tensor) -> Tensor:
        """Backward passes must not reach, and free, the graph that made an input."""
        values = _double(tensor) if self._dtype else tensor
        if tensor.requires_grad:
            return self._inputs.setdefault(tensor, values.detach().requires_grad_())
        return values

    def _assemble(self, **options: Any) -> Assembly:
        arguments = self._arguments.with_streams([x.batches(self._convert) for x in self._streams])
        options = {"check": self._is_checked, **options}
        return Assembly(
            arguments._replace(options=replace(arguments.options, **options)), remembers_audit=False
        )

    def refusal(self) -> str | None:
        """What the audit objects to. Later runs then do without it, so that they show a gradient."""
        try:
            self._outcome(lambda: take_step(self._assemble(check=True), frees_shared_graph=False))
        except RefusedByAudit as refusal:
            self._is_checked = False
            return str(refusal)
        except GradCacheError:
            if self._is_checked:
                raise
        return None

    def report(self) -> Report:
        if not all(stream.has_whole for stream in self._streams):
            return Report(notes=[NOT_JOINED])
        for quietness in range(4):
            with self._quiet(quietness):
                theirs = None
                with suppress(RuntimeError) if quietness else nullcontext():
                    theirs = self._outcome(self._plain)  # It may fail on constants.
                if theirs and (theirs["loss"].isfinite().all() or not quietness):
                    errors = _errors(self._outcome(self._step) or {}, theirs)
                    return self._judged(errors, [QUIET] * bool(quietness))
        return Report(notes=[RANDOM])

    @contextmanager
    def _quiet(self, quietness: int) -> Iterator[None]:
        """From 1, draws are constants. From 2, all but BatchNorm is in eval mode, and 3 is only that."""
        modules, random = self._state.modules, self._state.random
        resting = {
            module: False
            for module in modules
            if quietness > 1 and not isinstance(module, BatchNorm)
        }
        self._draws = (
            (lambda: FixedDraws(random, random.outside_torch())) if quietness in (1, 2) else None
        )
        with in_modes(resting):
            yield

    def _judged(self, errors: dict[str, float], notes: list[str]) -> Report:
        dtypes, options = {x.dtype for x in self._state.weights}, self._arguments.options
        device = next((x.device for x in self._state.weights), torch.device("cpu"))
        # Not tighter, because many models round a softmax or a norm to float32 whatever their dtype.
        is_double = self._dtype or tolerance(dtypes, device) == LIMITS[torch.float64].replay
        allowed = LIMITS[torch.float64].outputs if is_double else tolerance(dtypes, device) ** 0.5
        reference = " and ".join(dict.fromkeys(stream.reference for stream in self._streams))
        report = Report(reference, errors, allowed, notes=notes)
        if not report.faults:
            return report
        if not options.pools_statistics and any(map(uses_batch_statistics, self._state.modules)):
            report.cause = MICRO.format(option="batch_norm")
        elif not all(name == "loss" or name.endswith(".grad") for name in report.faults):
            report.cause = MICRO.format(option="state") if options.state == "micro" else STATE
        else:
            report.cause = BACKWARD if errors["loss"] <= allowed else FORWARD
        return report

    def _step(self) -> Tensor:
        """A graph made before the call is kept, because the other runs and the user need it."""
        with self._draws() if self._draws else nullcontext():
            return take_step(self._assemble(), frees_shared_graph=False)

    def _plain(self) -> Tensor | None:
        """None if the forward draws random numbers."""
        parts, random = self._assemble(batch_norm="micro"), self._state.random
        start, began, draws = random.capture(), clock(), self._draws and self._draws()
        with draws or nullcontext():
            held = random.capture()
            pairs = zip(parts.towers, self._streams, strict=True)
            outputs = [
                tower.encoder.call_on_copy(stream.whole(self._convert)) for tower, stream in pairs
            ]
            if draws:
                draws.hold()
        if random.moved_since(held) or (draws and draws.is_random):
            return None
        random.restore(start)
        outputs = [
            _tree.map_tensors(_out_of_autocast, output)
            if autocast_dtype(x.encoder.device_type)
            else output
            for x, output in zip(parts.towers, outputs, strict=True)
        ]
        _, _, loss_fn, options = self._arguments
        given = tuple(outputs) if self._arguments.has_towers else outputs[0]
        loss, _ = call_loss_with_aux(loss_fn, given, options.has_aux)
        # Activation checkpointing would move the state a second time, and `step` does not.
        state = TensorCopies(buffers_of(self._state.modules))
        if loss.requires_grad:
            with without_autocast(*self._state.device_types), draws or nullcontext():
                run_backward(
                    [torch.autograd.graph.get_gradient_edge(loss)],
                    [torch.ones_like(loss)],
                    bool(Graph([loss], began).borrowed),
                    None,
                )
        state.restore()
        return loss

    def _outcome(self, run: Callable[[], Tensor | None]) -> dict[str, Any] | None:
        """The loss, the gradients and the state after a run that starts without gradients."""
        parts = self._assemble(batch_norm="micro")
        weights, state = parts.state.weights, parts.state
        state.random.claim_all()
        trainable = [weight for weight in weights if weight.requires_grad]
        with (
            open_transaction(state, parts.ranks, diverted=trainable, undo=True),
            state.preserved() as before,
        ):
            before.buffers.copies.include(weights)
            self._inputs.clear()
            if (loss := run()) is None:
                return None
            names = {x: f"tensor {i} of shape {list(x.shape)}" for i, x in enumerate(weights)}
            for prefix, part in reversed(self._named.items()):
                names |= {
                    x: prefix + name
                    for name, x in (*part.named_parameters(), *part.named_buffers())
                }
            found = {"loss": loss.detach(), **{f"{names[x]}.grad": x.grad for x in trainable}}
            is_written = {
                x: not torch.equal(x, before.buffers.copies.values.get(x, x)) for x in weights
            }
            for tensor in (x for x in names if is_written.get(x, True)):
                found[names[tensor]] = tensor.detach().clone()
                if not tensor.requires_grad and tensor.grad is not None:
                    found[f"{names[tensor]}'s grad"] = tensor.grad.clone()
            items = (x for each in self._streams if each.is_joined for x in each.items)
            for index, x in enumerate(x for x in dict.fromkeys(items) if x in self._inputs):
                found[f"input {index} of shape {list(x.shape)}.grad"] = self._inputs[x].grad
            return found

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        modules, weights = self._state.modules, self._state.weights
        with ExitStack() as stack:
            # Converting a parameter drops the node that adds to its `.grad`, and a wrapper's hook.
            stand_ins = (
                _replace_parameters(modules, stack)
                if dist.is_available() and dist.is_initialized()
                else {}
            )
            for tensor in {*weights, *buffers_of(modules)}.difference(stand_ins):
                if tensor.is_leaf:
                    stack.callback(setattr, tensor, "grad", grad := tensor.grad)
                    tensor.grad = None
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = _double(tensor.data)
                if tensor.is_leaf and grad is not None and not tensor.requires_grad:
                    tensor.grad = _double(grad).clone()
                    stack.callback(setattr, tensor, "grad", None)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            stack.enter_context(without_autocast(*self._state.device_types))
            self._dtype = torch.float64
            yield


def _errors(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
    grads = [x for name, x in theirs.items() if name.endswith(".grad") and x is not None]
    largest = max((float(_double(grad.to_dense().cpu()).norm()) for grad in grads), default=0)
    errors = {}
    for name in {**theirs, **ours}:
        found, expected = ours.get(name), theirs.get(name)
        if found is None or expected is None:
            errors[name] = 0.0 if found is expected else math.inf
        else:
            floor = 1e-3 * (largest if name.endswith(".grad") else 1)
            errors[name] = distance(
                *(_double(x.to_dense().cpu()) for x in (found, expected)), floor
            )
    return errors


def _out_of_autocast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _double(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return tensor


def _replace_parameters(modules: list[nn.Module], stack: ExitStack) -> dict[Tensor, nn.Parameter]:
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for table in map(parameter_table, modules):
        for name, weight in [(name, x) for name, x in table.items() if x is not None]:
            if weight not in stand_ins:
                stand_ins[weight] = nn.Parameter(_double(weight.detach()), weight.requires_grad)
            stack.callback(table.__setitem__, name, weight)
            table[name] = stand_ins[weight]
    return stand_ins
