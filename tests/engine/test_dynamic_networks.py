"""A slimmable MobileNet, and plain classifiers."""

import copy
import gc
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import BertConfig, BertForSequenceClassification

from gradcache import split, step
from tests.support.leaks import live_tensor_bytes
from tests.support.reference import assert_matches, assert_same, data, seed

WIDTHS, RESOLUTIONS = (0.25, 0.5, 0.75, 1.0), range(5, 10)


class Slimmable(nn.Module):
    """Depthwise-separable blocks that use the first channels of their weights and statistics."""

    def __init__(self):
        super().__init__()
        shapes = [(8, 3, 3), (8, 1, 3), (8, 8, 1)]
        self.kernels = nn.ParameterList(torch.randn(out, inp, k, k) / k for out, inp, k in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in shapes)
        self.head = nn.Linear(8, 5)
        self.choice = 1.0, 8  # Or None, to draw one in each forward.

    def forward(self, x, choice=None):
        width, side = choice or self.choice or (random.choice(WIDTHS), random.choice(RESOLUTIONS))
        x, c = F.interpolate(x, side), int(8 * width)
        for kernel, norm in zip(self.kernels, self.norms, strict=True):
            x = F.conv2d(x, kernel[:c, : x.shape[1]], groups=c if kernel.shape[1] == 1 else 1)
            sliced = (t[:c] for t in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
            x = F.relu6(F.batch_norm(x, *sliced, self.training), inplace=True)
        return F.linear(x.mean((2, 3)), self.head.weight[:, :c], self.head.bias)


def labelled(model, batch):
    return model(batch[0]), batch[1]


def distil(student, teacher):
    return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")


def sandwich(model, x, y, run):
    """The widest network learns the labels, and random narrower ones learn from it."""
    network, widest = model.module, []
    network.choice = 1.0, 9
    run(model, (x, y), lambda z, y: widest.append(z.detach()) or F.cross_entropy(z, y))
    for _ in range(2):
        network.choice = random.choice(WIDTHS), random.choice(RESOLUTIONS)
        run(model, (x, widest[0]), distil)


def cached(model, batch, loss):
    step(model, split(batch, 3), loss, forward=labelled)


def plain(model, batch, loss):
    loss(*labelled(model, batch)).backward()


@pytest.fixture
def parallel(monkeypatch):
    """On the CPU even where there are GPUs."""
    source = sys.modules[nn.DataParallel.__module__]
    monkeypatch.setattr(source, "_get_available_device_type", lambda: None)
    return nn.DataParallel(Slimmable().double())


@pytest.mark.filterwarnings("error:Exact BatchNorm")
def test_widths_set_before_the_call(parallel):
    twin = copy.deepcopy(parallel)
    for index in range(3):
        x, y = data(7, 3, 9, 9), torch.randint(5, (7,))
        for model, run in ((parallel, cached), (twin, plain)):
            seed(index)
            sandwich(model, x, y, run)
        assert_same(parallel, twin, 1e-9)


@pytest.mark.filterwarnings("error:Exact BatchNorm")
def test_widths_drawn_once_a_step_and_run_in_one_forward(parallel):
    x, y = data(7, 3, 9, 9), torch.randint(5, (7,))
    choices = [(1.0, 9), (0.5, 6), (0.5, 8), (0.25, 5)]

    def forward(model, batch):
        return batch[1], *(model(batch[0], choice) for choice in choices)

    def loss(y, widest, *narrower):
        return F.cross_entropy(widest, y) + sum(distil(z, widest.detach()) for z in narrower)

    assert_matches(
        parallel,
        split((x, y), 3),
        loss,
        lambda twin: loss(*forward(twin, (x, y))),
        1e-9,
        forward=forward,
    )


def test_widths_drawn_inside_forward_with_each_micro_batchs_statistics(parallel):
    parallel.module.choice = None
    x, y = data(12, 3, 9, 9), torch.randint(5, (12,))

    def in_order(twin):
        return F.cross_entropy(torch.cat([twin(piece) for piece in x.split(3)]), y)

    assert_matches(
        parallel, split((x, y), 3), F.cross_entropy, in_order, forward=labelled, batch_norm="micro"
    )


@pytest.mark.filterwarnings("ignore:Exact BatchNorm")
def test_widths_drawn_inside_forward_pool_statistics_by_width(parallel, monkeypatch):
    monkeypatch.setattr("tests.engine.test_dynamic_networks.RESOLUTIONS", [8])
    parallel.module.choice = None
    twin, x, y = copy.deepcopy(parallel), data(16, 3, 9, 9), torch.randint(5, (16,))
    seed()
    step(parallel, split((x, y), 2), F.cross_entropy, forward=labelled)
    seed()
    widths = torch.tensor([(random.choice(WIDTHS), random.choice([8]))[0] for _ in range(8)])
    assert 1 < len(widths.unique()) < 8
    for width in widths.unique().tolist():
        rows = (widths == width).repeat_interleave(2)
        (F.cross_entropy(twin(x[rows], (width, 8)), y[rows], reduction="sum") / 16).backward()
    for ours, theirs in zip(parallel.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Exact BatchNorm")
def test_memory_is_flat_over_500_steps_of_random_widths(parallel):
    readings = []
    for index in range(500):
        choice = random.choice(WIDTHS), random.choice(RESOLUTIONS)
        parallel.module.choice = choice if index % 10 else None
        cached(parallel, (data(6, 3, 9, 9), torch.randint(5, (6,))), F.cross_entropy)
        if index % 100 == 99:
            gc.collect()
            readings.append((live_tensor_bytes(), len(gc.get_objects())))
    assert len({tensor_bytes for tensor_bytes, _ in readings}) == 1
    assert readings[-1][1] - readings[0][1] < 100


def test_a_cifar_classifier_with_batch_norm_and_ragged_batches():
    layers = [
        nn.Conv2d(3, 4, 5),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(7),
        nn.Flatten(),
        nn.Linear(64, 10),
    ]
    x, y = data(11, 3, 32, 32), torch.randint(10, (11,))
    batches = zip(x.split([4, 1, 6]), y.split([4, 1, 6]), strict=True)
    model = nn.Sequential(*layers).double()
    assert_matches(
        model, batches, F.cross_entropy, lambda twin: F.cross_entropy(twin(x), y), forward=labelled
    )


def test_a_text_classifier_with_class_weights_which_accumulation_gets_wrong():
    config = BertConfig(
        vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, num_labels=3
    )
    model = BertForSequenceClassification(config).double().eval()
    ids, y = torch.randint(30, (16, 6)), torch.randint(3, (16,))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double())
    accumulated = sum(loss(model(i).logits, labels) for i, labels in split((ids, y), 2)) / 8
    assert (accumulated - loss(model(ids).logits, y)).abs() > 1e-6
    assert_matches(
        model,
        split((ids, y), 2),
        loss,
        lambda twin: loss(twin(ids).logits, y),
        forward=lambda m, b: (m(b[0]).logits, b[1]),
    )
