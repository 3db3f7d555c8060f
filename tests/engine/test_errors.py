import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.reference import Apply, coupled, mlp

X = torch.linspace(-1, 1, 28, dtype=torch.float64).view(7, 4)


def varying(function):
    """A forward whose output differs in the short last micro-batch."""
    return {"forward": lambda model, x: function(model(x), len(x) == 1)}


def unchecked(function):
    """Without the audit, which would come upon the difference first."""
    return {**varying(function), "check": False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "no micro-batches"),
        ({"batches": iter(())}, "generator is empty the second"),
        ({"batches": X}, r"gradcache\.split"),
        ({"batches": X.numpy()}, r"gradcache\.split"),
        ({"batches": {"input": X}}, r"gradcache\.split"),
        ({"batches": None}, "iterable of micro-batches"),
        ({"batches": split((X, torch.arange(7)), 2)}, r"forward=lambda model, b: \(model\(b\[0\]"),
        ({"batches": split({"pixels": X}, 2)}, r"keywords \['pixels'\]"),
        ({"loss_fn": lambda z: z.sum(1)}, r"scalar, but has shape \(7,\)"),
        ({"loss_fn": lambda z: z.sum().item()}, "returned a float"),
        ({"loss_fn": lambda z: z.detach().sum()}, "does not depend on anything trainable"),
        ({"loss_fn": lambda a, b: a.sum()}, "loss cannot take the model's output"),
        ({"loss_fn": CLIPLoss}, r"such as `CLIPLoss\(\)`"),
        (unchecked(lambda z, last: (z,) if last else z), "micro-batch 3, the structure is a tuple"),
        (varying(lambda z, last: (z, None if last else z)), r"output\[1\] cannot be joined.*None"),
        (varying(lambda z, last: (z, "b" if last else "a")), r"output\[1\] cannot be joined.*'b'"),
        (unchecked(lambda z, last: z[:, :2] if last else z), r"\(1, 2\) in micro-batch 3"),
        (varying(lambda z, last: z.float() if last else z), "float32.* in micro-batch 3"),
        (varying(lambda z, last: z.sum() if last else z), "cannot be joined"),
        (
            {
                **varying(lambda z, last: (z[:, : 3 - last], torch.full((len(z), 3 - last), 7))),
                "loss_fn": lambda z, weights: coupled(z * weights),
            },
            "mask",
        ),
        (
            {"forward": lambda m, x: (m(x), m(x).mean()), "loss_fn": lambda z, s: coupled(z) + s},
            r"output\[1\] has no row for each sample",
        ),
        (
            {"forward": lambda m, x: m(x).mean(), "loss_fn": lambda z: z, "check": False},
            r"output has no batch dimension.* micro-batch 1",
        ),
        ({"forward": lambda m, x: torch.distributions.Normal(m(x), 1)}, "output is a Normal"),
        ({"model": nn.Embedding(3, 3, scale_grad_by_freq=True)}, "count words"),
        ({"batch_norm": "ghost"}, '"exact" or "micro"'),
        ({"scaler": True}, "GradScaler"),
        ({"device": "abacus"}, "device='abacus' cannot be used"),
        ({"forward": "encode"}, "must be a function"),
        ({"forward": lambda batch: batch}, r"function of \(model, micro_batch\)"),
        ({"model": nn.ModuleList([mlp()])}, "towers as a tuple"),
        ({"model": (mlp(), mlp()), "batches": split((X, X), 4)}, "but it is one stream"),
        (
            {"forward": lambda m, x: m(x)[None], "batches": split(X[:6], 2), "check": False},
            "on dimension 1",
        ),
        ({"model": torch.sin}, "must be an nn.Module"),
        ({"model": (mlp(), mlp())}, "one stream of micro-batches for each"),
        ({"model": (mlp(), mlp()), "batches": (X, X)}, r"`batches\[0\]`.*split"),
        ({"model": [mlp()], "batches": [[X]], "forward": [None] * 2}, "2 entries for 1 towers"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(arguments, message):
    model = mlp()
    with pytest.raises(GradCacheError, match=message):
        step(**{"model": model, "batches": split(X, 2), "loss_fn": coupled, **arguments})
    assert all(p.grad is None for p in model.parameters())


def test_a_frozen_model_is_explained():
    with pytest.raises(GradCacheError, match="frozen parameters"):
        step(mlp().requires_grad_(False), split(X, 2), coupled)


def test_the_models_own_type_error_is_left_alone():
    with pytest.raises(TypeError, match="unsupported operand") as caught:
        step(mlp(Apply(lambda m, x: None + 1)), split(X, 2), coupled)
    assert not isinstance(caught.value, GradCacheError)


@pytest.mark.parametrize("call", [cached_loss, verify])
def test_a_misspelt_option_is_explained(call):
    with pytest.raises(GradCacheError, match=r"no option `batchnorm`.*'batch_norm'"):
        call(mlp(), split(X, 2), coupled, batchnorm="micro")
