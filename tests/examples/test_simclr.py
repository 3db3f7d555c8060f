"""The SimCLR example, run small."""

import copy
import itertools
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import simclr
import torch
from _shared.measure import peak_bytes
from _vision import forecast, side_by_side
from _vision.checkpoint import CheckpointError, TrainingRun
from _vision.command_line import RunSettings
from _vision.evaluate import calibrated, linear_probe, nearest_neighbours
from _vision.images import Data, DataError, Images, load, to_float
from _vision.networks import ENCODERS, SimCLR
from _vision.views import Views
from lightly.loss import NTXentLoss
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from tests.support.reference import assert_same

pytestmark = pytest.mark.slow


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(15):
        path = tmp_path / "photos" / "abc"[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20, 24, 3), dtype=np.uint8)).save(path)
    return tmp_path / "photos"


@pytest.fixture
def no_picture(monkeypatch):
    """Drawing takes longer than these tests' training."""
    monkeypatch.setattr(simclr, "draw", lambda *_: None)


def arguments(folder, out, *more):
    small = "--image-size 16 --batch 5 --steps 6 --save-every 2 --device cpu"
    return ["--data", str(folder), "--out", str(out), *small.split(), *more]


def saved(out, name="gradcache"):
    return torch.load(out / f"{name}.pt", weights_only=True)


def interrupt(options, after):
    """Runs the example, and presses Ctrl-C when it has taken this many steps in all."""
    rate, taken = simclr.learning_rate, itertools.count()

    def interrupting(step, settings):
        if next(taken) == after:
            raise KeyboardInterrupt
        return rate(step, settings)

    with mock.patch.object(simclr, "learning_rate", interrupting), pytest.raises(KeyboardInterrupt):
        simclr.main(options)


@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize(
    ("method", "normalised", "contrasted"),
    [("gradcache", 8, 8), ("micro-norm", 2, 8), ("accumulation", 2, 2)],
)
def test_gradient_is_that_of_plain_autograd(method, normalised, contrasted, norm):
    settings = RunSettings(batch=8)
    views = torch.randn(8, 2, 1, 12, 12, dtype=torch.float64)
    model = SimCLR("small", norm, 1, 12).double()
    plain = copy.deepcopy(model)
    parts = [plain.head(plain.encoder(part.flatten(0, 1))) for part in views.split(normalised)]
    first, second = (torch.cat(parts)[view::2].split(contrasted) for view in range(2))
    losses = map(NTXentLoss(settings.temperature), first, second)
    expected = torch.stack(list(losses)).mean()
    expected.backward()

    loss = simclr.METHODS[method](model, views, settings)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-10)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-10)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-10)


def test_calibration_takes_the_statistics_of_one_batch_and_spares_the_encoder():
    encoder = SimCLR("small", "batch", 1, 12).encoder
    pixels = torch.randint(256, (9, 1, 12, 12), dtype=torch.uint8)
    before, plain = copy.deepcopy(encoder.state_dict()), copy.deepcopy(encoder)
    torch.optim.swa_utils.update_bn([to_float(pixels)], plain)
    torch.testing.assert_close(calibrated(encoder, pixels, 4).state_dict(), plain.state_dict())
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_compare_leaves_micro_norm_out_without_batch_norm(photos, tmp_path, no_picture):
    results = simclr.main(arguments(photos, tmp_path, "--compare", "--norm", "group"))
    assert list(results) == ["untrained", "accumulation", "gradcache"]


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_step_holds_a_small_part_of_the_full_batch(norm):
    model, views = SimCLR("small", norm, 1, 28), torch.randn(128, 2, 1, 28, 28)
    full = peak_bytes(lambda: NTXentLoss(0.1)(*model(views)).backward())
    assert 0 < simclr.step_memory(simclr.true_batch, model, views, RunSettings()) < full / 10


