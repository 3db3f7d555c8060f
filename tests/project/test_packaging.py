import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

PROGRAM = """
import pathlib, sys
sys.path.insert(0, "site")
import torch, gradcache
package = pathlib.Path(gradcache.__file__).resolve().parent
assert package.parent == pathlib.Path("site").resolve() and (package / "py.typed").exists()
extras = {"transformers", "lightning", "accelerate", "opacus", "torchvision", "triton"}
assert not extras & set(sys.modules), extras & set(sys.modules)
model, x = torch.nn.Linear(4, 3), torch.randn(8, 4)
gradcache.step((model, model), [gradcache.split(x, 2)] * 2, gradcache.losses.CLIPLoss())
print(model.weight.grad.shape)
"""


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(route, tmp_path):
    if route == "wheel":
        run("-m", "pip", "wheel", "--no-deps", str(ROOT), cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    else:
        source = f"git+{commit_the_working_tree(tmp_path / 'repository').as_uri()}"
    run("-m", "pip", "install", "--no-deps", "--target", "site", str(source), cwd=tmp_path)
    assert run("-c", PROGRAM, cwd=tmp_path).strip() == "torch.Size([3, 4])"
    installed, ours = tmp_path / "site" / "gradcache", ROOT / "gradcache"
    assert sources(installed) == sources(ours)
