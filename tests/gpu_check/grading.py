"""Judges a gradient by its distance from an exact one, beside plain autograd's own distance."""

import copy
from contextlib import nullcontext

import torch

from tests.benchmarks.harness import DEVICE, distance, gradient, tf32
from tests.gpu_check.findings import MISSED

# An error this small always passes: plain autograd may by luck get kernels that round less.
# "float32" has TF32 off. Under torch's "default flags", cuDNN's float32 convolutions use it.
FLOORS = {"float64": 1e-8, "float32": 1e-4, "default flags": 5e-3, "fp16": 5e-3, "bf16": 2e-2}
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
LOOSEST = 0.7  # A limit above this would let wrong gradients pass.


def computing_in(precision):
    """The context for one of the precisions in `FLOORS`. Float64 also needs float64 tensors."""
    if precision in HALF:
        return torch.autocast(DEVICE.type, HALF[precision])
    return tf32(False) if precision == "float32" else nullcontext()


def gradient_of(model, run):
    model.zero_grad()
    run()
    return gradient(model.parameters())


def plain_gradient(model, inputs, objective, precision, scale=1.0):
    """The gradient of `objective(twin, inputs)` by plain autograd, where `twin` is a copy."""
    dtype = torch.float64 if precision == "float64" else torch.float32
    twin = copy.deepcopy(model).to(dtype)
    twin.zero_grad()
    # TF32's flags must hold in the backward pass too, and autocast must not.
    with nullcontext() if precision in HALF else computing_in(precision):
        with computing_in(precision):
            loss = objective(twin, inputs.to(DEVICE, dtype))
        (scale * loss).backward()
    return gradient(twin.parameters()) / scale


def grade(findings, name, error, plain_error, precision):
    limit = max(2 * plain_error, FLOORS[precision])
    found = f"{error:.1e} (plain autograd: {plain_error:.1e})"
    findings.expect(f"{name}: gradient error", error <= limit, found, f"at most {limit:.1e}")
    if not limit <= LOOSEST:
        findings.at_most(f"{name}: a limit that can tell right from wrong", limit, LOOSEST, MISSED)


def grade_against_float64(findings, name, found, model, inputs, objective, precision, scale=1.0):
    """`found` should be the gradient of `objective(model, inputs)` at this precision."""
    exact = plain_gradient(model, inputs, objective, "float64")
    plain = plain_gradient(model, inputs, objective, precision, scale)
    grade(findings, name, distance(found, exact), distance(plain, exact), precision)
