"""What must never be baked into a trace, and what is refused."""

import copy
import itertools
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradcache import GradCacheError, split, step
from tests.support.auditing import unaudited
from tests.support.faults import assert_every_fault_is_undone
from tests.support.models import block, norm
from tests.support.reference import (
    Apply,
    assert_full_batch,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
)
from tests.support.routes import recomputed, taking, traced


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Scaled(torch.autograd.Function):
    """Two outputs, a number among the arguments, and a gradient that is not the forward's."""

    @staticmethod
    def forward(x, weight, factor):
        return x * weight, x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, first, second):
        x, weight = ctx.saved_tensors
        return ctx.factor * first * weight + second * x.cos(), (first * x).sum(0), None


class Rebinding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        factor = factor + 1
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad, None


class Identity(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class InNumPy(Reverse):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() ** 2)


class InPlace(Reverse):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def two_outputs(m, x):
    first, second = Scaled.apply(m.a(x), m.b[1].weight, 3.0)
    return m.b(first.relu_()) + second


def frozen_checkpoint(m, x):
    with torch.no_grad():
        teacher = checkpoint(m.a, x, use_reentrant=True)
    return m.b(x) * teacher


def read_for_the_gradient_alone(m, x):
    x = m.a(x)
    rows = [row.detach() + (row - row.detach()) * row.sum().item() for row in x]
    return m.b(torch.stack(rows))


def routed(m, x):
    """Some micro-batches send no row to an expert, or skip it."""
    out, chosen = x.clone(), x[:, 0] > x[:, 1]
    if chosen.any():
        out[chosen] = m.a(x[chosen])
    out[~chosen] = m.b(x[~chosen])
    return out


def masked(m, x):
    chosen = x > 0
    return m.a(x.masked_scatter(chosen, x[chosen].exp()))


def view_across_a_cut(m, x):
    x = x + 0
    view = x[:, :3]
    x += m.a(x.tanh())
    return m.b(x) * view.sum(1, keepdim=True)


def hooked_tensor(m, x):
    x.register_hook(lambda grad: 2 * grad)
    return m.a(x)


def side_effect(m, x):
    m.last = x.detach()
    return m.a(x)


def hooked(kind):
    layer = block()
    if kind == "forward":
        layer[0].register_forward_hook(lambda module, args, output: output.sin())
    else:
        layer[0].register_full_backward_pre_hook(lambda module, grads: (3 * grads[0],))
    return layer


def reentrant(m, x):
    return checkpoint(m.a, checkpoint(m.a, x, use_reentrant=True), use_reentrant=True)


def mirrored(m, x):
    return checkpoint(m.a, x, use_reentrant=True) * checkpoint(m.a, x.flip(1), use_reentrant=True)


def frozen_for_a_while(m, x):
    m.a.requires_grad_(False)
    x = m.a(x)
    m.a.requires_grad_(True)
    return m.b(x)


def two_blocks(function):
    return Apply(function, a=block(), b=block())


def untracked():
    return nn.Sequential(nn.Linear(6, 6), norm(track_running_stats=False), nn.Tanh())


TRACED = {
    "control flow": lambda: two_blocks(lambda m, x: m.a(x) if x.abs().max() < 99 else m.b(x)),
    "attribute": lambda: two_blocks(side_effect),
    "custom function": lambda: two_blocks(lambda m, x: m.b(Reverse.apply(m.a(x)))),
    "custom identity": lambda: two_blocks(lambda m, x: m.b(Identity.apply(m.a(x)))),
    "custom function in NumPy": lambda: two_blocks(lambda m, x: m.b(InNumPy.apply(m.a(x)))),
    "custom function with two outputs": lambda: two_blocks(two_outputs),
    "custom function in a checkpoint": lambda: two_blocks(
        lambda m, x: m.b(checkpoint(lambda x: Reverse.apply(x.sin()), m.a(x), use_reentrant=True))
    ),
    "checkpointed identity": lambda: two_blocks(
        lambda m, x: m.b(checkpoint(Identity.apply, m.a(x), use_reentrant=False))
    ),
    "reentrant": lambda: Apply(reentrant, a=untracked()),
    "reentrant on equal values": lambda: Apply(mirrored, a=untracked()[1:]),
    "reentrant without gradient": lambda: two_blocks(frozen_checkpoint),
    "forward hook": lambda: hooked("forward"),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
}
RECOMPUTED = [
    ("", lambda: two_blocks(routed)),
    ("", lambda: two_blocks(masked)),
    ("provisional", lambda: two_blocks(read_for_the_gradient_alone)),
    ("view crosses", lambda: two_blocks(view_across_a_cut)),
    ("register_hook", lambda: two_blocks(hooked_tensor)),
    ("backward hook", lambda: hooked("backward")),
    ("freezes", lambda: two_blocks(frozen_for_a_while)),
    (
        "strides",
        lambda: two_blocks(
            lambda m, x: m.a(x) + x[:, 1:].as_strided(x.shape, (6, 1), x.storage_offset())
        ),
    ),
    ("cannot be run alone", lambda: two_blocks(lambda m, x: Rebinding.apply(m.a(x), 1))),
    ("", lambda: two_blocks(lambda m, x: checkpoint(lambda x: x, m.a(x), use_reentrant=True))),
    ("writes to its input", lambda: two_blocks(lambda m, x: InPlace.apply(x + 0))),
    ("running stat", lambda: Apply(lambda m, x: m.a(x * m.a.running_var.clone()).sin(), a=norm())),
    ("running stat", lambda: Apply(lambda m, x: (m.a(x) + m.a.running_mean).sin(), a=norm())),
    ("torch.func", lambda: Apply(lambda m, x: torch.vmap(torch.sin)(x))),
]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", ["trace", "recomputation"])
@pytest.mark.parametrize("name", TRACED)
def test_an_awkward_model_is_traced(name, way):
    with taking(way) as options:
        model = mlp(norm(), TRACED[name](), norm())
        assert_full_batch(model, data(8, 4), tolerance=1e-9, **options)


