"""Forwards that do more than compute: what they see, and what they leave behind."""

import copy
import random
import sys
import threading
from contextlib import redirect_stderr

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError, checkpoint

from gradcache import GradCacheError, cached_loss, split, step
from tests.support.auditing import assert_trains_alike, unaudited
from tests.support.models import block, norm
from tests.support.reference import (
    Apply,
    Calls,
    assert_close,
    assert_full_batch,
    assert_matches,
    assert_same,
    coupled,
    data,
    mlp,
)
from tests.support.routes import recomputed, taking, traced

STORE = {}


@unaudited()
def test_a_hook_collects_each_micro_batchs_true_activations_once():
    model, x, seen = mlp(block(), block(), block()), data(8, 4), []
    expected = copy.deepcopy(model)[:3](x)
    model[2].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    with traced():
        step(model, split(x, 2), coupled)
    assert_close(torch.cat(seen), expected)


def test_a_hook_may_log_provisional_values():
    model, log = mlp(block(), block()), []
    model[1].register_forward_hook(lambda m, a, y: log.append(torch.tensor(y.norm().item()) * 2))
    with traced():
        assert_full_batch(model, data(8, 4))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_loss_that_backpropagates_through_a_collected_feature_is_refused(reentrant, options):
    layer = Apply(lambda m, x: checkpoint(m.a, x, use_reentrant=reentrant), a=block())
    layer = layer.a if reentrant is None else layer
    model, seen = mlp(layer), []
    layer.register_forward_hook(lambda module, args, output: seen.append(output))
    with pytest.raises((GradCacheError, CheckpointError), match=r"hook|Recomputed"):
        step(
            model,
            split(data(8, 4), 2),
            lambda z: coupled(z + torch.cat(seen[-4:])[:, :3]),
            **options,
        )


@pytest.mark.parametrize("way", ["trace", "own traces", "recomputation"])
def test_a_lock_held_across_batch_norm(way):
    lock = threading.Lock()

    def locked(m, x):
        assert lock.acquire(timeout=5)
        try:
            return m.a(x)
        finally:
            lock.release()

    with taking(way) as options:
        assert_full_batch(mlp(Apply(locked, a=block())), data(8, 4), **options)


@unaudited()
def test_a_hooked_model_runs_once_for_each_micro_batch_however_deep_it_is():
    model = mlp(*(block() for _ in range(9)))
    calls = Calls(model)
    step(model, split(data(8, 4), 2), coupled)
    assert calls.count == 1 + 4  # The recording comes first.


def in_an_attribute(m, x):
    m.kept = x.sin()
    return m.a(x) * m.kept


def in_a_dictionary_that_is_cleared(m, x):  # As byol-pytorch keeps its hidden layer.
    m.table["hidden"] = x.sin()
    result = m.a(x) * m.table["hidden"]
    m.table.clear()
    return result


def on_a_stack(m, x):
    m.stack.append(x.sin())
    return m.a(x) * m.stack.pop()


def in_a_global(m, x):
    STORE["x"] = x.sin()
    return m.a(x) * STORE.pop("x")


def read_by_a_checkpoint(m, x):
    m.kept = x.detach().sin()
    return checkpoint(lambda x: (x * m.kept).tanh(), m.a(x), use_reentrant=False)


def cached_for_all(m, x):
    if not m.table:
        m.table["ones"] = torch.ones(6, dtype=x.dtype).cumsum(0)
    return m.a(x) * m.table["ones"]


def with_other_parameters(m, x):
    doubled = {name: 2 * weight for name, weight in m.a.named_parameters()}
    return torch.func.functional_call(m.a, doubled, x)


def with_a_passing_hook(m, x):
    handle = m.a[2].register_forward_hook(lambda module, args, output: output * x)
    result = m.a(x)
    handle.remove()
    return result


def in_a_dictionary_that_is_replaced(m, x):  # As timm keeps its features.
    m.table.setdefault("cpu", {})["feature"] = x.sin()
    result = m.a(x) * m.table["cpu"]["feature"]
    m.table["cpu"] = {}
    return result


def popped_by_a_backward_hook(m, x):  # As guided backpropagation does.
    m.stack.append(x.detach().sin())
    x = m.a(x)
    x.register_hook(lambda grad: grad * m.stack.pop())
    return x


@pytest.mark.parametrize(
    "function",
    [
        *(in_an_attribute, in_a_dictionary_that_is_cleared, on_a_stack, in_a_global),
        *(read_by_a_checkpoint, cached_for_all, with_other_parameters),
        *(with_a_passing_hook, in_a_dictionary_that_is_replaced, popped_by_a_backward_hook),
    ],
)
def test_what_a_forward_leaves_for_itself_is_its_own(function):
    model = mlp(Apply(function, a=block(), table={}, stack=[]), block())
    twin = copy.deepcopy(model)
    with recomputed() if function is popped_by_a_backward_hook else traced():
        for _ in range(2):
            assert_full_batch(model, data(7, 4), twin=twin)
    assert all(isinstance(weight, nn.Parameter) for weight in model.parameters())
    assert function is popped_by_a_backward_hook or model[1].stack == []
    assert not model[1].a[2]._forward_hooks


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_that_write_their_gates_in_place(kind, options):
    recurrent = Apply(
        lambda m, x: m.a(x.view(-1, 2, 3))[0].flatten(1), a=kind(3, 3, batch_first=True)
    )
    assert_full_batch(mlp(norm(), recurrent, norm()), data(8, 4), **options)


