"""The parts, in the order in which they run. Each is a module here with a `check(findings)`."""

PARTS = {
    "large-samples": "128 samples of shape (80, 105, 90), two at a time",
    "simclr": "SimCLR training with `examples/simclr.py`",
    "cuda-tests": "The tests that are marked `cuda`",
    "cached-loss": "`cached_loss`",
    "memory": "`memory=`",
    "auto": '`split(batch, "auto")`',
    "precision": "Convolutions and BatchNorm at each precision",
    "compiled": "`torch.compile` with a ragged last micro-batch",
    "nccl": "A process group of one rank",
    "resnet": "ResNet-50 in bf16 beside the rivals",
    "bert": "BERT-base in bf16 beside the rivals",
    "losses": "The losses beside their peers",
}
