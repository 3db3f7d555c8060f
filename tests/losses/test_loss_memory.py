import pytest
import torch

from tests.support.loss_cases import NAMES, Case, build
from tests.support.measure import peak_bytes


def peak(loss, name, rows):
    case = Case(name, rows, 8, torch.float32)
    return peak_bytes(lambda: case.actual(loss).backward())


@pytest.mark.parametrize(
    ("name", "route"),
    [*((name, "fused") for name in NAMES if "-" not in name), ("clip", "chunks")],
)
def test_twice_the_rows_take_at_most_twice_the_memory(name, route):
    loss = build(name, route, tile_size=128)
    assert peak(loss, name, 512) <= 2.1 * peak(loss, name, 256)


def test_the_default_tiles_take_a_fraction_of_the_matrix():
    assert peak(build("clip"), "clip", 4096) < 4096**2 * 4 / 16
