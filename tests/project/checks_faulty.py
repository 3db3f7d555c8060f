"""Checks that fail on purpose, for the test of the process runner."""

import os

import torch
from torch import distributed as dist


def check_passes(rank, world):
    total = torch.ones(())
    dist.all_reduce(total)
    assert total == world


def check_raises_on_one_rank(rank, world):
    assert rank == 0, "The second rank fails."


def check_crashes_while_the_other_rank_waits(rank, world):
    if rank == 1:
        os._exit(7)
    dist.barrier()


def check_passes_after_the_failures(rank, world):
    check_passes(rank, world)


def check_passes_in_the_same_processes(rank, world):
    check_passes(rank, world)
