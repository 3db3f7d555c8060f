"""What exact BatchNorm says before a step that is large or slow, or that cannot fit."""

import collections
import copy
import threading
import warnings

import pytest
import torch

from gradcache import GradCacheError, GradCacheWarning, split, step
from gradcache._batchnorm import allowance
from gradcache._memory import room
from gradcache._memory.file import File
from gradcache._memory.stash import Stash
from tests.support.models import block, norm
from tests.support.reference import Apply, assert_full_batch, assert_same, coupled, data, mlp

both_routes = pytest.mark.parametrize("is_hooked", [False, True])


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


@both_routes
def test_a_large_stash_is_announced_once_with_its_cause_and_remedies(is_hooked, monkeypatch):
    assert warnings_of_two_steps(network(is_hooked)) == []
    monkeypatch.setattr(allowance, "WORTH_A_WARNING", 10_000)
    (message,) = warnings_of_two_steps(network(is_hooked))
    for part in ("KiB", "host memory", f"`2.wide` at {__file__}:", "memory=", '"micro"'):
        assert part in message
    assert warnings_of_two_steps(network(is_hooked), memory="1MiB") == []


@both_routes
def test_a_file_is_announced_before_it_is_written_unless_it_was_asked_for(
    is_hooked, monkeypatch, tmp_path
):
    assert warnings_of_two_steps(network(is_hooked), offload=tmp_path) == []
    monkeypatch.setattr(room, "memory_room", lambda: 100)
    monkeypatch.setattr(room, "is_in_memory", lambda directory: False)
    (message,) = warnings_of_two_steps(network(is_hooked))
    assert "a file in" in message
    if not is_hooked:  # Lanes know their size only once the first has run.
        monkeypatch.setattr(File, "write_from", None)
    with warnings.catch_warnings(), pytest.raises(GradCacheWarning):
        warnings.simplefilter("error")
        step(network(is_hooked), split(data(8, 4), 2), coupled)


def test_too_little_room_is_an_error_before_any_work(monkeypatch):
    monkeypatch.setattr(Stash, "room", lambda stash: 1000)
    monkeypatch.setattr(Stash, "reserve", None)
    model = network(is_hooked=False)
    before = copy.deepcopy(model)
    with pytest.raises(GradCacheError, match=r"at least [\d.]+ KiB.*has 1000 bytes.*offload="):
        step(model, split(data(8, 4), 2), coupled)
    assert_same(model, before, 0)


def test_without_room_a_model_that_cannot_be_recorded_is_swept(monkeypatch):
    monkeypatch.setattr(Stash, "room", lambda stash: 1000)
    (message,) = warnings_of_two_steps(network(is_hooked=True))
    assert "slowest route" in message and "no room for" in message


def out_of_reach(m, x):
    m.queue.append(x.sin())
    x.tolist()
    return m.a(x) * m.queue.pop()


def test_state_that_cannot_be_kept_apart_takes_the_slowest_route():
    model = mlp(Apply(out_of_reach, a=block(), queue=collections.deque()), block())
    (message,) = warnings_of_two_steps(model)
    assert "cannot reach" in message and "times as long" in message and '"micro"' in message


def test_an_error_that_taking_turns_causes_is_named_with_its_line():
    def one_at_a_time(m, x):
        assert not m.queue, "it is busy"
        m.queue.append(x.tolist())
        try:
            return m.a(x)
        finally:
            m.queue.pop()

    model = mlp(Apply(one_at_a_time, a=block(), queue=collections.deque()))
    (message,) = warnings_of_two_steps(model)
    assert f"at {__file__}:" in message and "it is busy" in message


def test_too_many_threads_take_the_slowest_route(monkeypatch):
    start, allowed = threading.Thread.start, iter(range(2))

    def limited(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    (message,) = warnings_of_two_steps(network(is_hooked=True))
    assert "4 threads could not be started" in message


def test_a_compiled_model_is_said_once_to_run_eagerly():
    model = torch.compile(network(is_hooked=False), backend="eager")
    with pytest.warns(GradCacheWarning, match="compiled model eagerly") as caught:
        for _ in range(2):
            step(model, split(data(8, 4), 2), coupled)
    assert sum("eagerly" in str(each.message) for each in caught) == 1
