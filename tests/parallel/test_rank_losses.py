import pytest
import torch

from gradcache import GradCacheError, gather, losses
from tests.support import world


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checks", "name"),
    [
        *world.cases(2, "tests.parallel.checks_losses"),
        *world.cases(3, "tests.parallel.checks_losses"),
        *world.cases(4, "tests.parallel.checks_ring", "tests.parallel.checks_groups"),
    ],
)
def test_losses_span_ranks(checks, name):
    checks.assert_passes(name)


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
