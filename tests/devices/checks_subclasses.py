"""Tensor subclasses on the toy device."""

import copy

import torch
from torch import nn

import gradcache
from tests.support import routes
from tests.support.reference import assert_same, coupled, data, mlp
from tests.support.toy_device import DEVICE
from tests.support.toy_streams import prefetching


class Empty(torch.Tensor):
    pass


def compare(wrap, *middle, **options):
    x, twin = data(5, 4), mlp(*middle)
    model = copy.deepcopy(twin).to(DEVICE)
    gradcache.step(model, iter(gradcache.split(wrap(x), 2)), coupled, **options)
    coupled(twin(x)).backward()
    assert_same(model.cpu(), twin)


def check_subclasses_are_exact_on_every_route():
    from monai.data import MetaTensor

    for wrap in (MetaTensor, lambda x: x.as_subclass(Empty)):
        compare(wrap)
        with prefetching():
            compare(wrap)
        for way in ("segments", "sweeps"):
            with routes.taking(way) as options:
                compare(wrap, nn.BatchNorm1d(6), **options)
