"""A compiled model whose last micro-batch is shorter, so that the compiler meets two shapes."""

import copy

import torch
from torch._dynamo.utils import counters

import gradcache
from tests.benchmarks.harness import gradient
from tests.gpu_check.findings import MISSED
from tests.gpu_check.grading import computing_in, grade_against_float64
from tests.gpu_check.models import convnet, objective, paired_loss, pictures
from tests.gpu_check.sizes import ON_CARD, pick

COUNT, MICRO_BATCH, SIDE, WIDTH = pick(38, 10), pick(8, 4), pick(64, 8), pick(64, 4)
STEPS = 3  # CUDA graphs are warmed up, then recorded and then replayed.
CASES = [("default", "default flags"), ("default", "bf16"), ("reduce-overhead", "default flags")]


def check_steps(findings, name, mode, precision):
    torch.compiler.reset()
    counters.clear()
    # BatchNorm would make the model run eagerly.
    model, graphs = convnet("GroupNorm", WIDTH, blocks=pick(2, 0)), []
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, **pick({"mode": mode}, {"backend": "aot_eager"}))
    for number in range(1, STEPS + 1):
        images = pictures(COUNT, SIDE)
        model.zero_grad()
        with computing_in(precision):
            gradcache.step(compiled, gradcache.split(images, MICRO_BATCH), paired_loss)
        found, title = gradient(model.parameters()), f"{name}, step {number}"
        grade_against_float64(findings, title, found, eager, images, objective, precision)
        graphs.append(counters["stats"]["unique_graphs"])
    is_settled = 0 < graphs[-2] == graphs[-1]
    findings.expect(f"{name}: graphs after each step", is_settled, graphs, "some, then no more")
    if mode == "reduce-overhead":
        skips = counters["inductor"]["cudagraph_skips"]
        findings.at_most(f"{name}: graphs that ran without CUDA graphs", skips, 0, MISSED)


def check(findings):
    findings.say(
        f"{COUNT} images of {SIDE} px in micro-batches of {MICRO_BATCH}, which leaves "
        f"{COUNT % MICRO_BATCH} for the last. Errors are against eager autograd in float64."
    )
    if not ON_CARD:
        findings.say("The rehearsal compiles with `aot_eager`, so it runs no Inductor kernel.")
    for mode, precision in CASES:
        with findings.case(name := f'`mode="{mode}"`, {precision}'):
            check_steps(findings, name, mode, precision)
