"""Each assumption of the privacy argument either holds or is refused."""

import copy
import types
from functools import partial

import numpy as np
import pytest
import torch
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from gradcache import GradCacheError, GradCacheWarning
from gradcache.integrations.opacus import group_step, per_example_step
from gradcache.losses import CLIPLoss
from tests.support.dense_losses import cosines, symmetric_entropy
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
from tests.support.reference import Apply, Calls, assert_close, data, mlp

pytestmark = QUIET
STEPS = {"examples": per_example_step, "groups": partial(group_step, groups=3)}
either_step = pytest.mark.parametrize("take", STEPS.values(), ids=STEPS)


def classes(rows):
    return data(rows, 4), torch.arange(rows) % 3


def assert_refused(take, parts, batch, message, loss=F.cross_entropy, forward=labelled, size=4):
    """The step is refused, with nothing counted or learnt and no raw gradient left."""
    model, optimizer, _, engine = parts
    before, history = flat(model.parameters()), list(engine.accountant.history)
    with pytest.raises(GradCacheError, match=message):
        take(model, batch, loss, optimizer, micro_batch=size, forward=forward)
    assert torch.equal(flat(model.parameters()), before) and engine.accountant.history == history
    assert history or all(p.grad is None and p.summed_grad is None for p in optimizer.params)


def each_record(module, batch, forward=labelled, rows=None):
    """The sum of the records' clipped gradients, by plain autograd."""
    records = ([field[i : i + 1] for field in batch] for i in rows or range(len(batch[0])))
    return sum(clipped(F.cross_entropy(*forward(module, record)), module) for record in records)


def take_one_group_each(model, batch, *args, **options):
    rows = len(batch[0])
    return group_step(model, batch, *args, groups=rows, assignment=torch.arange(rows), **options)


each_alone = pytest.mark.parametrize("take", [per_example_step, take_one_group_each])


# The optimizer and the sampler.


@either_step
@pytest.mark.parametrize("physical", [3, 1000])
def test_batch_memory_manager_is_refused_on_every_batch(take, physical):
    parts = private(mlp(), 1.0, classes(60), batch=20)
    manager = BatchMemoryManager(
        data_loader=parts[2], max_physical_batch_size=physical, optimizer=parts[1]
    )
    with manager as loader:
        for batch in loader:
            assert_refused(take, parts, batch, "BatchMemoryManager")


@either_step
@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"batch_first": False}, torch.float64, "batch_first=True"),
        ({"poisson_sampling": False}, torch.float64, "Poisson"),
        ({}, torch.bfloat16, "bfloat16 autocast"),
        ({}, torch.float16, "bfloat16 autocast"),
    ],
)
def test_an_unsafe_setup_is_refused_whatever_the_batch(take, rows, options, dtype, message):
    assert_refused(take, private(mlp().to(dtype), **options), classes(rows), message)


@either_step
def test_an_optimizer_in_an_unknown_state_is_refused(take):
    assert_refused(take, (private(mlp())[0], *private(mlp())[1:]), classes(6), "one call")
    assert_refused(take, private(mlp()), classes(6), "whole number", size="auto")
    parts = private(mlp())
    parts[1].max_grad_norm = float("inf")
    assert_refused(take, parts, classes(6), "bounds nothing")
    model, optimizer, *_ = private(mlp())
    F.cross_entropy(*labelled(model, classes(4))).backward()
    optimizer.signal_skip_step()
    optimizer.step()
    with pytest.raises(GradCacheError, match="middle of a logical batch"):
        take(model, classes(6), F.cross_entropy, optimizer, micro_batch=4, forward=labelled)


def test_under_autocast_the_sum_is_wide_and_no_record_exceeds_the_bound():
    module, x, y = nn.Linear(32, 8), 1 + torch.randn(513, 32), torch.zeros(513, dtype=torch.long)

    def total(rows):
        model, optimizer, *_ = private(copy.deepcopy(module))
        with torch.autocast("cpu"):
            batch = x[rows], y[rows]
            per_example_step(
                model, batch, F.cross_entropy, optimizer, micro_batch=7, forward=labelled
            )
        return sum_before_noise(optimizer)

    assert (total(slice(None)) - total(slice(1, None))).norm() <= BOUND * 1.001
    assert all(total([row]).norm() <= BOUND * (1 + 1e-6) for row in range(8))


# The batch's layout.


def tagged(model, batch):
    return model(batch[0] + torch.stack([tags.sum(0) for tags in batch[2]])), batch[1]


