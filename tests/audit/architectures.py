"""Published architectures, built small with random weights, and called as their users call them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peft
import timm
import torch
import transformers
from torch import nn
from torchvision import models

ROWS = 8


class Program(NamedTuple):
    model: nn.Module
    batch: Any
    forward: Callable | None = None
    tokens: int | None = None


def images(side=32):
    return torch.randn(ROWS, 3, side, side)


def text(left=False):
    mask = (torch.arange(12) < torch.tensor([12, 3, 7, 5, 9, 4, 11, 6])[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(3, 60, mask.shape) * mask, "attention_mask": mask}


def from_timm(name, side=32, checkpointing=False, **settings):
    model = timm.create_model(name, num_classes=8, drop_rate=0.1, drop_path_rate=0.2, **settings)
    if checkpointing:
        model.set_grad_checkpointing()
    return Program(model, images(side))


def from_torchvision(make, *arguments, side=32, **settings):
    return Program(make(*arguments, num_classes=8, **settings), images(side))


def from_config(name, **settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = dict(SMALL, vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2)
DECODER = dict(TEXT, num_key_value_heads=2, head_dim=8, attention_dropout=0.1, use_cache=False)
VISION = dict(SMALL, image_size=32, patch_size=8)
SPEECH = dict(
    SMALL,
    conv_dim=(16, 16),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    mask_time_length=2,
    mask_time_prob=0.2,
    layerdrop=0.3,
)
SEQ2SEQ = dict(
    {f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    d_model=32,
    vocab_size=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
    dropout=0.1,
    use_cache=False,
)


def mean_pooled(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def last_token(model, batch):
    last = batch["attention_mask"].cumsum(1).argmax(1)
    return model(**batch).last_hidden_state[torch.arange(len(last)), last]


def each_token(model, batch):
    mask = batch["attention_mask"]
    return model(**batch).last_hidden_state * mask[..., None], mask


def encoder(name, tokens=None, forward=mean_pooled, **settings):
    return Program(from_config(name, **TEXT, **settings), text(), forward, tokens)


def decoder(name, tokens=None, left=False, **settings):
    return Program(from_config(name, **{**DECODER, **settings}), text(left), last_token, tokens)


def vision(name, **settings):
    return Program(from_config(name, **settings), {"pixel_values": images()})


def speech(name, **settings):
    batch = {"input_values": torch.randn(ROWS, 240)}
    return Program(from_config(name, **SPEECH, **settings), batch)


def with_lora(program, **settings):
    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", **settings)
    return program._replace(model=peft.get_peft_model(program.model, config))


def with_checkpointing(program, reentrant):
    program.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return program


def with_router_logits(program):
    def forward(model, batch):
        output = model(**batch, output_router_logits=True)
        return output.last_hidden_state[:, 0], output.router_logits

    return program._replace(forward=forward)


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    )
    return Program(transformers.T5EncoderModel(config), text(), mean_pooled, tokens=24)


def whisper():
    model = from_config(
        "whisper", **SEQ2SEQ, num_mel_bins=8, max_source_positions=16, apply_spec_augment=True
    )
    ids = text()["input_ids"]
    return Program(model, {"input_features": torch.randn(ROWS, 8, 32), "decoder_input_ids": ids})


def two_towers(name):
    def forward(model, batch):
        output = model(**batch)
        return output.image_embeds, output.text_embeds, model.logit_scale.exp()

    dropout = {"attention_dropout": 0.1}
    model = from_config(name, text_config=TEXT | dropout, vision_config=VISION | dropout)
    return Program(model, {**text(), "pixel_values": images()}, forward)


def mae():
    def forward(model, pixels):
        output = model(pixels)
        return output.logits, output.mask

    decoding = {f"decoder_{key}": value for key, value in SMALL.items()}
    config = transformers.ViTMAEConfig(**VISION, **decoding, hidden_dropout_prob=0.1)
    return Program(transformers.ViTMAEForPreTraining(config), images(), forward)


def without_onednn(model, x):
    """Under autocast, oneDNN's LSTM fails on a processor that has no bfloat16 instructions."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return model(x)


def recurrent(kind):
    model = kind(6, 16, num_layers=2, dropout=0.2, batch_first=True, bidirectional=True)
    return Program(model, torch.randn(ROWS, 9, 6), without_onednn)


def torch_transformer(batch_first=True):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Program(model, torch.randn(ROWS, 9, 16))


def torchvision_vit():
    program = from_torchvision(models.VisionTransformer, 32, 8, 2, 2, 32, 48, dropout=0.1)
    nn.init.normal_(program.model.heads.head.weight, std=0.1)  # Zeros would hide all the rest.
    return program


def torchvision_convnext():
    stages = [models.convnext.CNBlockConfig(16, out, 2) for out in (16, None)]
    return from_torchvision(models.ConvNeXt, stages, stochastic_depth_prob=0.2, layer_scale=0.5)


def torchvision_efficientnet():
    block = models.efficientnet.MBConvConfig
    stages = [block(1, 3, 1, 8, 8, 1), block(4, 3, 2, 8, 16, 2), block(4, 5, 2, 16, 24, 2)]
    return from_torchvision(models.EfficientNet, stages, 0.2)


