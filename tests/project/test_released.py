"""What worked with the releases, commits 624a544 and d67a2a4, still works.

The files in `released/` were written by the code of 624a544. `record_release.py` ran it, and says
how each file was made. d67a2a4 writes the same formats, and adds the snippets of its manual.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch

import gradcache
from tests.project import interface
from tests.project.manual import with_a_tiny_model
from tests.project.record_release import (
    LOSSES,
    RELEASED,
    SIMCLR_OPTIONS,
    learnable_loss,
    train_loss,
)
from tests.support import trainer_task, trainers
from tests.support.paths import ROOT
from tests.support.reference import coupled, data, mlp


def recorded(name):
    return json.loads((RELEASED / name).read_text())


def load(path):
    return torch.load(path, weights_only=True)


SIGNATURES, FLAGS = recorded("signatures.json"), recorded("flags.json")


def is_compatible(released, current):
    """Whether `current` only adds optional parameters that move no released position."""

    def by_position(parameters):
        return [each for each in parameters if "POSITIONAL" in each]

    kept = [each for each in current if each in released]
    added = [each for each in current if each not in released]
    positions = by_position(released)
    return (
        kept == released
        and by_position(current)[: len(positions)] == positions
        and all("=" in each or " VAR_" in each for each in added)
    )


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_only_gain_optional_parameters(name):
    assert is_compatible(SIGNATURES[name], interface.parameters(name))


def test_the_comparison_of_signatures_tells_additions_from_changes():
    a, b, c = "a POSITIONAL_OR_KEYWORD", "b POSITIONAL_OR_KEYWORD=1", "c KEYWORD_ONLY=1"
    new = "new POSITIONAL_OR_KEYWORD=0"
    assert is_compatible([a, b, c], [a, b, new, "other KEYWORD_ONLY=0", c])
    changes = [a, c], [b, a, c], [a, new, b, c], [a, b, "c KEYWORD_ONLY=2"]
    for changed in (*changes, [a, b, c, "required KEYWORD_ONLY"]):
        assert not is_compatible([a, b, c], changed)


@pytest.mark.parametrize("call", [gradcache.cached_loss, gradcache.verify])
def test_the_released_options_of_step_are_taken_by(call):
    options = {"forward": None, "device": None, "scaler": None, "batch_norm": "exact"}
    options |= {"memory": None, "offload": "auto", "progress": False, "check": True}
    result = call(mlp(), gradcache.split(data(4, 4), 2), coupled, **options)
    assert result.ok if call is gradcache.verify else result.requires_grad


def test_the_listed_attributes_remain():
    class Hooked(gradcache.losses.CLIPLoss):
        def anchor_loss(self, scores, pairs):
            assert isinstance(pairs, gradcache.losses.Pairs)
            assert pairs.positive.shape == pairs.negative.shape == pairs.valid.shape == (3, 3)
            assert pairs.index.tolist() == [0, 1, 2]
            return scores.sum(1) * 0 + self.temperature

    assert Hooked(temperature=0.25)(data(3, 2), data(3, 2)).item() == pytest.approx(0.25)
    assert issubclass(gradcache.GradCacheError, Exception)


@pytest.mark.parametrize("script", FLAGS)
def test_the_examples_keep_their_flags(script):
    current = interface.flags(ROOT / "examples" / script)
    for flag, released in FLAGS[script].items():
        assert flag in current
        assert {**current[flag], "choices": None} == {**released, "choices": None}, flag
        if (choices := current[flag]["choices"]) is not None:
            assert released["choices"] and set(released["choices"]) <= set(choices), flag
    assert not any(current[flag]["required"] for flag in current.keys() - FLAGS[script].keys())


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_s_state_loads_and_trains_on(name):
    record, loss = load(RELEASED / "losses.pt")[name], learnable_loss(name)
    assert all(not torch.equal(x, record["state"][key]) for key, x in loss.state_dict().items())
    loss.load_state_dict(record["state"])
    torch.testing.assert_close(loss.state_dict(), record["state"], rtol=0, atol=0)
    values = [train_loss(loss, record["inputs"]) for _ in range(2)]
    assert values == pytest.approx(record["values"], rel=1e-10)


def test_a_trainer_s_checkpoint_resumes_with_its_loss():
    saved = load(RELEASED / "trainer" / "loss.pt")
    with trainers.fresh() as directory:
        shutil.copytree(RELEASED / "trainer", Path(directory, "checkpoint-1"))
        trainer, seen = trainers.make(directory), []
        trainer.loss_fn.register_forward_pre_hook(lambda m, _: seen.append(m.log_scale.item()))
        trainer.train(resume_from_checkpoint=True)
    assert list(saved) == ["log_scale"] and seen[0] == saved["log_scale"].item()
    trainer_task.assert_trained(trainer.model, trainer.loss_fn)


@pytest.mark.slow
def test_a_simclr_checkpoint_resumes(tmp_path, capsys):
    checkpoint, expected = tmp_path / "gradcache.pt", recorded("simclr_losses.json")
    checkpoint.write_bytes(lzma.decompress((RELEASED / "simclr.pt.xz").read_bytes()))
    interface.run_example(ROOT / "examples/simclr.py", *SIMCLR_OPTIONS.split(), "--out", tmp_path)
    assert "holds 2 of 4 steps" in capsys.readouterr().out
    losses = load(checkpoint)["losses"]
    assert losses[:2] == expected[:2]
    # The third loss depends on the saved weights, and the fourth on the optimizer's state too.
    assert losses[2:] == pytest.approx(expected[2:], rel=1e-3)


SNIPPETS = [str(page.relative_to(RELEASED)) for page in sorted(RELEASED.rglob("*.txt"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", SNIPPETS)
def test_the_released_manuals_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = with_a_tiny_model((RELEASED / page).read_text())
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
