"""The example with large samples, and the peak tensor bytes of its model."""

import subprocess
import sys

import pytest
import torch
from large_samples import LATENT, SAMPLE, encode_pair, make_encoder

from gradcache import split, step
from gradcache.losses import CLIPLoss
from tests.support.measure import peak_bytes


def make_pair(index):
    return torch.full((2, *SAMPLE), index / 100), torch.randn(2, LATENT)


def load_and_encode(model, indices):
    samples = (indices / 100).view(-1, 1, 1, 1).expand(-1, *SAMPLE).contiguous()
    return encode_pair(model, (samples, torch.randn(len(indices), LATENT)))


def two_sample_peak():
    encoder = make_encoder()
    return peak_bytes(lambda: CLIPLoss()(*encode_pair(encoder, make_pair(1))).backward())


@pytest.mark.slow
def test_a_batch_of_128_takes_the_memory_of_two():
    encoder, batch = make_encoder(), (torch.randn(128, *SAMPLE), torch.randn(128, LATENT))
    peak = peak_bytes(lambda: step(encoder, split(batch, 2), CLIPLoss(), forward=encode_pair))
    assert peak <= 1.15 * two_sample_peak()


@pytest.mark.slow
def test_memory_grows_only_by_the_latents():
    def peak(rows):
        encoder = make_encoder()
        batches = split(torch.arange(rows), 2)
        return peak_bytes(lambda: step(encoder, batches, CLIPLoss(), forward=load_and_encode))

    small, large = peak(32), peak(128)
    latents = 2 * (128 - 32) * LATENT * 4
    assert small <= 1.15 * two_sample_peak()
    # The cache, the joined latents, their normalised copy and its gradient.
    assert large - small <= 4 * latents


@pytest.mark.slow
def test_the_large_samples_example_runs():
    command = [sys.executable, "examples/large_samples.py", "--batch", "4", "--rounds", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[-1].startswith("gradcache.step")
    assert float(lines[-1].split()[-1]) < 1e-4
