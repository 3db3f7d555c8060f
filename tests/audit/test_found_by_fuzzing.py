"""The smallest case of each kind of fault that random programs have shown."""

import copy

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, split, step
from tests.audit import fuzz
from tests.support.programs import Program, Step, Tower
from tests.support.programs.inputs import Inputs
from tests.support.programs.layers import DOUBLE, Apply, linear, masked_mean, with_backward
from tests.support.programs.outputs import by_label, masked, score

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")
X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0), **DOUBLE)
LATE = torch.tensor([0, 0, 0, 0, 0, 0, 1, 2])  # The first micro-batches have one class.
TEXT = Inputs("text", "tuple", "collate", "right", 3)


def assert_exact(model, whole, batches, loss_fn=score):
    plain = copy.deepcopy(model)
    expected = loss_fn(*plain(whole))
    expected.backward()
    found = step(model, batches, loss_fn, forward=lambda m, batch: m(batch))
    torch.testing.assert_close(found, expected.detach())
    for weight, twin in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, twin.grad)


def assert_refused(model, batches, match):
    weights = [weight.clone() for weight in model.parameters()]
    with pytest.raises(GradCacheError, match=match):
        step(model, batches, score, forward=lambda m, batch: m(batch))
    assert all(weight.grad is None for weight in model.parameters())
    assert all(map(torch.equal, weights, model.parameters()))


def with_labels(function):
    return Apply(lambda batch, f: (f(batch[0]), function(batch[1])), linear(3))


def texts(*lengths):
    ids = [torch.randint(1, 7, (length,)) for length in lengths]
    y = torch.tensor(0)
    return [{"y": y, "input_ids": x, "attention_mask": x.sign(), "tags": x % 3} for x in ids]


def of_text(function):
    """`function` takes the token features, the mask and the tags."""
    return Apply(
        lambda b, words: function(words(b[1]), b[2] > 0, b[3]), nn.Embedding(7, 3)
    ).double()


def one_by_one(samples):
    return (TEXT.collate([sample]) for sample in samples)


def test_a_sum_behind_a_layer_of_zeros():
    assert_exact(Apply(lambda x, f: (f(x).sum(0),), linear(3, is_zero=True)), X, split(X, 2))


def test_a_sum_of_no_audited_samples_behind_a_layer_of_zeros():
    model = Apply(lambda b, f: (f(b[0])[b[1] > 0].sum(),), linear(3, is_zero=True))
    labels = torch.tensor([1, 1, 0, 0, 0, 1, 0, 0])
    assert_exact(model, (X, labels), split((X, labels), 2))


def test_unequal_views_behind_a_layer_of_zeros():
    def views(x, f):
        return (f(torch.cat([x, torch.stack([x.sin(), x.cos()], 1).flatten(0, 1)])),)

    assert_exact(Apply(views, linear(3, is_zero=True)), X, split(X, 2))


def test_mixing_that_layers_of_zeros_would_hide_until_the_next_step():
    zeros = linear(3, is_zero=True), linear(3, is_zero=True)
    model = nn.Sequential(zeros[0], Apply(lambda x: x - x.mean(0)), zeros[1])
    assert_refused(model, split(X, 2), "mixes the samples")


@pytest.mark.parametrize("labels", [LATE, 1 - LATE.sign(), torch.tensor([0, 0, 0, 1] * 2)])
def test_a_count_that_is_zero_in_some_of_the_audited_samples(labels):
    assert_exact(with_labels(lambda y: (y == 1).sum()), (X, labels), split((X, labels), 2))


def test_a_count_that_is_zero_in_the_audit_and_equal_in_all_micro_batches():
    labels = torch.tensor([1, 0, 0] * 2)
    assert_exact(with_labels(torch.sum), (X[:6], labels), split((X[:6], labels), 3))


def test_a_count_of_zero_in_the_audit_beside_a_constant_and_a_last_single_row():
    x, y, gain = X[:5], torch.tensor([1, 0, 0, 0, 0]), X[:1]
    model = Apply(lambda b, f: (f(b[0] * b[2]), b[1].sum()), linear(3))
    batches = [(x[:4], y[:4], gain), (x[4:], y[4:], gain)]
    assert_exact(model, (x, y, gain), iter(batches))


