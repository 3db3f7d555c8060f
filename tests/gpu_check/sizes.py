"""Chooses between the sizes for a card and those for the rehearsal."""

from tests.benchmarks.harness import DEVICE

ON_CARD = DEVICE.type == "cuda"


def pick(card, rehearsal):
    return card if ON_CARD else rehearsal
