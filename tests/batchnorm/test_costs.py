"""What exact BatchNorm says before a step that is large or slow, or that cannot fit."""

import copy
import warnings

import pytest
import torch

from gradcache import GradCacheWarning, split, step
from gradcache._batchnorm import budget
from gradcache._memory import limits
from gradcache._memory.files import Files
from gradcache._memory.store import OffloadStore
from tests.support.models import block, norm
from tests.support.reference import Apply, assert_full_batch, coupled, data, mlp

with_and_without_a_hook = pytest.mark.parametrize("is_hooked", [False, True])


def network(is_hooked):
    model = mlp(block(), Apply(lambda m, x: m.wide(x.repeat(1, 50))[:, :6], wide=norm(300)))
    if is_hooked:
        model[1].register_forward_hook(lambda *_: None)
    return model


def warnings_of_two_steps(model, **options):
    twin = copy.deepcopy(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_full_batch(model, data(8, 4), twin=twin, **options)
    return [str(each.message) for each in caught if each.category is GradCacheWarning]


@with_and_without_a_hook
def test_a_large_store_is_announced_once_with_its_cause_and_remedies(is_hooked, monkeypatch):
    assert warnings_of_two_steps(network(is_hooked)) == []
    monkeypatch.setattr(budget, "WORTH_A_WARNING", 10_000)
    (message,) = warnings_of_two_steps(network(is_hooked))
    for part in ("KiB", "host memory", f"`2.wide` at {__file__}:", "memory=", '"micro"'):
        assert part in message
    assert warnings_of_two_steps(network(is_hooked), memory="1MiB") == []


@with_and_without_a_hook
def test_a_file_is_announced_before_it_is_written_unless_it_was_asked_for(
    is_hooked, monkeypatch, tmp_path
):
    assert warnings_of_two_steps(network(is_hooked), offload=tmp_path) == []
    monkeypatch.setattr(limits, "memory_budget", lambda: 100)
    monkeypatch.setattr(limits, "is_in_memory", lambda directory: False)
    (message,) = warnings_of_two_steps(network(is_hooked))
    assert "a file in" in message
    monkeypatch.setattr(Files, "allocate", None)
    with warnings.catch_warnings(), pytest.raises(GradCacheWarning):
        warnings.simplefilter("error")
        step(network(is_hooked), split(data(8, 4), 2), coupled)


def test_without_room_the_model_is_recomputed_with_a_warning(monkeypatch):
    monkeypatch.setattr(OffloadStore, "room", lambda store: 1000)
    (message,) = warnings_of_two_steps(network(is_hooked=False))
    for part in ("slowest route", "1000 bytes", "offload=", "times as long", '"micro"'):
        assert part in message


def test_a_compiled_model_is_said_once_to_run_eagerly():
    model = torch.compile(network(is_hooked=False), backend="eager")
    with pytest.warns(GradCacheWarning, match="compiled model eagerly") as caught:
        for _ in range(2):
            step(model, split(data(8, 4), 2), coupled)
    assert sum("eagerly" in str(each.message) for each in caught) == 1