def test_stacked_labels_that_are_equal_in_the_audit():
    assert_exact(with_labels(lambda y: y.repeat(2)), (X, LATE), split((X, LATE), 2))


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (torch.max, "no row for each sample"),
        (lambda y: y.nonzero()[:, 0], "indices into the batch"),
        (lambda y: y[:, None] == y, "cannot be joined"),
    ],
    ids=["maximum", "indices", "matrix of pairs"],
)
def test_what_equal_labels_would_hide(function, match):
    assert_refused(with_labels(function), split((X, LATE), 2), match)


def test_sorted_rows_that_are_in_order_in_the_audit():
    x = torch.tensor([1, 2, 8, 7, 3, 4], **DOUBLE)[:, None]
    model = Apply(lambda x, f: (f(x), x[:, 0].sort().values), linear(1))
    assert_refused(model, split(x, 1), "place|mixes")


def test_mixing_when_the_first_samples_are_equal():
    x = X[:2].repeat_interleave(4, 0)
    model = nn.Sequential(linear(3), Apply(lambda x: x - x.mean(0)))
    assert_refused(model, split(x, 2), "mixes|not a sum over micro-batches")


@pytest.mark.parametrize("size", [1, 2])
def test_a_backward_pass_that_mixes_in_the_smallest_micro_batches(size):
    model = nn.Sequential(linear(3), with_backward(lambda grad: grad - grad.mean(0)))
    assert_refused(model, split(X, size), "not a sum")


def test_a_loader_of_ragged_lists():
    samples, y = [torch.randn(n, 3, **DOUBLE) for n in (2, 2, 1, 4)], torch.arange(4)
    model = Apply(
        lambda b, f: (f(torch.stack([x.mean(0) for x in b[0]])).repeat(2, 1), b[1]), linear(3)
    )
    assert_exact(model, (samples, y), ((samples[i : i + 2], y[i : i + 2]) for i in (0, 2)))


def test_a_loader_of_single_texts_is_audited():
    model = of_text(lambda tokens, real, _: (masked_mean(tokens, real).cumsum(0),))
    assert_refused(model, one_by_one(texts(2, 3, 1)), "mixes the samples")


def test_stacked_views_of_text_that_is_padded_for_each_micro_batch():
    model = of_text(lambda tokens, real, _: (torch.cat([tokens, -tokens]), real.repeat(2, 1)))
    samples = texts(2, 3, 1, 5, 4)
    batches = split(samples, 2, collate=TEXT.collate)
    assert_exact(model, TEXT.collate(samples), batches, masked)


def test_flattened_tokens_of_single_collated_texts():
    model = of_text(lambda tokens, _, tags: (tokens.flatten(0, 1), tags.flatten()))
    samples = texts(2, 3, 1)
    assert_exact(model, TEXT.collate(samples), split(samples, 1, collate=TEXT.collate), by_label)


def test_an_automatic_size_with_a_sum_and_samples_on_another_dimension():
    model = Apply(lambda x, f: (f(x).sum(), f(x)[None]), linear(3))
    assert_exact(model, X, split(X, "auto"))


def test_an_evenly_cut_tower_beside_a_packed_one_with_its_sizes():
    _, ids, mask, _ = TEXT.collate(texts(1, 1, 4, 1, 4))
    packed = split({"input_ids": ids, "attention_mask": mask}, tokens=8)
    assert [len(batch["input_ids"]) for batch in packed] == [2, 3]
    forwards = lambda m, batch: m(batch["input_ids"][:, 0]), None
    step((nn.Embedding(7, 3), linear(3)), (packed, iter([X[:3], X[3:5]])), score, forward=forwards)


