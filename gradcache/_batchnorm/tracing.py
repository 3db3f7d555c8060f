"""Makes a tape for each kind of micro-batch, or says why a tape would not be safe."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradcache._batchnorm.intercept import Sites
from gradcache._batchnorm.tape import Recorder, Tape, Untraceable
from gradcache._model.hooks import hooks_of
from gradcache._run import Run
from gradcache._state.buffers import batch_counters, is_recomputed_weight
from gradcache._tower import MicroBatch, Tower

_SCALARS = (bool, int, float, str, bytes, type(None))


def trace(run: Run, tower: Tower, sites: Sites) -> dict[Tape, list[MicroBatch]]:
    """Each tape, with the micro-batches that it serves."""
    _refuse_hooks(tower)
    kinds: dict[Hashable, list[MicroBatch]] = {}
    for batch in tower.batches:
        kinds.setdefault(_signature(batch), []).append(batch)
    tapes = {_record(run, tower, sites, batches[0]): batches for batches in kinds.values()}
    if len({tuple(tape.sites) for tape in tapes}) > 1:
        raise Untraceable("its micro-batches take different ways through its BatchNorm layers")
    return tapes


def _record(run: Run, tower: Tower, sites: Sites, batch: MicroBatch) -> Tape:
    """Again, while a forward leaves something new behind. It may only have filled a cache."""
    known = {*tower.reach.leaves, *(x for _, x in _attributes(tower) if isinstance(x, Tensor))}
    for _ in range(3):
        tape, changed = _record_once(run, tower, sites, batch)
        if not changed and tape.constants <= known:
            return tape
        known |= tape.constants
    raise Untraceable(
        f"each forward changes the attribute {changed}"
        if changed
        else "it makes a tensor in a way that cannot be recorded, such as torch.FloatTensor(...), "
        "Variable, from_numpy or TorchScript (torch.tensor and torch.as_tensor can be)"
    )


def _record_once(
    run: Run, tower: Tower, sites: Sites, batch: MicroBatch
) -> tuple[Tape, str | None]:
    batch.protect = True
    ((_, inputs),) = tower.feed([batch])
    run.state.record(batch, inputs)
    before = dict(_attributes(tower))
    counters = batch_counters(tower.reach.modules)
    device_type = (tower.device or torch.device("cpu")).type
    recorder = Recorder(sites, batch, inputs, run.state.random, counters, device_type)
    outputs, structure = tower.call(batch, inputs, recorder)
    tape = recorder.finish(outputs, structure)
    run.state.random.restore(batch.random)
    if recorder.reason:
        raise Untraceable(recorder.reason)
    for node in run.survey(tower, batch, outputs).nodes if run.training else ():
        is_custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
        if is_custom and node._sequence_nr() >= batch.clock:
            raise Untraceable(f"it uses a custom autograd function ({node.name()})")
    for (module, name), value in _attributes(tower):
        old = before.get((module, name), before)
        if old is not value and not (
            isinstance(value, _SCALARS) and type(old) is type(value) and old == value
        ):
            return tape, f"{type(module).__name__}.{name}"
    return tape, None


def _attributes(tower: Tower) -> Iterator[tuple[tuple[nn.Module, str], Any]]:
    for module in tower.reach.modules:
        for name, value in (*vars(module).items(), *module._buffers.items()):
            if isinstance(value, (list, dict)):
                yield (module, name), len(value)
            elif not (isinstance(value, Tensor) and is_recomputed_weight(module, name)):
                yield (module, name), value


def _refuse_hooks(tower: Tower) -> None:
    """A hook's Python would run for one micro-batch only. Pruning's and weight norm's have none."""
    for owner, hook in hooks_of(tower.reach.modules):
        if not type(hook).__module__.startswith("torch.nn.utils"):
            raise Untraceable(f"{owner} in it has a hook")


def _signature(batch: MicroBatch) -> Hashable:
    """Everything about a micro-batch that Python can see without reading a tensor's values."""
    leaves = batch.leaves()
    first = {id(leaf): position for position, leaf in reversed(list(enumerate(leaves)))}
    parts: list[Any] = [repr(batch.structure)]
    for leaf in leaves:
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            parts.append((leaf.shape, leaf.dtype, leaf.requires_grad, first[id(leaf)]))
        elif isinstance(leaf, _SCALARS):
            parts.append((type(leaf), leaf))
        elif hasattr(leaf, "to"):
            raise Untraceable(f"its input holds a {type(leaf).__name__}")
        else:
            parts.append(id(leaf))
    return tuple(parts)
