"""`cached_loss` replays inside `backward()`, which on CUDA runs on a thread of autograd's own."""

import copy

import torch

import gradcache
from tests.benchmarks.harness import DEVICE, distance, gradient
from tests.gpu_check.grading import FLOORS, computing_in, grade_against_float64, gradient_of
from tests.gpu_check.models import (
    NORMS,
    convnet,
    dense_paired_loss,
    objective,
    paired_loss,
    pictures,
)
from tests.gpu_check.sizes import pick

COUNT, SIDE, WIDTH, MICRO_BATCH = pick(64, 10), pick(64, 8), pick(64, 8), pick(6, 4)


def cached(model, images):
    return gradcache.cached_loss(model, gradcache.split(images, MICRO_BATCH), paired_loss)


def check_precision(findings, name, norm, precision):
    model, images = convnet(norm, WIDTH), pictures(COUNT, SIDE)
    with computing_in(precision):
        loss = cached(model, images)
    found = gradient_of(model, loss.backward)  # The replay has to bring back the call's autocast.
    grade_against_float64(findings, name, found, model, images, objective, precision)


def check_pending(findings, name):
    """Two losses with dropout wait at once, and are weighted and added to a penalty."""
    model = convnet("GroupNorm", WIDTH, dropout=0.3).double()
    twin, batches = copy.deepcopy(model), [pictures(COUNT, SIDE).double() for _ in range(2)]

    def in_order(net, images):
        return dense_paired_loss(torch.cat([net(x.to(DEVICE)) for x in images.split(MICRO_BATCH)]))

    def run(net, loss_of):
        torch.manual_seed(1)
        first, second = (loss_of(net, images) for images in batches)
        (0.5 * first + 2 * second + 0.1 * net[0].weight.square().sum()).backward()
        return gradient(net.parameters()), torch.rand((), device=DEVICE).item()

    (found, draw), (exact, plain_draw) = run(model, cached), run(twin, in_order)
    findings.at_most(f"{name}: gradient error", distance(found, exact), FLOORS["float64"])
    findings.equal(f"{name}: the generator ends where one pass leaves it", draw == plain_draw, True)


def check(findings):
    findings.say(f"{COUNT} images of {SIDE} px in micro-batches of {MICRO_BATCH}.")
    for norm in NORMS:
        for precision in ("default flags", "bf16"):
            with findings.case(name := f"{norm}, {precision}"):
                check_precision(findings, name, norm, precision)
    with findings.case(name := "Two pending losses with dropout, float64"):
        check_pending(findings, name)
