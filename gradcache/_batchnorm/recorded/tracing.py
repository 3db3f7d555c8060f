"""Makes a tape for each kind of micro-batch, or says why a tape would not be safe."""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradcache._batchnorm.intercept import Sites
from gradcache._batchnorm.recorded.recorder import Recorder
from gradcache._batchnorm.recorded.tape import Tape, Untraceable
from gradcache._errors import is_too_large
from gradcache._inputs import subclasses
from gradcache._inputs.reader import MicroBatch
from gradcache._model.graphs import Graph
from gradcache._torch.autograd import made_at, saved_tensors
from gradcache._torch.modules import batch_counters, buffer_table, hooks_of, is_recomputed_weight
from gradcache._torch.tensors import is_dense, is_plain, storage_key
from gradcache._tower import Tower

_SCALARS = (bool, int, float, str, bytes, type(None))


def trace(tower: Tower, sites: Sites) -> dict[Tape, list[MicroBatch]]:
    """Each tape, with the micro-batches that it serves."""
    _refuse_hooks(tower)
    kinds: dict[Hashable, list[MicroBatch]] = {}
    for batch in tower.batches:
        kinds.setdefault(_signature(batch), []).append(batch)
    tapes = {_record(tower, sites, batches[0]): batches for batches in kinds.values()}
    if len({tuple(tape.sites) for tape in tapes}) > 1:
        raise Untraceable("its micro-batches take different ways through its BatchNorm layers")
    return tapes


def _record(tower: Tower, sites: Sites, batch: MicroBatch) -> Tape:
    """Again, while a forward leaves something new behind. It may only have filled a cache."""
    known = {
        *tower.encoder.inventory.weights,
        *(x for _, x in _attributes(tower) if isinstance(x, Tensor)),
    }
    for _ in range(3):
        tape, changed = _record_once(tower, sites, batch)
        if not changed and tape.constants <= known:
            return tape
        known |= tape.constants
    raise Untraceable(
        f"each forward changes the attribute {changed}"
        if changed
        else "it makes a tensor in a way that cannot be recorded, such as torch.FloatTensor(...), "
        "Variable, from_numpy or TorchScript (torch.tensor and torch.as_tensor can be)"
    )


def _record_once(tower: Tower, sites: Sites, batch: MicroBatch) -> tuple[Tape, str | None]:
    inputs, before = tower.load_copy(batch), dict(_attributes(tower))
    labelled = _remove_labels(inputs)
    counters, device_type = batch_counters(tower.modules), tower.encoder.device_type
    recorder = Recorder(sites, batch, inputs, tower.random, counters, device_type)
    try:
        outputs = tower.first_call(batch, inputs, recorder)
    except Exception as error:
        if labelled is None or is_too_large(error):
            raise
        raise Untraceable(f"it needs its input to be a {labelled} ({error})") from error
    tape, call = recorder.finish(*outputs), tower.first_calls[batch]
    tower.random.restore(call.random)
    if recorder.reason:
        raise Untraceable(recorder.reason)
    nodes = Graph(outputs.items, call.clock).nodes
    tape.graph_bytes = _bytes_saved(nodes, tower.encoder.inventory.weights)
    for node in nodes:
        is_custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
        if is_custom and made_at(node) >= call.clock:
            raise Untraceable(f"it uses a custom autograd function ({node.name()})")
    for (module, name), value in _attributes(tower):
        old = before.get((module, name), before)
        if old is not value and not (
            isinstance(value, _SCALARS) and type(old) is type(value) and old == value
        ):
            return tape, f"{type(module).__name__}.{name}"
    return tape, None


def _bytes_saved(nodes: list[Any], weights: list[Tensor]) -> int:
    saved = {storage_key(x): x.nbytes for node in nodes for x in saved_tensors(node) if is_plain(x)}
    resident = {storage_key(weight) for weight in weights if is_dense(weight)}
    return sum(size for key, size in saved.items() if key not in resident)


def _remove_labels(inputs: list[Any]) -> str | None:
    """Replace tensor subclasses with plain tensors, and return the name of one if there is any.

    A tape cannot see Python read an input's metadata, which differ between micro-batches. On a
    plain tensor such a read fails.
    """
    labelled = {id(item): item for item in inputs if subclasses.is_labelled(item)}
    for item in labelled.values():
        plain = subclasses.plain(item)
        if hasattr(item, "as_tensor"):  # MONAI's way to drop the metadata reads none of them.
            plain.as_tensor = weakref.ref(plain)
        inputs[:] = [plain if other is item else other for other in inputs]
    return next((type(item).__name__ for item in labelled.values()), None)


def _attributes(tower: Tower) -> Iterator[tuple[tuple[nn.Module, str], Any]]:
    for module in tower.modules:
        for name, value in (*vars(module).items(), *buffer_table(module).items()):
            if isinstance(value, (list, dict)):
                yield (module, name), len(value)
            elif not (isinstance(value, Tensor) and is_recomputed_weight(module, name)):
                yield (module, name), value


def _refuse_hooks(tower: Tower) -> None:
    """A hook's Python would run for one micro-batch only. Pruning's and weight norm's have none."""
    for owner, hook in hooks_of(tower.modules):
        if not type(hook).__module__.startswith("torch.nn.utils"):
            raise Untraceable(f"{owner} in it has a hook")


def _signature(batch: MicroBatch) -> Hashable:
    """Everything about a micro-batch that Python can see without reading a tensor's values."""
    leaves = batch.load()
    first = {id(leaf): position for position, leaf in reversed(list(enumerate(leaves)))}
    parts: list[Any] = [repr(batch.structure)]
    for leaf in leaves:
        if is_plain(subclasses.plain(leaf)):
            parts.append((type(leaf), leaf.shape, leaf.dtype, leaf.requires_grad, first[id(leaf)]))
        elif isinstance(leaf, _SCALARS):
            parts.append((type(leaf), leaf))
        elif hasattr(leaf, "to"):
            raise Untraceable(f"its input holds a {type(leaf).__name__}")
        else:
            parts.append(id(leaf))
    return tuple(parts)
