"""What the engine adds to the model's own work."""

import tempfile
from functools import partial

import torch
from torch import nn

import gradcache
from tests.benchmarks import rivals
from tests.benchmarks.harness import DEVICE, compare, table
from tests.benchmarks.rivals import BARE, FULL
from tests.support.reference import Calls

SAMPLE, LATENT = (80, 105, 90), 700
TWO = "Two samples, with their input"


def make_encoder():
    return nn.Sequential(
        nn.Conv2d(SAMPLE[0], 32, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(256, LATENT),
    )


def encode_pair(encoder, batch):
    samples, targets = batch
    return encoder(samples), targets


def split_step(model, whole, loss_fn, **options):
    gradcache.step(model, gradcache.split(whole, 2), loss_fn, **options)


def large_sample_methods(model, whole, loss_fn):
    """The ways to take a step on `whole`, which is the samples and their targets."""
    batches = gradcache.split(whole, 2)

    def encode(batch, copy=False):
        return encode_pair(model, [part.to(DEVICE, copy=copy) for part in batch])

    def deferred():
        batches = gradcache.split(whole, 2)
        gradcache.cached_loss(model, batches, loss_fn, forward=encode_pair).backward()

    return {
        "gradcache": partial(split_step, model, whole, loss_fn, forward=encode_pair),
        "gradcache, `cached_loss`": deferred,
        **rivals.loops(encode, batches, loss_fn),
        FULL: lambda: loss_fn(*encode(whole)).backward(),
        TWO: lambda: loss_fn(*encode(batches[0], True)).backward(),
    }


def large_samples(rounds):
    model = make_encoder().to(DEVICE)
    whole = torch.randn(128, *SAMPLE), torch.randn(128, LATENT)
    methods = large_sample_methods(model, whole, gradcache.losses.CLIPLoss())
    options = {"reference": [FULL, BARE], "ungraded": [TWO], "rounds": rounds}
    return table(compare(methods, model.parameters(), **options))


def resnet(rounds):
    import torchvision

    model = torchvision.models.resnet18(num_classes=128).to(DEVICE)
    whole, loss_fn = torch.randn(32, 3, 128, 128), gradcache.losses.NTXentLoss()

    def forward(model, images):
        """Neighbouring rows are the two views of one image."""
        return model(images.to(DEVICE)).unflatten(0, (-1, 2)).unbind(1)

    step = partial(split_step, model, whole, loss_fn, forward=forward)
    with tempfile.TemporaryDirectory() as directory:
        methods = {
            "gradcache": step,
            "gradcache, with files": partial(step, offload=directory),
            'gradcache, `batch_norm="micro"`': partial(step, batch_norm="micro"),
            **rivals.loops(partial(forward, model), whole.split(2), loss_fn),
            FULL: lambda: loss_fn(*forward(model, whole)).backward(),
        }
        return table(compare(methods, model.parameters(), reference=[FULL], rounds=rounds))


def mean_feature_loss(z):
    """Couples all samples in linear time, so that only the encoder and the engine are timed."""
    return z.square().mean(0).square().sum()


def scaling(rounds):
    model, samples = make_encoder().to(DEVICE), torch.randn(320, *SAMPLE)
    methods = {
        f"Batch {rows}": partial(split_step, model, samples[:rows], mean_feature_loss)
        for rows in (32, 320)
    }
    return table(compare(methods, model.parameters(), rounds=rounds))


def few_rows(rounds):
    """The loss reads only the hardest negative pair, so nearly all replays can be skipped."""
    model, whole = make_encoder().to(DEVICE), torch.randn(128, *SAMPLE)
    calls, forwards = Calls(model), {}

    def hardest_pair(z):
        return torch.corrcoef(z).triu(1).max()

    def counted(name, run):
        calls.count = 0
        run()
        forwards[name] = calls.count

    bare = partial(rivals.two_pass, lambda x: (model(x.to(DEVICE)),), whole.split(2), hardest_pair)
    runs = {"gradcache": partial(split_step, model, whole, hardest_pair), BARE: bare}
    methods = {name: partial(counted, name, run) for name, run in runs.items()}
    rows = compare(methods, model.parameters(), reference=[BARE], rounds=rounds)
    return f"{table(rows)}\n\nThey make {forwards['gradcache']} and {forwards[BARE]} forwards."


def overhead(rounds):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(DEVICE)
    whole = torch.randn(1024, 8, device=DEVICE)
    batches = whole.split(2)
    bare = partial(rivals.two_pass, lambda x: (model(x),), batches, mean_feature_loss)
    methods = {"gradcache": partial(split_step, model, whole, mean_feature_loss), BARE: bare}
    ours, bare = compare(methods, model.parameters(), reference=[BARE], rounds=rounds)
    extra = 1e6 * (ours.seconds - bare.seconds) / len(batches)
    return f"{table([ours, bare])}\n\nThe engine adds {extra:.0f} µs to each micro-batch."
