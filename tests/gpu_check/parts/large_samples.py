"""A batch of 128 large samples takes the memory of two, and the time of the bare two-pass loop."""

import copy

import torch

import gradcache
from tests.benchmarks import engine
from tests.benchmarks.harness import DEVICE, compare, distance, table
from tests.benchmarks.peers import dense_clip
from tests.benchmarks.rivals import BARE, FULL
from tests.gpu_check.findings import MISSED
from tests.gpu_check.grading import grade, gradient_of
from tests.gpu_check.sizes import pick

COUNT, ROUNDS = pick(128, 6), pick(21, 1)
TEMPERATURE = 0.07
OURS = ["gradcache", "gradcache, `cached_loss`"]


def exact_gradient(model, whole):
    twin = copy.deepcopy(model).double()
    samples, targets = (part.to(DEVICE, torch.float64) for part in whole)
    return gradient_of(twin, dense_clip(twin(samples), targets, 1 / TEMPERATURE).backward)


def check(findings):
    model = engine.make_encoder().to(DEVICE)
    whole = torch.randn(COUNT, *engine.SAMPLE), torch.randn(COUNT, engine.LATENT)
    loss_fn = gradcache.losses.CLIPLoss(temperature=TEMPERATURE)
    methods = engine.large_sample_methods(model, whole, loss_fn)
    methods = {name: methods[name] for name in (*OURS, BARE, FULL, engine.TWO)}
    exact = exact_gradient(model, whole)
    options = {"expected": exact, "ungraded": [engine.TWO], "rounds": ROUNDS}
    rows = {row.name: row for row in compare(methods, model.parameters(), **options)}
    findings.say(
        f"{COUNT} samples of shape {engine.SAMPLE} wait on the host and are encoded two at a "
        "time. The table's errors are with TF32 off, against plain autograd in float64."
    )
    findings.say(table(rows.values()))

    ours = rows["gradcache"]
    findings.at_most("Time, over the bare two-pass loop's", 1 / rows[BARE].ratio, 1.05, MISSED)
    findings.at_most("Peak memory, over two samples'", ours.peak / rows[engine.TWO].peak, 1.15)
    for name in OURS:
        grade(findings, f"{name}, TF32 off", rows[name].error, rows[FULL].error, "float32")
    errors = [distance(gradient_of(model, methods[name]), exact) for name in ("gradcache", FULL)]
    grade(findings, "gradcache, torch's default flags", *errors, "default flags")
