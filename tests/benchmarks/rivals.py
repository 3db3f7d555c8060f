"""Other ways to take a step. `encode(batch)` returns a tuple of tensors, the loss's arguments."""

import importlib.util
import sys
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.checkpoint import checkpoint

from tests.benchmarks.peers import optional

# `make bench` installs luyug/GradCache here, apart from the rest, because it has our name on PyPI.
ORIGINAL = Path(sys.prefix, "peers", "gradcache", "__init__.py")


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
        cached = [encode(batch) for batch in batches]
    for index, batch in enumerate(batches):
        loss_fn(*join([*cached[:index], encode(batch), *cached[index + 1 :]])).backward()


def open_clip_own(encode, batches, loss_fn):
    """open_clip's own training step, with a task that calls these functions and no optimizer."""

    def model(batch):
        return {**dict(enumerate(encode(batch))), "logit_scale": torch.ones(())}

    task = SimpleNamespace(
        trainable_module=model,
        model_inputs=lambda batch: {"batch": batch},
        batch_size=len,
        concat_accum_features=lambda features: list(map(torch.cat, features.values())),
        compute_accum_loss=lambda joined, *_: ({"our_loss": loss_fn(*joined)}, {}),
        clamp_logit_scale=lambda: None,
    )
    optimizer = SimpleNamespace(zero_grad=lambda: None, step=lambda: None)
    args, state = SimpleNamespace(accum_freq=len(batches), grad_clip_norm=None), ([], {})
    for batch in batches:
        _open_clip_step()(task, batch, state, optimizer, None, nullcontext, args)


@cache
def _open_clip_step():
    return getattr(optional("open_clip_train.train"), "_train_step_eager", None)


def original(encode, batches, loss_fn):
    """luyug/GradCache's class. It caches one tensor, so the outputs go side by side."""
    widths = []

    def model(batch):
        outputs = encode(batch)
        widths[:] = [output.shape[1] for output in outputs]
        peer.chunk_sizes = [max(len(outputs[0]), *peer.chunk_sizes)]
        return torch.cat(outputs, 1)

    def as_chunks(given, _):
        return [[batch] for batch in given]

    peer = _original().GradCache([model], 1, lambda z: loss_fn(*z.split(widths, 1)), as_chunks)
    peer(batches)


@cache
def _original():
    spec = importlib.util.spec_from_file_location("grad_cache", ORIGINAL)
    module = sys.modules["grad_cache"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sentence_transformers(model, columns, **options):
    """Its own cached InfoNCE at temperature 0.05. `columns` are tokenized queries and passages."""
    from sentence_transformers.sentence_transformer import losses  # Slow to import.

    loss = losses.CachedMultipleNegativesRankingLoss(model, scale=20.0, **options)
    loss([dict(column) for column in columns], None).backward()


BARE, FULL = "Bare two-pass loop", "Full batch"
LOOPS = {
    BARE: two_pass,
    "`checkpoint` on each micro-batch": checkpointed,
    "Plain accumulation": accumulate,
}


def loops(encode, batches, loss_fn):
    """These and the peers' loops: each peer's own code where that is installed."""
    found = LOOPS | ({"luyug/GradCache": original} if ORIGINAL.exists() else {})
    if _open_clip_step():
        found["open_clip's accumulation"] = open_clip_own
    else:
        found["Our rewrite of open_clip's accumulation"] = open_clip_accumulate
    return {name: partial(loop, encode, batches, loss_fn) for name, loop in found.items()}
