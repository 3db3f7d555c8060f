import signal

import pytest
from torch import nn

from gradcache import GradCacheError, step
from tests.distributed import world
from tests.reference import coupled, data, mlp

MODULE = "tests.distributed.checks_wrappers"


@pytest.mark.parametrize("size", [2, 3])
def test_on_real_ranks(size):
    """One test, so that the processes start once however pytest shares out its work."""
    results = world.results(MODULE, size)
    failures = [f"{name}\n{failure}" for name, failure in results.items() if failure]
    assert results and not failures, failures[0]


KILLED = """
import datetime, os, signal, sys, torch, gradcache
from torch import nn
from tests.distributed import world
rank, _ = world.join(sys.argv[1], datetime.timedelta(seconds=60))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
def loss(z):
    files = [os.path.realpath(entry.path) for entry in os.scandir("/dev/fd")]
    print("stash:", any(file.startswith(sys.argv[2]) for file in files), flush=True)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return gradcache.gather(z).square().sum()
try:
    gradcache.step(model, gradcache.split(torch.randn(8, 4), 2), loss, offload=sys.argv[2])
except RuntimeError:
    print("failed:", all(p.grad is None for p in model.parameters()), flush=True)
    os._exit(3)
"""


def test_when_a_rank_is_killed_the_others_fail_and_leave_no_files(tmp_path):
    stash = tmp_path / "stash"
    codes, logs = world.launch(["-c", KILLED, tmp_path, stash], 3, tmp_path, timeout=150)
    assert codes == [3, -signal.SIGKILL, 3], logs
    assert "stash: True" in logs[1] and logs[0].split()[-1] == "True"
    assert list(stash.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"), [("FullyShardedDataParallel", "FSDP1"), ("DeepSpeedEngine", "DeepSpeed")]
)
def test_other_sharding_is_refused(name, message):
    """Stand-ins by name: the real FSDP1 needs an accelerator."""
    wrapper = type(name, (nn.Sequential,), {})(mlp())
    with pytest.raises(GradCacheError, match=f"{message} .* FSDP2"):
        step(wrapper, [data(2, 4)], coupled)