@pytest.mark.parametrize(("reason", "make"), RECOMPUTED)
def test_a_model_that_cannot_be_traced_is_recomputed(reason, make):
    with recomputed(reason):
        assert_full_batch(mlp(norm(), make(), norm()), data(16, 4), tolerance=1e-9)


def test_a_batch_of_graphs_is_traced():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GINConv, global_mean_pool

    def forward(m, graphs):
        x = m.b(m.a(graphs.x, graphs.edge_index), graphs.edge_index)
        return global_mean_pool(x, graphs.batch)

    graphs = [Data(data(n, 6), torch.randint(n, (2, 2 * n))) for n in range(3, 9)]
    model, whole = (
        Apply(forward, a=GINConv(block()), b=GINConv(block())),
        Batch.from_data_list(graphs),
    )
    with traced():
        assert_matches(model.double(), split(whole, 2), coupled, lambda twin: coupled(twin(whole)))


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()])
def test_each_micro_batch_makes_its_own_draw(draw):
    model, x = mlp(norm(), Apply(lambda m, x: x * draw()), norm()), data(8, 4)

    def plain(twin):
        hidden = twin[:2](x)
        return coupled(twin[3:](torch.cat([piece * draw() for piece in hidden.split(2)])))

    with traced():
        assert_matches(model, split(x, 2), coupled, plain)


@pytest.mark.filterwarnings("ignore:Exact BatchNorm")
def test_a_buffer_that_follows_the_data_advances_once_for_each_micro_batch():
    def centred(m, x):
        m.mean.lerp_(x.detach().mean(0), 0.3)
        return x - m.mean

    model, x = mlp(norm(), Apply(centred, {"mean": data(6)}), norm()), data(8, 4)

    def plain(twin):
        return coupled(twin[3:](torch.cat([twin[2](piece) for piece in twin[:2](x).split(2)])))

    assert_matches(model, split(x, 2), coupled, plain, state="micro")


def test_a_trace_is_never_stale():
    layer = Apply(
        lambda m, x: m.a(x.detach() if m.cut else x) * m.gain, a=block(), gain=1, cut=False
    )
    model = mlp(block(), layer)
    twin = copy.deepcopy(model)
    changes = [
        lambda net: None,
        lambda net: setattr(net[2], "gain", 3),
        lambda net: net[1].eval(),
        lambda net: net[0].requires_grad_(False),
        lambda net: net.train().requires_grad_(),
        lambda net: setattr(net[2], "cut", True),
    ]
    with traced():
        for rows, change in enumerate(changes, 5):
            change(model), change(twin)
            assert_full_batch(model, data(rows, 4), twin=twin)


@unaudited()
def test_the_forward_is_not_run_for_each_micro_batch():
    calls = itertools.count()
    model = mlp(block(), Apply(lambda m, x: (next(calls), x)[1]), block())
    with traced():
        step(model, split(data(40, 4), 2), coupled)
    assert next(calls) == 2  # The recording, and the call that checks it.


@pytest.mark.filterwarnings("ignore:Exact BatchNorm")
@pytest.mark.parametrize("place", [1, 2, 3])
def test_hidden_state_is_caught(place):
    calls = itertools.count(1)
    model = mlp(norm(), norm())
    model.insert(place, Apply(lambda m, x: x * next(calls)))
    before = copy.deepcopy(model)
    with pytest.raises(GradCacheError, match="not repeat"):
        step(model, split(data(8, 4), 2), coupled)
    assert_same(model, before, 0)


