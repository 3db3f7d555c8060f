"""`step` on a real GPU. `make gpu-check` runs these."""

import copy
import warnings

import pytest
import torch
from torch import nn

import gradcache
from tests.devices import scenarios
from tests.support.reference import Apply, coupled, data, mlp

pytestmark = pytest.mark.cuda
DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS, ids=lambda f: f.__name__)
def test_scenario(scenario):
    scenario(DEVICE)


@pytest.mark.parametrize("pinned", [False, True])
def test_prefetch_while_the_host_runs_ahead(pinned):
    def forward(self, x):
        torch.cuda._sleep(5_000_000)
        return self.net(x.unflatten(1, (4, -1)).mean(2) * 100)

    x = data(32, 200_000)
    batches = (x.pin_memory() if pinned else x).split(2)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        scenarios.assert_in_order(DEVICE, Apply(forward, net=mlp()).to(DEVICE), batches)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_as_accurate_as_plain_autocast(dtype):
    exact, x = mlp(width=64), data(32, 4)
    model, twin = (copy.deepcopy(exact).float().to(DEVICE) for _ in range(2))
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256, enabled=dtype == torch.float16)
    with torch.autocast(DEVICE.type, dtype):
        gradcache.step(model, x.float().split(8), coupled, scaler=scaler)
        loss = coupled(twin(x.float().to(DEVICE)))
    scaler.scale(loss).backward()
    coupled(exact(x)).backward()

    def gradient(net):
        return torch.cat([p.grad.flatten().cpu().double() for p in net.parameters()])

    expected = gradient(exact)
    ours, plain = ((gradient(n) / scaler.get_scale() - expected).norm() for n in (model, twin))
    assert ours <= max(2 * plain, torch.finfo(dtype).eps * expected.norm())


def test_an_overflow_skips_the_update():
    model = mlp().float().to(DEVICE)
    before = [p.detach().clone() for p in model.parameters()]
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**40)
    with torch.autocast(DEVICE.type, torch.float16):
        gradcache.step(model, torch.randn(8, 4).split(2), coupled, scaler=scaler)
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, before, model.parameters()))


def test_two_micro_batches_are_on_the_device():
    model = Apply(lambda self, x: self.net(x[:, :4]), net=mlp()).to(DEVICE)
    batches = data(24, 2**20).split(2)
    gradcache.step(model, batches, coupled)  # cuBLAS allocates its workspaces once.
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before = torch.cuda.memory_allocated(DEVICE)
    gradcache.step(model, batches, coupled)
    assert torch.cuda.max_memory_allocated(DEVICE) - before < 2.1 * batches[0].nbytes


def test_synchronisations_do_not_grow():
    model = mlp(nn.Dropout()).to(DEVICE)

    def synchronisations(count):
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                gradcache.step(model, data(2 * count, 4).split(2), coupled)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return sum("called a synchronizing" in str(each.message) for each in caught)

    synchronisations(3)  # Warm up.
    assert 0 < synchronisations(3) == synchronisations(24)


def test_dropout_inside_cudnns_recurrent_layers_is_replayed():
    model = nn.LSTM(4, 8, num_layers=2, dropout=0.5, batch_first=True).to(DEVICE)
    for _ in range(2):  # The replay check compares the masks' effect.
        batches = torch.randn(8, 5, 4).split(2)
        gradcache.step(model, batches, coupled, forward=lambda m, x: m(x)[0])
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
