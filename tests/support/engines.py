"""Real DeepSpeed engines on the CPU, and their training against plain autograd in one process.

DeepSpeed insists on float32, so it is compared with float64 up to its rounding.
"""

import contextlib
import copy
import gc
import os

import pytest
import torch

from gradcache import cached_loss, split
from gradcache.losses import CLIPLoss
from tests.support.rank_training import TwoTowers, dense_clip, shares
from tests.support.reference import assert_close, data, seed

ROUNDING = 2e-6
ACCELERATOR = "deepspeed.accelerator.cpu_accelerator.CPU_Accelerator"
# With these, ZeRO-3 frees even a tiny model's parameters after each use.
FREES_ALL = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 30,
}


def load_deepspeed():
    os.environ.update(LOCAL_RANK=os.environ["RANK"], DS_ACCELERATOR="cpu")
    import deepspeed  # Slow, and only the ranks need it.

    deepspeed.ops.__compatible_ops__.clear()  # Or it compiles collectives of its own.
    gc.freeze()  # It collects garbage several times for each engine, which takes a second.
    return deepspeed


def zero(stage, **more):
    return {"stage": stage, "reduce_bucket_size": 64, **(FREES_ALL if stage == 3 else {}), **more}


def wrap(module, stage, **config):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero(stage),
        **config,
    }
    trained = [x for x in module.float().parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.1, 0.9)
    return load_deepspeed().initialize(model=module, optimizer=optimizer, config=config)[0]


@contextlib.contextmanager
def allowing(dtype):
    """DeepSpeed asks for a CPU that has 16-bit arithmetic in hardware."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("is_bf16_supported", "is_fp16_supported"):
            patch.setattr(f"{ACCELERATOR}.{name}", lambda self: True)
        patch.setattr(f"{ACCELERATOR}.supported_dtypes", lambda self: [torch.float, dtype])
        yield


def whole_state(module):
    """A copy of the state, with what ZeRO-3 or FSDP2 has sharded put together."""
    state = {}
    for name, x in module.state_dict(keep_vars=True).items():
        if hasattr(x, "ds_tensor"):
            parts = [
                torch.empty_like(x.ds_tensor) for _ in range(torch.distributed.get_world_size())
            ]
            torch.distributed.all_gather(parts, x.ds_tensor)
            x = torch.cat(parts)[: x.ds_numel].view(x.ds_shape)
        state[name] = (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
    return state


def assert_same_state(module, twin, tolerance=ROUNDING):
    ours, theirs = whole_state(module), twin.state_dict()
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        assert_close(ours[name].to(expected.dtype), expected, tolerance, name)


def deferred(engine, a, b):
    engine.backward(loss := cached_loss(engine, split((a, b), 2), CLIPLoss()))
    return loss.detach()


def plain(engine, a, b):
    engine.backward(loss := CLIPLoss()(*engine(a, b)))
    return loss.detach()


def train(rank, world, stage, ours, make=TwoTowers, accumulate=1, **config):
    seed(0)
    module = make()
    twin = copy.deepcopy(module)
    engine = wrap(module, stage, gradient_accumulation_steps=accumulate, **config)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    rows, total = shares(rank, world, uneven=True)
    for _ in range(3):
        for a, b in data(accumulate, 2, total, 4):
            loss = ours(engine, a[rows].float(), b[rows].float())
            engine.step()
            (expected := dense_clip(*twin(a, b))).div(accumulate).backward()
            assert_close(loss.double(), expected.detach(), ROUNDING, "loss")
        if limit := config.get("gradient_clipping"):
            assert torch.nn.utils.clip_grad_norm_(twin.parameters(), limit) > limit
        optimizer.step()
        optimizer.zero_grad()
    assert_same_state(module, twin)
