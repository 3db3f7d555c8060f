import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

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


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(route, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run("-m", "pip", "wheel", "--no-deps", str(ROOT), cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    run("-m", "pip", "install", "--no-deps", "--target", "site", str(source), cwd=tmp_path)
    assert run("-c", PROGRAM, cwd=tmp_path).strip() == "torch.Size([3, 4])"