@each_alone
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_record_with_an_empty_field_counts_like_any_other(take, kind):
    module, batch = mlp(), (*classes(9), kind(data(row % 3, 4) for row in range(9)))
    model, optimizer, *_ = private(copy.deepcopy(module))
    take(model, batch, F.cross_entropy, optimizer, micro_batch=4, forward=tagged)
    assert_close(sum_before_noise(optimizer), each_record(module, batch, tagged))


@either_step
@pytest.mark.parametrize(
    "batch", [[], [torch.zeros(0, 4), torch.zeros(0)], {"x": data(0, 4), "tags": [data(0)] * 5}]
)
def test_opacuss_empty_batches_are_noised_and_counted(take, batch):
    model, optimizer, _, engine = private(mlp(), 1.0)
    take(model, batch, F.cross_entropy, optimizer, micro_batch=4)
    assert engine.accountant.history == [(1.0, 0.1, 1)]
    assert flat(p.grad for p in model.parameters()).all()


@pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
def test_a_list_of_four_like_tensors_is_cut_into_groups_of_any_size():
    def pooled(model, b):
        return tuple((model(ids) * mask[..., None]).sum(1) for ids, mask in (b[:2], b[2:]))

    module, ids = nn.Embedding(50, 8).double(), torch.randint(50, (2, 15, 6))
    batch = [ids[0], torch.ones_like(ids[0]), ids[1], torch.ones_like(ids[1])]
    assignment = torch.arange(5).repeat_interleave(torch.arange(1, 6))
    model, optimizer, *_ = private(copy.deepcopy(module))
    options = {"groups": 5, "micro_batch": 2, "assignment": assignment, "forward": pooled}
    group_step(model, batch, CLIPLoss(), optimizer, **options)
    groups = (pooled(module, [x[assignment == group] for x in batch]) for group in range(5))
    expected = sum(clipped(symmetric_entropy(cosines(*z) / 0.07), module) for z in groups)
    assert_close(sum_before_noise(optimizer), expected)


@each_alone
def test_a_list_of_views_is_not_taken_for_records_when_there_are_as_many(take):
    def summed(model, b):
        return model(b[2][0]) + model(b[2][1] + b[0]), b[1]

    module = mlp()
    model, optimizer, *_ = private(copy.deepcopy(module), lr=0)
    for rows in (5, 2, 1):
        x, y = classes(rows)
        pair = [data(rows, 4), data(rows, 4)]
        take(model, [x, y, pair], F.cross_entropy, optimizer, micro_batch=2, forward=summed)
        records = ((x[[i]], y[[i]], [view[[i]] for view in pair]) for i in range(rows))
        expected = sum(clipped(F.cross_entropy(*summed(module, r)), module) for r in records)
        assert_close(sum_before_noise(optimizer), expected)


@each_alone
def test_arrays_texts_and_constants_are_taken(take):
    def read(model, b):
        lengths = torch.tensor([len(text) for text in b[2]["text"]])
        return model(torch.as_tensor(b[0]) * lengths[:, None]), b[1]

    module, (x, y), texts = mlp(), classes(5), ["", "a", "bb", "c", "ddd"]
    model, optimizer, *_ = private(copy.deepcopy(module))
    batch = np.asarray(x), y, {"text": texts, "mode": "train", "mask": None}
    take(model, batch, F.cross_entropy, optimizer, micro_batch=2, forward=read)
    scaled = x * torch.tensor([0, 1, 2, 1, 3])[:, None]
    assert_close(sum_before_noise(optimizer), each_record(module, (scaled, y)))


@either_step
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((*classes(6), 17), "one int for the whole batch"),
        ((*classes(6), data(())), "one Tensor for the whole batch"),
        ((*classes(6), data(1, 4)), "has 1 entries"),
        ((*classes(6), data(0, 4)), "has 0 entries"),
        ((*classes(6), [data(2), data(3)]), "has 2 entries"),
        ((*classes(3), [data(3, 4)] * 3), "3 records or 3 views"),
        ({"tags": [data(2), data(3)]}, "how many records"),
        ([data(2, 4), data(3, 4), data(5, 4)], "has 3 entries"),
        ([{"ids": data(5)} for _ in range(20)], "records as well as fields"),
    ],
)
def test_a_layout_that_is_not_known_to_be_safe_is_refused(take, batch, message):
    assert_refused(take, private(mlp()), batch, message)


# Padding.


def texts(lengths, side="right"):
    rows = [torch.randint(1, 50, (length,)) for length in lengths]
    return pad_sequence(rows, True, padding_side=side), torch.arange(len(rows)) % 3


