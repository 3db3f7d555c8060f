"""Published architectures, in every precision and compiled: the replay check stays silent."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from transformers import AutoModel, BertConfig, BertModel, ViTConfig, ViTModel

from gradcache import split, step
from tests.support.reference import coupled, seed

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def text(vocabulary):
    lengths = torch.randint(3, 13, (7, 1))
    return {
        "input_ids": torch.randint(vocabulary, (7, 12)),
        "attention_mask": (torch.arange(12) < lengths).long(),
    }


def first_token(model, batch):
    return model(**batch).last_hidden_state[:, 0]


def bert():
    return BertModel(BertConfig(vocab_size=99, **SMALL)), text(99), first_token


def pretrained_bert():
    return (
        AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        text(999),
        first_token,
    )


def vit():
    model = ViTModel(ViTConfig(image_size=32, patch_size=8, hidden_dropout_prob=0.1, **SMALL))
    return model, {"pixel_values": torch.randn(7, 3, 32, 32)}, first_token


def convnext():
    blocks = [
        torchvision.models.convnext.CNBlockConfig(*row) for row in [(8, 16, 1), (16, None, 2)]
    ]
    model = torchvision.models.ConvNeXt(blocks, 0.3, layer_scale=1.0, num_classes=8)
    return model, torch.randn(7, 3, 32, 32), nn.Module.__call__


def normalised(z):
    return coupled(nn.functional.normalize(z.float()))


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def distance_from_kept_graphs(model, batch, forward, precision, size=2):
    batches = split(batch, size)
    with torch.autocast("cpu", precision, enabled=precision is not None, cache_enabled=False):
        seed()
        step(model.train(), batches, normalised, forward=forward)
        ours = gradient(model)
        model.zero_grad()
        seed()
        loss = normalised(torch.cat([forward(model, piece) for piece in batches]))
    loss.backward()
    return (ours - gradient(model)).norm() / ours.norm()


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [bert, pretrained_bert, vit, convnext])
def test_under_autocast(make, precision):
    assert distance_from_kept_graphs(*make(), precision) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "precision", "backend"),
    [
        (bert, torch.bfloat16, "inductor"),
        (vit, None, "aot_eager"),
        (convnext, torch.float16, "aot_eager"),
    ],
)
def test_compiled(make, precision, backend):
    model, batch, forward = make()
    torch.compiler.reset()
    # Ragged, so that the last micro-batch compiles a second graph between the two passes.
    compiled = torch.compile(copy.deepcopy(model), backend=backend)
    assert distance_from_kept_graphs(compiled, batch, forward, precision, size=4) < 1e-5