def test_settings_that_a_forward_changes_for_a_while_end_as_they_were(options):
    def forward(model, x):
        with sdpa_kernel(SDPBackend.MATH), redirect_stderr(None):
            return model(x)

    assert_full_batch(mlp(block()), data(8, 4), forward=forward, **options)
    assert torch.backends.cuda.flash_sdp_enabled() and sys.stderr is not None


def test_draws_on_both_sides_of_a_call_are_those_of_a_pass_in_order():
    noisy = Apply(lambda m, x: nn.functional.dropout(x, 0.2) * random.random())
    model, x = mlp(noisy, norm(), noisy, norm(), noisy), data(8, 4)

    def plain(twin):
        ones = torch.ones(2, 6, dtype=torch.float64)
        factors = [[noisy(ones) for _ in range(3)] for _ in range(4)]
        first, second, third = map(torch.cat, zip(*factors, strict=True))
        return coupled(twin[6:](twin[4](twin[2](twin[0](x) * first) * second) * third))

    with traced():
        assert_matches(model, split(x, 2), coupled, plain)


def test_a_branch_that_the_model_lists_late_is_pooled_first():
    def branching(m, x):
        chosen = x[:, 0] > 0
        x = x.index_put((chosen,), m.late(x[chosen])) if chosen.any() else x
        return m.early(x)

    x = data(8, 6)
    x[:4, 0], x[4:, 0] = -1, data(4).exp()
    model = nn.Sequential(Apply(branching, early=norm(), late=norm()), nn.Linear(6, 3).double())
    with recomputed("different ways"):
        assert_full_batch(model, x, check=False)


def test_a_cached_loss_is_exact(options):
    model, x = mlp(block(), block()), data(7, 4)
    twin = copy.deepcopy(model)
    loss = cached_loss(model, split(x, 2), coupled, **options)
    (3 * loss).backward()
    (3 * coupled(twin(x))).backward()
    assert_same(model, twin)


def test_a_write_to_a_saved_tensor_is_an_error_as_in_plain_training():
    model = mlp(block(), Apply(lambda m, x: x.sigmoid().mul_(2)), block())
    with pytest.raises(RuntimeError, match="inplace operation"):
        step(model, split(data(8, 4), 2), coupled, check=False)


def test_a_call_whose_result_only_some_micro_batches_use(options):
    model, x = mlp(Apply(lambda m, x: (m.a(x), x)[len(x) == 1], a=norm())), data(5, 4)

    def plain(twin):
        hidden = twin[0](x)
        return coupled(twin[2:](torch.cat([twin[1].a(hidden)[:4], hidden[4:]])))

    assert_matches(model, split(x, 2), coupled, plain, check=False, **options)


def follow(model):
    """The teacher's weights and running statistics move towards the student's."""
    pairs = zip(
        model.teacher.state_dict().values(), model.student.state_dict().values(), strict=True
    )
    for teacher, student in pairs:
        teacher.lerp_(student, 0.25) if teacher.is_floating_point() else teacher.copy_(student)


def teacher_after(m, x):
    z = m.student(x)
    follow(m)
    m.rows += len(x)
    return z + m.teacher(x)


def teacher_before(m, x):
    follow(m)
    return m.teacher(x) + m.student(x)


def second_view_leaves_no_trace(m, x):
    z, saved = m.student(x), [buffer.clone() for buffer in m.student.buffers()]
    z = z + m.student(x.sin())
    for buffer, value in zip(m.student.buffers(), saved, strict=True):
        buffer.data.copy_(value)
    return z


@pytest.mark.filterwarnings("ignore:.*The gradient is still exact")
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("forward", [teacher_after, teacher_before, second_view_leaves_no_trace])
def test_a_forward_that_uses_the_running_statistics(forward, is_training):
    student = mlp(norm())
    teacher = copy.deepcopy(student).requires_grad_(False).train(is_training)
    assert_trains_alike(
        Apply(forward, {"rows": torch.tensor(0)}, student=student, teacher=teacher),
        lambda model, x: step(model, split(x, 3), coupled),
        lambda twin, x: coupled(twin(x)),
        data(3, 8, 4) + 1,
    )


@pytest.mark.filterwarnings("ignore:.*The gradient is still exact")
def test_running_statistics_that_go_to_the_loss():
    def loss_fn(z, mean):
        return coupled(z * mean.sum())

    model, x = Apply(lambda m, x: (m.net(x), m.net[1].running_mean), net=mlp(norm())), data(8, 4)
    assert_matches(model, split(x, 3), loss_fn, lambda twin: loss_fn(*twin(x)))
