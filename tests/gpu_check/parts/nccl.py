"""DDP, FSDP2 and `gather` in a process group of one rank: NCCL on a card, gloo in the rehearsal."""

import os
import socket
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist
from torch.cuda import nccl
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcache
from tests.benchmarks.harness import DEVICE, distance, gradient
from tests.gpu_check.grading import FLOORS, plain_gradient
from tests.gpu_check.models import convnet, dense_paired_loss, objective, paired_loss, pictures
from tests.gpu_check.sizes import ON_CARD, pick

COUNT, SIDE, WIDTH, MICRO_BATCH = pick(32, 8), pick(32, 8), pick(32, 4), pick(6, 3)
BACKENDS = pick(["nccl", "cpu:gloo,cuda:nccl"], ["gloo", "cpu:gloo"])


@contextmanager
def one_rank(backend):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(NCCL_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    with tempfile.TemporaryDirectory() as directory:
        store = dist.FileStore(str(Path(directory, "store")), 1)
        timeout = timedelta(seconds=60)
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
        try:
            yield
        finally:
            dist.destroy_process_group()


def ddp_step(model, batches):
    gradcache.step(DistributedDataParallel(model), batches, paired_loss)
    return gradient(model.parameters())


def ddp_cached_loss(model, batches):
    wrapped, reductions = DistributedDataParallel(model), []

    def counting(group, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(group, bucket)

    wrapped.register_comm_hook(None, counting)
    gradcache.cached_loss(wrapped, batches, paired_loss).backward()
    assert reductions == [0], f"DDP's one bucket was reduced {len(reductions)} times."
    return gradient(model.parameters())


def fsdp2_step(model, batches):
    fully_shard(model, mesh=init_device_mesh(DEVICE.type, (1,)))
    gradcache.step(model, batches, paired_loss)
    return torch.cat([p.grad.full_tensor().flatten().cpu() for p in model.parameters()])


def gathered_step(model, batches):
    gradcache.step(model, batches, lambda z: dense_paired_loss(gradcache.gather(z)))
    return gradient(model.parameters())


CASES = {
    "DDP with BatchNorm": (ddp_step, "BatchNorm"),
    "DDP with `cached_loss`": (ddp_cached_loss, "GroupNorm"),
    "FSDP2": (fsdp2_step, "GroupNorm"),
    "`gather` without a wrapper": (gathered_step, "BatchNorm"),
}


def check_case(findings, name, take_step, norm):
    model, images = convnet(norm, WIDTH).double(), pictures(COUNT, SIDE).double()
    exact = plain_gradient(model, images, objective, "float64")
    found = take_step(model, gradcache.split(images, MICRO_BATCH))
    findings.at_most(f"{name}: gradient error", distance(found, exact), FLOORS["float64"])


def check(findings):
    findings.say("All cases are in float64. One rank shows nothing about traffic between ranks.")
    if ON_CARD:
        torch.cuda.set_device(0)
        findings.say(f"NCCL's version is {'.'.join(map(str, nccl.version()))}.")
    for backend in BACKENDS:
        with findings.case(f"`{backend}`"), one_rank(backend):
            for title, (take_step, norm) in CASES.items():
                with findings.case(name := f"`{backend}`, {title}"):
                    check_case(findings, name, take_step, norm)
