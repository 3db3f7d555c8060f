"""`step` on a CUDA device gives the full batch's result."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import gradcache
from gradcache import _cudagraphs
from gradcache._errors import InexactError, NonFiniteError
from tests.support import routes
from tests.support.card import DEVICE, assert_in_order, assert_step, copy_to_host, unchanged
from tests.support.reference import Apply, assert_close, assert_same, coupled, data, mlp

pytestmark = pytest.mark.cuda


def test_equals_the_full_batch_on_the_host():
    for size in (1, 3, 11):
        twin, x = mlp(), data(11, 4)
        model = copy.deepcopy(twin).to(DEVICE)
        loss = gradcache.step(model, gradcache.split(x, size), coupled)
        expected = coupled(twin(x))
        expected.backward()
        assert loss.device == DEVICE
        assert_close(loss.cpu(), expected.detach())
        assert_same(copy_to_host(model), twin)


def test_nested_batches_are_moved():
    def forward(self, views, extra):
        assert views[0] is extra["again"] and extra["name"] == "text"
        return self.net(views[0] + views[1] * extra["mask"])

    def nest(a, b, mask):
        return {"views": [a, b], "extra": {"mask": mask, "again": a, "name": "text"}}

    parts = data(7, 4), data(4, 7).T.to(DEVICE), data(7, 1) > 0
    batches = [nest(*each) for each in zip(*(part.split(2) for part in parts), strict=True)]
    assert_step(
        Apply(forward, net=mlp()).to(DEVICE),
        lambda model: gradcache.step(model, batches, coupled),
        lambda twin: coupled(twin(**nest(*(part.to(DEVICE) for part in parts)))),
    )


def test_device_overrides_the_models():
    def forward(self, x):
        assert x.device == DEVICE
        return self.net(nn.functional.dropout(x).cpu())

    assert_in_order(Apply(forward, net=mlp()), data(7, 4).split(2), device=DEVICE.type)


def test_inputs_can_stay_on_the_host():
    def forward(self, x):
        assert x.is_cpu
        return self.net(nn.functional.dropout(x).to(DEVICE))

    model = Apply(forward, net=mlp(nn.Dropout())).to(DEVICE)
    assert_in_order(model, data(7, 4).split(2), lambda x: x, device="cpu")


def test_towers_use_different_devices():
    x, y = data(7, 4), data(7, 4)

    def loss_fn(a, b):
        return coupled(a * b.to(DEVICE))

    assert_step(
        nn.ModuleList([mlp(nn.Dropout()).to(DEVICE), mlp(nn.Dropout())]),
        lambda nets: gradcache.step(tuple(nets), (x.split(2), y.to(DEVICE).split(3)), loss_fn),
        lambda nets: loss_fn(
            torch.cat([nets[0](piece.to(DEVICE)) for piece in x.split(2)]),
            torch.cat([nets[1](piece) for piece in y.split(3)]),
        ),
    )


def test_dropout_replays():
    assert_in_order(mlp(nn.Dropout()).to(DEVICE), data(9, 4).split(2))


def test_dropout_replays_with_strings():
    def forward(self, word):
        return self.net(torch.tensor([[ord(c) / 99 for c in word]]).double().to(DEVICE))

    model = Apply(forward, net=mlp(nn.Dropout())).to(DEVICE)
    assert_in_order(model, ["lamp", "tree", "fish", "moon"], lambda word: word, check=False)


def test_dropout_in_the_loss_is_drawn_once():
    x = data(7, 4)

    def loss_fn(z):
        return coupled(nn.functional.dropout(z))

    assert_step(
        mlp(nn.Dropout()).to(DEVICE),
        lambda model: gradcache.step(model, x.split(2), loss_fn),
        lambda twin: loss_fn(torch.cat([twin(piece.to(DEVICE)) for piece in x.split(2)])),
    )


def test_inputs_may_be_written_to():
    for x in (data(7, 4), data(7, 4).to(DEVICE)):
        before = x.cpu().clone()
        model = Apply(lambda self, x: self.net(x.mul_(2)), net=mlp()).to(DEVICE)
        assert_in_order(model, x.split(2))
        assert torch.equal(x.cpu(), before)


def test_inputs_get_their_gradient():
    x = data(7, 4)
    for home in ("cpu", DEVICE):
        assert_step(
            nn.ModuleList([nn.Linear(4, 4).double().to(home), mlp().to(DEVICE)]),
            lambda n, home=home: gradcache.step(n[1], n[0](x.to(home)).split(2), coupled),
            lambda n, home=home: coupled(n[1](n[0](x.to(home)).to(DEVICE))),
        )


def test_buffers_move_once():
    model = mlp(nn.BatchNorm1d(6)).to(DEVICE)
    assert_in_order(model, data(9, 4).split(3), batch_norm="micro")


def test_a_replay_mismatch_is_undone():
    def forward(self, x):
        self.calls += 1
        return self.net(x) * self.calls

    model = Apply(forward, net=mlp(nn.Dropout()), calls=0).to(DEVICE)
    batches = data(8, 4).split(2)
    with unchanged(model), pytest.raises(InexactError, match="call counter"):
        gradcache.step(model, batches, coupled)


def test_a_nan_is_named_and_undone():
    model, x = mlp(nn.Dropout()).to(DEVICE), data(8, 4)
    x[5] = torch.nan
    with unchanged(model), pytest.raises(NonFiniteError, match="micro-batch 2, row 1"):
        gradcache.step(model, x.split(2), coupled)


def test_an_error_in_any_forward_is_undone():
    def forward(self, x):
        z = self.net(x)
        self.left -= 1
        if self.left == 0:
            raise KeyError("injected")
        return z

    model, batches = Apply(forward, net=mlp(nn.Dropout()), left=0).to(DEVICE), data(8, 4).split(2)
    gradcache.step(model, batches, coupled)  # Gradients that must survive.
    for call in range(1, 8):
        model.left = call
        with unchanged(model), pytest.raises(KeyError, match="injected"):
            gradcache.step(model, batches, coupled)


def test_evaluation_reads_a_reused_buffer_in_time():
    model, x = mlp().to(DEVICE), data(8, 4)

    def batches():
        buffer = torch.empty(2, 4, dtype=x.dtype, pin_memory=True)
        for piece in x.split(2):
            yield buffer.copy_(piece)

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = gradcache.step(model, batches(), coupled)
            assert_close(loss.cpu(), coupled(model(x.to(DEVICE))).cpu())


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


@pytest.mark.card
def test_dropout_inside_cudnns_recurrent_layers_is_replayed():
    model = nn.LSTM(4, 8, num_layers=2, dropout=0.5, batch_first=True).to(DEVICE)
    for _ in range(2):  # The replay check compares the masks' effect.
        batches = torch.randn(8, 5, 4).split(2)
        gradcache.step(model, batches, coupled, forward=lambda m, x: m(x)[0])
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_inputs_that_a_cuda_graph_made_are_copied():
    twin, x = mlp(), data(8, 4)
    model, made = copy.deepcopy(twin).to(DEVICE), x.to(DEVICE)
    with (
        mock.patch.object(_cudagraphs, "in_use", lambda: True),
        mock.patch.object(torch.compiler, "cudagraph_mark_step_begin", made.zero_),
    ):
        gradcache.step(model, gradcache.split(made, 2), coupled)
    coupled(twin(x)).backward()
    assert_same(copy_to_host(model), twin)


class Empty(torch.Tensor):
    pass


@pytest.mark.parametrize("way", [None, "trace", "recomputation"])
@pytest.mark.parametrize("kind", ["MONAI", "empty"])
def test_tensor_subclasses(kind, way):
    x, twin = data(5, 4), mlp(*[nn.BatchNorm1d(6)] * bool(way))
    given = (
        x.as_subclass(Empty) if kind == "empty" else pytest.importorskip("monai").data.MetaTensor(x)
    )
    model = copy.deepcopy(twin).to(DEVICE)
    with routes.taking(way or "trace") as options:
        gradcache.step(model, iter(gradcache.split(given, 2)), coupled, **options)
    coupled(twin(x)).backward()
    assert_same(copy_to_host(model), twin)
