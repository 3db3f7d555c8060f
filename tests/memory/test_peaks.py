"""Peak tensor bytes, which are repeatable."""

from gradcache import split, step
from tests.support.measure import peak_bytes
from tests.support.reference import Apply, coupled, data, mlp


def test_a_cached_view_does_not_keep_its_base_alive():
    model = mlp(Apply(lambda m, x: x[:, None].repeat(1, 4096, 1)))

    def peak(rows):
        batches = split(data(rows, 4), 2)
        return peak_bytes(lambda: step(model, batches, coupled, forward=lambda m, x: m(x)[:, 0]))

    peak(4)  # The audit is not what is measured.
    assert peak(64) < 1.1 * peak(4)
