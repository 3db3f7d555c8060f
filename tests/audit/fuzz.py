"""Compares random programs with plain autograd: `python -m tests.audit.fuzz COUNT [FIRST_SEED]`."""

import copy
import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

import gradcache
from tests.support.programs import draw_program
from tests.support.programs.layers import MASKED
from tests.support.programs.limits import listed_limit, recording
from tests.support.programs.outputs import READS_PADDING

EXACT, REFUSED, INVALID = "exact", "refused", "invalid in plain torch"
LIMITED = "wrong under a listed limit"
WRONG, FALSE_ALARM, FOREIGN = "wrong", "false alarms", "foreign errors"
ALLOWED, FAILURES = (EXACT, REFUSED, INVALID, LIMITED), (WRONG, FALSE_ALARM, FOREIGN)
PARTS = ("loss", "gradient", "weights", "buffers", "buffers' gradients")
TOLERANCE = 1e-8


def call(function, value):
    if isinstance(value, Mapping):
        return function(**value)
    return function(*value) if type(value) is tuple else function(value)


def state_of(models):
    """One vector for each of the PARTS after the loss."""

    def gradients(tensors):
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in tensors]

    modules = nn.ModuleList(models)
    weights, buffers = list(modules.parameters()), list(modules.buffers())
    return [
        torch.cat([torch.zeros(1), *(x.detach().flatten().double() for x in tensors)])
        for tensors in (gradients(weights), weights, buffers, gradients(buffers))
    ]


def everything(models):
    """What a refusal must leave as it was, in a form that `==` compares."""
    _, numpy_keys, *numpy_place = np.random.get_state()
    arrays = [numpy_keys, *(x.numpy() for x in (torch.get_rng_state(), *state_of(models)))]
    return [random.getstate(), numpy_place, *(array.tobytes() for array in arrays)]


def seed_generators(seed):
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def autocast(is_enabled):
    return torch.autocast("cpu", torch.bfloat16, is_enabled)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm().clamp(min=1))


def plain_step(program, models, samples, seed, has_autocast=False):
    """The PARTS, after plain autograd on the whole batch."""
    seed_generators(seed)
    triples = zip(program.towers, models, samples, strict=True)
    with autocast(has_autocast):
        outputs = [call(model, tower.inputs.collate(each)) for tower, model, each in triples]
        loss = call(program.loss, tuple(outputs) if len(outputs) > 1 else outputs[0])
    (loss * program.options.get("scaler", 1)).backward()
    return [loss.detach(), *state_of(models)]


def reference(program, plain, samples, seed):
    """The PARTS in float64, and how far a step may be from each."""
    if program.precision == "float64":
        return plain_step(program, plain, samples, seed), [TOLERANCE] * len(PARTS)
    precise = [model.double() for model in copy.deepcopy(plain)]
    fill_gradients(program, precise)
    expected = plain_step(program, precise, samples, seed)
    rounded = plain_step(program, plain, samples, seed, program.precision == "autocast")
    # The error of plain autograd can be small by luck, so two roundings are always allowed.
    floor = 2 * torch.finfo(torch.bfloat16).eps
    return expected, [3 * error + floor for error in map(distance, rounded, expected)]


def cached_step(program, models, streams, directory, before):
    options = dict(program.options)
    scale = options.pop("scaler", 1)
    if "offload" in options:
        options["offload"] = directory
    if "forward" in options:
        options["forward"] = call
    arguments = (tuple(models), tuple(streams)) if len(models) > 1 else (models[0], streams[0])
    if program.entry == "cached_loss":
        with autocast(program.precision == "autocast"):
            loss = gradcache.cached_loss(*arguments, program.loss, **options)
        # The forward has taken effect. A later refusal must leave things as they are now.
        before[:] = everything(models)
        (loss * scale).backward()
        return loss.detach()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale) if scale != 1 else None
    with autocast(program.precision == "autocast"):
        return gradcache.step(*arguments, program.loss, scaler=scaler, **options)


def fill_gradients(program, models):
    for weight in nn.ModuleList(models).parameters() if program.has_gradients else ():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None


