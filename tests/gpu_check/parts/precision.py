"""Convolutions and BatchNorm, which are cuDNN's on a card, at each precision that people use."""

import copy

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradcache
from tests.benchmarks.harness import DEVICE, distance, gradient
from tests.gpu_check.grading import FLOORS, computing_in, grade_against_float64, plain_gradient
from tests.gpu_check.models import NORMS, convnet, objective, paired_loss, pictures
from tests.gpu_check.sizes import pick

# With an odd side and an odd micro-batch, the slices of one batch differ in their alignment.
COUNT, SIDE, WIDTH, MICRO_BATCH = pick(64, 8), pick(63, 7), pick(64, 8), pick(7, 3)
SCALE = 1024.0


def step(model, images, precision, scaler=None):
    with computing_in(precision):
        gradcache.step(model, gradcache.split(images, MICRO_BATCH), paired_loss, scaler=scaler)


def statistics(model):
    return torch.cat([b.flatten().cpu() for b in model.buffers() if b.is_floating_point()])


def check_step(findings, name, model, images, precision):
    start, scale = copy.deepcopy(model), SCALE if precision == "fp16" else 1.0
    scaler = torch.amp.GradScaler(DEVICE.type, scale) if precision == "fp16" else None
    step(model, images, precision, scaler)
    if scaler is not None:
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    found = gradient(model.parameters())
    grade_against_float64(findings, name, found, start, images, objective, precision, scale)
    if list(model.buffers()):
        start.double()(images.to(DEVICE, torch.float64))
        error = distance(statistics(model), statistics(start))
        findings.at_most(f"{name}: error of the running statistics", error, FLOORS[precision] / 10)


def check_scaler(findings, name):
    """The scale starts too high. It falls while the updates are skipped, and then one is taken."""
    model, images = convnet("BatchNorm", WIDTH), pictures(COUNT, SIDE)
    start, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1.0)
    scaler, skipped = torch.amp.GradScaler(DEVICE.type, 2.0**32, backoff_factor=2**-8), 0
    for _ in range(5):
        scale = scaler.get_scale()
        optimizer.zero_grad()
        step(model, images, "fp16", scaler)
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() == scale:
            break
        skipped += 1
    findings.expect(f"{name}: skipped updates", 1 <= skipped <= 4, skipped, "1 to 4")
    before, after = (nn.utils.parameters_to_vector(net.parameters()) for net in (start, model))
    update = (before - after).detach().cpu()
    grade_against_float64(findings, name, update, start, images, objective, "fp16", scale)


def check_kernels(findings, name):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step(convnet("BatchNorm", WIDTH), pictures(COUNT, SIDE), "default flags")
    called = {event.name for event in profiler.events()}
    on_card, on_cpu = ["cudnn_convolution", "cudnn_batch_norm"], ["convolution", "batch_norm"]
    for operator in pick(on_card, on_cpu):
        findings.equal(f"{name}: `{operator}` is called", f"aten::{operator}" in called, True)


def check_bf16_weights(findings, name, count):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    model, inputs = model.to(DEVICE, torch.bfloat16), torch.randn(2 * count, 16).bfloat16()
    exact, twin = plain_gradient(model, inputs, objective, "float64"), copy.deepcopy(model)
    objective(twin, inputs.to(DEVICE)).backward()
    gradcache.step(model, inputs.split(2), lambda z: paired_loss(z.float()))
    ours, plain = (distance(gradient(net.parameters()), exact) for net in (model, twin))
    findings.at_most(f"{name}: gradient error, over plain bf16's", ours / plain, 1.5)


def check(findings):
    findings.say(
        f"{COUNT} images of {SIDE} px in micro-batches of {MICRO_BATCH}. Errors are against plain "
        'autograd in float64. "float32" has TF32 off, and "default flags" is float32 with the TF32 '
        "convolutions that torch allows by default. fp16 has a gradient scaler."
    )
    images = pictures(COUNT, SIDE)
    for norm in NORMS:
        for precision in ("float32", "default flags", "bf16", "fp16"):
            with findings.case(name := f"{norm}, {precision}"):
                check_step(findings, name, convnet(norm, WIDTH), images, precision)
        with findings.case(name := f"{norm}, default flags, the batch on the device"):
            check_step(findings, name, convnet(norm, WIDTH), images.to(DEVICE), "default flags")
    with findings.case(name := "BatchNorm, fp16, channels last"):
        model = convnet("BatchNorm", WIDTH).to(memory_format=torch.channels_last)
        check_step(findings, name, model, images.to(memory_format=torch.channels_last), "fp16")
    with findings.case(name := "BatchNorm, fp16, after an overflow"):
        check_scaler(findings, name)
    with findings.case(name := "BatchNorm, default flags"):
        check_kernels(findings, name)
    count = pick(4096, 512)
    with findings.case(name := f"bf16 weights, {count:,} micro-batches"):
        check_bf16_weights(findings, name, count)