def unmasked(model, batch):
    return model(batch[0]).mean(1), batch[1]


def masked(model, batch):
    mask = (batch[0] > 0)[..., None]
    return (model(batch[0]) * mask).sum(1) / mask.sum(1), batch[1]


@either_step
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_unmasked_padding_to_the_longest_record_is_refused(take, side, steps_before):
    parts, options = private(nn.Embedding(50, 3)), {"micro_batch": 4, "forward": unmasked}
    for _ in range(steps_before):
        take(parts[0], texts([4] * 8, side), F.cross_entropy, parts[1], **options)
    for lengths in ([4] * 8 + [40], [4] * 8):
        assert_refused(take, parts, texts(lengths, side), "fixed length", forward=unmasked)


@either_step
def test_unmasked_padding_of_frames_is_refused(take):
    batch = pad_sequence([data(n, 4) for n in (3, 4, 9, 2)], True), torch.arange(4) % 3
    assert_refused(take, private(mlp()), batch, "fixed length", forward=unmasked)


@either_step
def test_unmasked_padding_beside_positions_is_refused(take):
    ids, labels = texts([3, 4, 9, 2])
    batch = ids, labels, torch.arange(9).repeat(4, 1)
    assert_refused(take, private(nn.Embedding(50, 3)), batch, "fixed length", forward=unmasked)


@either_step
def test_unmasked_padding_on_the_last_dimension_is_refused_once_its_length_changes(take):
    def over_time(model, batch):
        return model(batch[0].mT).mean(1), batch[1]

    def spectra(*lengths):
        return pad_sequence([data(n, 4) for n in lengths], True).mT, torch.arange(len(lengths)) % 3

    parts = private(mlp())
    take(parts[0], spectra(3, 3, 3), F.cross_entropy, parts[1], micro_batch=4, forward=over_time)
    assert_refused(take, parts, spectra(3, 4, 9), "fixed length", forward=over_time)


@either_step
def test_padding_that_only_the_loss_reads_is_refused(take):
    def loss(tokens, labels):
        return F.cross_entropy(tokens.mean(1), labels)

    assert_refused(take, private(nn.Embedding(50, 3)), texts([3, 4, 9, 2]), "fixed length", loss)


@each_alone
@pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
def test_unmasked_padding_to_a_fixed_length_in_the_forward_is_private(take):
    def fixed(model, batch):
        return unmasked(model, (F.pad(batch[0], (0, 40 - batch[0].shape[1])), batch[1]))

    module = nn.Embedding(50, 3).double()
    model, optimizer, *_ = private(copy.deepcopy(module), lr=0)
    for longest in (40, 9):
        batch = texts([2, 3, 2, longest, 4])
        take(model, batch, F.cross_entropy, optimizer, micro_batch=2, forward=fixed)
        assert_close(sum_before_noise(optimizer), each_record(module, batch, fixed))


@pytest.mark.parametrize("words", [2, 5, 50])
def test_tokens_that_repeat_by_chance_are_not_taken_for_padding(words):
    model, optimizer, _, engine = private(nn.Embedding(50, 3))
    for _ in range(5):
        batch = torch.randint(words, (40, 12)), torch.arange(40) % 3
        per_example_step(model, batch, F.cross_entropy, optimizer, micro_batch=40, forward=unmasked)
    assert engine.accountant.history == [(0.0, 0.1, 5)]


@each_alone
@pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
def test_masked_padding_may_follow_the_longest_record(take):
    module = nn.Embedding(50, 3).double()
    model, optimizer, *_ = private(copy.deepcopy(module), lr=0)
    for longest in (9, 40, 5):
        batch = texts([2, 3, 2, longest, 4])
        take(model, batch, F.cross_entropy, optimizer, micro_batch=2, forward=masked)
        assert_close(sum_before_noise(optimizer), each_record(module, batch, masked))


def test_padding_inside_the_forward_does_not_couple_examples():
    def pads(model, b):
        return model(pad_sequence(list(b[0]), True)).mean(1), b[1]

    module, batch = mlp(), ([data(n, 4) for n in (2, 2, 30, 3, 2, 3, 2)], torch.arange(7) % 3)
    model, optimizer, *_ = private(copy.deepcopy(module))
    per_example_step(model, batch, F.cross_entropy, optimizer, micro_batch=4, forward=pads)
    assert_close(sum_before_noise(optimizer), each_record(module, batch, pads))


