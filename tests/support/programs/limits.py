"""Tells whether a wrong result falls under a limit that the manual lists.

Each predicate looks only at what the layers got and returned in the plain full batch.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import combinations

import torch

from tests.support.programs import layers
from tests.support.programs.inputs import STACKING

RELU = "relu in place"


def named_layers(model):
    return zip(model.tower.layers, model.trunk, strict=True)


@contextmanager
def recording(models):
    """Yield the input and the output of each call of the layers that the predicates look at."""
    calls = defaultdict(list)

    def record(layer, args, output):
        calls[layer].append((args[0].detach().clone(), output.detach().clone()))

    with ExitStack() as hooks:
        for model in set(models):
            for name, layer in named_layers(model):
                if name == RELU or name in layers.SIZE_DEPENDENT:
                    hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def has_dead_relu(model, calls):
    """Whether a ReLU returned nothing but zeros for at least half of the rows."""
    outputs = [y for name, layer in named_layers(model) if name == RELU for _, y in calls[layer]]
    return any(2 * y.any(1).sum() <= len(y) for y in outputs)


def needs_three_micro_batches(model, calls, pieces):
    """Whether the fault depends on the size of a call, and no two micro-batches show it."""
    inputs = model.tower.inputs
    if inputs.stream == "auto" or inputs.arrangement in STACKING:
        return False  # Which rows a micro-batch holds is not known here.

    def hides(layer, x):
        return len(x) == pieces[-1].stop and all(
            torch.equal(layer(torch.cat([x[a], x[b]])), torch.cat([layer(x[a]), layer(x[b])]))
            for a, b in combinations(pieces, 2)
        )

    faults = [layer for name, layer in named_layers(model) if name in layers.SIZE_DEPENDENT]
    is_hidden = all(hides(layer, x) for layer in faults for x, _ in calls[layer])
    return bool(faults) and len(pieces) > 2 and is_hidden


def listed_limit(program, models, calls, pieces):
    """The limit that hides a faulty layer from the audit, or "" if none does."""
    for model, cuts in zip(models, pieces, strict=True):
        if not program.is_right and has_dead_relu(model, calls):
            return "A dead ReLU hides the fault."
        if needs_three_micro_batches(model, calls, cuts):
            return "No two micro-batches together show the fault."
    return ""
