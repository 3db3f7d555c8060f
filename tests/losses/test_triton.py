"""The kernel in Triton's interpreter, through its compiler, and on a GPU.

Triton reads TRITON_INTERPRET when it is imported, so those checks run in a subprocess.
"""

import math
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import normalize

from gradcache.losses._fused import kernel, routes, softmax, terms
from gradcache.losses._fused.block import Block
from gradcache.losses._fused.kernel import Kernel


def problem(n, m, width, *, device="cpu", scale=100.0, unit=True, ids=0, **settings):
    def vectors(count):
        x = torch.randn(count, width, device=device)
        return normalize(x) if unit else x

    def labels(count):  # Equal in their low 32 bits.
        return torch.randint(ids, (count,), device=device) << 33

    of_a = labels(n) if ids else None
    return Block(
        vectors(n),
        vectors(m) if m else None,
        torch.tensor(scale, device=device),
        ids=(of_a, labels(m) if m else of_a) if ids else None,
        **settings,
    )


def problems(device):
    def make(*shape, **settings):
        return problem(*shape, device=device, **settings)

    yield make(1, 1, 1, columns=True)
    yield make(1, None, 5, period=1)
    yield make(130, 67, 70, columns=True)
    yield make(67, 130, 33, period=67, ids=5)
    yield make(134, None, 16, period=67, ids=9)
    yield make(70, 131, 40, unit=False, scale=3.0, columns=True)
    yield make(5, 3, 1100, columns=True)
    yield make(66, 70, 8, ids=1, columns=True)

    block = make(70, 140, 8, ids=3, columns=True)
    block.ids[1][:] = 0  # Some rows have nothing left.
    yield block
    block = make(9, 140, 8, ids=3)
    block.ids[0][:], block.ids[1][:128] = 0, 0  # Nothing is left in the first tiles.
    yield block
    block = make(9, 70, 8, unit=False, scale=20.0)
    yield replace(block, a=block.a.abs(), b=-block.b.abs())  # Far below the padding's zeros.
    block = make(140, 67, 37, ids=4, columns=True)
    ids = block.ids[0][::2], block.ids[1][1:]
    yield replace(block, a=block.a[::2], b=block.b.T.contiguous().T[1:], ids=ids)

    for _ in range(6):
        m = random.choice([None, random.randint(1, 150)])
        settings = {"period": random.choice([0, 2, 50]), "ids": random.choice([0, 7])}
        columns = m is not None and random.random() < 0.5
        yield make(random.randint(1, 150), m, random.randint(1, 70), columns=columns, **settings)


def dense(block, weights):
    a, b = block.a.double(), block.candidates.double()
    logits = (block.scale.double() * a @ b.T).requires_grad_()
    absent = torch.zeros_like(logits, dtype=torch.bool)
    if block.period:
        i, j = (torch.arange(len(x), device=a.device) % block.period for x in (a, b))
        absent |= i[:, None] == j
    if block.ids is not None:
        absent |= block.ids[0][:, None] == block.ids[1]
    masked = logits.masked_fill(absent, -math.inf)
    lse = [masked.logsumexp(1), masked.logsumexp(0)][: 1 + block.columns]
    (slopes,) = torch.autograd.grad(lse, logits, [w.double() for w in weights[: len(lse)]])
    sums = [(slopes + slopes.T) @ a] if block.b is None else [slopes @ b, slopes.T @ a]
    return [x.detach() for x in lse], sums


def random_weights(block):
    rows, columns = (x.new_empty(len(x), 2).normal_()[:, 0] for x in (block.a, block.candidates))
    return rows, columns if block.columns else None


def assert_matches_dense(route, block, epsilon=2**-23):
    """Rounding moves a logit by epsilon times its bound, and a softmax by that fraction."""
    weights = random_weights(block)
    lse = route.logsumexps(block)
    sums = route.weighted_sums(block, lse, weights)
    true_lse, true_sums = dense(block, weights)
    bound = float(block.scale * block.a.norm(dim=1).max() * block.candidates.norm(dim=1).max())
    error = 4 * epsilon * bound
    for ours, truth in zip([x for x in lse if x is not None], true_lse, strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=error)
    for ours, truth in zip([x for x in sums if x is not None], true_sums, strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=error * truth.abs().max())
    assert not sums[0][true_lse[0].isneginf()].any()


def mend_interpreter():
    """Triton 3.6's takes `int()` of an array of one element, which recent NumPy refuses."""
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        patch = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = mended