# Coupling.


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "mixer",
    [
        nn.BatchNorm1d(6, affine=False, track_running_stats=False),
        Apply(lambda m, x: F.batch_norm(x, None, None, training=True)),
        Apply(lambda m, x: x - 0.01 * x.mean(0)),
        Apply(lambda m, x: x / x.detach().abs().max()),
    ],
)
def test_batch_statistics_are_refused_in_any_precision(mixer, autocast):
    x, y = classes(256)
    with torch.autocast("cpu", enabled=autocast):
        parts = private(mlp(mixer).float())
        assert_refused(per_example_step, parts, (x.float(), y), "several examples", size=128)


@pytest.mark.parametrize("value", [float("nan"), 1e200])
def test_one_record_cannot_hide_coupling_and_a_refusal_lasts(value):
    parts, (x, y) = private(mlp(Apply(lambda m, x: x - x.mean(0)))), classes(12)
    x[0] = value
    assert_refused(per_example_step, parts, (x, y), "several examples")
    for rows in (0, 1):
        assert_refused(per_example_step, parts, classes(rows), "An earlier batch")


def test_layers_that_see_the_examples_in_different_orders_are_refused():
    def flipping(model, b):
        return (model(b[0]) + model(b[0].flip(0)).flip(0)), b[1]

    assert_refused(per_example_step, private(mlp()), classes(12), "same order", forward=flipping)


def test_a_layer_that_is_called_in_the_loss_is_refused():
    head = nn.Linear(3, 3).double()
    parts = private(Apply(lambda m, x: m.body(x), body=mlp(), head=head))
    loss = lambda z, y: F.cross_entropy(head(z), y)  # noqa: E731
    assert_refused(per_example_step, parts, classes(6), "uses the model's parameters", loss)


def test_dropout_on_a_length_that_the_forward_trims_is_no_coupling():
    def trims(model, b):
        return masked(model, (b[0][:, : (b[0] > 0).sum(1).max()], b[1]))

    model, optimizer, _, engine = private(nn.Sequential(nn.Embedding(50, 3), nn.Dropout(0.5)))
    batch = texts(range(1, 13))
    per_example_step(model, batch, F.cross_entropy, optimizer, micro_batch=4, forward=trims)
    assert len(engine.accountant.history) == 1


@pytest.mark.parametrize("row", [0, 11])
def test_an_ignored_label_does_not_rescale_its_neighbours(row):
    module, (x, y) = mlp(), classes(12)
    y[row] = -100
    model, optimizer, *_ = private(copy.deepcopy(module))
    optimizer.max_grad_norm = 1e9
    per_example_step(model, (x, y), F.cross_entropy, optimizer, micro_batch=4, forward=labelled)
    F.cross_entropy(module(x), y, reduction="sum").backward()
    assert_close(sum_before_noise(optimizer), flat(p.grad for p in module.parameters()))


# Trainable tensors outside the optimizer.


def hidden(place, tensor):
    """A function that returns the tensor, from a place that a search may not look in."""
    if place == "default":
        return lambda *, tensor=tensor: tensor
    if place == "closure":
        return lambda: tensor
    owner = {
        "class": type("Config", (), {}),
        "module": types.ModuleType("config"),
        "instance": types.SimpleNamespace(),
    }[place]
    owner.tensor = tensor
    return lambda: owner.tensor


@either_step
@pytest.mark.parametrize("place", ["default", "closure", "class", "module", "instance"])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("user", ["forward", "loss"])
def test_a_hidden_trainable_tensor_is_refused_and_gets_no_gradient(take, place, kind, user):
    get = hidden(place, kind(data(())))
    uses = {
        "forward": lambda m, b: (m(b[0]) * get(), b[1]),
        "loss": lambda z, y: F.cross_entropy(z * get(), y),
    }
    assert_refused(take, private(mlp()), classes(6), "no noise", **{user: uses[user]})
    assert get().grad is None


@either_step
def test_a_trainable_tensor_in_the_batch_is_refused(take):
    prompt, (x, y) = nn.Parameter(data(4)), classes(6)
    assert_refused(take, private(mlp()), (x + prompt, y), "no noise")
    assert prompt.grad is None


@each_alone
def test_a_tensor_that_the_forward_makes_trainable_for_itself_is_taken(take):
    def forward(model, b):
        return model(b[0].clone().requires_grad_()), b[1]

    module, batch = mlp(), classes(6)
    model, optimizer, *_ = private(copy.deepcopy(module))
    take(model, batch, F.cross_entropy, optimizer, micro_batch=4, forward=forward)
    assert_close(sum_before_noise(optimizer), each_record(module, batch))


