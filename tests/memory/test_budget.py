"""`memory=` keeps graphs from the first pass, which saves their replays."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradcache import GradCacheError, split, step
from tests.support.auditing import unaudited
from tests.support.measure import peak_bytes
from tests.support.models import LAYERS, block, deep, update_in_place
from tests.support.reference import (
    Apply,
    Calls,
    assert_full_batch,
    assert_in_order,
    coupled,
    data,
    mlp,
)


@unaudited()
def test_half_the_memory_saves_half_the_replays():
    model, x = deep(), torch.randn(128, 4, 512)
    budget = peak_bytes(lambda: coupled(model(x.clone()))) // 2
    calls = Calls(model)
    peak = peak_bytes(lambda: step(model, split(x, 2), coupled, memory=budget))
    assert calls.count <= 1.55 * 64
    assert 0.9 * budget <= peak <= 1.1 * budget


@pytest.mark.parametrize("memory", [2**30, 1e9, "1GiB", "1.5 gb", "auto"])
@unaudited()
def test_with_room_for_all_nothing_is_replayed(memory):
    model, x = mlp(), data(9, 4)
    calls = Calls(model)
    step(
        (model, model), (split(x, 2), iter(split(x, 3))), lambda a, b: coupled(a * b), memory=memory
    )
    assert calls.count == 5 + 3


@unaudited()
def test_slices_of_the_users_data_do_not_count_as_all_of_it():
    model, x = mlp(), data(100_000, 4)
    calls = Calls(model)
    step(model, range(8), coupled, forward=lambda m, i: m(x[2 * i : 2 * i + 2]), memory="100kB")
    assert calls.count == 8


@pytest.mark.parametrize(("memory", "most"), [("6MiB", 33), ("4MiB", 36), ("2MiB", 63)])
@unaudited()
def test_autocasts_copies_of_the_weights_count_once(memory, most):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
    calls, batches = Calls(model), split(torch.randn(64, 512), 2)
    with torch.autocast("cpu", torch.bfloat16):
        step(model, batches, coupled, memory=memory)
    assert 32 <= calls.count <= most
    assert (calls.count > 40) == (memory == "2MiB")  # The copies are not free either.


@unaudited()
def test_graphs_made_on_another_thread_are_counted():
    """As those of nn.DataParallel's replicas are."""
    counts = []
    for call in (lambda m, x: m(x), lambda m, x: ThreadPoolExecutor(1).submit(m, x).result()):
        model = deep()
        calls = Calls(model)
        step(model, split(torch.randn(32, 4, 512), 2), coupled, forward=call, memory="1MiB")
        counts.append(calls.count)
    assert 16 < counts[0] == counts[1]


@pytest.mark.parametrize("memory", [0, 500, 1000, 1500, 10**6])
def test_any_budget_is_exact_with_randomness_and_state(memory):
    model = mlp(nn.Dropout(0.3), Apply(update_in_place, {"mean": data(6)}))
    assert_in_order(model, data(11, 4), memory=memory, state="micro")


@pytest.mark.parametrize("memory", [0, 2000, 10**6])
@pytest.mark.parametrize("name", ["residual", "dense", "onto the shortcut", "dead end"])
def test_any_budget_is_exact_with_batch_norm(memory, name):
    assert_full_batch(mlp(block(), LAYERS[name]()), data(9, 4), memory=memory)


class Products(TorchDispatchMode):
    """Counts the matrix products of linear layers' forward passes, however the layers are run."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten.addmm.default
        return function(*args, **(kwargs or {}))


@unaudited()
def test_batch_norm_spends_it_on_wider_pieces():
    def products(count, memory):
        with Products() as counter:
            step(mlp(block(), block()), split(data(2 * count, 4), 2), coupled, memory=memory)
        return counter.count

    assert products(16, "1MiB") == products(4, "1MiB") < products(16, None) / 2


@pytest.mark.parametrize("memory", [-1, 0.5, True, "lots", "6 parsecs", [1]])
def test_a_bad_budget_is_explained(memory):
    with pytest.raises(GradCacheError, match='"6GiB"'):
        step(mlp(), [data(2, 4)], coupled, memory=memory)