def spelled(*words, labels=None):
    """Texts with the given tokens."""
    pairs = zip(map(torch.tensor, words), labels or [0] * len(words), strict=True)
    return [
        {"y": torch.tensor(y), "input_ids": x, "attention_mask": x.sign(), "tags": x % 3}
        for x, y in pairs
    ]


def labelled(*labels):
    return [{"y": torch.tensor(y), "x": x} for y, x in zip(labels, X, strict=False)]


def tower(inputs, layers, outputs):
    return Tower(inputs, layers, outputs, 1, False, "masked mean" if inputs.kind == "text" else "")


def assert_exact_or_refused(towers, *steps):
    shares_model = len(towers) > 1 and towers[0] is towers[1]
    program = Program(towers, shares_model, list(steps), "step", {}, False)
    outcome, reason = fuzz.judge(program, directory=None)
    assert outcome in (fuzz.EXACT, fuzz.REFUSED), reason


def test_a_normalised_gradient_of_rows_that_the_first_samples_do_not_choose():
    inputs = Inputs("vectors", "mapping", "collate", "right", 3)
    chooser = tower(inputs, ["normalised gradient"], ["chosen rows"])
    assert_exact_or_refused([chooser], Step(6, 2, samples=[labelled(1, 0, 0, 0, 1, 1)]))


def test_a_centred_gradient_in_a_model_that_two_towers_share():
    inputs = Inputs("text", "tuple", "split", "left", 4)
    shared = tower(inputs, ["idle dropout", "centre only the gradient"], ["rows", "padding"])
    first = spelled([6, 3, 6], [1, 6, 5], [4], [4, 4], labels=[1, 0, 2, 1])
    second = spelled([2, 6], [5, 2], [1], [3, 2], labels=[1, 0, 1, 0])
    assert_exact_or_refused([shared, shared], Step(4, 2, samples=[first, second]))


def test_mixing_that_only_the_statistics_of_batch_norm_show():
    inputs = Inputs("text", "mapping", "tokens", "right", 2)
    hidden = tower(inputs, ["centre", "batch norm"], ["zero prototypes"])
    assert_exact_or_refused([hidden], Step(2, 2, samples=[spelled([4, 4, 1], [5])]))


def test_a_centred_gradient_after_a_first_step_on_equal_texts():
    inputs = Inputs("text", "mapping", "generator", "right", 3)
    centred = tower(inputs, ["centre only the gradient"], ["rows", "labels"])
    equal = spelled([1], [1], [1], labels=[0, 1, 1])
    varied = spelled([5, 2, 3], [1, 5, 4], [4, 2, 1, 3], [4])
    assert_exact_or_refused([centred], Step(3, 1, samples=[equal]), Step(4, 2, samples=[varied]))


def test_slight_mixing_beside_infinities_and_chosen_rows():
    inputs = Inputs("text", "two texts", "tokens with collate", "right", 4)
    layers = ["reentrant checkpoint", "linear", "centre slightly"]
    mixer = tower(inputs, layers, ["rows", "mask of infinities", "chosen rows"])
    samples = spelled([3, 4], [3, 6], [3], [3, 2], [3, 4, 6], [3, 4], labels=[2, 2, 0, 0, 0, 1])
    assert_exact_or_refused([mixer], Step(6, 3, samples=[samples]))


def test_stacked_views_whose_rows_repeat_in_the_audit():
    """The first two samples' views are (a, b) and (b, c), which also fit unstacked."""
    a, b, *rest = torch.randn(8, 1, 3, **DOUBLE)
    left, right = torch.cat([a, b, *rest[:2]]), torch.cat([b, *rest[2:5]])
    model = Apply(lambda x, f: (f(torch.cat(x.unbind(1))),), linear(3))
    whole = torch.stack([left, right], 1)
    assert_exact(model, whole, split(whole, 1))


def test_stacked_views_of_which_the_audit_selects_no_row_on_one_side():
    model = Apply(lambda b, f: (f(torch.cat([b[0], b[0].cos()]))[b[1].repeat(2)],), linear(3))
    whole = X[:4], torch.tensor([True, False, True, False])
    assert_exact(model, whole, split(whole, 1))
