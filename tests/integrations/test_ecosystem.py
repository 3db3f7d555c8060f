"""Other libraries' models and losses, unmodified, with at most a one-line `forward=`."""

import copy

import open_clip
import pytest
import timm
import torch
import transformers
from lightly import loss as lightly
from peft import LoraConfig, get_peft_model
from pytorch_metric_learning import losses as metric
from sentence_transformers import SentenceTransformer
from torch import nn

from gradcache import split, step, verify
from gradcache.losses import CLIPLoss, InfoNCELoss, SigLIPLoss
from tests.support.reference import (
    assert_full_batch,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
)

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("output_dict", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_open_clip(size, output_dict, sigmoid):
    vision = {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
    text = {"context_length": 6, "vocab_size": 30, "width": 16, "heads": 2, "layers": 1}
    bias = -10 if sigmoid else None
    model = open_clip.CLIP(8, vision, text, output_dict=output_dict, init_logit_bias=bias).double()
    batch, loss = (
        (data(5, 3, 16, 16), torch.randint(30, (5, 6))),
        SigLIPLoss() if sigmoid else CLIPLoss(),
    )

    def plain(twin):
        output = twin(*batch)
        return loss(**output) if output_dict else loss(*output)

    assert_matches(model, split(batch, size), loss, plain)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_hugging_face_clip_and_siglip_equal_their_own_loss(name, size):
    config = getattr(transformers, f"{name}Config")(
        text_config={
            "vocab_size": 30,
            "bos_token_id": 0,
            "eos_token_id": 2,
            "pad_token_id": 1,
            **SMALL,
        },
        vision_config={"image_size": 16, "patch_size": 8, **SMALL},
    )
    model = getattr(transformers, f"{name}Model")(config).double()
    batch = {"input_ids": torch.randint(30, (5, 6)), "pixel_values": data(5, 3, 16, 16)}
    loss, bias = (CLIPLoss(), ()) if name == "CLIP" else (SigLIPLoss(), (model.logit_bias,))

    def forward(m, b):
        return (out := m(**b)).image_embeds, out.text_embeds, m.logit_scale.exp(), *bias

    def plain(twin):
        return twin(**batch, return_loss=True).loss

    assert_matches(model, split(batch, size), loss, plain, forward=forward)


@pytest.mark.slow
def test_a_sentence_transformer():
    model = (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").double().eval()
    )
    queries = ["sort a list", "open a file for reading", "time", "parse JSON text into objects"]
    answers = [
        "Return a new sorted list.",
        "Open file.",
        "Seconds since the Epoch began.",
        "Decode.",
    ]
    twin, sides = copy.deepcopy(model), [model.preprocess(texts) for texts in (queries, answers)]
    streams = [split(side, tokens=16) for side in sides]
    step((model, model), streams, InfoNCELoss(), forward=lambda m, b: m(b)["sentence_embedding"])
    InfoNCELoss()(*(twin(side)["sentence_embedding"] for side in sides)).backward()
    assert_same(model, twin, 1e-9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant):
    def make():
        torch.manual_seed(0)
        base = transformers.BertModel(transformers.BertConfig(vocab_size=30, **SMALL)).double()
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        lora = LoraConfig(
            r=2, lora_dropout=0.1, target_modules=["query", "value"], init_lora_weights=False
        )
        return get_peft_model(base, lora).double().train()

    def forward(model, batch):
        return model(**batch).last_hidden_state[:, 0]

    model, batches = make(), split({"input_ids": torch.randint(30, (7, 6))}, 2)

    def plain(twin):
        return coupled(torch.cat([forward(twin, batch) for batch in batches]))

    assert_matches(model, batches, coupled, plain, twin=make(), forward=forward)
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_timm(name):
    model = timm.create_model(name, num_classes=4).double()
    assert_full_batch(model, data(5, *model.default_cfg["input_size"]), tolerance=1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lightly.NTXentLoss,
        lambda: lightly.NTXentLoss(memory_bank_size=(12, 3)).double(),
        lightly.BarlowTwinsLoss,
        lightly.VICRegLoss,
        lightly.DCLWLoss,
    ],
)
def test_lightlys_losses(make):
    loss, model, a, b = make(), mlp(), data(7, 4), data(7, 4)
    twin, loss_twin = copy.deepcopy((model, loss))
    step((model, model), (split(a, 2), split(b, 3)), loss)
    loss_twin(twin(a), twin(b)).backward()
    assert_same(nn.ModuleList([model, loss]), nn.ModuleList([twin, loss_twin]))


@pytest.mark.parametrize(
    "make",
    [
        metric.SupConLoss,
        metric.TripletMarginLoss,
        metric.MultiSimilarityLoss,
        lambda: metric.ArcFaceLoss(3, 3),
    ],
)
def test_pytorch_metric_learnings_losses(make):
    loss, x, y = make().double(), data(9, 4), torch.arange(9) % 3
    loss_twin, options = copy.deepcopy(loss), {"forward": lambda m, b: (m(b[0]), b[1])}
    assert verify(mlp(), split((x, y), 2), loss, **options).ok
    assert_matches(mlp(), split((x, y), 2), loss, lambda twin: loss_twin(twin(x), y), **options)
    assert_same(loss, loss_twin)
