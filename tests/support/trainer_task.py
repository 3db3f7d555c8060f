"""One task for all trainers, and its result under plain full-batch autograd."""

import contextlib
import os
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from gradcache.losses import CLIPLoss

ROWS, UPDATES, ACCUMULATION = 12, 3, 2  # Rows of a batch, over all ranks.
RATE, MAX_NORM = 0.3, 1.5


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)
        )
        self.text = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, image, text, **ignored):
        return self.image(image), self.text(text)


def task(dtype=torch.float64):
    """The model, the loss, and the rows of three updates."""
    torch.manual_seed(0)
    count = ROWS * UPDATES * ACCUMULATION
    images, texts = torch.randn(count, 6, dtype=dtype), torch.randn(count, 5, dtype=dtype)
    rows = [{"image": x, "text": y, "labels": 1} for x, y in zip(images, texts, strict=True)]
    return Towers().to(dtype), CLIPLoss(temperature=0.5, learnable=True).to(dtype), rows


def dense_loss(model, loss_fn, rows):
    batch = torch.utils.data.default_collate(rows)
    image, text = (F.normalize(z, dim=1) for z in model(**batch))
    (log_scale,) = loss_fn.parameters()
    logits, target = log_scale.exp() * image @ text.T, torch.arange(len(rows))
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2


def parameters(model, loss_fn):
    return [*model.parameters(), *loss_fn.parameters()]


def sgd(weights):
    return torch.optim.SGD(weights, RATE, momentum=0.9)


def reference(dtype=torch.float64):
    model, loss_fn, rows = task(dtype)
    weights, norms = parameters(model, loss_fn), []
    optimizer = sgd(weights)
    for index, start in enumerate(range(0, len(rows), ROWS), 1):
        (dense_loss(model, loss_fn, rows[start : start + ROWS]) / ACCUMULATION).backward()
        if index % ACCUMULATION == 0:
            norms.append(nn.utils.clip_grad_norm_(weights, MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
    # Clipping acts, but not always: it would hide a gradient of the wrong size.
    assert min(norms) < MAX_NORM < max(norms), norms
    return model, loss_fn


def assert_trained(model, loss_fn, dtype=torch.float64, tolerance=1e-9):
    for ours, theirs in zip((model, loss_fn), reference(dtype), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)


def validation_loss(rows):
    model, loss_fn = reference()
    return dense_loss(model.eval(), loss_fn, rows).item()


class Products(torch.utils._python_dispatch.TorchDispatchMode):
    """The dtypes of the towers' first matrix products, in whatever way the towers are run.

    The audit switches off an autocast that surrounds the step, so such a step needs `check=False`.
    """

    def __init__(self):
        super().__init__()
        self.dtypes = {6: [], 5: []}  # For each row, by the width of the input.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            width, hidden = args[-1].shape
            if hidden == 8 and width in self.dtypes:
                self.dtypes[width] += [args[-1].dtype] * len(args[-2])
        return function(*args, **(kwargs or {}))

    def assert_bf16_twice(self, rows):
        for dtypes in self.dtypes.values():
            assert len(dtypes) > rows, "nothing was replayed"
            assert set(dtypes) == {torch.bfloat16}


@contextlib.contextmanager
def launched(rank, world):
    """What torchrun would set. The process group is up already, so no port is opened."""
    settings = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1"}
    settings = settings | {"MASTER_PORT": 0} if world > 1 else {}
    with mock.patch.dict(os.environ, {key: str(value) for key, value in settings.items()}):
        yield