def twins(program, seed):
    """Two equal sets of models."""
    for _ in range(2):
        torch.default_generator.manual_seed(seed)
        models = program.build()
        fill_gradients(program, models)
        yield models


def update(models, plain):
    """A step of training, which moves weights that started from zero."""
    pairs = zip(*(nn.ModuleList(each).parameters() for each in (models, plain)), strict=True)
    for weight, twin in pairs:
        if twin.grad is not None:
            twin.data -= 0.1 * twin.grad.tanh()
            weight.data.copy_(twin)
        weight.grad = twin.grad = None


def is_ambiguous(tower, samples, pieces):
    """Whether these micro-batches could have come from another whole, with another result."""
    reads_padding = bool(READS_PADDING & set(tower.outputs))
    hides_padding = reads_padding and tower.inputs.hides_padding(samples, pieces)
    return hides_padding or tower.inputs.may_be_views(samples, pieces)


def reads_unseen_padding(tower, samples, pieces):
    """Whether the model reads padding that only the whole has, and that no collator tells of."""
    reads_padding = tower.pooling not in ("", *MASKED) or "width" in tower.outputs
    return reads_padding and tower.inputs.hides_padding(samples, pieces)


def judge_step(program, step, models, plain, rng, directory):
    inputs, seed = [tower.inputs for tower in program.towers], rng.getrandbits(32)
    samples = step.samples or [each.samples(rng, step.rows, step.longest) for each in inputs]
    pieces = [each.pieces(rng, step.rows, step.size) for each in inputs]
    try:
        with recording(plain) as calls:
            expected, tolerances = reference(program, plain, samples, seed)
    except (RuntimeError, ValueError) as error:
        return INVALID, str(error)
    seed_generators(seed)
    before = everything(models)
    try:
        triples = zip(inputs, samples, pieces, strict=True)
        streams = [each.micro_batches(some, step.size, cuts) for each, some, cuts in triples]
        found = [cached_step(program, models, streams, directory, before), *state_of(models)]
    except gradcache.GradCacheError as error:
        if everything(models) != before:
            return WRONG, f"A refusal left a trace: {error}"
        is_right = program.is_right and not any(map(is_ambiguous, program.towers, samples, pieces))
        return FALSE_ALARM if is_right else REFUSED, str(error)
    except Exception as error:
        return FOREIGN, repr(error)
    for name, a, b, tolerance in zip(PARTS, found, expected, tolerances, strict=True):
        if not (error := distance(a, b)) <= tolerance:
            triples = zip(inputs, samples, pieces, strict=True)
            cuts = [each.actual_pieces(some, step.size, own) for each, some, own in triples]
            limit = listed_limit(program, plain, calls, cuts)
            if any(map(reads_unseen_padding, program.towers, samples, pieces)):
                limit = "No micro-batch of the user's own shows a padded row."
            return LIMITED if limit else WRONG, f"The error of the {name} is {error:.2g}. {limit}"
    return EXACT, ""


def judge(program, directory, seed=0):
    """The outcome of one program, and the reason for it."""
    rng = random.Random(-seed)
    models, plain = twins(program, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in program.steps:
            outcome, reason = judge_step(program, step, models, plain, rng, directory)
            if outcome != EXACT:
                break
            update(models, plain)
    said = [str(each.message) for each in caught if each.category is gradcache.GradCacheWarning]
    return outcome, f"{step}: {reason:.200} Warnings: {[each[:110] for each in said]}"


def run(seeds):
    """Yield each outcome with a report that is enough to find the fault."""
    with tempfile.TemporaryDirectory() as directory:
        for seed in seeds:
            program = draw_program(seed)
            outcome, reason = judge(program, directory, seed)
            yield outcome, f"Seed {seed}, {outcome}. {reason}\n  {program}"


def main(count, first=0):
    torch.set_num_threads(1)
    counts = Counter()
    for outcome, report in run(range(first, first + count)):
        counts[outcome] += 1
        if outcome in (LIMITED, *FAILURES):
            print(report, flush=True)
    for outcome in (*ALLOWED, *FAILURES):
        print(f"{counts[outcome]:>7}  {outcome}")
    return any(counts[outcome] for outcome in FAILURES)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