def check_values(device="cpu", precision="tf32x3"):
    for programs in (kernel._PROGRAMS, 1):  # With the columns shared out, and in one loop.
        with mock.patch.object(kernel, "_PROGRAMS", programs):
            for block in problems(device):
                assert_matches_dense(Kernel(precision), block)


def check_extremes(device="cpu"):
    block = problem(70, 70, 40, device=device, columns=True)
    assert_matches_dense(Kernel("tf32"), block, epsilon=2**-13)

    huge = problem(70, 70, 40, device=device, unit=False, scale=1e12, columns=True)
    assert all(x.isfinite().all() for x in routes._run(Kernel("ieee"), huge, random_weights(huge)))

    block.a[3, 0] = math.nan  # A loss scaler must see it.
    for precision in ("tf32", "tf32x3"):
        rows, columns, *sums = routes._run(Kernel(precision), block, random_weights(block))
        assert rows.isnan().nonzero().tolist() == [[3]] and columns.isnan().all()
        assert all(x.isnan().all() for x in sums)


def check_trial():
    block = problem(200, 200, 24, period=200, ids=5, columns=True)
    route, reason = routes._trial(replace(routes._kind(block), timed=False))
    assert route == Kernel("ieee"), reason


def check_compiles(architecture):
    """Compile what `Kernel` launches, with the alignment that Triton would see."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    binaries = []

    def compile_instead(program, *arguments, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in kernel._OPTIONS}
        signature, aligned = dict.fromkeys(program.arg_names, "constexpr"), {}
        for index, (name, value) in enumerate(zip(program.arg_names, arguments, strict=False)):
            if value is None:
                constants[name] = None
            elif isinstance(value, int):
                signature[name] = "i32"
            else:
                signature[name] = {torch.float32: "*fp32", torch.int64: "*i64"}[value.dtype]
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(program, signature, constants, aligned)
        binaries.append(triton.compile(source, GPUTarget("cuda", architecture, 32), options))

    with mock.patch.object(triton.JITFunction, "run", compile_instead):
        for precision, block in [
            ("tf32x3", problem(8, None, 4096, period=4, ids=3)),
            ("tf32", problem(8, 8, 100)),
        ]:
            routes._run(Kernel(precision), block, random_weights(block))
    assert len(binaries) == 5
    for binary in binaries:
        assert binary.asm["cubin"] and "mma" in binary.asm["ptx"]
        assert "atom." not in binary.asm["ptx"]
        # sm_80 allows 163 KiB and sm_90 227 KiB, but sm_86 and sm_89 only 99.
        assert binary.metadata.shared <= 99 * 1024


def in_subprocess(call, interpret):
    setup = f"import random, torch, {__name__} as tests; random.seed(0); torch.manual_seed(0)"
    done = subprocess.run(
        [sys.executable, "-c", f"{setup}; {call}"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.slow
def test_the_interpreted_kernel_matches_dense_float64():
    checks = "mend_interpreter", "check_values", "check_extremes", "check_trial"
    in_subprocess("; ".join(f"tests.{check}()" for check in checks), True)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_it_compiles_within_shared_memory(architecture):
    in_subprocess(f"tests.check_compiles({architecture})", False)


@pytest.mark.cuda
@pytest.mark.card
def test_the_kernel_matches_dense_float64_on_a_gpu():
    device = torch.device("cuda", torch.cuda.device_count() - 1)  # Not the current one, if any.
    check_values(device, kernel.precision_for(device))
    check_extremes(device)


@pytest.mark.cuda
@pytest.mark.card
def test_the_kernel_repeats_bit_for_bit_and_never_waits_for_the_gpu():
    block = problem(5000, 4500, 200, device="cuda", columns=True)
    route, weights = Kernel(kernel.precision_for(block.a.device)), random_weights(block)
    assert_matches_dense(route, block)
    first, mode = routes._run(route, block, weights), torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = routes._run(route, block, weights)
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    assert all(map(torch.equal, first, second))


@pytest.mark.cuda
@pytest.mark.card
def test_the_kernel_passes_its_trial_on_a_gpu():
    block = problem(4096, 4096, 512, device="cuda", columns=True)
    route, reason = routes._trial(replace(routes._kind(block), timed=False))
    assert isinstance(route, Kernel), reason
    state = torch.cuda.get_rng_state()
    torch.testing.assert_close(terms.logsumexps(block), softmax.logsumexps(block))
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert routes.choose(replace(block, a=block.a.double(), b=block.b.double())) is softmax
