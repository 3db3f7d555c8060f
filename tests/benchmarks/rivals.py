"""Other ways to take a step. `encode(batch)` returns a tuple of tensors, the loss's arguments."""

import torch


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
