import gc
import math

import pytest
import torch

from gradcache import GradCacheError
from gradcache.losses import CLIPLoss, ContrastiveLoss, NTXentLoss
from tests.support.dense_losses import assert_same, cosines, leaves, symmetric_entropy
from tests.support.loss_cases import is_fused
from tests.support.measure import peak_bytes


def test_each_call_keeps_its_own_logit_scale_until_backward():
    a, b, first, second = leaves((7, 5), (7, 5), (), (1,))
    loss = CLIPLoss(tile_size=2)
    scales = [first.exp(), second.exp(), 250.3]
    actual = sum(loss(a, b, scale) for scale in scales)
    expected = sum(symmetric_entropy(cosines(a, b) * scale) for scale in scales)
    assert loss.temperature.item() == 0.07
    assert_same(actual, expected, [a, b, first, second])


def test_a_temperature_schedule_leaves_earlier_calls_alone():
    a, b = leaves((7, 5), (7, 5))
    loss = CLIPLoss(0.3, tile_size=2).half()
    before = loss(a, b)
    loss.temperature = 0.1
    assert_same(before, symmetric_entropy(cosines(a, b) / 0.3), [a, b])
    assert_same(loss(a, b), symmetric_entropy(cosines(a, b) / 0.1), [a, b])


def test_a_learned_scale_is_clamped_but_can_start_on_the_bound():
    a, b = leaves((7, 5), (7, 5))
    loss = CLIPLoss(0.01, learnable=True)
    assert torch.autograd.grad(loss(a, b), loss.log_scale)[0] != 0
    loss.double().load_state_dict({"log_scale": torch.tensor([9.0])})
    expected = symmetric_entropy(cosines(a, b) * loss.log_scale.exp().clamp(max=100))
    assert_same(loss(a, b), expected, [a, b, loss.log_scale])


@pytest.mark.parametrize("tile_size", [2, None])
def test_second_derivatives(tile_size):
    assert torch.autograd.gradgradcheck(CLIPLoss(0.5, tile_size=tile_size), leaves((3, 2), (3, 2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile_size", [16, None])
def test_low_precision_at_a_scale_of_100(dtype, autocast, tile_size):
    a, b = leaves((50, 32), (50, 32), dtype=dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        actual = CLIPLoss(tile_size=tile_size)(a, b, torch.tensor(100, dtype=dtype))
    expected = symmetric_entropy(cosines(a.double(), b.double()) * 100)
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(x, [a, b]) for x in (actual, expected)))


def test_backward_inside_autocast():
    a, b = leaves((50, 32), (50, 32), dtype=torch.float32)
    expected = torch.autograd.grad(symmetric_entropy(cosines(a.double(), b.double()) * 100), [a, b])
    with torch.autocast("cpu", torch.bfloat16):
        actual = torch.autograd.grad(CLIPLoss(0.01, tile_size=16)(a, b), [a, b])
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("tile_size", [3, None])
def test_compiled(tile_size):
    a, b, scale = leaves((7, 5), (7, 5), ())
    loss = torch.compile(CLIPLoss(tile_size=tile_size), backend="aot_eager")
    expected = symmetric_entropy(cosines(a, b) * scale.exp())
    assert_same(loss(a, b, scale.exp()), expected, [a, b, scale])


@pytest.mark.slow
def test_a_compiled_loss_is_still_fused():
    torch.compiler.reset()
    a, b = leaves((7, 5), (7, 5))
    loss = CLIPLoss(tile_size=3)
    assert is_fused(lambda: torch.compile(loss, backend="aot_eager")(a, b).backward())


def peak(loss, rows, width):
    a, b = leaves((rows, width), (rows, width), dtype=torch.float32)
    gc.collect()  # tensors freed during the measurement would lower it
    return peak_bytes(lambda: loss(a, b).backward())


@pytest.mark.parametrize("kind", [CLIPLoss, NTXentLoss])
@pytest.mark.parametrize("rows", [128, 1280])
def test_few_copies_of_wide_inputs(kind, rows):
    assert peak(kind(), rows, 700) <= 4 * (2 * rows * 700 * 4)


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CLIPLoss(0), "positive"),
        (lambda: CLIPLoss(-1.0), "positive"),
        (lambda: CLIPLoss(math.nan), "positive"),
        (lambda: CLIPLoss(0.001, learnable=True), "clamped"),
        (lambda: CLIPLoss(tile_size=0), "tile_size"),
        (lambda: CLIPLoss()(X, X[:3]), "4 anchors and 3 candidates"),
        (lambda: CLIPLoss()(X, X[:, :2]), "widths 3 and 2"),
        (lambda: CLIPLoss()(X[:0], X[:0]), "no rows"),
        (lambda: CLIPLoss()(X, X[:, 0]), "rows, width"),
        (lambda: CLIPLoss()(X[None], X[None]), "Pool"),
        (lambda: CLIPLoss()({"x": X}, X), "type dict"),
        (lambda: CLIPLoss()(X, X, torch.ones(2)), "one number"),
        (lambda: CLIPLoss()(X, X, torch.tensor(-1.0)), "exp"),
        (lambda: CLIPLoss()(X, X, 0.0), "positive"),
        (lambda: CLIPLoss()(X, X, ids=torch.arange(3)), r"shape \[4\]"),
        (lambda: CLIPLoss()(X, X, ids=torch.ones(4)), "integers"),
        (lambda: NTXentLoss()(X), "two or more"),
        (lambda: NTXentLoss()(X, X[:2]), "same shape"),
        (lambda: ContrastiveLoss()(X), "No anchor has a positive"),
        (lambda: ContrastiveLoss()(X, views=3), "equal blocks"),
        (lambda: ContrastiveLoss()((X, X[:2]), X), r"\[4, 2\] rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(GradCacheError, match=message):
        call()
