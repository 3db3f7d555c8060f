"""What the engine adds to the model's own work."""

import tempfile

import torch
import torchvision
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


def resnet():
    model = torchvision.models.resnet18(num_classes=128).to(DEVICE)
    whole, loss_fn = torch.randn(32, 3, 128, 128), gradcache.losses.NTXentLoss()
    batches = gradcache.split(whole, 2)

    def forward(model, images):
        """Neighbouring rows are the two views of one image."""
        return model(images.to(DEVICE)).unflatten(0, (-1, 2)).unbind(1)

    def step(**options):
        return lambda: gradcache.step(model, batches, loss_fn, forward=forward, **options)

    with tempfile.TemporaryDirectory() as directory:
        methods = {
            "gradcache": step(),
            "gradcache, stash in files": step(offload=directory),
            'gradcache, `batch_norm="micro"`': step(batch_norm="micro"),
            "Bare two-pass loop": lambda: rivals.two_pass(
                lambda x: forward(model, x), batches, loss_fn
            ),
            "Full batch": lambda: loss_fn(*forward(model, whole)).backward(),
        }
        title = "ResNet-18 with BatchNorm, 128 px, batch 32, micro-batch 2"
        return compare(
            title,
            methods,
            model.parameters(),
            baseline="Bare two-pass loop",
            reference="Full batch",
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
