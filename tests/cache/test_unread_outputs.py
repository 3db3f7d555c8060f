"""An output that cannot be joined is dropped, and only a loss that reads it is refused."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step, verify
from tests.support.language import language_model, padded_text
from tests.support.measure import peak_bytes
from tests.support.reference import assert_matches, assert_same, coupled, data, mlp


class Layers:
    def __init__(self, z):
        self.layers = [z]


# For each kind: how the model makes it from its latents, and how a loss could read it.
EXTRAS = {
    "object": (Layers, lambda x: x.layers[0].sum()),
    "distribution": (lambda z: torch.distributions.Normal(z, 1), lambda x: x.mean.sum()),
    "array": (lambda z: z.detach().numpy(), lambda x: np.asarray(x).sum()),
    "number": (lambda z: z.sum().item(), lambda x: 2 * x),
    "string": (lambda z: f"{z.sum():.9f}", lambda x: x == "0"),
    "strings": (lambda z: [f"{row[0]:.9f}" for row in z], lambda x: len(x)),
    "tensor for each sample": (lambda z: list(z), lambda x: sum(x).sum()),
    "keys": (lambda z: {f"{z.sum():.9f}": z}, lambda x: len(x.keys())),
    "sparse": (lambda z: z.detach().to_sparse(), lambda x: torch.sum(x)),
    "mean": (lambda z: z.mean(), lambda x: x + 1),
    "pairs": (lambda z: (z @ z.T)[None, None], lambda x: x.sum()),
    "sometimes": (lambda z: z if len(z) > 1 else None, lambda x: x.sum()),
    "other dtype": (lambda z: z if len(z) > 1 else z.float(), lambda x: x.sum()),
}


def with_extra(kind):
    def forward(model, x):
        z = model(x)
        return EXTRAS[kind][0](z), z

    return forward


def on_latents(extra, z):
    return coupled(z)


@pytest.mark.parametrize("route", ["audited", "unchecked", "kept graphs", "batch norm"])
@pytest.mark.parametrize("kind", EXTRAS)
def test_only_a_loss_that_reads_it_is_refused(kind, route):
    model, x = mlp(*[nn.BatchNorm1d(6)] * (route == "batch norm")), data(9, 4)
    twin, pieces = copy.deepcopy(model), split(x, 4)
    options = {"forward": with_extra(kind), "check": route != "unchecked"}
    options["memory"] = "1GiB" if route == "kept graphs" else None
    step(model, pieces, on_latents, **options)
    with pytest.raises(GradCacheError, match=r"output\[0\].*(`forward=`|loss)"):
        step(model, pieces, lambda extra, z: coupled(z) + EXTRAS[kind][1](extra), **options)
    cached_loss(model, iter(pieces), on_latents, **options).backward()
    for _ in range(2):
        coupled(twin(x)).backward()
    assert_same(model, twin)


@pytest.mark.parametrize("kind", ["object", "strings", "tensor for each sample"])
def test_verify_agrees(kind):
    assert verify(mlp(), split(data(8, 4), 3), on_latents, forward=with_extra(kind)).ok


def test_an_object_that_is_always_the_same_reaches_the_loss():
    settings, x = Layers(2.0), data(8, 4)
    assert_matches(
        mlp(),
        split(x, 3),
        lambda z, given, sizes: coupled(z) * given.layers[0] * sizes[1],
        lambda twin: coupled(twin(x)) * 6,
        forward=lambda model, x: (model(x), settings, [2, 3]),
    )


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("tokens", [None, 48])
def test_past_key_values_are_never_held_during_another_call(tokens, check):
    model, batch, caches = language_model("llama"), padded_text(), []

    def forward(model, b):
        assert all(cache() is None for cache in caches)
        output = model(**b, use_cache=True)
        caches.append(weakref.ref(output.past_key_values))
        return output.last_hidden_state[:, -1], output.past_key_values

    pieces, loss = split(batch, 4, tokens=tokens), lambda z, _: coupled(z)
    twin = copy.deepcopy(model)
    step(model, pieces, loss, forward=forward, check=check)
    coupled(twin(**batch).last_hidden_state[:, -1]).backward()
    assert_same(model, twin)


def test_a_model_output_goes_to_the_loss_with_its_cache_unread():
    model, batch = language_model("qwen3"), padded_text()

    def loss(last_hidden_state, **rest):
        assert len(rest) == 1
        return coupled(last_hidden_state[:, -1])

    def reading(last_hidden_state, **rest):
        return rest.popitem()[1].get_seq_length()

    assert_matches(model, split(batch, 3), loss, lambda twin: loss(**twin(**batch)))
    with pytest.raises(GradCacheError, match=r"is a new DynamicCache.*`forward=`"):
        step(model, split(batch, 3), reading)


def test_a_tensor_that_cannot_be_joined_is_not_collected():
    def forward(model, x):
        return (z := model(x)), z.detach().mean().expand(2**17).clone()  # 1 MiB in each call.

    model, pieces = mlp(), split(data(64, 4), 2)
    step(model, pieces, lambda z, _: coupled(z), forward=forward)
    peak = peak_bytes(lambda: step(model, pieces, lambda z, _: coupled(z), forward=forward))
    assert peak < 5 * 2**20
