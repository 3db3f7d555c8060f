import copy
import random

import pytest
import torch
from opacus.layers import DPLSTM
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from gradcache import GradCacheError, split, step
from gradcache.integrations.opacus import group_step, per_example_step
from gradcache.losses import CLIPLoss, NTXentLoss
from tests.support.dense_losses import cosines, symmetric_entropy
from tests.support.measure import peak_bytes
from tests.support.privacy import (
    BOUND,
    QUIET,
    clipped,
    flat,
    labelled,
    private,
    sum_before_noise,
    views,
)
from tests.support.reference import Apply, assert_close, coupled, data, mlp, seed

pytestmark = QUIET


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("noise", [0.0, 1.3])
@pytest.mark.parametrize("size", [1, 3])
def test_per_example_equals_opacuss_own_large_step(reduction, noise, size):
    module, criterion = mlp(nn.LayerNorm(6)), nn.CrossEntropyLoss(reduction=reduction)
    ours, theirs = (
        private(
            m, noise, loss_reduction=reduction, noise_generator=torch.Generator().manual_seed(1)
        )
        for m in (copy.deepcopy(module), module)
    )
    for rows in (10, 0, 1, 13):
        x, y = data(rows, 4), torch.randint(3, (rows,))
        loss = per_example_step(
            ours[0], (x, y), criterion, ours[1], micro_batch=size, forward=labelled
        )
        theirs[1].zero_grad()
        expected = criterion(theirs[0](x), y)
        expected.backward()
        theirs[1].step()
        assert_close(flat(ours[0].parameters()), flat(theirs[0].parameters()), 1e-9)
        assert_close(loss.double(), expected.detach().nan_to_num(), 1e-9)
    assert ours[3].accountant.history == theirs[3].accountant.history == [(noise, 0.1, 4)]
    assert not noise or ours[3].get_epsilon(1e-5) == theirs[3].get_epsilon(1e-5)


def with_positions(m, ids):
    return (m.words(ids) + m.places(torch.arange(ids.shape[1])[None])).mean(1)


