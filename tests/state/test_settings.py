"""A deferred replay has what surrounded its first pass, and leaves what surrounds `backward()`."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import backends, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gradcache import GradCacheError, cached_loss, split
from tests.support.reference import assert_same, coupled, data, mlp


@contextmanager
def switched(get, set_, value):
    before = get()
    set_(value)
    try:
        yield
    finally:
        set_(before)


def function(get, set_, value):
    return partial(switched, get, set_, value), get


def attribute(owner, name, value):
    return function(partial(getattr, owner, name), partial(setattr, owner, name), value)


@contextmanager
def matmul_precision(value):
    """The older switch sets two newer ones, and setting it back does not unset those."""
    with (
        attribute(backends.cuda.matmul, "fp32_precision", "none")[0](),
        attribute(backends.mkldnn.matmul, "fp32_precision", "none")[0](),
        switched(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, value),
    ):
        yield


def stance():
    return torch._dynamo.eval_frame._stance.stance


MATMUL, ATTENTION = backends.cuda.matmul, [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
# For each setting, a way to change it and a way to see it.
SETTINGS = {
    "dtype": function(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "older TF32": (
        partial(matmul_precision, "medium"),
        lambda: (
            torch.get_float32_matmul_precision(),
            MATMUL.allow_tf32,
            backends.mkldnn.matmul.fp32_precision,
        ),
    ),
    "TF32": attribute(MATMUL, "fp32_precision", "tf32"),
    "TF32 everywhere": (
        attribute(backends, "fp32_precision", "tf32")[0],
        lambda: (backends.fp32_precision, MATMUL.fp32_precision),
    ),
    "cuDNN TF32": attribute(backends.cudnn, "allow_tf32", False),
    "convolution TF32": attribute(backends.cudnn.conv, "fp32_precision", "ieee"),
    "oneDNN bfloat16": attribute(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "reductions": attribute(MATMUL, "allow_bf16_reduced_precision_reduction", False),
    "accumulation": attribute(MATMUL, "allow_fp16_accumulation", True),
    "cuDNN": attribute(backends.cudnn, "enabled", False),
    "benchmark": attribute(backends.cudnn, "benchmark", True),
    "oneDNN": attribute(backends.mkldnn, "enabled", False),
    "attention": (partial(sdpa_kernel, SDPBackend.MATH), backends.cuda.flash_sdp_enabled),
    "attention order": (
        partial(sdpa_kernel, ATTENTION, set_priority=True),
        lambda: torch._C._get_sdp_priority_order()[0],
    ),
    "fast path": function(
        backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False
    ),
    "determinism": function(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "cast cache": (
        partial(torch.autocast, "cpu", enabled=False, cache_enabled=False),
        torch.is_autocast_cache_enabled,
    ),
    "stance": (partial(torch.compiler.set_stance, "force_eager"), stance),
}


def watching(look, seen):
    def forward(model, batch):
        seen.append(look())
        return model(batch)

    return forward


@pytest.mark.parametrize("name", SETTINGS)
def test_the_replay_has_the_setting_and_backward_keeps_its_own(name):
    (change, look), seen = SETTINGS[name], []
    with change():
        inside = look()
        loss = cached_loss(mlp(), split(data(6, 4), 2), coupled, forward=watching(look, seen))
    outside = look()
    seen.clear()
    loss.backward()
    assert seen == [inside] * 2 and look() == outside != inside


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "determinism"])
def test_a_setting_around_backward_alone_does_not_reach_the_replay(name):
    (change, look), seen = SETTINGS[name], []
    outside = look()
    loss = cached_loss(mlp(), split(data(6, 4), 2), coupled, forward=watching(look, seen))
    seen.clear()
    with change():
        inside = look()
        loss.backward()
        assert seen == [outside] * 2 and look() == inside


def test_a_failed_replay_puts_the_settings_back():
    model = mlp()
    with SETTINGS["dtype"][0](), sdpa_kernel(SDPBackend.MATH), Rounding():
        loss = cached_loss(model, split(data(6, 4), 2), coupled)
    model[0].weight.data.add_(1)
    with pytest.raises(GradCacheError, match="was changed"):
        loss.backward()
    assert torch.get_default_dtype() == torch.float32 and backends.cuda.flash_sdp_enabled()
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("lasts", [False, True])
def test_the_replay_has_the_default_device(lasts):
    """Even a default device that is still set is not in force inside a backward pass."""
    model, seen = mlp(), []
    twin, x = copy.deepcopy(model), data(6, 4)
    forward = watching(lambda: torch.empty(0).device.type, seen)
    with torch.device("meta"):
        loss = cached_loss(model, split(x, 2), coupled, forward=forward, check=False)
    seen.clear()
    with torch.device("meta") if lasts else nullcontext():
        loss.backward()
    coupled(twin(x)).backward()
    assert seen == ["meta"] * 2
    assert_same(model, twin)


class Rounding(TorchFunctionMode):
    """Changes the gradient of `tanh` and not its value, so no comparison of outputs notices."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result - result.detach() if func is torch.tanh else result


def compressing():
    return saved_tensors_hooks(lambda x: (x.detach().half(), x.dtype), lambda x: x[0].to(x[1]))


@pytest.mark.parametrize("surrounding", [Rounding, compressing])
def test_python_around_the_first_pass_acts_on_the_replay(surrounding):
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    with surrounding():
        loss, expected = cached_loss(model, split(x, 2), coupled), coupled(twin(x))
    (loss + expected).backward()
    assert_same(model, twin)


def test_backward_may_be_called_in_inference_mode():
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    loss = cached_loss(model, split(x, 2), coupled)
    with torch.inference_mode():
        loss.backward()
    coupled(twin(x)).backward()
    assert_same(model, twin)


def test_determinism_may_be_lifted_for_the_backward_pass():
    class Unsteady(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            return torch.empty_like(grad).put_(torch.arange(grad.numel()), grad)

    model, x = nn.Linear(4, 3).double(), data(6, 4)
    twin = copy.deepcopy(model)
    with SETTINGS["determinism"][0]():
        loss = cached_loss(model, split(x, 2), lambda z: coupled(Unsteady.apply(z)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "put_ does not have a deterministic")
        loss.backward()
    coupled(twin(x)).backward()
    assert_same(model, twin)
