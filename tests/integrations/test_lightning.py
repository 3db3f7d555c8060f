"""Lightning's precisions, its two packages, and Fabric's check of the backward pass."""

import copy
import importlib
import runpy
import sys
import types

import lightning
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradcache
from gradcache.integrations.lightning import HostBatches
from tests.support.paths import ROOT
from tests.support.reference import assert_same, coupled, data, mlp

QUIET = {"accelerator": "cpu", "max_steps": 1, "barebones": True}


class Constants(nn.Module):
    """Makes tensors of the default dtype, and notes that dtype."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.dtypes = nn.Linear(4, 6), nn.Linear(6, 3), set()

    def forward(self, x):
        self.dtypes.add(torch.get_default_dtype())
        hidden = self.first(x) + torch.zeros(len(x), 6) + torch.sin(torch.arange(6) * 17.3)
        return self.last((hidden * (torch.rand(hidden.shape) > 0.2)).tanh())


class Task(lightning.LightningModule):
    def __init__(self, model, is_cached):
        super().__init__()
        self.model, self.is_cached = model, is_cached

    def training_step(self, batch):
        torch.manual_seed(1)
        if self.is_cached:
            return gradcache.cached_loss(self.model, gradcache.split(batch[0], 4), coupled)
        return coupled(torch.cat([self.model(piece) for piece in batch[0].split(4)]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def gradient(model):
    return torch.cat([parameter.grad.double().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.bfloat16)]
)
def test_the_replay_has_the_default_dtype_of_a_true_precision(precision, dtype):
    model, loader = Constants(), DataLoader(TensorDataset(torch.randn(8, 4)), 8)
    twin = copy.deepcopy(model)
    for task in Task(model, is_cached=True), Task(twin, is_cached=False):
        lightning.Trainer(precision=precision, **QUIET).fit(task, loader)
    assert model.dtypes == {dtype} and torch.get_default_dtype() == torch.float32
    error = (gradient(model) - gradient(twin)).norm() / gradient(twin).norm()
    assert error <= torch.finfo(dtype).eps


PROGRAM = """
import torch, gradcache
{imports}
from tests.support.reference import coupled

class Model({bases}):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return gradcache.cached_loss(self.model, gradcache.split(batch[0], 2), coupled)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)
"""


def declare(monkeypatch, imports, bases, base=HostBatches):
    """The class that a file with these imports declares."""
    file = types.ModuleType("a_user_s_file")
    file.HostBatches = base
    monkeypatch.setitem(sys.modules, file.__name__, file)
    exec(PROGRAM.format(imports=imports, bases=bases), vars(file))
    return file.Model


def assert_trains_on_the_host(kind, package, monkeypatch):
    monkeypatch.setattr(package.core.hooks, "move_data_to_device", None)
    model, x = mlp(), data(6, 4)
    twin = copy.deepcopy(model)
    package.Trainer(**QUIET).fit(kind(model), DataLoader(TensorDataset(x), 6))
    coupled(twin(x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize(
    ("imports", "bases", "package"),
    [
        ("import pytorch_lightning as pl", "HostBatches", pytorch_lightning),
        ("from pytorch_lightning import Trainer", "HostBatches", pytorch_lightning),
        ("from pytorch_lightning import LightningModule as B", "HostBatches, B", pytorch_lightning),
        ("", "HostBatches", lightning.pytorch),
        ("import lightning, pytorch_lightning", "HostBatches", lightning.pytorch),
        ("from pytorch_lightning import seed_everything", "HostBatches", lightning.pytorch),
    ],
)
def test_host_batches_follows_the_package_in_use(monkeypatch, imports, bases, package):
    assert_trains_on_the_host(declare(monkeypatch, imports, bases), package, monkeypatch)


def test_host_batches_needs_only_one_of_the_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    base = runpy.run_path(ROOT / "gradcache/integrations/lightning.py")["HostBatches"]
    kind = declare(monkeypatch, "", "HostBatches", base)
    assert_trains_on_the_host(kind, pytorch_lightning, monkeypatch)


def test_bases_from_both_packages_are_refused():
    class Ours(HostBatches):
        pass

    with pytest.raises(gradcache.GradCacheError, match="bases from both"):

        class Both(Ours, pytorch_lightning.LightningModule):
            pass


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("size", [2, "auto"])
def test_fabric_s_mixed_precision_takes_a_step_and_keeps_its_own_check(package, size):
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", precision="bf16-mixed")
    plain, x = mlp().float(), torch.randn(8, 4)
    model, twin = fabric.setup(copy.deepcopy(plain)), fabric.setup(plain)
    gradcache.step(model, gradcache.split(x, size), coupled)
    fabric.backward(coupled(twin(x)))
    error = (gradient(model) - gradient(twin)).norm() / gradient(twin).norm()
    assert error <= torch.finfo(torch.bfloat16).eps
    for loss in coupled(model(x)), gradcache.cached_loss(model, gradcache.split(x, size), coupled):
        with pytest.raises(RuntimeError, match=r"fabric\.backward"):
            loss.backward()


def test_a_backward_pass_of_fabric_s_own_is_not_skipped():
    class Halving(lightning.fabric.plugins.Precision):
        def backward(self, tensor, *args, **kwargs):
            super().backward(tensor / 2, *args, **kwargs)

    fabric, twin, x = lightning.Fabric(accelerator="cpu", plugins=Halving()), mlp(), data(6, 4)
    model = fabric.setup(copy.deepcopy(twin))
    with pytest.raises(gradcache.GradCacheError, match=r"Halving\.backward"):
        gradcache.step(model, gradcache.split(x, 2), coupled)
    fabric.backward(gradcache.cached_loss(model, gradcache.split(x, 2), coupled))
    (coupled(twin(x)) / 2).backward()
    assert_same(model, twin)


def test_fabrics_with_different_scalers_are_refused():
    def tower():
        scaler = torch.amp.GradScaler("cpu")
        plugin = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return lightning.Fabric(accelerator="cpu", plugins=plugin).setup(nn.Linear(4, 3))

    streams = [gradcache.split(torch.randn(4, 4), 2)] * 2
    with pytest.raises(gradcache.GradCacheError, match="different gradient scalers"):
        gradcache.step((tower(), tower()), streams, gradcache.losses.CLIPLoss())
