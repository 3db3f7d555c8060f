"""The traced route: how wide its chunks are, and what it computes again for lack of room."""

import copy
import random
from collections import Counter

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradcache import split, step
from gradcache._memory.store import OffloadStore, Stored
from tests.benchmarks import rivals
from tests.support.auditing import unaudited
from tests.support.models import LAYERS, block, bottlenecks, norm
from tests.support.reference import Apply, assert_full_batch, assert_same, coupled, data, mlp, seed
from tests.support.routes import skipping_products, taking, traced

pytestmark = pytest.mark.slow

aten = torch.ops.aten


class Operations(TorchDispatchMode):
    """Counts the operations that would launch a kernel, and the rows that linear layers compute."""

    def __init__(self):
        super().__init__()
        self.counts, self.rows = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op] += not (op.is_view or "empty" in op.name() or "view" in op.name())
        self.rows += len(args[1]) if op is aten.addmm.default else 0
        return op(*args, **(kwargs or {}))


@pytest.mark.slow
@unaudited()
def test_a_resnet_50_launches_fewer_operations_than_two_bare_passes():
    model = torchvision.models.resnet.ResNet(
        torchvision.models.resnet.Bottleneck, [3, 4, 6, 3], 8, width_per_group=16
    )
    batches = torch.randn(128, 3, 32, 32).split(2)
    with Operations() as ours, traced():
        step(model, batches, coupled)
    with Operations() as bare:
        rivals.two_pass(lambda x: (model(x),), batches[:2], coupled)
    assert ours.counts.total() < 0.5 * bare.counts.total() * len(batches) / 2


@unaudited()
def test_a_convolution_whose_result_is_at_hand_is_not_run_again():
    model = bottlenecks()
    with skipping_products(), Operations() as ours:
        step(model, split(torch.randn(8, 3, 32, 32), 2), coupled, memory="64MiB")
    assert ours.counts[aten.convolution.default] == 13 * 3  # Recording, one wide chunk, and check.


@pytest.mark.parametrize(("cuts", "forwards"), [(70, 2), (32, 2.7), (16, 3), (9, 5), (2, 35)])
@unaudited()
def test_with_less_room_the_store_fits_and_little_is_computed_again(cuts, forwards, monkeypatch):
    held, hold, room = [], Stored._hold, cuts * 16 * 6 * 8

    def watched(stored, *arguments, **named):
        hold(stored, *arguments, **named)
        held.append(stored._store._held)

    monkeypatch.setattr(Stored, "_hold", watched)
    monkeypatch.setattr(OffloadStore, "room", lambda store: room)
    model = mlp(*(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(64)))
    with Operations() as counter:
        step(model, split(data(16, 4), 2), coupled)
    assert room / 2 < max(held) <= room
    assert counter.rows / 66 <= 16 * forwards + 2 * 2  # Two more calls record and check.


@pytest.mark.parametrize("case", range(8))
def test_any_room_that_suffices_is_kept_to_and_is_exact(case, monkeypatch):
    rng = random.Random(case)
    seed(case)
    names = rng.choices(["residual", "dense", "parallel", "plain", "dead end", "frozen"], k=5)
    room, held, hold = rng.randint(14, 30) * 9 * 6 * 8, [0], Stored._hold

    def watched(stored, *arguments, **named):
        hold(stored, *arguments, **named)
        held.append(stored._store._held)

    monkeypatch.setattr(Stored, "_hold", watched)
    monkeypatch.setattr(OffloadStore, "room", lambda store: room)
    with traced(), skipping_products():
        assert_full_batch(mlp(*(LAYERS[name]() for name in names)), data(9, 4), tolerance=1e-9)
    assert max(held) <= room


WIRINGS = {
    "views stacked on the rows": lambda m, x: sum(m.a(torch.cat([x, x.sin()])).chunk(2)),
    "rows in the second dimension": lambda m, x: m.a(x).T.cumsum(0).T.contiguous(),
    "sizes in arguments": lambda m, x: m.a(x).view(len(x), 2, 3).flip(1).reshape(len(x), 6),
    "a write that cannot be stacked": lambda m, x: torch.zeros(len(x), 6).double().add_(m.a(x)),
    "attention": lambda m, x: nn.functional.scaled_dot_product_attention(
        *[m.a(x).view(-1, 1, 2, 3)] * 3
    ).flatten(1),
    "a shared gradient": lambda m, x: (lambda y: m.a(x + y).view_as(x) + (x + y) * y)(x.sin()),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_a_wide_chunk_needs_to_know_nothing_about_the_rows(name):
    with taking("wide") as options:
        assert_full_batch(
            mlp(norm(), Apply(WIRINGS[name], a=block()), norm()), data(9, 4), **options
        )


def test_micro_batches_of_alternating_shapes_keep_their_order(options):
    model, x = mlp(block(), block()), data(15, 4)
    twin = copy.deepcopy(model)
    step(model, x.split([2, 3] * 3), coupled, **options)
    coupled(twin(x)).backward()
    assert_same(model, twin)


def test_a_skipped_convolution_keeps_its_memory_format():
    to_rows = Apply(lambda m, x: m.a(x.permute(0, 2, 3, 1).view(-1, 4)).view(len(x), -1), a=norm(4))
    model = (
        nn.Sequential(nn.Conv2d(3, 4, 2), to_rows).double().to(memory_format=torch.channels_last)
    )
    with taking("wide") as options:
        assert_full_batch(model, data(6, 3, 3, 3), loss_fn=lambda z: coupled(z / 4), **options)


def test_a_computed_table_keeps_its_padding_row():
    def forward(m, x):
        table, rows = m.table * 2, (x[:, :3] > 0).long()
        return m.a(x) + nn.functional.embedding(rows, table, padding_idx=1).sum(1)

    model = mlp(Apply(forward, a=norm(), table=nn.Parameter(data(2, 6))), norm())
    with taking("wide") as options:
        assert_full_batch(model, data(8, 4), **options)
