"""The losses, forward and backward, beside their peers or a dense loss."""

from contextlib import nullcontext
from functools import partial

import torch

from tests.benchmarks import peers
from tests.benchmarks.harness import compare, distance, gradient, markdown, tf32
from tests.benchmarks.losses import problem
from tests.gpu_check.grading import computing_in, grade
from tests.gpu_check.sizes import pick

WIDTH = pick(512, 16)
GRADED_ROWS, MEMORY_ROWS = pick(8192, 64), pick(32768, 2048)
TIMED_ROWS = pick([8192, 32768, 65536], [64])
SETTINGS = {
    "float32": "float32",
    "TF32": "default flags",
    "bf16": "bf16",
}  # With their names in FLOORS.


def backward(loss_fn, arguments, setting):
    with tf32(setting == "TF32"):
        with computing_in("bf16") if setting == "bf16" else nullcontext():
            loss = loss_fn(*arguments)
        loss.backward()


def gradient_at(loss_fn, arguments, setting, dtype=torch.float32):
    leaves = [argument.detach().to(dtype).requires_grad_() for argument in arguments]
    backward(loss_fn, leaves, setting)
    return gradient(leaves)


def check_gradients(findings, name):
    (ours, arguments), dense = problem(name, GRADED_ROWS, WIDTH), peers.DENSE[name]
    exact = gradient_at(dense, arguments, "float32", torch.float64)
    for setting, precision in SETTINGS.items():
        found = [gradient_at(loss_fn, arguments, setting) for loss_fn in (ours, dense)]
        # The scale's gradient outweighs all the others, so the embeddings are also judged alone.
        embeddings = slice(2 * arguments[0].numel())
        errors = [
            max(distance(g, exact), distance(g[embeddings], exact[embeddings])) for g in found
        ]
        grade(findings, f"{name}, {setting}", *errors, precision)


def check_memory(findings, name):
    ours, arguments = problem(name, MEMORY_ROWS, WIDTH)
    (row,) = compare({name: partial(backward, ours, arguments, "float32")}, arguments, rounds=1)
    share = row.peak / (4 * MEMORY_ROWS**2)
    findings.at_most(f"{name}: peak, over one matrix of {MEMORY_ROWS:,}² logits", share, 1)


def timed_line(name, rows, setting):
    (loss_fn, arguments), peer_fn = problem(name, rows, WIDTH), peers.loss(name)
    methods = {
        "ours": partial(backward, loss_fn, arguments, setting),
        "peer": partial(backward, peer_fn, arguments, setting),
    }
    ours, peer = compare(methods, arguments, rounds=pick(3, 1))
    times = [ours.time_cell(), peer.ratio_cell() or peer.time_cell()]
    return [f"{name}, {rows:,}, {setting}", *times, ours.peak_cell(), peer.peak_cell()]


def check(findings):
    findings.say(
        f"The width is {WIDTH}. The peers are open_clip and lightly, and their time is a multiple "
        f"of ours. Errors are against a dense loss in float64, at {GRADED_ROWS:,} rows."
    )
    for sentence in peers.replacements():
        findings.say(sentence)
    for name in peers.DENSE:
        with findings.case(name):
            check_gradients(findings, name)
            check_memory(findings, name)
    for rows in TIMED_ROWS:  # The largest comes last, in case it brings a dense loss down.
        with findings.case(f"Times at {rows:,} rows"):
            lines = [timed_line(name, rows, each) for name in peers.DENSE for each in SETTINGS]
            header = ["Loss, rows, precision", "Time (ms)", "Peer", "Peak (MiB)", "Peer's peak"]
            findings.say(markdown(header, lines))
