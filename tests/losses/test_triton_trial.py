"""The decisions of `routes.choose`, with fake kernels and a fake clock on the CPU."""

import math
import sys
from dataclasses import dataclass, replace

import pytest
import torch

from gradcache.losses import _fused
from gradcache.losses._fused import kernel, routes, softmax
from gradcache.losses._fused.block import Block

BLOCK = Block(torch.ones(9, 8), torch.ones(7, 8), torch.tensor(10.0), columns=True)


@dataclass
class Fake:
    seconds: float = 0.5  # The torch path takes 1.
    lse_factor: float = 1.0
    sums_factor: float = 1.0
    error: BaseException | None = None
    calls: int = 0

    def logsumexps(self, block):
        self.calls += 1
        if self.error:
            raise self.error
        rows, columns = softmax.logsumexps(block)
        return rows * self.lse_factor, columns

    def weighted_sums(self, block, lse, weights):
        for_a, for_b = softmax.weighted_sums(block, lse, weights)
        return for_a, None if for_b is None else for_b * self.sums_factor


@pytest.fixture
def as_gpu(monkeypatch):
    monkeypatch.setattr(routes, "_verdicts", {})
    monkeypatch.setattr(routes, "_suits_kernel", lambda block: True)
    monkeypatch.setattr(routes, "_capturing", lambda device: False)
    monkeypatch.setattr(routes, "_seconds", lambda route, *_: getattr(route, "seconds", 1))


@pytest.fixture
def fake(as_gpu, monkeypatch):
    fake = Fake()
    monkeypatch.setattr(routes, "Kernel", lambda precision: fake)
    return fake


def test_a_cpu_takes_the_torch_path():
    assert routes.choose(BLOCK) is softmax


@pytest.mark.parametrize(
    "block",
    [BLOCK, Block(BLOCK.a, None, BLOCK.scale, period=3, ids=(torch.arange(9),) * 2)],
)
def test_a_good_kernel_is_kept_and_random_state_is_untouched(fake, block):
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert routes.choose(block) is fake
    assert torch.equal(state, torch.get_rng_state())
    fake.calls = 0
    assert routes.choose(replace(block, a=torch.ones(20, 8))) is fake and not fake.calls


@pytest.mark.parametrize(
    "fault",
    [
        {"seconds": 2},
        {"lse_factor": 1.001},
        {"sums_factor": 1.001},
        {"sums_factor": math.nan},
        {"error": RuntimeError("out of resource: shared memory")},
    ],
    ids=str,
)
def test_a_bad_kernel_is_dropped_for_good(fake, fault):
    vars(fake).update(fault)
    assert routes.choose(BLOCK) is softmax and fake.calls
    fake.calls = 0
    assert routes.choose(BLOCK) is softmax and not fake.calls


def test_without_triton_the_torch_path_runs(as_gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{_fused.__name__}.kernel_programs", raising=False)
    monkeypatch.delattr(_fused, "kernel_programs", raising=False)
    with caplog.at_level("INFO", "gradcache"):
        assert routes.choose(BLOCK) is softmax
    assert "ModuleNotFoundError" in caplog.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA: out of memory")])
def test_running_out_of_memory_is_no_verdict(fake, error):
    fake.error = error
    assert routes.choose(BLOCK) is softmax
    fake.error = None
    assert routes.choose(BLOCK) is fake


def test_ctrl_c_passes_through(fake):
    fake.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        routes.choose(BLOCK)
    assert not routes._verdicts


def test_graph_capture_uses_verdicts_but_runs_no_trial(fake, monkeypatch):
    assert routes.choose(BLOCK) is fake
    monkeypatch.setattr(routes, "_capturing", lambda device: True)
    fake.calls = 0
    assert routes.choose(BLOCK) is fake
    assert routes.choose(replace(BLOCK, columns=False)) is softmax
    assert not fake.calls and len(routes._verdicts) == 1


def test_deterministic_mode_ignores_timing_but_not_errors(fake, monkeypatch):
    fake.seconds = 2
    assert routes.choose(BLOCK) is softmax
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert routes.choose(BLOCK) is fake
    fake.lse_factor = 2
    assert routes.choose(replace(BLOCK, columns=False)) is softmax


def test_trials_and_their_cache_are_bounded(fake, monkeypatch):
    monkeypatch.setattr(routes, "_MAX_VERDICTS", 2)
    for width in (2, 3, 4):
        routes.choose(Block(torch.ones(5, width), None, BLOCK.scale))
    assert [kind.width for kind in routes._verdicts] == [3, 4]
    for width in (8, 65536):
        kind = routes._kind(Block(torch.ones(1, 1).expand(10**6, width), None, BLOCK.scale))
        assert kind.rows <= 4096 and kind.rows * width <= 2**22


@pytest.mark.parametrize(
    ("major", "setting", "expected"),
    [(8, "ieee", "tf32x3"), (9, "tf32", "tf32"), (7, "tf32", "ieee")],
)
def test_precision_follows_torch(monkeypatch, major, setting, expected):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, setting
    try:
        assert kernel.precision_for(torch.device("cuda", 0)) == expected
    finally:
        matmul.fp32_precision = before
