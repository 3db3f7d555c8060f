"""Micro-batches that change nothing, for a rank that has fewer than the others under FSDP."""

import torch

from gradcache._run import Run
from gradcache._state.buffers import Buffers
from gradcache._tower import Tower


def pad(run: Run, tower: Tower, backward: bool) -> None:
    """Repeat the first micro-batch, with a gradient of zero, while any rank has one left."""
    state = run.state
    while run.ranks.before_forward(has_work=False):
        random, buffers = state.random.capture(), Buffers(state.modules)
        tower.batches[0].protect = True
        ((batch, inputs),) = tower.feed(tower.batches[:1])
        outputs, _ = tower.call(batch, inputs)
        if backward:
            roots, _ = tower.latents.shares(0, outputs, fill=True)
            run.ranks.before_backward()
            state.backward(roots, [torch.zeros_like(root) for root in roots])
        del outputs
        state.random.restore(random)
        buffers.restore()
