"""The examples train on a CUDA device, in float32 and under autocast."""

import ast
import statistics
from itertools import islice

import pytest
import simclr
import torch

import gradcache
from tests.support.paths import ROOT

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("autocast", [False, True])]
MINIMAL = sorted((ROOT / "examples" / "minimal").glob("[a-z]*.py"))


@pytest.fixture
def losses(autocast, monkeypatch):
    """The loss of each step, which runs under autocast if the test asks for that."""
    step, found = gradcache.step, []

    def noting(*arguments, **options):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = step(*arguments, **options)
        assert loss.is_cuda
        found.append(loss.item())
        return loss

    monkeypatch.setattr(gradcache, "step", noting)
    return found


def test_simclr_learns_from_handwritten_digits(losses, tmp_path, monkeypatch):
    monkeypatch.setattr(simclr, "draw", lambda *_: None)
    options = "--data digits --device cuda --batch 64 --micro-batch 16 --steps 12"
    simclr.main([*options.split(), "--out", str(tmp_path)])
    saved = torch.load(tmp_path / "gradcache.pt")
    assert all(tensor.is_cuda for tensor in saved["model"].values())
    assert statistics.mean(saved["losses"][-3:]) < statistics.mean(saved["losses"][:3])


class ShortBar(list):
    """In place of tqdm: an epoch is its first batch, a few times over."""

    def __init__(self, batches, desc):
        super().__init__(list(islice(batches, 1)) * 4)

    def set_postfix(self, **values):
        pass


@pytest.mark.parametrize("path", MINIMAL, ids=lambda path: path.stem)
def test_a_minimal_example_lowers_its_loss(path, losses):
    namespace = {"__name__": "__main__"}
    for statement in ast.parse(path.read_text()).body:
        namespace.update(tqdm=ShortBar, EPOCHS=1, BATCH=32)
        exec(compile(ast.Module([statement], []), path, "exec"), namespace)
    assert len(losses) == 4 and losses[-1] < losses[0]
