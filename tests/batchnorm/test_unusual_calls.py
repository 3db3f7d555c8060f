"""BatchNorm on something other than the rows, and without a layer."""

import pytest
from torch import nn
from torch.nn import functional as F

from gradcache import split
from tests.support import routes
from tests.support.reference import Apply, assert_full_batch, assert_matches, coupled, data, mlp


@pytest.mark.parametrize("way", routes.WAYS)
def test_a_shared_output_that_went_through_batch_norm(way):
    model = Apply(
        lambda m, x: (m.images(x), m.labels(m.words)),
        buffers={"words": data(5, 4)},
        images=mlp(),
        labels=mlp(nn.BatchNorm1d(6, track_running_stats=False)),
    )
    x, loss = data(8, 4), lambda z, prototypes: coupled(z @ prototypes.T)
    with routes.taking(way) as options:
        assert_matches(model, split(x, 2), loss, lambda twin: loss(*twin(x)), **options)


def over_the_batch(model, x):
    return F.batch_norm(model(x), None, None, training=True)


def within_each_sample(model, x):
    z = model(x)
    return F.batch_norm(z.view(1, -1, 3), None, None, training=True).view_as(z)


@pytest.mark.parametrize("way", ["trace", "recomputation"])
@pytest.mark.parametrize("sizes", [[1, 2, 2], [1] * 5])
@pytest.mark.parametrize("forward", [over_the_batch, within_each_sample])
def test_a_bare_call_with_a_first_micro_batch_of_one_row(forward, sizes, way):
    x = data(5, 4, 4)
    with routes.taking(way) as options:
        plain = lambda twin: coupled(forward(twin, x))  # noqa: E731
        assert_matches(mlp(), x.split(sizes), coupled, plain, forward=forward, **options)


def test_single_rows_whose_patches_become_tokens(options):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).double()
    forward = lambda m, x: m(x).flatten(2).mT.contiguous()  # noqa: E731
    assert_full_batch(model, data(4, 3, 4, 4) / 4, 1, forward=forward, **options)
