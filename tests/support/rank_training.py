"""Three optimizer steps on all ranks, against plain autograd in one process."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn import functional as F

from gradcache import GradCacheError, cached_loss, split, step
from gradcache.losses import CLIPLoss
from tests.support.dense_losses import cosines, symmetric_entropy
from tests.support.reference import assert_close, data, mlp, seed

warnings.filterwarnings("error", "Exact BatchNorm must take its slowest")


def shares(rank, world, uneven):
    """This rank's rows, of how many. Uneven ranks differ in their number of micro-batches too."""
    sizes = [1, 7, 4][:world] if uneven else [4] * world
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1])), sum(sizes)


class TwoTowers(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.left, self.right = mlp(*copy.deepcopy(middle)), mlp(*copy.deepcopy(middle))
        self.log_scale = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.unused = nn.Linear(2, 2).double()

    def forward(self, a, b):
        return self.left(a), self.right(b), self.log_scale.exp()


def all_used(*middle):
    model = TwoTowers(*middle)
    del model.unused
    return model


def dense_clip(a, b, scale):
    return symmetric_entropy(scale * cosines(a, b))


def shard(model, **options):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for unit in (model.left, model.right, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_state(module, twin, tolerance=1e-9):
    for (name, ours), theirs in zip(
        module.state_dict().items(), twin.state_dict().values(), strict=True
    ):
        assert_close(whole(ours).to(theirs.dtype), theirs, tolerance, name)


def default_step(model, a, b):
    return step(model, split((a, b), 2), CLIPLoss())


def plain_step(model, a, b):
    (loss := CLIPLoss()(*model(a, b))).backward()
    return loss.detach()


def pending(model, a, b, size=2):
    return cached_loss(model, split((a, b), size), CLIPLoss())


def deferred(model, a, b, size=2):
    (loss := pending(model, a, b, size)).backward()
    return loss.detach()


def backpropagated(*arguments, **options):
    """`cached_loss`, with the effect of `step`."""
    (loss := cached_loss(*arguments, **options)).backward()
    return loss.detach()


def assert_same_gradients(module, twin):
    for (name, ours), theirs in zip(module.named_parameters(), twin.parameters(), strict=True):
        assert_close(whole(ours.grad), whole(theirs.grad), name=name)


def train(
    rank,
    world,
    wrap,
    make=TwoTowers,
    ours=default_step,
    plain=lambda twin, a, b: dense_clip(*twin(a, b)),
    uneven=True,
):
    seed(0)
    module = make()
    twin, model = copy.deepcopy(module), wrap(module)
    # Weight decay would move a parameter that got zeros in place of None.
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.1) for m in (module, twin)
    ]
    rows, total = shares(rank, world, uneven)
    for index in range(3):
        a, b = data(total, 4), data(total, 4)
        loss, expected = ours(model, a[rows], b[rows]), plain(twin, a, b)
        expected.backward()
        assert_close(loss, expected.detach(), 1e-9, "loss")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=index != 0)
    assert_same_state(model if isinstance(model, FullyShardedDataParallel) else module, twin)


def assert_long_bfloat16_sum(wrap):
    """A sum of ones in bfloat16 would stall at 256."""
    module = nn.Sequential(nn.Linear(2, 2, bias=False)).bfloat16()
    nn.init.zeros_(module[0].weight)
    model = wrap(module)
    step(model, split(torch.ones(288, 2).bfloat16(), 1), torch.sum)
    torch.optim.SGD(model.parameters(), 1).step()
    assert whole(next(iter(model.state_dict().values()))).eq(-288).all()


def faults(rank, dtype):
    """Arguments for `step` that go wrong on rank 1 only, with what every rank is to be told."""
    bad, calls = rank == 1, iter(range(1, 99))

    def drifting(model, batch):
        a, b, scale = model(*batch)
        return a + bad * next(calls), b, scale

    def interrupted(a, b, scale):
        if bad:
            raise KeyboardInterrupt("by the test")
        return CLIPLoss()(a, b, scale)

    a, b = data(2, 6, 4).to(dtype)
    yield "NaN", {"batches": split((a * (torch.nan if bad else 1), b), 2)}
    yield "not repeat its first pass", {"forward": drifting}
    yield "gradcache.split", {"batches": a if bad else split((a, b), 2)}
    yield "no micro-batches", {"batches": [] if bad else split((a, b), 2)}
    yield "rows", {"loss_fn": lambda a, b, scale: CLIPLoss()(a, b[bad:], scale)}
    yield "scalar", {"loss_fn": lambda a, b, scale: CLIPLoss()(a, b, scale).repeat(1 + bad)}
    yield "by the test", {"loss_fn": interrupted}


def assert_fails_everywhere(rank, model, dtype=torch.float64):
    with torch.random.fork_rng():
        for message, arguments in faults(rank, dtype):
            usual = {"batches": split(tuple(data(2, 6, 4).to(dtype)), 2), "loss_fn": CLIPLoss()}
            with pytest.raises((GradCacheError, KeyboardInterrupt), match=message):
                step(model, **usual | arguments)


def vicreg(a, b, scale=1):
    return scale * F.mse_loss(a, b) + (a.T.cov() - torch.eye(3)).square().sum()
