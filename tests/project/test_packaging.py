"""The package installs outside the checkout, and copies of the minimal examples learn there."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

PROGRAM = """
import pathlib, runpy, sys
sys.path.insert(0, "site")
import torch, gradcache
package = pathlib.Path(gradcache.__file__).resolve().parent
assert package.parent == pathlib.Path("site").resolve() and (package / "py.typed").exists()
extras = {"transformers", "lightning", "accelerate", "opacus", "torchvision"}
assert not extras & set(sys.modules), extras & set(sys.modules)
model, x = torch.nn.Linear(4, 3), torch.randn(8, 4)
gradcache.step((model, model), [gradcache.split(x, 2)] * 2, gradcache.losses.CLIPLoss())
assert model.weight.grad.shape == (3, 4)

# The examples share this process, because their imports take longer than some of them do.
for script in sys.argv[1:]:
    sys.argv = [script]
    runpy.run_path(script, run_name="__main__")

# The copies come first on the path, so one that shadowed a package would have been imported.
assert not {path.stem for path in pathlib.Path().glob("*.py")} & set(sys.modules)
"""

# The least gain in held-out accuracy, in points, and the installation that runs it in full.
EXAMPLES = {
    "clip": (60, "wheel"),
    "retrieval": (10, "git"),
    "simclr": (10, "wheel"),
    "volumes": (40, "git"),
}


def run(*arguments, cwd):
    environment = {key: x for key, x in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**environment, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def sources(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}


def commit_the_working_tree(repository):
    """Commits the working tree to a new repository, since pip installs only what is committed."""

    def git(*arguments, cwd=repository):
        # A git hook that runs the tests sets variables that would select the real repository.
        environment = {key: x for key, x in os.environ.items() if not key.startswith("GIT_")}
        return subprocess.check_output(["git", *arguments], cwd=cwd, env=environment, text=True)

    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git("init", "--quiet")
    git("add", "--all")
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    git(*author, "commit", "--quiet", "--no-gpg-sign", "--message", "Copy the working tree")
    return repository


def copy_example(name, folder, in_full):
    """Copies a minimal example, either unchanged or cut down to a few steps on few samples."""
    source = (ROOT / "examples" / "minimal" / f"{name}.py").read_text()
    if not in_full:
        assert source.count("[0.8, 0.2])") == 1
        source = source.replace("[0.8, 0.2])", "[0.03, 0.01, 0.96])[:2]")
    (folder / f"{name}.py").write_text(source)
    return f"{name}.py"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_the_minimal_examples_outside_the_checkout(route, tmp_path):
    if route == "wheel":
        run("-m", "pip", "wheel", "--no-deps", str(ROOT), cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    else:
        source = f"git+{commit_the_working_tree(tmp_path / 'repository').as_uri()}"
    run("-m", "pip", "install", "--no-deps", "--target", "site", str(source), cwd=tmp_path)
    installed, ours = tmp_path / "site" / "gradcache", ROOT / "gradcache"
    assert sources(installed) == sources(ours)

    scripts = [copy_example(name, tmp_path, EXAMPLES[name][1] == route) for name in EXAMPLES]
    done = run("-c", PROGRAM, *scripts, cwd=tmp_path)
    figures = re.findall(r"before training: (.+)%\n.* after training: (.+)%", done.stdout)
    for (name, (gain, where)), (before, after) in zip(EXAMPLES.items(), figures, strict=True):
        assert where != route or float(after) >= float(before) + gain, name
    assert "Epoch 1/" in done.stderr and "Warning" not in done.stderr, done.stderr
