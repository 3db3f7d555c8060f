"""Compares random programs with plain autograd: `python -m tests.audit.fuzz COUNT [FIRST_SEED]`."""

import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

import gradcache
from tests.support.programs import draw_program

EXACT, REFUSED, INVALID = "exact", "refused", "invalid in plain torch"
WARNED = "warned of a buffer that is read and written"
WRONG, FALSE_ALARM, FOREIGN = "silently wrong", "false alarms", "foreign errors"
ALLOWED, FAILURES = (EXACT, REFUSED, INVALID, WARNED), (WRONG, FALSE_ALARM, FOREIGN)
TOLERANCE = 1e-8


def call(function, value):
    if isinstance(value, Mapping):
        return function(**value)
    return function(*value) if type(value) is tuple else function(value)


def state_of(models):
    """All gradients in one vector, and all buffers in another."""
    modules = nn.ModuleList(models)
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in modules.parameters()]
    return [
        torch.cat([torch.zeros(1), *(x.detach().flatten().double() for x in tensors)])
        for tensors in (grads, modules.buffers())
    ]


def plain_step(program, models, samples):
    triples = zip(program.towers, models, samples, strict=True)
    outputs = [call(model, tower.inputs.collate(each)) for tower, model, each in triples]
    loss = call(program.loss, tuple(outputs) if len(outputs) > 1 else outputs[0])
    (loss * program.options.get("scaler", 1)).backward()
    return loss.detach()


def cached_step(program, models, streams, directory, before):
    options = dict(program.options)
    scale = options.pop("scaler", 1)
    if "offload" in options:
        options["offload"] = directory
    if "forward" in options:
        options["forward"] = call
    arguments = (tuple(models), streams) if len(models) > 1 else (models[0], streams[0])
    if program.entry == "cached_loss":
        loss = gradcache.cached_loss(*arguments, program.loss, **options)
        # The forward has taken effect. A later refusal must leave things as they are now.
        before[:] = [torch.get_rng_state(), *state_of(models)]
        (loss * scale).backward()
        return loss.detach()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale) if scale != 1 else None
    return gradcache.step(*arguments, program.loss, scaler=scaler, **options)


def twins(program, seed):
    """Two equal sets of models."""
    for _ in range(2):
        torch.default_generator.manual_seed(seed)
        models = program.build()
        for weight in nn.ModuleList(models).parameters() if program.has_gradients else ():
            weight.grad = torch.ones_like(weight) if weight.requires_grad else None
        yield models


def update(models, plain):
    """A step of training, which moves weights that started from zero."""
    pairs = zip(*(nn.ModuleList(each).parameters() for each in (models, plain)), strict=True)
    for weight, twin in pairs:
        if twin.grad is not None:
            twin.data -= 0.1 * twin.grad.tanh()
            weight.data.copy_(twin)
        weight.grad = twin.grad = None


def judge_step(program, step, models, plain, rng, directory):
    inputs = [tower.inputs for tower in program.towers]
    samples = [each.samples(rng, step.rows, step.longest) for each in inputs]
    try:
        expected = [plain_step(program, plain, samples), *state_of(plain)]
    except (RuntimeError, ValueError) as error:
        return INVALID, str(error)
    before = [torch.get_rng_state(), *state_of(models)]
    try:
        streams = [i.micro_batches(rng, s, step.size) for i, s in zip(inputs, samples, strict=True)]
        found = [cached_step(program, models, streams, directory, before), *state_of(models)]
    except gradcache.GradCacheError as error:
        if not all(map(torch.equal, before, [torch.get_rng_state(), *state_of(models)])):
            return WRONG, f"A refusal left a trace: {error}"
        return FALSE_ALARM if program.is_right else REFUSED, str(error)
    except Exception as error:
        return FOREIGN, repr(error)
    for name, a, b in zip(("loss", "gradient", "buffers"), found, expected, strict=True):
        if not (error := float((a - b).norm() / b.norm().clamp(min=1))) <= TOLERANCE:
            return WRONG, f"The error of the {name} is {error:.2g}."
    return EXACT, ""


def judge(seed, directory):
    """The outcome of one program, and the reason for it."""
    program, rng = draw_program(seed), random.Random(-seed)
    models, plain = twins(program, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in program.steps:
            outcome, reason = judge_step(program, step, models, plain, rng, directory)
            if outcome != EXACT:
                break
            update(models, plain)
    said = [str(each.message) for each in caught if each.category is gradcache.GradCacheWarning]
    has_such_a_buffer = any("running centre" in tower.layers for tower in program.towers)
    is_told = has_such_a_buffer and any("buffer that it also writes" in each for each in said)
    if outcome == WRONG and is_told and reason.startswith("The error"):
        outcome = WARNED
    return outcome, f"{step}: {reason:.200} Warnings: {[each[:110] for each in said]}"


def run(seeds):
    """Yield each outcome with a report that is enough to find the fault."""
    with tempfile.TemporaryDirectory() as directory:
        for seed in seeds:
            outcome, reason = judge(seed, directory)
            yield outcome, f"Seed {seed}, {outcome}. {reason}\n  {draw_program(seed)}"


def main(count, first=0):
    torch.set_num_threads(1)
    counts = Counter()
    for outcome, report in run(range(first, first + count)):
        counts[outcome] += 1
        if outcome in FAILURES:
            print(report, flush=True)
    for outcome in (*ALLOWED, *FAILURES):
        print(f"{counts[outcome]:>7}  {outcome}")
    return any(counts[outcome] for outcome in FAILURES)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
