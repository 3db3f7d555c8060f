"""Other ways to take a step. `encode(batch)` returns a tuple of tensors, the loss's arguments."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint


def join(outputs):
    return [torch.cat(column) for column in zip(*outputs, strict=True)]


def two_pass(encode, batches, loss_fn):
    """Gradient caching with no guard at all: wrong with dropout, state or BatchNorm."""
    with torch.no_grad():
        latents = join([encode(batch) for batch in batches])
    loss_fn(*(latent.requires_grad_() for latent in latents)).backward()
    start = 0
    for batch in batches:
        outputs = encode(batch)
        stop = start + len(outputs[0])
        pairs = [
            (z, cached.grad[start:stop])
            for z, cached in zip(outputs, latents, strict=True)
            if z.requires_grad
        ]
        torch.autograd.backward(*zip(*pairs, strict=True))
        start = stop


def kept(encode, batches, loss_fn):
    """Every micro-batch keeps its graph: one forward, in the memory of the full batch."""
    loss_fn(*join([encode(batch) for batch in batches])).backward()


def accumulate(encode, batches, loss_fn):
    """A loss for each micro-batch. Samples never meet those of another: a different gradient."""
    for batch in batches:
        (loss_fn(*encode(batch)) / len(batches)).backward()


def checkpointed(encode, batches, loss_fn):
    """Replays dropout correctly. BatchNorm sees one micro-batch at a time."""
    kept(lambda batch: checkpoint(encode, batch, use_reentrant=False), batches, loss_fn)


def open_clip_accumulate(encode, batches, loss_fn):
    """The scheme of open_clip's `--accum-freq`: the whole loss again for each micro-batch."""
    with torch.no_grad():
        cache = [encode(batch) for batch in batches]
    for index, batch in enumerate(batches):
        loss_fn(*join([*cache[:index], encode(batch), *cache[index + 1 :]])).backward()


def sentence_transformers(model, columns, **options):
    """Its own cached InfoNCE at temperature 0.05. `columns` are tokenized queries and passages."""
    from sentence_transformers.sentence_transformer import losses  # Slow to import.

    loss = losses.CachedMultipleNegativesRankingLoss(model, scale=20.0, **options)
    loss([dict(column) for column in columns], None).backward()


BARE, FULL = "Bare two-pass loop", "Full batch"
LOOPS = {
    BARE: two_pass,
    "`checkpoint` on each micro-batch": checkpointed,
    "open_clip's accumulation": open_clip_accumulate,
    "Plain accumulation": accumulate,
}


def loops(encode, batches, loss_fn):
    return {name: partial(loop, encode, batches, loss_fn) for name, loop in LOOPS.items()}
