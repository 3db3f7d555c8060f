"""The SimCLR example learns, and its gradient is that of plain autograd on the whole batch."""

import io
import runpy
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from tests.benchmarks.harness import DEVICE, distance, tf32
from tests.benchmarks.peers import optional
from tests.gpu_check.runner import ROOT
from tests.gpu_check.sizes import ON_CARD, pick

EXAMPLE = ROOT / "examples" / "simclr.py"
BATCH, STEPS, SIDE = pick(128, 8), pick(120, 16), pick(32, 12)


def draw_images(folder):
    """Writes images of stripes in random colours. A class is a number of stripes."""
    random = np.random.default_rng(0)
    for index in range(2 * BATCH):
        stripes = 1 + index % 2
        wave = np.sin(np.linspace(0, 2 * np.pi * stripes, SIDE) + random.uniform(0, 6))
        pixels = random.uniform(60, 195, 3) + 50 * wave[:, None, None]
        pixels = pixels + random.uniform(-10, 10, (SIDE, SIDE, 3))
        path = folder / str(stripes) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def run_example(data, out, *more):
    """Runs the example as a script, here so that it is under our flags. Returns what it prints."""
    options = ["--data", data, "--image-size", SIDE, "--batch", BATCH, "--device", DEVICE]
    argv = list(map(str, [EXAMPLE, *options, "--out", out, *more]))
    path = [str(EXAMPLE.parent), *sys.path]
    with mock.patch.multiple(sys, argv=argv, path=path), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return printed.getvalue()


def first_gradient(checkpoint):
    """After one step, AdamW's first moment is a fixed multiple of the gradient."""
    states = torch.load(checkpoint, map_location="cpu")["optimizer"]["state"].values()
    return torch.cat([state["exp_avg"].flatten() for state in states])


def check_gradient(findings, data, folder):
    with tf32(False):
        run_example(data, folder / "ours", "--steps", 1)
        # Accumulation over one micro-batch, which is the whole batch, is plain autograd.
        run_example(data, folder / "plain", "--steps", 1, "--micro-batch", BATCH, "--compare")
    ours = first_gradient(folder / "ours" / "gradcache.pt")
    plain = first_gradient(folder / "plain" / "accumulation.pt")
    # Flipped ReLUs move two correct float32 gradients up to about 1e-2 apart.
    findings.at_most("First step, TF32 off: gradient error", distance(ours, plain), 1e-2)


def check_training(findings, data, out):
    printed = run_example(data, out, "--steps", STEPS, *pick(["--compare"], []))
    lines = [line for line in printed.splitlines() if str(out) not in line]
    findings.say("```text\n" + "\n".join(lines).strip() + "\n```")
    state = torch.load(out / "gradcache.pt")
    losses, quarter = state["losses"], STEPS // 4
    findings.equal("Steps taken", len(losses), STEPS)
    devices = {tensor.device.type for tensor in state["model"].values()}
    findings.equal("Device of the trained weights", ", ".join(devices), DEVICE.type)
    ratio = statistics.mean(losses[-quarter:]) / statistics.mean(losses[:quarter])
    findings.at_most("Loss in the last quarter of the steps, over that in the first", ratio, 0.9)


def check(findings):
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        stripes = draw_images(folder / "stripes")
        with findings.case("Training"):
            has_digits = ON_CARD and optional("sklearn") is not None  # They come with the package.
            check_training(findings, "digits" if has_digits else stripes, folder / "training")
        with findings.case("First step"):
            check_gradient(findings, stripes, folder)
