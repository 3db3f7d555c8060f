"""What the whole family promises besides its values: hooks, checkpoints, errors and `step`."""

import math
from types import MethodType

import pytest
import torch

import gradcache
from gradcache import GradCacheError, losses
from tests.support.dense_losses import assert_same
from tests.support.loss_cases import KINDS, NAMES, Case, build, is_fused

HOOKED = ["clip", "siglip", "infonce-negatives", "ntxent", "dcl", "supcon"]


@pytest.mark.parametrize("name", NAMES)
def test_built_ins_are_fused(name):
    assert is_fused(lambda: Case(name, 7).actual(build(name, "fused")).backward())


@pytest.mark.parametrize("name", HOOKED)
@pytest.mark.parametrize("hook", ["similarity", "anchor_loss"])
@pytest.mark.parametrize(("on_instance", "tile_size"), [(False, 3), (True, None)])
def test_an_overridden_hook_is_never_fused(name, hook, on_instance, tile_size):
    def doubled(self, *args):
        return 2 * getattr(KINDS[name], hook)(self, *args)

    kind = KINDS[name] if on_instance else type("Doubled", (KINDS[name],), {hook: doubled})
    case, loss = Case(name, 7), kind(tile_size=tile_size)
    if on_instance:
        setattr(loss, hook, MethodType(doubled, loss))
    expected = case.expected(6.0) if hook == "similarity" else 2 * case.expected(3.0)
    assert_same(case.actual(loss, logit_scale=3.0), expected, case.inputs)


def test_an_overridden_bias_is_never_fused():
    case, kind = Case("siglip", 7), type("Biased", (losses.SigLIPLoss,), {"bias": 1.5})
    assert_same(case.actual(kind(tile_size=3)), case.expected(10.0, 1.5), case.inputs)


@pytest.mark.parametrize("name", NAMES)
def test_state_dict_formats(name):
    expected = {"log_scale": torch.tensor([math.log(2)])}
    if name == "siglip":
        expected["logit_bias"] = torch.tensor([-10.0])
    if name == "matryoshka":
        expected = {"loss.log_scale": expected["log_scale"]}
    assert build(name).state_dict() == {}
    saved = build(name, temperature=0.5, learnable=True).state_dict()
    torch.testing.assert_close(dict(saved), expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "maxsim-negatives"])
def test_through_step(name):
    case, encoder = Case(name, 7), torch.nn.Linear(5, 5).double()
    loss = build(name, "fused", temperature=0.3, learnable=True).double()
    data = [x.detach() for x in case.inputs]

    def forward(encoder, rows):
        outputs = [encoder(x[rows]) for x in data]
        if name.startswith("maxsim"):
            return [(x, mask[rows]) for x, mask in zip(outputs, case.masks, strict=True)]
        return [*outputs, case.labels[rows]] if name.startswith("supcon") else outputs

    actual = gradcache.step(encoder, torch.arange(7).split(2), loss, forward=forward)
    case.inputs = [encoder(x) for x in data]
    log_scale, *bias = loss.parameters()
    expected = case.expected(log_scale.exp(), *bias)
    parameters = [*encoder.parameters(), *loss.parameters()]
    torch.testing.assert_close(
        [actual, *(p.grad for p in parameters)],
        [expected, *torch.autograd.grad(expected, parameters)],
        rtol=1e-10,
        atol=1e-10,
    )


@pytest.mark.parametrize("name", ["clip", "siglip", "infonce"])
@pytest.mark.parametrize("temperature", [0, -0.1, math.inf])
def test_a_temperature_must_be_positive(name, temperature):
    with pytest.raises(GradCacheError, match="positive"):
        build(name, temperature=temperature)


X, TOKENS, MASK = torch.ones(4, 3), torch.ones(4, 2, 3), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.SigLIPLoss()(X, X[:3]), "4 anchors and 3 candidates"),
        (lambda: losses.SigLIPLoss()(X, X[:, :2]), "widths 3 and 2"),
        (lambda: losses.SigLIPLoss()(X, X, 1.0, torch.ones(2)), "one number"),
        (lambda: losses.InfoNCELoss()(X, X[:3]), "negatives="),
        (lambda: losses.InfoNCELoss()(X, X, X[:, :2]), "widths 3 and 2"),
        (lambda: losses.InfoNCELoss()(X, X, TOKENS[:3]), "4 queries"),
        (lambda: losses.DCLLoss()(X), "DCLLoss takes two or more"),
        (lambda: losses.DCLLoss()(X, X[:, :2]), "same shape"),
        (lambda: losses.SupConLoss()(X, torch.arange(3)), r"shape \[4\]"),
        (lambda: losses.SupConLoss()(TOKENS, torch.arange(8)), r"shape \[4\]"),
        (lambda: losses.SupConLoss()(X, torch.ones(4)), "integers"),
        (lambda: losses.SupConLoss()(X, [0, 0, 1, 1]), "type list"),
        (lambda: losses.MaxSimLoss()(TOKENS, TOKENS), "pair of"),
        (lambda: losses.MaxSimLoss()((TOKENS, MASK), (TOKENS, X)), "documents must be"),
        (lambda: losses.MaxSimLoss()((TOKENS, MASK), (TOKENS[:3], MASK[:3])), "3 candidates"),
        (lambda: losses.MaxSimLoss()((TOKENS, MASK), (TOKENS[..., :2], MASK)), "widths 3 and 2"),
        (lambda: losses.MatryoshkaLoss(losses.CLIPLoss, [2]), "such as"),
        (lambda: losses.MatryoshkaLoss(losses.CLIPLoss(), [0]), "positive widths"),
        (lambda: losses.MatryoshkaLoss(losses.CLIPLoss(), [2], [1, 1]), "2 weights"),
        (lambda: losses.MatryoshkaLoss(losses.CLIPLoss(), [4])(X, X), "width 3"),
        (lambda: losses.MatryoshkaLoss(losses.CLIPLoss(), [2, 3])(X, X[:, :2]), "3 and 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(GradCacheError, match=message):
        call()


def test_the_ways_in_which_people_give_a_temperature():
    class Attribute(losses.CLIPLoss):
        temperature = 0.25

    class Computed(losses.CLIPLoss):
        temperature = property(lambda self: torch.tensor(0.25))

    a, b = torch.randn(2, 5, 3, dtype=torch.float64)
    expected = losses.CLIPLoss(0.25)(a, b)
    for loss in (Attribute(), Computed(), losses.CLIPLoss(torch.tensor(0.25))):
        torch.testing.assert_close(loss(a, b), expected, rtol=0, atol=1e-10)
    with pytest.raises(GradCacheError, match="learnable=True"):
        losses.CLIPLoss(torch.nn.Parameter(torch.tensor(0.25)))
    with pytest.raises(GradCacheError, match="learnable=True"):
        Attribute().temperature = torch.nn.Parameter(torch.tensor(0.25))


def test_clip_takes_the_bias_that_some_of_open_clips_models_return():
    a, b = torch.randn(2, 5, 3)
    assert losses.CLIPLoss()(a, b, 3.0, logit_bias=-10.0) == losses.CLIPLoss()(a, b, 3.0)


def test_a_schedule_reaches_the_loss_inside_matryoshka():
    loss, (a, b) = losses.MatryoshkaLoss(losses.CLIPLoss(), [4]), torch.randn(2, 5, 4)
    loss.temperature = 0.5
    assert loss.temperature == 0.5 and loss(a, b) == losses.CLIPLoss(0.5)(a, b)