def test_it_learns_on_digits_and_draws_the_report(tmp_path, capsys):
    options = "--data digits --batch 32 --micro-batch 16 --steps 60 --device cpu"
    results = simclr.main([*options.split(), "--out", str(tmp_path)])
    assert results["gradcache"].scores.knn > results["untrained"].scores.knn
    losses = results["gradcache"].losses
    assert len(losses) == 60 and np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])
    assert f"{results['gradcache'].scores.knn:.1%}" in capsys.readouterr().out
    assert np.asarray(Image.open(tmp_path / "report.png")).std() > 10


def test_the_data_and_a_measured_duration_are_named_before_the_training(
    photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(simclr, "seconds", lambda *_: 20.0)  # For a step, and for making a batch.
    interrupt(arguments(photos, tmp_path), after=0)
    printed = capsys.readouterr().out
    assert f"12 training and 3 held-out images in {photos}" in printed
    assert "about 4 minutes" in printed


def test_side_by_side_resumes_to_the_weights_of_training_in_turn(
    photos, tmp_path, monkeypatch, capsys, no_picture
):
    monkeypatch.setattr(forecast, "WORTH_WORKERS", 0)
    monkeypatch.setattr(side_by_side, "cores", lambda: 2)
    expected = simclr.main(arguments(photos, tmp_path / "in-turn", "--compare", "--in-turn"))
    options = arguments(photos, tmp_path / "together", "--compare")
    interrupt([*options, "--in-turn"], after=9)  # One run is finished, one begun and one not.
    assert "side by side" not in capsys.readouterr().out

    results = simclr.main(options)
    assert "Training micro-norm, gradcache side by side" in capsys.readouterr().out
    assert list(results) == ["untrained", "accumulation", "micro-norm", "gradcache"]
    for name in simclr.METHODS:
        ours, theirs = (saved(tmp_path / out, name)["model"] for out in ["together", "in-turn"])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert results[name].losses == expected[name].losses
        assert torch.equal(results[name].scores.neighbours, expected[name].scores.neighbours)


def test_the_script_runs_on_a_flat_folder(photos, tmp_path):
    command = [sys.executable, simclr.__file__, "--data", photos / "a", "--batch", "4"]
    command += ["--steps", "2", "--image-size", "72", "--workers", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "one sub-folder for each class" in done.stdout
    assert (tmp_path / "runs/simclr-a-small-batch/report.png").exists()


def test_the_script_fails_with_a_message_and_no_traceback(photos, monkeypatch):
    (photos / "a/broken.jpg").write_text("oops")
    monkeypatch.setattr(sys, "argv", ["simclr.py", "--data", str(photos)])
    with pytest.raises(SystemExit, match=r"(?s)^error: .*broken\.jpg"):
        runpy.run_path(simclr.__file__, run_name="__main__")


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_resnet_trains_with_either_norm(norm):
    model = SimCLR("resnet18", norm, 3, 8).double()
    kinds = {type(module) for module in model.modules()}
    assert (torch.nn.BatchNorm2d in kinds, torch.nn.GroupNorm in kinds) == (
        norm == "batch",
        norm == "group",
    )
    plain, views = copy.deepcopy(model), torch.randn(4, 2, 3, 8, 8, dtype=torch.float64)
    simclr.true_batch(model, views, RunSettings())
    NTXentLoss(RunSettings().temperature)(*plain(views)).backward()
    assert_same(model, plain, 1e-8)


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_resumed_run_ends_at_the_same_weights(photos, tmp_path, norm, no_picture):
    simclr.main(arguments(photos, tmp_path / "whole", "--norm", norm))
    interrupt(arguments(photos, tmp_path / "cut", "--norm", norm), after=3)
    assert len(saved(tmp_path / "cut")["losses"]) == 2
    simclr.main(arguments(photos, tmp_path / "cut", "--norm", norm))
    for key in ["model", "losses"]:
        resumed, whole = saved(tmp_path / "cut")[key], saved(tmp_path / "whole")[key]
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_checkpoint_is_replaced_only_on_request(photos, tmp_path, capsys, no_picture):
    first = simclr.main(arguments(photos, tmp_path))
    before = (tmp_path / "gradcache.pt").read_bytes()
    again = simclr.main(arguments(photos, tmp_path))
    assert "holds 6 of 6 steps" in capsys.readouterr().out
    assert torch.equal(again["gradcache"].scores.neighbours, first["gradcache"].scores.neighbours)

    with pytest.raises(CheckpointError, match=r"batch was 5, now 4.*--out.*--restart"):
        simclr.main(arguments(photos, tmp_path, "--batch", "4", "--compare"))
    Image.new("RGB", (9, 9)).save(photos / "a/0.png")
    with pytest.raises(CheckpointError, match="data was"):
        simclr.main(arguments(photos, tmp_path))
    assert (tmp_path / "gradcache.pt").read_bytes() == before
    assert not (tmp_path / "accumulation.pt").exists()

    simclr.main(arguments(photos, tmp_path, "--batch", "4", "--restart"))
    assert saved(tmp_path)["settings"]["batch"] == 4


def tiny_run(path):
    model = torch.nn.Linear(1, 1)
    return TrainingRun(path, {"seed": 0}, model, torch.optim.AdamW(model.parameters()))


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def disk_full(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    run = tiny_run(tmp_path / "run.pt")
    run.save()
    before = run.path.read_bytes()
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        run.save()
    assert list(tmp_path.iterdir()) == [run.path] and run.path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"PK\x03\x04 cut short", "damaged"),
        ({"weight": torch.ones(1)}, "not a checkpoint"),
        ({"format": 1, "code": Path()}, "not a checkpoint"),
        ({"format": 99}, "has format 99"),
    ],
)
def test_unusable_checkpoints_are_explained(tmp_path, content, message):
    run = tiny_run(tmp_path / "run.pt")
    if isinstance(content, bytes):
        run.path.write_bytes(content)
    else:
        torch.save(content, run.path)
    with pytest.raises(CheckpointError, match=message):
        run.resume()


