"""Exact BatchNorm: the statistics, and the gradient, of the whole batch.

A BatchNorm call is a small loss of its own: its mean and variance need every micro-batch before any
can go on, and its backward pass needs two sums over all of them. `site` has that arithmetic. There
are two ways to bring all micro-batches to a call together:

- `segments` records the forward (`tape`), cuts it before each call (`plan`) and runs one segment at
  a time, with what crosses a cut in the stash. It costs little more than two passes.
- `sweeps` runs the model from the start for each call. It is slow, and takes any model.
"""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import nn

from gradcache._batchnorm.intercept import eagerly
from gradcache._batchnorm.refusals import refuse_out_of_reach
from gradcache._batchnorm.segments import Segments
from gradcache._batchnorm.sweeps import Sweeps
from gradcache._batchnorm.tape import Untraceable
from gradcache._errors import warn
from gradcache._model.batch_statistics import may_use_batch_statistics
from gradcache._run import Run
from gradcache._tower import Tower

Replay = Callable[[], None]

_warned: WeakSet[nn.Module] = WeakSet()


def encode(run: Run, tower: Tower) -> Replay | None:
    """Fill the tower's cache and return its replay; None if it has no statistics to pool."""
    if run.options.batch_norm != "exact" or not may_use_batch_statistics(tower.reach):
        return None
    if len(list(tower.read(run.stash))) == 1 and run.ranks.group is None:
        return None  # Its statistics are the batch's.
    refuse_out_of_reach(tower)

    run.budget.make_room()
    random = run.state.random.capture()

    def start_over() -> None:
        run.state.random.restore(random)
        tower.start_over()
        run.budget.clear()

    method: Segments | Sweeps
    with eagerly(tower), torch.inference_mode(False), torch.set_grad_enabled(run.training):
        try:
            with run.ranks.together():  # If one rank cannot trace, all sweep.
                method = Segments(run, tower)
                if method.sites:
                    method.encode()
                run.ranks.meet("the end of the segments")
        except Untraceable as reason:
            start_over()
            method = Sweeps(run, tower)
            if method.sites:
                _warn_once(tower.model, str(reason), len(method.sites))
                method.encode()
    if not method.sites:
        start_over()
        return None

    def replay() -> None:
        with eagerly(tower):
            method.replay()

    return replay


def _warn_once(model: nn.Module, reason: str, calls: int) -> None:
    if model not in _warned:
        _warned.add(model)
        warn(
            f"Exact BatchNorm cannot trace this {type(model).__name__}, because {reason}. The "
            f"gradient is still exact, but the model runs from its start twice for each of its "
            f"{calls} BatchNorm calls, so a step takes about {(2 * calls + 6) / 4:.0f} times as "
            'long. Remove the cause, or accept batch_norm="micro".',
        )
