import signal

import pytest
from torch import nn

from gradcache import GradCacheError, step
from tests.support import world
from tests.support.reference import coupled, data, mlp

CHECKS = "tests.parallel.checks_"
ON_TWO = "wrappers", "sequences", "ddp", "outside", "hooked", "fsdp1", "deepspeed", "zero3"
ON_THREE = {
    "wrappers": "exact_batch_norm|plain_function",
    "fsdp1": "one_wrapper_for_each_tower",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checks", "name"),
    [
        *world.cases(2, *(CHECKS + name for name in ON_TWO)),
        *world.cases(3, *(CHECKS + name for name in ON_THREE), only=[*ON_THREE.values()]),
    ],
)
def test_on_real_ranks(checks, name):
    checks.assert_passes(name)


KILLED = """
import datetime, os, signal, sys, torch, gradcache
from torch import nn
from tests.support import world
rank, _ = world.join(sys.argv[1], datetime.timedelta(seconds=60))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
def loss(z):
    files = [os.path.realpath(entry.path) for entry in os.scandir("/dev/fd")]
    print("store:", any(file.startswith(sys.argv[2]) for file in files), flush=True)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return gradcache.gather(z).square().sum()
try:
    gradcache.step(model, gradcache.split(torch.randn(8, 4), 2), loss, offload=sys.argv[2])
except RuntimeError:
    print("failed:", all(p.grad is None for p in model.parameters()), flush=True)
    os._exit(3)
"""


@pytest.mark.slow
def test_when_a_rank_is_killed_the_others_fail_and_leave_no_files(tmp_path):
    store = tmp_path / "offload"
    codes, logs = world.launch(["-c", KILLED, tmp_path, store], 3, tmp_path, timeout=150)
    assert codes == [3, -signal.SIGKILL, 3], logs
    assert "store: True" in logs[1] and logs[0].split()[-1] == "True"
    assert list(store.iterdir()) == []


def test_replicate_is_refused():
    from torch.distributed._composable.replicate import DDP

    model = nn.Sequential(mlp())
    model.__class__ = type("Replicated", (DDP, nn.Sequential), {})  # As `replicate` does.
    with pytest.raises(GradCacheError, match=r"replicate\(\) .* FSDP2"):
        step(model, [data(2, 4)], coupled)


@pytest.mark.slow
def test_a_process_group_without_a_named_backend(tmp_path):
    """On a CUDA build of torch that has no GPU to use, its messages must stay on the host."""
    codes, logs = world.launch(["-c", UNNAMED, tmp_path], 2, tmp_path, timeout=150)
    assert codes == [0, 0], logs


UNNAMED = """
import os, sys, torch, gradcache
os.environ["CUDA_VISIBLE_DEVICES"] = ""
rank = int(os.environ["RANK"])
torch.distributed.init_process_group(init_method=f"file://{sys.argv[1]}/s", rank=rank, world_size=2)
assert gradcache.gather(torch.tensor([rank])).tolist() == [0, 1]
torch.distributed.destroy_process_group()
"""
