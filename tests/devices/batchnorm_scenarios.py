"""What exact BatchNorm must do on any device. The toy device and CUDA both run `SCENARIOS`."""

import copy

import torch
from torch import nn

import gradcache
from tests.devices.scenarios import copy_to_host
from tests.support.reference import Apply, assert_close, assert_same, coupled, data
from tests.support.routes import taking


def residual(width=6, dropout=0.0):
    """Also returns the first columns of its dropout mask. Given a mask, it draws none."""

    def forward(self, x, mask=None):
        skip = self.first(self.stem(x)).relu_()
        if mask is None:
            mask = nn.functional.dropout(torch.ones_like(skip), dropout)
        hidden = self.second(skip * mask).tanh()
        hidden = self.third(hidden) + skip
        return self.head(hidden), mask[:, :6]

    norms = {name: nn.BatchNorm1d(width) for name in ("first", "second", "third")}
    return Apply(forward, stem=nn.Linear(4, width), head=nn.Linear(width, 3), **norms).double()


def loss_fn(z, mask):
    return coupled(z)


def equals_the_full_batch_on_the_host(device, way):
    for size in (1, 3):
        twin, x = residual(), data(7, 4)
        model = copy.deepcopy(twin).to(device)
        with taking(way) as options:
            loss = gradcache.step(model, x.split(size), loss_fn, **options)
        expected = loss_fn(*twin(x))
        expected.backward()
        assert loss.device == device
        assert_close(loss.cpu(), expected.detach())
        assert_same(copy_to_host(model), twin)


def dropout_gets_the_gradient_of_its_masks(device, way):
    twin, x, masks = residual(dropout=0.3), data(9, 4), []
    model = copy.deepcopy(twin).to(device)

    def noting(z, mask):
        masks.append(mask.detach().cpu())
        return coupled(z)

    with taking(way) as options:
        gradcache.step(model, x.split(3), noting, **options)
    (mask,) = masks
    assert len(mask.view(3, -1).unique(dim=0)) == 3, "Micro-batches would share a mask."
    loss_fn(*twin(x, mask)).backward()
    assert_same(copy_to_host(model), twin)


SCENARIOS = [equals_the_full_batch_on_the_host, dropout_gets_the_gradient_of_its_masks]
