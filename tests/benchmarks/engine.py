"""What the engine adds to the model's own work."""

import torch
from torch import nn

import gradcache
from examples.large_samples import LATENT, SAMPLE, encode_pair, make_encoder
from tests.benchmarks import rivals
from tests.benchmarks.harness import DEVICE, compare


def large_samples():
    model, loss_fn = make_encoder().to(DEVICE), gradcache.losses.CLIPLoss()
    whole = torch.randn(128, *SAMPLE), torch.randn(128, LATENT)
    batches = gradcache.split(whole, 2)

    def encode(batch, copy=False):
        return encode_pair(model, [part.to(DEVICE, copy=copy) for part in batch])

    methods = {
        "gradcache": lambda: gradcache.step(model, batches, loss_fn, forward=encode_pair),
        "Bare two-pass loop": lambda: rivals.two_pass(encode, batches, loss_fn),
        "Full batch": lambda: loss_fn(*encode(whole)).backward(),
        "Two samples, with their input": lambda: loss_fn(*encode(batches[0], True)).backward(),
    }
    title = "Samples of shape (80, 105, 90), batch 128, micro-batch 2"
    return compare(
        title, methods, model.parameters(), baseline="Bare two-pass loop", reference="Full batch"
    )


def overhead():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(DEVICE)
    batches = gradcache.split(torch.randn(1024, 8, device=DEVICE), 2)

    def loss_fn(z):
        return z.square().mean(0).square().sum()

    methods = {
        "gradcache": lambda: gradcache.step(model, batches, loss_fn),
        "Bare two-pass loop": lambda: rivals.two_pass(lambda x: (model(x),), batches, loss_fn),
    }
    bare = "Bare two-pass loop"
    title = f"A tiny MLP, {len(batches)} micro-batches"
    rows = compare(title, methods, model.parameters(), baseline=bare, reference=bare, rounds=21)
    extra = (rows[0].seconds - rows[1].seconds) / len(batches)
    print(f"\nFixed cost for each micro-batch: {1e6 * extra:.0f} µs")
    return rows