def test_format_1_still_resumes(tmp_path):
    """The layout is spelled out here. A change that fails this test needs a new format number."""

    def batch_norm(prefix, width):
        names = ["weight", "bias", "running_mean", "running_var"]
        return {f"{prefix}.{name}": (width,) for name in names}

    shapes, channels = {}, 1
    for layer, width in enumerate([16, 32, 64, 128]):
        shapes[f"encoder.{3 * layer}.weight"] = (width, channels, 3, 3)
        shapes |= batch_norm(f"encoder.{3 * layer + 1}", width)
        channels = width
    shapes |= {"head.0.weight": (128, 128), **batch_norm("head.1", 128)}
    shapes |= {"head.3.weight": (64, 128), "head.3.bias": (64,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    trained = [tensor for name, tensor in weights.items() if "running" not in name]
    optimizer = torch.optim.AdamW(trained, lr=0.125)
    for layer in ["encoder.1", "encoder.4", "encoder.7", "encoder.10", "head.1"]:
        weights[f"{layer}.num_batches_tracked"] = torch.tensor(2)
    recorded = {"encoder": "small", "norm": "batch", "batch": 4, "micro_batch": 2, "steps": 9}
    recorded |= {"lr": 0.5, "temperature": 0.25, "seed": 3}
    state = {
        "format": 1,
        "settings": {**recorded, "data": "1x1x2x2 pixels, CRC 2144df1c"},
        "model": weights,
        "optimizer": optimizer.state_dict(),
        "losses": [2.0, 1.0],
        "seconds": 7.0,
    }
    torch.save(state, tmp_path / "old.pt")

    images = Images(torch.zeros(1, 1, 2, 2, dtype=torch.uint8), torch.zeros(1))
    model, data = SimCLR("small", "batch", 1, 2), Data("zeros", images, images)
    run = simclr.start(tmp_path / "old.pt", model, data, RunSettings(**recorded), restart=False)
    assert (run.losses, run.seconds, run.optimizer.param_groups[0]["lr"]) == ([2, 1], 7, 0.125)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_views_depend_on_the_seed_and_step_alone(photos):
    data, settings = load(str(photos), 16), RunSettings(batch=4)
    views, state = Views(data, settings), torch.get_rng_state()
    batch = views[7]
    assert torch.equal(torch.get_rng_state(), state)
    assert batch.shape == (4, 2, 3, 16, 16) and not torch.equal(batch[:, 0], batch[:, 1])
    assert torch.equal(list(views.loader(range(6, 8), workers=0))[1], batch)
    assert not torch.equal(views[8], batch)
    assert not torch.equal(Views(data, replace(settings, seed=1))[7], batch)


def test_an_epoch_shows_each_image_once(photos):
    views = Views(load(str(photos), 16), RunSettings(batch=4))
    views.augment = lambda image: image
    assert len(torch.cat([views[step][:, 0] for step in range(3)]).unique(dim=0)) == 12


def test_learning_rate_warms_up_then_follows_torchs_cosine():
    settings = RunSettings(steps=40, lr=1.0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 36)
    expected = [0.25, 0.5, 0.75, 1.0]
    for _ in range(36):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [simclr.learning_rate(step, settings) for step in range(40)] == pytest.approx(expected)


def test_classifiers_agree_with_scikit_learn():
    labels = torch.arange(400) % 4
    points = torch.randn(400, 8, dtype=torch.float64) + torch.eye(8)[labels] + 1
    known, taught, unknown = points[:300], labels[:300], points[300:]
    knn = KNeighborsClassifier(20, weights=lambda d: np.exp((1 - d) / 0.1), metric="cosine")
    expected = knn.fit(known.numpy(), taught.numpy()).predict(unknown.numpy())
    assert nearest_neighbours(known, taught, unknown).tolist() == expected.tolist()
    scale = StandardScaler().fit(known.numpy()).transform
    probe = LogisticRegression(tol=1e-8).fit(scale(known.numpy()), taught.numpy())
    expected = probe.predict(scale(unknown.numpy()))
    assert linear_probe(known, taught, unknown).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "whole number above 0"),
        ("--lr nan", "number above 0"),
        ("--batch 4 --micro-batch 8", "at least --micro-batch"),
        ("--compare --micro-batch 1", "no negatives"),
        ("--device gpu", "gpu is not available"),
    ],
)
def test_bad_options_are_explained(options, message, capsys):
    with pytest.raises(SystemExit):
        simclr.main(options.split())
    assert message in capsys.readouterr().err


def test_too_few_images_are_explained(photos):
    with pytest.raises(DataError, match=r"has 12 training image.*--batch"):
        simclr.main(["--data", str(photos)])


def test_a_resnet_is_chosen_on_the_command_line(photos, tmp_path, no_picture):
    options = "--encoder resnet18 --steps 1 --batch 2 --image-size 8"
    results = simclr.main(arguments(photos, tmp_path, *options.split()))
    assert len(results["gradcache"].losses) == 1
    assert "encoder.layer4.1.bn2.weight" in saved(tmp_path)["model"]
    assert {"resnet50", "resnext50_32x4d", "wide_resnet50_2"} < set(ENCODERS)


def test_an_interrupted_restart_resumes(photos, tmp_path, no_picture):
    options = arguments(photos, tmp_path, "--compare", "--steps", "2")
    simclr.main(options)
    interrupt([*options, "--lr", "0.001", "--restart"], after=2)
    simclr.main([*options, "--lr", "0.001"])
    assert saved(tmp_path)["settings"]["lr"] == 0.001


@pytest.mark.parametrize("option", ["--seed=-1", "--device=meta", "--image-size=100000"])
def test_bad_options_are_named(option, capsys):
    with pytest.raises(SystemExit):
        simclr.main([option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
