"""A loader's workers send tensors in shared memory, and each holds a file descriptor."""

import copy
import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from gradcache import cached_loss, group, split, step, verify
from tests.support.reference import assert_close, assert_same, coupled, data, mlp

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


class Graphs:
    """A batch that only its own `to` can move."""

    def __init__(self, x):
        self.store = {"x": x}

    def to(self, device):
        return self


class Volume(torch.Tensor):
    """A subclass with metadata, which a worker sends in shared memory of their own."""


def with_affine(rows):
    volume = torch.stack(rows).as_subclass(Volume)
    volume.meta = {"affine": torch.eye(4, dtype=torch.float64)}
    return volume


FORMS = {
    "metadata": (with_affine, lambda b: b.as_subclass(torch.Tensor)),
    "tensor": (torch.stack, lambda b: b),
    "crop": (lambda rows: torch.stack(rows).repeat(1, 8)[:, :4], lambda b: b),
    "mapping": (lambda rows: {"x": torch.stack(rows), "y": torch.ones(2)}, lambda b: b["x"]),
    "object": (lambda rows: Graphs(torch.stack(rows)), lambda b: b.store["x"]),
}


@pytest.mark.parametrize(
    ("way", "form"),
    [
        *(("step", form) for form in FORMS),
        *((way, "mapping") for way in ("group", "cached_loss", "beside auto", "verify")),
    ],
)
@pytest.mark.filterwarnings("ignore::gradcache.GradCacheWarning")
def test_a_step_holds_few_descriptors(way, form):
    (collate, unpack), x, model = FORMS[form], data(128, 4), mlp()
    loader = DataLoader(
        list(x.clone()),
        2,
        collate_fn=collate,
        num_workers=1,
        timeout=60,
        multiprocessing_context="fork",
    )
    twin, counts = copy.deepcopy(model), []

    def loss_fn(z, *_):
        counts.append(len(os.listdir("/proc/self/fd")))
        return coupled(z)

    def forward(model, batch):
        return model(unpack(batch))

    before = len(os.listdir("/proc/self/fd"))
    if way == "verify":
        assert verify(model, loader, loss_fn, forward=forward).ok
    else:
        if way == "cached_loss":
            (loss := cached_loss(model, loader, loss_fn, forward=forward)).backward()
        elif way == "beside auto":
            streams = iter(loader), split(x, "auto")
            loss = step((model, mlp()), streams, loss_fn, forward=(forward, None))
        else:
            batches = next(iter(group(loader, 64))) if way == "group" else loader
            loss = step(model, batches, loss_fn, forward=forward)
        (expected := coupled(twin(x))).backward()
        assert_close(loss, expected)
        assert_same(model, twin)
    assert max(counts) < before + 16


@pytest.mark.slow
def test_a_group_of_graphs_holds_few_descriptors():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(data(2000, 8), torch.randint(9, (2, 5))) for _ in range(64)]
    before = len(os.listdir("/proc/self/fd"))
    (batches,) = group(geometric.loader.DataLoader(graphs, 2, num_workers=1, timeout=60), 32)
    assert len(os.listdir("/proc/self/fd")) < before + 16
    found = [graph for batch in batches for graph in batch.to_data_list()]
    for ours, theirs in zip(found, graphs, strict=True):
        assert torch.equal(ours.x, theirs.x) and torch.equal(ours.edge_index, theirs.edge_index)
