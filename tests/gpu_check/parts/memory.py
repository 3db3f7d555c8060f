"""`memory=` skips the replays that it has room for, and stays within that room."""

from functools import partial

import torch
from torch import nn

import gradcache
from tests.benchmarks import rivals
from tests.benchmarks.harness import DEVICE, compare, table
from tests.gpu_check.grading import (
    computing_in,
    grade,
    grade_against_float64,
    gradient_of,
    plain_gradient,
)
from tests.gpu_check.models import convnet, objective, paired_loss, pictures
from tests.gpu_check.sizes import pick
from tests.support.measure import MIB, peak_bytes

PIECES, MICRO_BATCH, SIDE, WIDTH = pick(32, 8), pick(8, 2), pick(64, 16), pick(64, 8)


def counted_step(model, batches, memory):
    """Takes a step, and returns the number of forwards that it needed."""
    calls = []

    def forward(model, x):
        calls.append(len(x))
        return model(x)

    gradcache.step(model, batches, paired_loss, forward=forward, memory=memory)
    return len(calls)


def check_budgets(findings):
    model, images = convnet("GroupNorm", WIDTH, blocks=2), pictures(PIECES * MICRO_BATCH, SIDE)
    batches, exact = images.split(MICRO_BATCH), plain_gradient(model, images, objective, "float64")
    graphs = peak_bytes(lambda: [model(x.to(DEVICE)) for x in batches], DEVICE)
    budgets = {"none": None, "half": graphs // 2, "twice": 2 * graphs, '"auto"': "auto"}
    methods = {name: partial(counted_step, model, batches, size) for name, size in budgets.items()}
    methods[rivals.FULL] = lambda: objective(model, images.to(DEVICE)).backward()
    rows = compare(methods, model.parameters(), expected=exact, rounds=pick(5, 1))
    findings.say(
        f"{PIECES} micro-batches, whose graphs hold {graphs / MIB:.1f} MiB together. The rows are "
        "budgets: none, half of that, twice that and what the device has free."
    )
    findings.say(table(rows))

    none, half, *_, full = rows
    for row in rows[:-1]:
        grade(findings, f"Budget {row.name}", row.error, full.error, "float32")
    findings.at_most(
        "Budget half: added peak, over the budget", 2 * (half.peak - none.peak) / graphs, 1.05
    )
    # The fewer of two steps, because one of them may include an audit.
    forwards = {name: min(methods[name](), methods[name]()) for name in budgets}
    findings.at_most("Budget half: forwards", forwards["half"], 1.75 * PIECES)
    for name in ("twice", '"auto"'):
        findings.equal(f"Budget {name}: forwards", forwards[name], PIECES)


def check_autocast(findings, name):
    """All graphs share autocast's copies of the weights, so the budget pays for them once."""
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(6))).to(DEVICE)
    inputs, forwards = torch.randn(64, 512), []

    def run():
        with computing_in("bf16"):
            forwards.append(counted_step(model, inputs.split(2), "6MiB"))

    run()  # The first step audits the model, and allocates cuBLAS's workspaces.
    found = gradient_of(model, run)
    findings.at_most(f"{name}: forwards of 32 micro-batches", forwards[-1], 36)
    grade_against_float64(findings, name, found, model, inputs, objective, "bf16")


def check(findings):
    with findings.case("Budgets"):
        check_budgets(findings)
    with findings.case(name := "Six linear layers in bf16 with 6 MiB"):
        check_autocast(findings, name)
