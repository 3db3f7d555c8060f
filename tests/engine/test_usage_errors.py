"""Mistyped calls get a message that names the slip. Harmless ones get a warning."""

import copy
import io

import pytest
import torch
from torch.utils.data import TensorDataset

from gradcache import GradCacheError, cached_loss, group, split, step, verify
from gradcache.losses import CLIPLoss
from tests.support.reference import coupled, data, mlp

X, Y = data(4, 4), data(4, 4)
PAIRS = list(zip(split(X, 2), split(Y, 2), strict=True))
TOWERS = {"model": (mlp(), mlp()), "loss_fn": CLIPLoss()}


def call(function=step, **arguments):
    return function(**{"model": mlp(), "batches": split(X, 2), "loss_fn": coupled, **arguments})


@pytest.mark.parametrize("function", [step, cached_loss, verify])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": (split(X, 2), split(Y, 2))}, r"2 streams.*\(model, model\)"),
        ({"batches": [split(X, "auto")] * 2}, r"2 streams.*\(model, model\)"),
        ({"batches": (X, torch.arange(4))}, r"parts of one batch.*split\(\(x, y\)"),
        ({"batches": (X, X), "loss_fn": CLIPLoss()}, "parts of one batch"),
        ({"batches": (X, X)}, "parts of one batch"),
        ({"batches": TensorDataset(X)}, "is a data set"),
        ({"batches": TensorDataset(data(2, 2, 4))}, "is a data set"),
        ({**TOWERS, "batches": PAIRS}, "zipped"),
        ({"model": split(X, 2), "batches": mlp()}, "model comes first"),
        ({"model": (split(X, 2),) * 2, "batches": (mlp(), mlp())}, "model comes first"),
        ({**TOWERS, "batches": next(iter(group(PAIRS, 2)))}, r"one stream\b.*zip\(\*batches\)"),
        ({**TOWERS, "batches": split(X, "auto")}, "it is one stream"),
        ({"scaler": torch.amp.GradScaler}, "is the class"),
        ({"forward": lambda m, x: None}, "forward returned None"),
        (
            {"model": (mlp(),) * 5, "batches": (split(X, 2),) * 5, "loss_fn": CLIPLoss()},
            r"columns of negatives.*InfoNCELoss\(\)",
        ),
        (
            {"model": (mlp(),) * 3, "batches": (split(X, 2),) * 3, "loss_fn": CLIPLoss()},
            r"InfoNCELoss\(symmetric=True\)",
        ),
    ],
)
def test_refused(arguments, message, function):
    with pytest.raises(GradCacheError, match=message):
        call(function, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offload": "cpu"}, "names a directory"),
        ({"memory": 6}, '"6GiB"'),
        ({"check": "false"}, "counts as True"),
    ],
)
def test_accepted_with_a_warning(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=message):
        call(**arguments)


@pytest.mark.filterwarnings("error")
def test_zipped_streams_are_refused_and_unzipped_pairs_are_not():
    with pytest.raises(GradCacheError, match="do not zip"):
        call(**TOWERS, batches=zip(split(X, 2), split(Y, 2), strict=True))
    call(**TOWERS, batches=zip(*PAIRS, strict=True))
    call(**TOWERS, batches=list(zip(*PAIRS, strict=True)))
    call(**TOWERS, batches=zip(*next(iter(group(PAIRS, 2))), strict=True))
    call(**TOWERS, batches=zip(*split((X, Y), 2), strict=True))
    call(batches=X.split(2), memory=0)


def test_the_result_of_step_is_not_a_loss_to_backpropagate():
    with pytest.raises(RuntimeError, match="does not require grad"):
        call().backward()
    with pytest.raises(GradCacheError, match="use `cached_loss`"):
        call(loss_fn=lambda z: call())


def test_the_result_of_step_is_saved_as_a_plain_tensor():
    loss, file = call(), io.BytesIO()
    torch.save([loss, copy.deepcopy(loss)], file)
    file.seek(0)
    assert type(loss) is torch.Tensor and torch.load(file, weights_only=True) == [loss, loss]


def test_group_wants_a_loader():
    with pytest.raises(GradCacheError, match=r"group\(loader, count\)"):
        group(3, 2)