def torchvision_regnet():
    stages = models.regnet.BlockParams([2, 2], [16, 32], [8, 8], [1, 1], [2, 2], se_ratio=0.25)
    return from_torchvision(models.RegNet, stages, norm_layer=partial(nn.GroupNorm, 4))


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
EXPERTS = {"num_local_experts": 4, "router_jitter_noise": 0.1}

ARCHITECTURES = {
    "timm resnet": partial(from_timm, "test_resnet", zero_init_last=False),
    "timm resnet with zeros": partial(from_timm, "test_resnet"),
    "timm resnet with DropBlock": partial(from_timm, "test_resnet", 64, drop_block_rate=0.2),
    "timm byobnet": partial(from_timm, "test_byobnet"),
    "timm efficientnet": partial(from_timm, "test_efficientnet"),
    "timm efficientnet with GroupNorm": partial(from_timm, "test_efficientnet_gn"),
    "timm efficientnet with EvoNorm-S0": partial(from_timm, "test_efficientnet_evos"),
    "timm mobilenet v3": partial(from_timm, "mobilenetv3_small_050"),
    "timm nfnet": partial(from_timm, "test_nfnet"),
    "timm convnext": partial(from_timm, "test_convnext"),
    "timm convnext v2": partial(from_timm, "convnextv2_atto", depths=[1] * 4, dims=[16] * 4),
    "timm mambaout": partial(from_timm, "test_mambaout"),
    "timm vit": partial(from_timm, "vit_tiny_patch16_224", **VIT, attn_drop_rate=0.1),
    "timm vit with patch dropout": partial(from_timm, "test_vit", **VIT, patch_drop_rate=0.5),
    "timm vit with checkpointing": partial(from_timm, "test_vit", checkpointing=True, **VIT),
    "timm eva": partial(from_timm, "eva02_tiny_patch14_224", **VIT),
    "timm xcit": partial(from_timm, "xcit_nano_12_p8_224", **VIT),
    "timm levit": partial(
        from_timm, "levit_128s", 64, img_size=64, embed_dim=(16, 32, 32), depth=(1, 1, 1)
    ),
    "timm swin": partial(
        from_timm, "swin_tiny_patch4_window7_224", img_size=32, window_size=4, **SWIN
    ),
    "torchvision resnet": partial(
        from_torchvision, models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]
    ),
    "torchvision regnet with GroupNorm": torchvision_regnet,
    "torchvision densenet": partial(from_torchvision, models.DenseNet, 4, (3, 3), 8, drop_rate=0.1),
    "torchvision efficientnet": torchvision_efficientnet,
    "torchvision shufflenet": partial(
        from_torchvision, models.ShuffleNetV2, [2, 2, 2], [8, 16, 24, 32, 48]
    ),
    "torchvision convnext": torchvision_convnext,
    "torchvision vit": torchvision_vit,
    "torchvision swin": partial(
        from_torchvision, models.SwinTransformer, [4, 4], **SWIN, window_size=[4, 4], dropout=0.1
    ),
    "bert": partial(encoder, "bert", forward=None),
    "bert by tokens": partial(encoder, "bert", 24),
    "roberta by tokens, for each token": partial(encoder, "roberta", 24, each_token),
    "deberta v2 by tokens": partial(encoder, "deberta-v2", 24, relative_attention=True),
    "mpnet": partial(encoder, "mpnet"),
    "modernbert by tokens": partial(
        encoder, "modernbert", 24, cls_token_id=1, sep_token_id=2, mlp_dropout=0.1
    ),
    "t5 by tokens": t5,
    "bart": lambda: Program(from_config("bart", **SEQ2SEQ, encoder_layerdrop=0.3), text()),
    "gpt2 by tokens": partial(decoder, "gpt2", 24),
    "llama": partial(decoder, "llama"),
    "qwen3 by tokens": partial(decoder, "qwen3", 24),
    "mistral by tokens, padded on the left": partial(decoder, "mistral", 24, left=True),
    "gemma2": partial(decoder, "gemma2"),
    "mamba": partial(decoder, "mamba", state_size=4),
    "mixtral by tokens": partial(decoder, "mixtral", 24, **EXPERTS),
    "mixtral with router logits": lambda: with_router_logits(decoder("mixtral", **EXPERTS)),
    "qwen3 moe": partial(
        decoder, "qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "llama with LoRA by tokens": lambda: with_lora(decoder("llama", 24)),
    "bert with DoRA": lambda: with_lora(encoder("bert"), use_dora=True),
    "bert with checkpointing": lambda: with_checkpointing(encoder("bert"), reentrant=False),
    "qwen3 with LoRA and reentrant checkpointing": lambda: with_lora(
        with_checkpointing(decoder("qwen3"), reentrant=True)
    ),
    "wav2vec2": partial(speech, "wav2vec2"),
    "wavlm": partial(speech, "wavlm"),
    "wav2vec2 conformer": partial(speech, "wav2vec2-conformer", conv_depthwise_kernel_size=3),
    "whisper": whisper,
    "clip": partial(two_towers, "clip"),
    "siglip": partial(two_towers, "siglip"),
    "mae": mae,
    "dinov2": partial(vision, "dinov2", **VISION, drop_path_rate=0.2),
    "beit": partial(vision, "beit", **VISION, use_relative_position_bias=True),
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
    "torch transformer": torch_transformer,
}
