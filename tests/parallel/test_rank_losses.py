import pytest
import torch

from gradcache import GradCacheError, gather, losses
from tests.support import world

LAUNCHES = [("checks_losses", 2), ("checks_losses", 3), ("checks_ring", 4)]
CHECKS = [
    (module, ranks, name)
    for module, ranks in LAUNCHES
    for name in world.checks(f"{__package__}.{module}")
]


@pytest.mark.parametrize(("module", "ranks", "name"), CHECKS)
def test_losses_span_ranks(module, ranks, name):
    failure = world.results(f"{__package__}.{module}", ranks)[name]
    assert failure is None, failure


def test_gather_is_the_identity_in_one_process():
    tensor = torch.ones(2, 3)
    assert gather(tensor) is tensor


def test_bad_arguments_are_refused_in_one_process():
    with pytest.raises(GradCacheError, match="one tensor of shape"):
        gather([torch.ones(2)])
    with pytest.raises(GradCacheError, match="must be a process group"):
        gather(torch.ones(2), [0, 1])
    with pytest.raises(GradCacheError, match="True, False or a process group"):
        losses.CLIPLoss(distributed=None)
