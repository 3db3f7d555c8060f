"""Tensor subclasses as inputs and outputs."""

import copy

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from torch import nn
from torchvision import tv_tensors

from gradcache import GradCacheError, cached_loss, split, step, verify
from gradcache._inputs import rows
from gradcache._memory.files import Files
from tests.support import routes
from tests.support.reference import assert_matches, assert_same, coupled, data


class Empty(torch.Tensor):
    pass


class WithMethod(torch.Tensor):
    def doubled(self):
        return self * 2


def volumes(x):
    """A batch as MONAI's loader makes it, with another spacing for each sample."""
    return list_data_collate(
        [MetaTensor(row, affine=torch.eye(4) * (i + 1)) for i, row in enumerate(x)]
    )


KINDS = {
    "empty": lambda x: x.as_subclass(Empty),
    "meta": MetaTensor,
    "collated": volumes,
    "image": tv_tensors.Image,
}
each_kind = pytest.mark.parametrize("wrap", KINDS.values(), ids=KINDS)


def net(norm=True):
    middle = [nn.BatchNorm2d(2), nn.ReLU(inplace=True)] if norm else []
    return nn.Sequential(nn.Conv2d(1, 2, 2), *middle, nn.Flatten(), nn.Linear(8, 3)).double()


def check(model, x, batches=None, forward=lambda model, x: model(x), **options):
    plain = lambda twin: coupled(forward(twin, x)).as_subclass(torch.Tensor)  # noqa: E731
    assert_matches(model, batches or split(x, 2), coupled, plain, forward=forward, **options)
    assert all(type(p.grad) is torch.Tensor for p in model.parameters())


@each_kind
@pytest.mark.parametrize("way", routes.WAYS)
def test_each_batch_norm_route(wrap, way):
    with routes.taking(way) as options:
        check(net(), wrap(data(5, 1, 3, 3)), **options)


@each_kind
@pytest.mark.parametrize("norm", [False, True])
def test_each_entry_point(wrap, norm):
    x, model = wrap(data(5, 1, 3, 3)), net(norm)
    twin = copy.deepcopy(model)
    with routes.traced():
        assert verify(model, split(x, 2), coupled).ok
        cached_loss(model, split(x, 2), coupled).backward()
        coupled(twin(x)).backward()
        assert_same(model, twin)
        check(net(norm), x)
        check(net(norm), x, split(x, "auto"))


@each_kind
@pytest.mark.parametrize("norm", [False, True])
def test_a_loader_with_offload(wrap, norm, tmp_path, monkeypatch):
    x, written, write = wrap(data(6, 1, 3, 3)), [], Files.empty_like
    monkeypatch.setattr(Files, "empty_like", lambda s, x: written.append(x.shape) or write(s, x))
    check(net(norm), x, iter(split(x, 2)), offload=tmp_path)
    assert written.count((2, 1, 3, 3)) == 3


@each_kind
@pytest.mark.parametrize("norm", [False, True])
def test_an_input_that_requires_a_gradient(wrap, norm):
    model, x = net(norm), data(5, 1, 3, 3).requires_grad_()
    label = (lambda x: MetaTensor(x)) if wrap is volumes else wrap
    (expected,) = torch.autograd.grad(coupled(copy.deepcopy(model)(x)), x)
    step(model, split(label(x * 1), 2), coupled)
    torch.testing.assert_close(x.grad, expected)


@each_kind
@pytest.mark.parametrize("norm", [False, True])
def test_labels_that_pass_through(wrap, norm):
    x, y = data(5, 1, 3, 3), wrap(data(5, 1, 1, 3))
    loss = lambda z, y: coupled(z * y.flatten(1))  # noqa: E731
    plain = lambda twin: loss(twin(x), y.as_subclass(torch.Tensor))  # noqa: E731
    assert_matches(net(norm), split((x, y), 2), loss, plain, forward=lambda m, b: (m(b[0]), b[1]))


def scaled(model, x):
    return model(x.as_tensor() * x.affine[:, :1, :1, None])


def test_a_forward_that_reads_metadata_gets_its_own_rows(tmp_path):
    x = volumes(data(6, 1, 3, 3))
    with routes.traced():
        check(net(), x, iter(split(x, 2)), forward=scaled, offload=tmp_path)
    joined = rows.join(rows.cut(x, 6, [1, 2], [4, 0, 2]))
    assert joined.affine[:, 0, 0].tolist() == [5, 1, 3]


def test_a_forward_that_only_drops_the_metadata_is_recorded():
    with routes.traced():
        check(net(), volumes(data(5, 1, 3, 3)), forward=lambda model, x: model(x.as_tensor()))


def test_a_subclass_with_methods_is_not_recorded():
    x = data(5, 1, 3, 3).as_subclass(WithMethod)
    with routes.recomputed("its input holds a WithMethod"):
        check(net(), x, forward=lambda model, x: model(x.doubled()).doubled())


def test_a_mask_stays_a_mask():
    assert all(type(piece) is tv_tensors.Mask for piece in split(tv_tensors.Mask(data(4, 3, 3)), 2))


def test_a_loader_that_refills_one_subclassed_tensor_is_refused():
    x = MetaTensor(data(2, 1, 3, 3))
    with pytest.raises(GradCacheError, match="reuses one tensor"):
        step(net(False), (x.normal_() for _ in range(3)), coupled)
