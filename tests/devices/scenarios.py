"""What must hold on any device. The toy device and CUDA both run all of `SCENARIOS`."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import gradcache
from gradcache._errors import InexactError, NonFiniteError
from tests.support.reference import Apply, assert_close, assert_same, coupled, data, mlp, seed


def generators(device):
    states = torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)
    return [state.tolist() for state in states]


def assert_step(device, model, run, plain):
    """`run(model)` equals `plain(twin).backward()`, also in where it leaves the generators."""
    twin = copy.deepcopy(model)
    seed()
    loss = run(model)
    after = generators(device)
    seed()
    expected = plain(twin)
    expected.backward()
    assert after == generators(device)
    assert loss.device == expected.device
    assert_close(loss.cpu(), expected.detach().cpu())
    assert any(p.grad is not None for p in twin.parameters())
    assert_same(copy_to_host(model), copy_to_host(twin))


def copy_to_host(model):
    twin = copy.deepcopy(model).cpu()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        ours.grad = None if theirs.grad is None else theirs.grad.cpu().clone()
    return twin


def assert_in_order(device, model, batches, move=None, /, **options):
    move = move or (lambda x: x.to(device, copy=True))
    assert_step(
        device,
        model,
        lambda model: gradcache.step(model, batches, coupled, **options),
        lambda twin: coupled(torch.cat([twin(move(batch)) for batch in batches])),
    )


@contextmanager
def unchanged(device, model):
    before, random = copy_to_host(model), generators(device)
    yield
    assert generators(device) == random
    assert_same(copy_to_host(model), before, tolerance=0)


def equals_the_full_batch_on_the_host(device):
    for size in (1, 3, 11):
        twin, x = mlp(), data(11, 4)
        model = copy.deepcopy(twin).to(device)
        loss = gradcache.step(model, gradcache.split(x, size), coupled)
        expected = coupled(twin(x))
        expected.backward()
        assert loss.device == device
        assert_close(loss.cpu(), expected.detach())
        assert_same(copy_to_host(model), twin)


def nested_batches_are_moved(device):
    def forward(self, views, extra):
        assert views[0] is extra["again"] and extra["name"] == "text"
        return self.net(views[0] + views[1] * extra["mask"])

    def nest(a, b, mask):
        return {"views": [a, b], "extra": {"mask": mask, "again": a, "name": "text"}}

    parts = data(7, 4), data(4, 7).T.to(device), data(7, 1) > 0
    batches = [nest(*each) for each in zip(*(part.split(2) for part in parts), strict=True)]
    assert_step(
        device,
        Apply(forward, net=mlp()).to(device),
        lambda model: gradcache.step(model, batches, coupled),
        lambda twin: coupled(twin(**nest(*(part.to(device) for part in parts)))),
    )


def device_overrides_the_models(device):
    def forward(self, x):
        assert x.device == device
        return self.net(nn.functional.dropout(x).cpu())

    assert_in_order(device, Apply(forward, net=mlp()), data(7, 4).split(2), device=device.type)


def inputs_can_stay_on_the_host(device):
    def forward(self, x):
        assert x.is_cpu
        return self.net(nn.functional.dropout(x).to(device))

    model = Apply(forward, net=mlp(nn.Dropout())).to(device)
    assert_in_order(device, model, data(7, 4).split(2), lambda x: x, device="cpu")


def towers_use_different_devices(device):
    x, y = data(7, 4), data(7, 4)

    def loss_fn(a, b):
        return coupled(a * b.to(device))

    assert_step(
        device,
        nn.ModuleList([mlp(nn.Dropout()).to(device), mlp(nn.Dropout())]),
        lambda nets: gradcache.step(tuple(nets), (x.split(2), y.to(device).split(3)), loss_fn),
        lambda nets: loss_fn(
            torch.cat([nets[0](piece.to(device)) for piece in x.split(2)]),
            torch.cat([nets[1](piece) for piece in y.split(3)]),
        ),
    )


def dropout_replays(device):
    assert_in_order(device, mlp(nn.Dropout()).to(device), data(9, 4).split(2))


def dropout_replays_with_strings(device):
    def forward(self, word):
        return self.net(torch.tensor([[ord(c) / 99 for c in word]]).double().to(device))

    model = Apply(forward, net=mlp(nn.Dropout())).to(device)
    assert_in_order(device, model, ["lamp", "tree", "fish", "moon"], lambda word: word)


def dropout_in_the_loss_is_drawn_once(device):
    x = data(7, 4)

    def loss_fn(z):
        return coupled(nn.functional.dropout(z))

    assert_step(
        device,
        mlp(nn.Dropout()).to(device),
        lambda model: gradcache.step(model, x.split(2), loss_fn),
        lambda twin: loss_fn(torch.cat([twin(piece.to(device)) for piece in x.split(2)])),
    )


def inputs_may_be_written_to(device):
    for x in (data(7, 4), data(7, 4).to(device)):
        before = x.cpu().clone()
        model = Apply(lambda self, x: self.net(x.mul_(2)), net=mlp()).to(device)
        assert_in_order(device, model, x.split(2))
        assert torch.equal(x.cpu(), before)


def inputs_get_their_gradient(device):
    x = data(7, 4)
    for home in ("cpu", device):
        assert_step(
            device,
            nn.ModuleList([nn.Linear(4, 4).double().to(home), mlp().to(device)]),
            lambda n, home=home: gradcache.step(n[1], n[0](x.to(home)).split(2), coupled),
            lambda n, home=home: coupled(n[1](n[0](x.to(home)).to(device))),
        )


def buffers_move_once(device):
    model = mlp(nn.BatchNorm1d(6)).to(device)
    assert_in_order(device, model, data(9, 4).split(3), batch_norm="micro")


def a_replay_mismatch_is_undone(device):
    def forward(self, x):
        self.calls += 1
        return self.net(x) * self.calls

    model = Apply(forward, net=mlp(nn.Dropout()), calls=0).to(device)
    batches = data(8, 4).split(2)
    with unchanged(device, model), pytest.raises(InexactError, match="micro-batch 0"):
        gradcache.step(model, batches, coupled)


def a_nan_is_named_and_undone(device):
    model, x = mlp(nn.Dropout()).to(device), data(8, 4)
    x[5] = torch.nan
    with unchanged(device, model), pytest.raises(NonFiniteError, match="micro-batch 2, row 1"):
        gradcache.step(model, x.split(2), coupled)


def an_error_in_any_forward_is_undone(device):
    def forward(self, x):
        z = self.net(x)
        self.left -= 1
        if self.left == 0:
            raise KeyError("injected")
        return z

    model, batches = Apply(forward, net=mlp(nn.Dropout()), left=0).to(device), data(8, 4).split(2)
    gradcache.step(model, batches, coupled)  # Gradients that must survive.
    for call in range(1, 8):
        model.left = call
        with unchanged(device, model), pytest.raises(KeyError, match="injected"):
            gradcache.step(model, batches, coupled)


def evaluation_reads_a_reused_buffer_in_time(device):
    model, x = mlp().to(device), data(8, 4)

    def batches():
        buffer = torch.empty(2, 4, dtype=x.dtype, pin_memory=device.type == "cuda")
        for piece in x.split(2):
            yield buffer.copy_(piece)

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = gradcache.step(model, batches(), coupled)
            assert_close(loss.cpu(), coupled(model(x.to(device))).cpu())


SCENARIOS = [
    equals_the_full_batch_on_the_host,
    nested_batches_are_moved,
    device_overrides_the_models,
    inputs_can_stay_on_the_host,
    towers_use_different_devices,
    dropout_replays,
    dropout_replays_with_strings,
    dropout_in_the_loss_is_drawn_once,
    inputs_may_be_written_to,
    inputs_get_their_gradient,
    buffers_move_once,
    a_replay_mismatch_is_undone,
    a_nan_is_named_and_undone,
    an_error_in_any_forward_is_undone,
    evaluation_reads_a_reused_buffer_in_time,
]
