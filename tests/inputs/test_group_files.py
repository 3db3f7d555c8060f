"""Groups whose tensors wait in files are lists of ordinary tensors all the same."""

import copy
import io
import os
import pickle
import sys
import tempfile
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, group, step
from gradcache._memory import limits
from tests.support.reference import assert_matches, assert_same, coupled, data, draws, mlp, seed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WIDTH = 2**17  # Two rows take 2 MiB, so two micro-batches share a file.
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Fields:
    x: torch.Tensor
    y: object


class Encoding(UserDict):
    """A mapping with an attribute that its constructor does not take."""

    def __init__(self, x, y):
        super().__init__(x=x, y=y)
        self.note = "kept"


class Labelled(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setattr(limits, "is_in_memory", lambda _: False)
    return directory


def mappings():
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *rest = line.split()
        yield range(*(int(end, 16) for end in span.split("-"))), "".join(rest[4:5])


def directory_of(tensor):
    """The directory of the file that the system says this tensor is in, or None."""
    name = next(name for span, name in mappings() if tensor.data_ptr() in span)
    return Path(name).parent if name.startswith("/") else None


def loader(count):
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(2, WIDTH, generator=generator, dtype=torch.float64) for _ in range(count))


def narrow(*middle):
    return nn.Sequential(nn.AvgPool1d(WIDTH // 4), mlp(*middle))


def test_a_group_in_files_is_a_list_of_tensors(temporary):
    expected = list(loader(4))
    (batches,) = list(group(loader(7), 4, drop_last=True))
    assert isinstance(batches, list) and len(batches) == 4 and batches == list(batches)
    assert {directory_of(x) for x in batches} == {temporary} and not os.listdir(temporary)
    for same in (batches, batches, copy.deepcopy(batches), pickle.loads(pickle.dumps(batches))):
        assert torch.equal(torch.cat(same), torch.cat(expected))
    assert type(batches[-1]) is torch.Tensor
    assert batches[-1].numpy().sum() == expected[-1].numpy().sum()
    torch.save(batches[1], saved := io.BytesIO())
    assert saved.tell() < 1.1 * expected[1].nbytes


@pytest.mark.parametrize(
    "pack",
    [
        lambda *x: x,
        lambda *x: [*x],
        Pair,
        Fields,
        Encoding,
        lambda x, y: defaultdict(list, x=x, y=y),
    ],
)
def test_containers_layouts_and_views_survive(pack, temporary):
    x, name = data(2**9, 2**10).T, object()
    made = pack(x, (x, x[1:], x.clone().as_subclass(Labelled), name))
    ((batch,),) = group(iter([made]), 2)
    assert type(batch) is type(made) and getattr(batch, "note", None) == getattr(made, "note", None)
    values = vars(batch) if pack is Fields else batch
    ours, (again, view, labelled, same) = values.values() if hasattr(values, "values") else values
    assert directory_of(ours) == directory_of(labelled) == temporary and directory_of(x) is None
    assert again is ours and same is name and type(labelled) is Labelled
    assert torch.equal(ours, x) and torch.equal(labelled, x) and ours.stride() == x.stride()
    ours.add_(1)
    assert torch.equal(view, x[1:] + 1)


def test_what_is_in_memory_anyway_or_has_a_graph_is_not_copied():
    rows = data(12, WIDTH)
    for source in (list(loader(3)), rows.split(2), [x.requires_grad_() * 2 for x in loader(3)]):
        given = source if isinstance(source, list) and not source[0].requires_grad else iter(source)
        assert all(x is y for x, y in zip(next(iter(group(given, 9))), source, strict=True))


@pytest.mark.parametrize("middle", [nn.Identity, lambda: nn.BatchNorm1d(6)])
def test_a_step_is_exact_and_sees_a_write_to_the_group(middle):
    (batches,), expected = group(loader(6), 6), list(loader(6))
    batches[0].mul_(3), expected[0].mul_(3)
    assert_matches(narrow(middle()), batches, coupled, lambda m: coupled(m(torch.cat(expected))))
    assert torch.equal(torch.cat(batches), torch.cat(expected))


def test_the_loader_draws_for_a_whole_group_before_the_model_does(tmp_path):
    model = narrow(nn.Dropout())
    twin = copy.deepcopy(model)
    seed()
    for batches in group((data(2, WIDTH) for _ in range(8)), 4):
        step(model, batches, coupled, offload=tmp_path)
    after = draws()
    seed()
    for _ in range(2):
        coupled(torch.cat([twin(x) for x in [data(2, WIDTH) for _ in range(4)]])).backward()
    assert after == draws()
    assert_same(model, twin)


@pytest.mark.parametrize("way", ["default", "directory", "late", "towers", "deferred"])
def test_later_groups_go_where_the_step_offloads(way, tmp_path, temporary):
    model, found = narrow(), []
    for index, batches in enumerate(group(((x, x) for x in loader(6)), 2)):
        found.append(directory_of(batches[0][0]))
        offload = "auto" if way == "default" or (way, index) == ("late", 0) else tmp_path
        if way == "towers":
            step((model, model), zip(*batches, strict=True), torch.dist, offload=offload)
        else:
            call = cached_loss if way == "deferred" else step
            call(model, batches, coupled, forward=lambda m, b: m(b[0]), offload=offload)
    later = {"default": [None, None], "late": [None, tmp_path]}.get(way, [tmp_path] * 2)
    assert found == [temporary, *later]


def test_zipped_groups_that_are_kept_hold_few_descriptors_and_free_their_files(
    temporary, monkeypatch
):
    monkeypatch.setattr(limits, "memory_budget", lambda: 0)
    before = len(os.listdir("/proc/self/fd"))
    kept = list(zip(group(loader(4), 2), group(loader(4), 2), strict=True))
    assert all(torch.equal(torch.cat(left), torch.cat(right)) for left, right in kept)
    assert 0 < sum(str(temporary) in name for _, name in mappings()) <= 8
    assert len(os.listdir("/proc/self/fd")) <= before + 8
    del kept
    assert len(os.listdir("/proc/self/fd")) <= before
    assert not any(str(temporary) in name for _, name in mappings())


@pytest.mark.parametrize("fault", ["full", "missing", "limited"])
def test_without_a_usable_disk_a_group_stays_in_memory(fault, temporary, monkeypatch):
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "full":
        monkeypatch.setattr(limits, "free_disk", lambda _: 2**20)
    elif fault == "missing":
        temporary.rmdir()
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, allowed[1]))
    try:
        (batches,) = group(loader(2), 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, allowed)
    assert directory_of(batches[0]) is None
    assert torch.equal(torch.cat(batches), torch.cat(list(loader(2))))


@pytest.mark.parametrize("width", [4, WIDTH, 2 * WIDTH])
def test_a_loader_that_refills_one_tensor_is_refused(width):
    reused = data(2, width)
    with pytest.raises(GradCacheError, match="reuses one tensor"):
        list(group((reused.normal_() for _ in range(4)), 4))