def convolutional():
    return nn.Sequential(nn.Conv1d(5, 4, 2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
@pytest.mark.parametrize(
    ("build", "size"),
    [
        (convolutional, 4),
        (lambda: Apply(lambda m, x: m.rnn(x)[0][:, -1], rnn=DPLSTM(4, 3, batch_first=True)), 4),
        # Opacus has no rule for this layer, and uses functorch.
        (lambda: nn.Sequential(Apply(lambda m, x: x.mean(1) * m.w, w=nn.Parameter(data(4)))), 4),
        # One row of positions serves all examples, which is right for one example at a time.
        (
            lambda: Apply(
                lambda m, x: with_positions(m, x.argmax(2)),
                words=nn.Embedding(4, 3),
                places=nn.Embedding(5, 3),
            ),
            1,
        ),
    ],
)
def test_per_example_is_the_sum_of_clipped_gradients_for_other_layers(build, size):
    module, x, y = build().double(), data(13, 5, 4), torch.arange(13) % 3
    model, optimizer, *_ = private(copy.deepcopy(module))
    per_example_step(model, (x, y), F.cross_entropy, optimizer, micro_batch=size, forward=labelled)
    expected = sum(clipped(F.cross_entropy(module(x[[i]]), y[[i]]), module) for i in range(13))
    assert_close(sum_before_noise(optimizer), expected)


@pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
def test_a_batch_of_graphs_is_cut_into_groups():
    geometric = pytest.importorskip("torch_geometric")
    collate = geometric.data.Batch.from_data_list

    def pooled(model, graphs):
        return geometric.nn.global_add_pool(model(graphs.x), graphs.batch)

    module, graphs = mlp(), [geometric.data.Data(x=data(1 + i % 3, 4)) for i in range(9)]
    model, optimizer, *_ = private(copy.deepcopy(module))
    options = {"groups": 2, "micro_batch": 2, "assignment": torch.arange(9) % 2, "forward": pooled}
    group_step(model, collate(graphs), coupled, optimizer, **options)
    expected = sum(clipped(coupled(pooled(module, collate(graphs[i::2]))), module) for i in (0, 1))
    assert_close(sum_before_noise(optimizer), expected)


def test_per_example_memory_is_flat():
    def peak(count):
        model, optimizer, *_ = private(nn.Linear(128, 128))
        batch = torch.randn(4 * count, 128), torch.randint(128, (4 * count,))
        return peak_bytes(
            lambda: per_example_step(
                model, batch, F.cross_entropy, optimizer, micro_batch=4, forward=labelled
            )
        )

    assert peak(100) == peak(10) < 10 * 128 * 128 * 4


@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize(
    "loss",
    [NTXentLoss(), lambda a, b: (a.mean(0) - b.mean(0)).square().sum(), lambda a, b: (a * b).sum()],
)
def test_a_coupled_loss_is_refused_and_nothing_is_spent(loss, size):
    model, optimizer, _, engine = private(mlp(), 1.0)
    before, batch = flat(model.parameters()), (data(8, 4), data(8, 4))
    with pytest.raises(GradCacheError, match="group_step"):
        per_example_step(model, batch, loss, optimizer, micro_batch=size, forward=views)
    assert torch.equal(flat(model.parameters()), before) and engine.accountant.history == []
    per_example_step(model, batch, F.mse_loss, optimizer, micro_batch=size, forward=views)
    assert len(engine.accountant.history) == 1


def test_plain_step_refuses_a_private_model():
    module = mlp()
    model, *_ = private(module)
    for either in (model, module):
        with pytest.raises(GradCacheError, match=r"gradcache\.integrations\.opacus"):
            step(either, split(data(4, 4), 2), torch.sum)


def clipped_sum(module, batch, assignment, groups):
    model, optimizer, *_ = private(copy.deepcopy(module), lr=0)
    options = {"groups": groups, "micro_batch": 2, "assignment": assignment, "forward": views}
    group_step(model, batch, CLIPLoss(), optimizer, **options)
    return groups * flat(p.grad for p in model.parameters())


def test_the_group_step_is_the_mean_of_the_groups_clipped_gradients():
    module, (a, b), assignment = (
        mlp(),
        data(2, 12, 4),
        torch.tensor([0, 3, 0, 3, 3, 1, 0, 0, 3, 3, 4, 4]),
    )
    expected = 0
    for group in assignment.unique():
        rows = assignment == group
        loss = symmetric_entropy(cosines(module(a[rows]), module(b[rows])) / 0.07)
        grad = flat(torch.autograd.grad(loss, list(module.parameters())))
        expected = expected + grad * min(1, BOUND / (grad.norm() + 1e-6))
    assert_close(clipped_sum(module, (a, b), assignment, 6), expected, 1e-9)


@pytest.mark.parametrize("case", range(8))
def test_one_record_moves_the_clipped_sum_by_at_most_twice_the_bound(case):
    seed(case)
    rows, groups = random.randint(1, 12), random.randint(1, 4)
    module, batch = mlp(), data(2, rows, 4) * 10 ** random.uniform(-2, 2)
    assignment = torch.randint(groups, (rows,))
    whole = clipped_sum(module, tuple(batch), assignment, groups)
    for row in range(rows):
        rest = torch.arange(rows) != row
        without = clipped_sum(module, tuple(batch[:, rest]), assignment[rest], groups)
        assert (whole - without).norm() <= 2 * BOUND


def test_an_empty_batch_gets_noise_of_the_stated_deviation_and_is_counted():
    model, optimizer, _, engine = private(nn.Linear(300, 300), noise=1.5)
    group_step(model, (torch.zeros(0, 300),) * 2, CLIPLoss(), optimizer, groups=4, micro_batch=2)
    deviation = flat(p.grad for p in model.parameters()).std()
    assert deviation == pytest.approx(1.5 * 2 * BOUND / 4, rel=0.01)
    assert engine.accountant.history == [(1.5, 0.1, 1)] and optimizer.max_grad_norm == BOUND


def test_what_would_learn_without_noise_is_refused():
    model, optimizer, *_ = private(mlp())
    queue = Apply(
        lambda m, a, b: CLIPLoss()(a, b) + m.last.copy_(a.detach().sum()), {"last": data(())}
    )
    for loss, message in ((CLIPLoss(learnable=True), "no noise"), (queue, "updates a buffer")):
        with pytest.raises(GradCacheError, match=message):
            group_step(
                model, tuple(data(2, 6, 4)), loss, optimizer, groups=2, micro_batch=2, forward=views
            )
    with pytest.raises(GradCacheError, match="make_private"):
        group_step(mlp(), data(6, 4), torch.sum, optimizer, groups=2, micro_batch=2)
    with pytest.raises(GradCacheError, match="from 0 to 1"):
        group_step(
            model,
            data(3, 4),
            torch.sum,
            optimizer,
            groups=2,
            micro_batch=2,
            assignment=torch.arange(3),
        )


@pytest.mark.slow
def test_a_short_private_run_learns_on_digits():
    """Match the top half of a digit with its bottom half."""
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16 - 0.3
    top, bottom = F.pad(images[:, :32], (0, 32)), F.pad(images[:, 32:], (32, 0))
    module, loss = nn.Linear(64, 8), CLIPLoss(0.3)
    model, optimizer, loader, engine = private(
        module, 1.0, (top[:1500], bottom[:1500]), batch=250, lr=1.0
    )

    def accuracy():
        scores = cosines(module(top[1500:]), module(bottom[1500:])).detach()
        return (scores.diagonal()[:, None] > scores).float().mean()

    before, options = accuracy(), {"groups": 32, "micro_batch": 8, "forward": views, "check": False}
    for _ in range(6):
        for batch in loader:
            group_step(model, batch, loss, optimizer, **options)
    epsilon = engine.get_epsilon(1e-4)
    print(f"own half ranked above another: {before:.1%} -> {accuracy():.1%}, epsilon {epsilon:.1f}")
    assert accuracy() > before + 0.15 and epsilon < 8


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, b: m(b[0].repeat(4, 1)).view(4, -1, 3).mean(0), "several parts"),
        (lambda m, b: (m(b[0]) @ m(b[1]).T).logsumexp(1), "several examples"),
        (lambda m, b: m(b[0]).mean(), "several examples"),
    ],
)
def test_coupling_in_the_forward_is_refused(forward, message):
    model, optimizer, _, engine = private(mlp(nn.Dropout(0.2)), 1.0)
    with pytest.raises(GradCacheError, match=message):
        per_example_step(
            model, tuple(data(2, 8, 4)), torch.mean, optimizer, micro_batch=4, forward=forward
        )
    assert engine.accountant.history == []