@unaudited()
def test_layers_in_different_orders_are_refused():
    model = mlp(two_blocks(lambda m, x: m.a(m.b(x)) if len(x) == 2 else m.b(m.a(x))))
    with warnings.catch_warnings(), pytest.raises(GradCacheError, match="different orders"):
        warnings.simplefilter("ignore")
        step(model, split(data(5, 4), 2), coupled)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(GradCacheError, match="TorchScript"):
        step(torch.jit.script(mlp(norm())), split(data(8, 4), 2), coupled)


def test_data_parallel_on_several_devices_is_refused():
    model = nn.DataParallel(mlp(norm()))
    model.device_ids, model.src_device_obj = [0, 1], torch.device("cpu")
    model.forward = model.module.forward  # There are no such devices here.
    with pytest.raises(GradCacheError, match="DataParallel on several"):
        step(model, split(data(8, 4), 2), coupled)


def test_a_call_that_no_search_finds_is_refused():
    model = mlp(
        Apply(
            lambda m, x: getattr(F, "batch" + m.suffix)(x, None, None, training=True),
            suffix="_norm",
        )
    )
    with pytest.raises(GradCacheError, match="cannot pool"):
        step(model, split(data(8, 4), 2), coupled)


@pytest.mark.slow
def test_a_fault_at_every_call_is_undone():
    with taking("recomputation") as options:
        assert_every_fault_is_undone(KeyboardInterrupt, True, norm(), **options)


def test_a_fault_at_every_backward_and_store_call_of_the_segments_is_undone(monkeypatch, tmp_path):
    from gradcache import _backward
    from gradcache._memory.files import Files

    model, batches = mlp(block(), nn.Dropout(0.2), block()), split(data(6, 4), 2)
    coupled(model(data(4, 4))).backward()
    before = copy.deepcopy(model)
    for parameter, original in zip(before.parameters(), model.parameters(), strict=True):
        parameter.grad = original.grad.clone()
    state, countdown = torch.get_rng_state(), [0]

    def faulty(function):
        def call(*args, **kwargs):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise torch.OutOfMemoryError
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(Files, "allocate", faulty(Files.allocate))
    monkeypatch.setattr(_backward, "run_backward", faulty(_backward.run_backward))
    for at in itertools.count(1):
        countdown[0] = at
        try:
            loss = step(model, batches, coupled, offload=tmp_path)
        except torch.OutOfMemoryError:
            assert_same(model, before, 0)
            assert torch.equal(torch.get_rng_state(), state)
        else:
            break
    assert at > 10
    torch.set_rng_state(state)
    countdown[0] = 0
    assert step(before, batches, coupled) == loss
    assert_same(model, before, 0)


def below(lengths):
    return torch.arange(3)[None] < lengths[:, None]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "unseen",
    [
        lambda lengths: below(torch.LongTensor(lengths)),
        lambda lengths: below(torch.autograd.Variable(lengths)),
        lambda lengths: torch.jit.script(below)(lengths),
    ],
)
def test_data_that_bypasses_the_recording_is_not_baked_in(unseen):
    def forward(model, batch):
        return model(batch[0]) * unseen(batch[1])

    whole = data(8, 4), torch.tensor([3, 3, 1, 2, 2, 1, 3, 3])  # The first is like the last.
    with traced():
        assert_matches(
            mlp(block()),
            split(whole, 2),
            coupled,
            lambda twin: coupled(forward(twin, whole)),
            forward=forward,
        )


def test_a_constant_from_outside_is_recorded():
    shift = data(3)
    with traced():
        assert_full_batch(mlp(block()), data(8, 4), forward=lambda model, x: model(x) + shift)


def steepest(m, x):
    (grad,) = torch.autograd.grad(m.a(probe := x.detach().requires_grad_()).sin().sum(), probe)
    return m.b(x + grad.sign())


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:Exact BatchNorm")
@pytest.mark.parametrize("function", [steepest, lambda m, x: torch.func.jvp(m.a, (x,), (x,))[1]])
def test_a_derivative_through_batch_norm_inside_the_forward_is_refused(function):
    layer = Apply(function, a=nn.BatchNorm1d(6, track_running_stats=False), b=block())
    with pytest.raises(GradCacheError, match="differentiates through BatchNorm"):
        step(mlp(layer), split(data(8, 4), 2), coupled)


def test_a_derivative_beside_batch_norm_is_exact():
    with recomputed("uses autograd"):
        assert_full_batch(mlp(Apply(steepest, a=nn.Linear(6, 6), b=block())), data(8, 4))


@pytest.mark.parametrize("size", [2, 4])
@unaudited()
def test_a_subclass_that_splits_its_batch_is_refused(size):
    class Ghost(nn.BatchNorm1d):
        def forward(self, x):
            running = self.running_mean.repeat(2), self.running_var.repeat(2)
            return F.batch_norm(x.view(-1, 12, 1).repeat(1, 1, 2), *running, training=True)

    with pytest.raises(GradCacheError, match="splits its batch"):
        step(nn.Sequential(mlp()[0], Ghost(6)).double(), split(data(8, 4), size), coupled)
