"""ResNet-50 at 224 px under bf16 autocast, beside the rival loops and the full batch."""

from functools import partial

import torchvision
from torch import nn

import gradcache
from tests.benchmarks import rivals
from tests.benchmarks.harness import DEVICE, compare, distance, table
from tests.gpu_check.grading import FLOORS, computing_in, grade, gradient_of, plain_gradient
from tests.gpu_check.models import convnet, objective, paired_loss, pictures
from tests.gpu_check.sizes import ON_CARD, pick

COUNT, SIDE, MICRO_BATCHES = pick(128, 8), pick(224, 8), pick([32, 2], [4, 2])


def resnet50():
    """Its residual branches start small, so that they do not amplify bf16's rounding."""
    model = torchvision.models.resnet50(num_classes=128)
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.05)
    return model.to(DEVICE)


def check_float64(findings):
    """Only in float64 can a ResNet show that its gradient is exact."""
    model, images = resnet50().double(), pictures(pick(16, 4), pick(224, 16)).double()
    exact = plain_gradient(model, images, objective, "float64")
    found = gradient_of(model, lambda: gradcache.step(model, images.split(2), paired_loss))
    name = f"ResNet-50 on {len(images)} images, float64: gradient error"
    findings.at_most(name, distance(found, exact), FLOORS["float64"])


def check_beside_rivals(findings, model, images, size):
    def step(**options):
        with computing_in("bf16"):
            gradcache.step(model, gradcache.split(images, size), paired_loss, **options)

    def encode(x):
        with computing_in("bf16"):
            return (model(x.to(DEVICE)).float(),)

    methods = {
        "gradcache": step,
        "gradcache, `memory=0`": partial(step, memory=0),
        'gradcache, `batch_norm="micro"`': partial(step, batch_norm="micro"),
        **rivals.loops(encode, images.split(size), paired_loss),
        rivals.FULL: lambda: paired_loss(*encode(images)).backward(),
    }
    expected = plain_gradient(model, images, objective, "float32")
    rows = compare(methods, model.parameters(), expected=expected, rounds=pick(2, 1))
    findings.say(f"Micro-batch {size}:\n\n{table(rows)}")
    for row in rows[:2]:
        grade(findings, f"Micro-batch {size}, bf16, {row.name}", row.error, rows[-1].error, "bf16")


def check(findings):
    findings.say(
        f"SimCLR's loss on {COUNT} images of {SIDE} px, which wait on the host. Errors are against "
        "the full batch in float32 with TF32 off. The rival loops normalise each micro-batch alone."
    )
    if not ON_CARD:
        findings.say("The rehearsal's tables are for a small network in place of ResNet-50.")
    with findings.case("ResNet-50, float64"):
        check_float64(findings)
    model, images = resnet50() if ON_CARD else convnet("BatchNorm", 8), pictures(COUNT, SIDE)
    for size in MICRO_BATCHES:
        with findings.case(f"Micro-batch {size}"):
            check_beside_rivals(findings, model, images, size)
