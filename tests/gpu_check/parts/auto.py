"""`split(batch, "auto")` trains on a batch that is several times too large for the device."""

import resource
import sys
from functools import partial

import torch

import gradcache
from tests.benchmarks import rivals
from tests.benchmarks.harness import DEVICE, distance, markdown, tf32
from tests.gpu_check.grading import gradient_of
from tests.gpu_check.models import convnet, dense_paired_loss, paired_loss, pictures
from tests.gpu_check.sizes import ON_CARD, pick
from tests.support.measure import seconds

COUNT, SIDE, WIDTH = pick(8192, 32), pick(224, 8), pick(32, 8)
PRETENDED_ROOM = 12  # The rehearsal has no card to fill, so more rows than this raise its error.


def host_peak():
    """The most resident memory that this process has had, in GiB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def check(findings):
    model, images = convnet("GroupNorm", WIDTH), pictures(COUNT, SIDE)
    optimizer, sizes, lines = torch.optim.AdamW(model.parameters()), [], []

    def forward(model, x):
        sizes.append(len(x))
        if not ON_CARD and len(x) > PRETENDED_ROOM:
            raise torch.OutOfMemoryError("CUDA out of memory, as the rehearsal pretends.")
        return model(x)

    def step():
        gradcache.step(model, gradcache.split(images, "auto"), paired_loss, forward=forward)

    def encode(x):
        return (model(x.to(DEVICE)),)

    before = host_peak()
    for number in range(1, 4):
        optimizer.step()  # Nothing happens before the first step, as there is no gradient yet.
        optimizer.zero_grad()
        sizes.clear()
        time = seconds(step, DEVICE)
        lines.append([str(number), f"{time:.2f}", str(max(sizes)), f"{host_peak() - before:.1f}"])
    findings.say(f"{COUNT:,} images of {SIDE} px wait on the host, and AdamW takes the steps.")
    findings.say(
        markdown(["Step", "Time (s)", "Largest micro-batch tried", "Host GiB added"], lines)
    )

    size = max(sizes)
    findings.expect("Micro-batch of the third step", 2 < size < COUNT, size, f"3 to {COUNT - 1}")
    findings.at_most("Third step: forwards for each image", sum(sizes) / COUNT, 2)
    pieces = images.split(pick(64, 4))
    with tf32(False):  # The whole batch does not fit, so the bare loop is the reference.
        found = gradient_of(model, step)
        expected = gradient_of(model, partial(rivals.two_pass, encode, pieces, dense_paired_loss))
    name = "TF32 off: gradient error against the bare two-pass loop"
    findings.at_most(name, distance(found, expected), 1e-3)
