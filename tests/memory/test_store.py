import errno
import gc
import random
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from gradcache._errors import StorageError, UsageError
from gradcache._memory import limits
from gradcache._memory.store import OffloadStore

DTYPES = [torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.int8]


@pytest.fixture(autouse=True)
def no_collector():
    """Everything here must be freed by reference counts alone."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    store = OffloadStore("auto" if request.param == "memory" else tmp_path)
    yield store
    store.close()


def block(size, value=1):
    return torch.full((size,), value, dtype=torch.uint8)


def child(code, directory):
    start = "import os, sys, torch\nfrom gradcache._memory.store import OffloadStore\n"
    start += "s = OffloadStore(sys.argv[1])\n"
    command = [sys.executable, "-c", start + code, str(directory)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense_tensors_come_back_as_they_were(store, dtype):
    draw, pairs = random.Random(0), []
    for _ in range(100):
        shape = [draw.choice([0, 1, 2, 3, 3, 5]) for _ in range(draw.randrange(6))]
        x = (torch.randn([3, *shape]) * 3).round().to(dtype)[1]
        x = x.permute(draw.sample(range(len(shape)), len(shape)))
        pairs.append((x, store.put(x)))
        if draw.random() < 0.3:
            pairs.pop(draw.randrange(len(pairs)))
    for x, stored in pairs * 2:
        torch.testing.assert_close(stored.load(), x, rtol=0, atol=0, check_stride=True)


def test_views_keep_their_values(store):
    z = torch.randn(4, 6, dtype=torch.complex128)
    for x in (z[:, ::2], z[0].expand(3, 6), z.conj(), z.conj().imag, z[0].unfold(0, 3, 1)):
        assert torch.equal(store.put(x).load(), x)
    x = torch.randn(2, 8, 3, 3).to(memory_format=torch.channels_last)[:, :3]
    assert store.put(x).load().is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_stay_in_memory(store):
    class Subclass(torch.Tensor):
        pass

    x = torch.eye(3)
    quantized = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    for odd in (x.to_sparse(), torch.nested.nested_tensor([x]), quantized, x.as_subclass(Subclass)):
        assert store.put(odd).load() is odd


def test_only_small_views_are_copied():
    store, x = OffloadStore("auto"), torch.randn(10, 4)
    assert store.put(x).load() is x
    assert store.put(x[:1]).load().untyped_storage().nbytes() == 16
    assert store.put(x[:1], compact=False).load().data_ptr() == x.data_ptr()


def test_auto_spills_to_a_file_and_comes_back(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(limits, "memory_budget", lambda: 250)
    store, given = OffloadStore("auto"), [block(100, value) for value in range(4)]
    held = list(map(store.put, given))
    assert [each.load() is x for each, x in zip(held, given, strict=True)] == [1, 1, 0, 0]
    assert [stored.load()[0] for stored in held] == [0, 1, 2, 3]
    del held[0]
    assert store.put(given[0]).load() is given[0]


def test_closing_frees_everything(store):
    stored = store.put(block(10))
    memory = weakref.ref(stored.load())
    store.close()
    assert memory() is None
    for use in (stored.load, lambda: store.put(block(1))):
        with pytest.raises(UsageError, match="closed"):
            use()


def test_files_need_no_copy_in_memory(tmp_path):
    store, x = (
        OffloadStore(tmp_path),
        torch.randn(2, 8, 16, 16).to(memory_format=torch.channels_last),
    )
    stored = store.put(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        store.put(x).load()
    assert max(event.cpu_memory_usage for event in profile.events()) == 0
    assert stored.load().stride() == x.stride()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_explained(tmp_path, code):
    store = OffloadStore(tmp_path)
    store.expect(3 * 2**30)
    with (
        mock.patch("tempfile.TemporaryFile", side_effect=OSError(code, "Full")),
        pytest.raises(StorageError, match=r"3\.0 GiB.*are free.*`offload=`") as caught,
    ):
        store.put(block(10))
    assert str(tmp_path) in str(caught.value)


def test_bad_places_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for offload in (None, True, "", "a\0b", tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(UsageError, match=r"`offload`.*directory"):
            OffloadStore(offload)
    denied = mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EACCES, "Denied"))
    with denied, pytest.raises(UsageError, match=r"Denied.*can write to"):
        OffloadStore(tmp_path)


@pytest.mark.slow
def test_a_real_limit_a_fork_and_a_kill(tmp_path):
    code = """
import resource, signal
x = torch.arange(1000.0)
kept = s.put(x)
if (pid := os.fork()) == 0:
    del kept
    s.close()
    os._exit(0)
os.waitpid(pid, 0)
resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
try:
    s.put(torch.ones(2**19))
except OSError as error:
    print(type(error).__name__, error)
print(torch.equal(kept.load(), x), s.put(x[:100]).load().sum().item(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    result = child(code, tmp_path)
    assert result.returncode == -9, result.stderr
    error, after = result.stdout.splitlines()
    assert error.startswith("StorageError") and "at least 3.0 MiB" in error
    assert after == "True 4950.0" and not list(tmp_path.iterdir())


def test_resident_memory_and_descriptors_stay_small(tmp_path):
    code = """
def measure():
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd"))
s.put(torch.ones(2**18)).load().sum()
before = measure()
held = [s.put(torch.ones(2**18)) for _ in range(128)]
assert all(stored.load().sum() == 2**18 for stored in held)
print(*(b - a for a, b in zip(before, measure())))
"""
    result = child(code, tmp_path)
    assert result.returncode == 0, result.stderr
    resident, descriptors = map(int, result.stdout.split())
    assert resident < 16 * 2**20 and descriptors <= 96


@pytest.fixture
def system(monkeypatch, tmp_path):
    """Writes the files of a made-up Linux with 1,024,000 bytes available and a disk of 10,000."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "free_disk", lambda directory: 10_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(available=1_024_000))
    return write


def test_room_counts_memory_and_disk_once(system, tmp_path, monkeypatch):
    store = OffloadStore("auto")
    stored = store.put(block(1000))
    assert store.room() == 512_000 + 9000 - 1000
    del stored
    assert (store.room(), OffloadStore(tmp_path).room()) == (521_000, 9000)
    kinds = {"/": "ext4", str(tmp_path.resolve()): "tmpfs"}
    mounts = [mock.Mock(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert (store.room(), OffloadStore(tmp_path).room()) == (512_000, 9000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (OffloadStore("auto").room(), OffloadStore(tmp_path).room()) == (128_000, 2250)


def test_room_respects_control_groups(system):
    system({"proc/self/cgroup": "0::/job/task\n", "cgroup/job/task/memory.max": "max\n"})
    assert limits.memory_budget() == 512_000
    system({"cgroup/job/memory.max": "9000\n", "cgroup/job/memory.current": "5000\n"})
    system({"cgroup/job/memory.stat": "anon 4000\ninactive_file 1000\n"})
    assert limits.memory_budget() == 2500
    system({"proc/self/cgroup": "3:cpu:/\n2:memory:/unseen\n"})
    system({"cgroup/memory/memory.limit_in_bytes": "800\n"})
    assert limits.memory_budget() == 400
    system({"cgroup/memory/memory.usage_in_bytes": "900\n"})
    assert limits.memory_budget() == 0