# Records that fail.


@each_alone
@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("fault", ["NaN", "IndexError"])
def test_a_record_that_fails_is_left_out_and_the_step_is_counted(take, row, fault):
    module, (x, y) = mlp(), classes(8)
    if fault == "NaN":
        x[row] = torch.nan
    else:
        y[row] = 99
    model, optimizer, _, engine = private(copy.deepcopy(module), 1.0)
    with pytest.warns(GradCacheWarning, match=f"Left out 1 .*{fault}"):
        loss = take(model, (x, y), F.cross_entropy, optimizer, micro_batch=3, forward=labelled)
    others = [each for each in range(8) if each != row]
    assert_close(sum_before_noise(optimizer), each_record(module, (x, y), rows=others))
    assert engine.accountant.history == [(1.0, 0.1, 1)] and loss.isfinite()


def test_a_run_is_counted_the_same_with_a_record_that_gives_nan():
    def normalised(model, b):
        return views(model, [b[0] / b[0].norm(dim=1, keepdim=True) + k for k in (0, 1)])

    x = data(40, 4)
    x[0] = 0
    model, optimizer, loader, engine = private(mlp(), 4.0, [x], batch=20)
    with pytest.warns(GradCacheWarning, match="NaN"):
        for batch in (batch for _ in range(4) for batch in loader):
            before = flat(model.parameters())
            options = {"groups": 2, "micro_batch": 4, "forward": normalised}
            group_step(model, batch, CLIPLoss(), optimizer, **options)
            assert (flat(model.parameters()) - before).abs().min() > 0
    assert engine.accountant.history == [(4.0, 0.5, 8)]


@either_step
@pytest.mark.filterwarnings("ignore:Left out")
def test_the_programs_own_error_is_raised_once_the_step_is_counted(take):
    model, optimizer, _, engine = private(mlp(), 1.0)
    with pytest.raises(IndexError) as caught:
        take(
            model, classes(6), F.cross_entropy, optimizer, micro_batch=4, forward=lambda m, b: b[2]
        )
    assert "b[2]" in str(caught.value.__cause__)  # The traceback still leads to the faulty line.
    assert engine.accountant.history == [(1.0, 0.1, 1)]
    assert not sum_before_noise(optimizer).any()


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_model_that_fails_the_audit_gives_no_inexact_gradient():
    model, optimizer, *_ = private(mlp(Apply(lambda m, x: x - x.mean(0))))
    options = {"groups": 2, "micro_batch": 2, "assignment": torch.arange(12) % 2, "forward": views}
    with pytest.raises(GradCacheError):
        group_step(model, tuple(data(2, 12, 4)), CLIPLoss(), optimizer, **options)
    assert not sum_before_noise(optimizer).any()


def test_no_audit_is_remembered_from_one_group_for_the_next():
    def calls(groups):
        model, optimizer, *_ = private(mlp())
        counter, assignment = Calls(model), torch.arange(6 * groups) % groups
        options = {"groups": 3, "micro_batch": 2, "assignment": assignment, "forward": views}
        group_step(model, tuple(data(2, 6 * groups, 4)), CLIPLoss(), optimizer, **options)
        return counter.count

    assert calls(3) == 3 * calls(1)


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_noise_does_not_reuse_the_draws_of_a_group_that_failed():
    drawn = []

    def forward(model, b):
        drawn.append(torch.randn(3, 4).tolist())  # The rollback would take a tensor out again.
        return model(b * torch.nan)

    model, optimizer, *_ = private(nn.Linear(4, 3, bias=False), 1 / (2 * BOUND))
    group_step(
        model, torch.ones(2, 4), torch.sum, optimizer, groups=1, micro_batch=2, forward=forward
    )
    assert not torch.allclose(optimizer.params[0].grad, torch.tensor(drawn[0]))


@either_step
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_the_machines_error_ends_the_step_and_leaves_no_raw_gradient(take, error):
    def forward(model, b):
        outputs = labelled(model, b)
        if (b[0] == 7).any():
            raise error
        return outputs

    (model, optimizer, _, engine), (x, y) = private(mlp()), classes(30)
    x[-1] = 7
    with pytest.raises(error):
        take(model, (x, y), F.cross_entropy, optimizer, micro_batch=4, forward=forward)
    assert all(p.grad is p.grad_sample is p.summed_grad is None for p in optimizer.params)
    assert engine.accountant.history == [] and model.hooks_enabled
