"""Prints the resident memory that steps on large samples add to a fresh process, in bytes.

Run it as `python -m tests.memory.resident CASE DIRECTORY`.
"""

import re
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gradcache import group, step
from tests.support.reference import coupled

SHAPE = 80, 105, 90


class Volumes(Dataset):
    def __init__(self, count, shape=SHAPE):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full(self.shape, index / self.count)


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(case, directory):
    layers = nn.Conv2d(SHAPE[0], 8, 3, stride=2), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(32, 700))
    # This loads the code that the measured part runs, on another model so that the audit is due.
    other = nn.Sequential(*layers, nn.Linear(32, 700))
    step(other, DataLoader(Volumes(4, (SHAPE[0], 24, 24)), 2), coupled)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = status("VmRSS")
    if case == "plain":
        for batch in DataLoader(Volumes(2), 2):
            coupled(model(batch)).backward()
    elif case == "loader":
        step(model, DataLoader(Volumes(128), 2), coupled, offload=directory)
    else:
        for batches in group(DataLoader(Volumes(256), 2), 64):
            step(model, batches, coupled, offload=directory)
    print(status("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