def test_dropout_and_weights_for_each_example_are_no_coupling():
    model, optimizer, _, engine = private(mlp(nn.Dropout(0.2)), 1.0)
    batch, loss = (data(8, 4), *data(2, 8, 3).sigmoid()), F.binary_cross_entropy_with_logits
    per_example_step(
        model, batch, loss, optimizer, micro_batch=3, forward=lambda m, b: (m(b[0]), *b[1:])
    )
    assert len(engine.accountant.history) == 1


def test_writes_to_weights_are_refused():
    def centre(m, a, b):
        m.mean.data.lerp_(a.detach().mean(0), 0.1)
        return CLIPLoss()(a, b)

    options = {"groups": 2, "micro_batch": 2, "forward": views}
    model, optimizer, *_ = private(mlp())
    loss = Apply(centre, mean=nn.Parameter(data(3), False))
    with pytest.raises(GradCacheError, match="wrote to a weight"):
        group_step(model, tuple(data(2, 6, 4)), loss, optimizer, **options)
    model, optimizer, *_ = private(nn.Embedding(9, 3, max_norm=1))
    with pytest.raises(GradCacheError, match="max_norm"):
        group_step(model, (torch.arange(4),) * 2, CLIPLoss(), optimizer, **options)


def test_autocast_around_a_step_is_autocast_around_its_forward():
    module, batch = mlp().float(), (torch.randn(6, 4), torch.arange(6) % 3)
    models = []
    for outside in (True, False):
        model, optimizer, *_ = private(copy.deepcopy(module))
        forward = torch.autocast("cpu")(labelled)
        with torch.autocast("cpu", enabled=outside):
            loss = lambda z, y: F.cross_entropy(z.float(), y)  # noqa: E731
            per_example_step(model, batch, loss, optimizer, micro_batch=2, forward=forward)
        models.append(flat(model.parameters()))
    assert torch.equal(*models) and not torch.equal(models[0], flat(module.parameters()))
