"""Helpers for the tests on a CUDA device, which is a card or the stand-in for one."""

import copy
import gc
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch

import gradcache
from tests.support import cuda_stand_in
from tests.support.measure import peak_bytes
from tests.support.reference import assert_close, assert_same, coupled, seed

DEVICE = torch.device("cuda", 0)


def peak(run):
    """Of a second run, because libraries allocate their workspaces in the first."""
    run()
    return peak_bytes(run, DEVICE)


def waits(run):
    """How often the host waits until the device has nothing left to do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return sum("called a synchronizing" in str(each.message) for each in caught)


def traffic(run):
    """What the stand-in counts during this run."""
    names = "sent", "fetched", "pageable", "unordered", "pinned"
    torch.cuda.synchronize()  # torch reuses no pinned memory while an older copy is under way.
    before = {name: cuda_stand_in.counter(name).value for name in names}
    run()
    return SimpleNamespace(**{n: cuda_stand_in.counter(n).value - before[n] for n in names})


def leave_room(free):
    """From now on the card has this many bytes free, as if another program had taken the rest."""
    gc.collect()
    torch.cuda.empty_cache()
    if cuda_stand_in.runtime:
        cuda_stand_in.counter("total").value = cuda_stand_in.counter("used").value + int(free)
    else:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free) / total)


@contextmanager
def room(free):
    """As `leave_room`, for a while."""
    total = torch.cuda.mem_get_info()[1]
    try:
        yield leave_room(free)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        if cuda_stand_in.runtime:
            cuda_stand_in.counter("total").value = total


def generators():
    states = torch.get_rng_state(), torch.cuda.get_rng_state(DEVICE)
    return [state.tolist() for state in states]


def assert_step(model, run, plain):
    """`run(model)` equals `plain(twin).backward()`, also in where it leaves the generators."""
    twin = copy.deepcopy(model)
    seed()
    loss = run(model)
    after = generators()
    seed()
    expected = plain(twin)
    expected.backward()
    assert after == generators()
    assert loss.device == expected.device
    assert_close(loss.cpu(), expected.detach().cpu())
    assert any(p.grad is not None for p in twin.parameters())
    assert_same(copy_to_host(model), copy_to_host(twin))


def copy_to_host(model):
    twin = copy.deepcopy(model).cpu()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        ours.grad = None if theirs.grad is None else theirs.grad.cpu().clone()
    return twin


def assert_in_order(model, batches, move=None, /, **options):
    move = move or (lambda x: x.to(DEVICE, copy=True))
    assert_step(
        model,
        lambda model: gradcache.step(model, batches, coupled, **options),
        lambda twin: coupled(torch.cat([twin(move(batch)) for batch in batches])),
    )


@contextmanager
def unchanged(model):
    before, random = copy_to_host(model), generators()
    yield
    assert generators() == random
    assert_same(copy_to_host(model), before, tolerance=0)
