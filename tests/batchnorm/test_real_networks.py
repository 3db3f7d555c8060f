"""Published networks, unmodified, against the full batch in float64."""

import copy

import pytest
import timm
import torch
import torchvision
from monai.networks.nets import DenseNet
from open_clip.modified_resnet import ModifiedResNet
from torch import nn
from transformers import ResNetConfig, ResNetModel

from gradcache import split, step
from gradcache.losses import NTXentLoss
from tests.support.reference import assert_same, coupled, data
from tests.support.routes import taking, traced

models = torchvision.models
NETWORKS = {
    "resnet18": lambda: models.resnet18(num_classes=8),
    "resnet50": lambda: models.resnet50(num_classes=8),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=8, dropout=0.0),
    "efficientnet": lambda: models.efficientnet_b0(
        num_classes=8, dropout=0.0, stochastic_depth_prob=0.0
    ),
    "densenet": lambda: models.DenseNet(4, (3, 3), 8, num_classes=8),
    "timm fused": lambda: timm.create_model("regnety_002", num_classes=8, zero_init_last=False),
    "timm standardised weights": lambda: timm.create_model("test_nfnet", num_classes=8),
    "hugging face": lambda: ResNetModel(
        ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    ),
    "3-D densenet": lambda: DenseNet(3, 3, 8, 8, growth_rate=4, block_config=(2, 2)),
    "open_clip": lambda: ModifiedResNet((1, 1, 1, 1), 8, heads=2, image_size=64, width=8),
}


def forward(model, images):
    output = model(images)
    return output if isinstance(output, torch.Tensor) else output.pooler_output


def loss_fn(z):
    return coupled(nn.functional.normalize(z.flatten(1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_and_buffers_equal_the_full_batch(name):
    untouched = NETWORKS[name]().double()
    images = data(7, 3, 16, 20, 18) if name.startswith("3-D") else data(7, 3, 64, 64)
    twin = copy.deepcopy(untouched)
    loss_fn(forward(twin, images)).backward()
    ways = ["trace"]
    if name in ("densenet", "hugging face"):
        ways += ["checkpoints", "own traces", "recomputation"]
    for way in ways:
        model = copy.deepcopy(untouched)
        with taking(way) as options:
            step(model, split(images, 2), loss_fn, forward=forward, check=way == ways[0], **options)
        assert_same(model, twin, 1e-9)


def test_twenty_steps_of_simclr_end_at_the_same_weights():
    layers = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)]
    layers += [models.resnet.BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    layers += [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Linear(16, 8)]
    model = nn.Sequential(*layers).double()
    twin, start, loss = copy.deepcopy(model), model[0].weight.clone(), NTXentLoss()
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=1e-4) for m in (model, twin)
    ]
    for _ in range(20):
        images = data(16, 1, 8, 8)
        views = [images + 0.3 * torch.randn_like(images) for _ in range(2)]
        for optimizer in optimizers:
            optimizer.zero_grad()
        step((model, model), [split(view, 2) for view in views], loss)
        loss(*map(twin, views)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(model, twin, 1e-9)
    assert (model[0].weight - start).norm() > 0.1


@pytest.mark.slow
def test_efficientnet_with_its_random_layers_on():
    model = models.efficientnet_b0(num_classes=8, stochastic_depth_prob=0.5).double()
    batches, parameters = split(data(6, 3, 32, 32), 2), list(model.parameters())

    def loss():
        torch.manual_seed(1)
        with traced():
            return step(model, batches, loss_fn)

    loss()
    slope = torch.cat([p.grad.flatten() for p in parameters]).norm()
    values = []
    with torch.no_grad():
        for distance in (1e-8, -2e-8):
            for parameter in parameters:
                parameter += distance * parameter.grad / slope
            values.append(loss())
    assert float(values[0] - values[1]) / 2e-8 == pytest.approx(float(slope), rel=1e-6)
