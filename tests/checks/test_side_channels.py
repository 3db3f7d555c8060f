"""A loss that reaches around the cache is refused, and a model that only logs keeps working."""

import pytest
import torch
from torch import nn

from gradcache import GradCacheError, cached_loss, split, step
from tests.support.auditing import assert_trains_alike, every_way, refused, two_ways
from tests.support.reference import Apply, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("error")

FORMS = {
    "attached": lambda x: x.square().mean(),
    "detached": lambda x: x.detach().square().mean(),
    "float": lambda x: x.square().mean().item(),
}


def in_an_attribute(form):
    def keep(m, x):
        m.energy = form(x)
        return x

    model = mlp(Apply(keep))
    return model, lambda z: coupled(z) * model[1].energy


def in_a_buffer_that_is_not_saved(form):
    def keep(m, x):
        m.register_buffer("energy", form(x) * torch.ones(len(x)), persistent=False)
        return x

    model = mlp(Apply(keep))
    return model, lambda z: coupled(z) * model[1].energy.mean()


def in_a_dictionary(form):
    model, seen = mlp(), {}
    model[0].register_forward_hook(lambda module, args, out: seen.update(energy=form(out)))
    return model, lambda z: coupled(z) * seen["energy"]


def in_a_variable(form):
    def keep(module, args, out):
        nonlocal energy
        energy = form(out)

    model, energy = mlp(), None
    model[0].register_forward_hook(keep)
    return model, lambda z: coupled(z) * energy


PLACES = [in_an_attribute, in_a_dictionary, in_a_variable]


@two_ways
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", [*PLACES, in_a_buffer_that_is_not_saved])
def test_a_loss_that_reads_an_activation_is_refused_in_every_step(place, form, run, cut):
    model, loss_fn = place(FORMS[form])
    for _ in range(2):
        with refused(model, "forward="):
            run(model, cut(data(9, 4)), loss_fn)


@two_ways
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", PLACES)
def test_logging_an_activation_keeps_working(place, form, run, cut):
    model, read = place(FORMS[form])

    def cached(model, x):
        loss = run(model, cut(x), coupled)
        assert 0 < read(torch.ones(2, 2)).item() < torch.inf
        return loss

    assert_trains_alike(model, cached, lambda twin, x: coupled(twin(x)), data(3, 9, 4))


@two_ways
def test_a_loss_that_starts_to_read_it_between_audits(run, cut):
    model, loss_fn = in_an_attribute(FORMS["detached"])
    for _ in range(3):
        run(model, cut(data(9, 4)), coupled)
    model.zero_grad()
    with refused(model, "forward="):
        run(model, cut(data(9, 4)), loss_fn)


@every_way
def test_returning_it_is_the_remedy(run, cut):
    def forward(model, x):
        return model(x), model[1].energy

    def loss_fn(z, energy):
        return coupled(z) * energy.mean()

    assert_trains_alike(
        in_an_attribute(lambda x: x.square().mean(1))[0],
        lambda model, x: run(model, cut(x), loss_fn, forward=forward),
        lambda twin, x: loss_fn(*forward(twin, x)),
        data(2, 9, 4),
    )


@two_ways
def test_a_loss_may_read_what_the_forward_computes_from_the_weights_alone(run, cut):
    def keep(m, x):
        m.sharpness = m.log_sharpness.detach().exp()
        return x * m.log_sharpness

    assert_trains_alike(
        mlp(Apply(keep, log_sharpness=nn.Parameter(data(())))),
        lambda model, x: run(model, cut(x), lambda z: coupled(z * model[1].sharpness)),
        lambda twin, x: coupled(twin(x) * twin[1].sharpness),
        data(2, 9, 4),
    )


@pytest.mark.parametrize("place", PLACES)
def test_an_activation_that_is_added_to_a_cached_loss(place):
    model, read = place(FORMS["attached"])
    with pytest.raises(GradCacheError, match="forward="):
        (cached_loss(model, split(data(9, 4), 3), coupled) + read(data(2, 2))).backward()


@pytest.mark.parametrize("allow_unused", [False, True])
@two_ways
def test_a_loss_that_differentiates_with_respect_to_a_weight(allow_unused, run, cut):
    def loss_fn(z):
        weight, loss = model[0].weight, coupled(z)
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True, allow_unused=allow_unused)
        return loss if slope is None else loss + slope.norm()

    model = mlp()
    with refused(model, "gradient with respect to"):
        run(model, cut(data(9, 4)), loss_fn)


def test_a_loss_may_differentiate_with_respect_to_the_outputs():
    def loss_fn(z):
        (slope,) = torch.autograd.grad(loss := coupled(z), z, create_graph=True)
        return loss + slope.norm()

    assert_trains_alike(
        mlp(),
        lambda model, x: step(model, split(x, 3), loss_fn),
        lambda twin, x: loss_fn(twin(x)),
        data(2, 9, 4),
    )


def with_a_penalty_in_a_buffer(in_place):
    def keep(m, x):
        penalty = x.square().mean()
        m.penalty = m.penalty.detach_().copy_(penalty) if in_place else penalty
        return x

    return mlp(Apply(keep, {"penalty": torch.zeros(())}))


@two_ways
@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_with_a_graph_is_an_activation(in_place, run, cut):
    model = with_a_penalty_in_a_buffer(in_place)
    for _ in range(2):
        with refused(model, "forward="):
            run(model, cut(data(9, 4)), lambda z: coupled(z) + model[1].penalty)


@pytest.mark.parametrize("in_place", [False, True])
def test_such_a_buffer_can_be_logged_but_not_added_to_a_cached_loss(in_place):
    model, x = with_a_penalty_in_a_buffer(in_place), data(9, 4)
    loss = cached_loss(model, split(x, 3), coupled)
    assert model[1].penalty.item() == pytest.approx(model[0](x).square().mean().item())
    with pytest.raises(GradCacheError, match="forward="):
        (loss + model[1].penalty).backward()
