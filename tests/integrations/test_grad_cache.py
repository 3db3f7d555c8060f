"""The stand-in for luyug/GradCache, against plain autograd on the full batch."""

import copy
from collections import UserDict

import pytest
import torch
from torch import nn
from transformers import BatchEncoding, BertConfig, BertModel

from gradcache import GradCacheError
from gradcache.integrations.grad_cache import GradCache
from gradcache.losses import InfoNCELoss
from tests.support import retrieval as r
from tests.support.reference import Apply, assert_close, assert_same, coupled, data, mlp, seed

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")


def assert_as_plain(model, cached, plain):
    """`cached(model)` returns the loss of `plain(twin)`, and leaves that loss's gradients."""
    twin = copy.deepcopy(model)
    seed()
    loss = cached(model)
    seed()
    expected = plain(twin)
    expected.backward()
    assert not loss.requires_grad
    assert_close(loss, expected.detach())
    assert_same(model, twin)


class Mixer(nn.Module):
    """Every argument has a weight of its own, so one in the wrong place shows."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, a, b=0, c=0, d=0, e=0):
        return self.net(a + 2 * b + 3 * c + 4 * d + 5 * e)


# Each kind of input, made from five tensors, and the arguments that the model must get.
KINDS = {
    "tensor": lambda a, *_: (a, [a], {}),
    "list": lambda a, b, *_: ([a, b], [a, b], {}),
    "long list": lambda *x: (list(x), x, {}),
    "tuple": lambda a, b, *_: ((a, b), [a, b], {}),
    "dict": lambda a, b, *_: ({"d": b, "a": a}, [a], {"d": b}),
    "UserDict": lambda a, b, *_: (UserDict(d=b, a=a), [a], {"d": b}),
    "args and kwargs": lambda a, b, c, *_: (([a, b], {"e": c}), [a, b], {"e": c}),
    "no args": lambda a, *_: (([], {"a": a}), [a], {}),
    "no kwargs": lambda *x: ((list(x), {}), x, {}),
    "a constant": lambda a, *_: ({"a": a, "c": 0.5}, [a], {"c": 0.5}),
}


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_input_reaches_the_model_as_documented(kind, rows):
    whole, args, kwargs = KINDS[kind](*data(5, rows, 4))
    assert_as_plain(
        Mixer(),
        lambda model: GradCache([model], rows // 2, coupled)(whole),
        lambda twin: coupled(twin(*args, **kwargs)),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_split_input_fn_may_yield_each_kind(kind):
    def chunks(x, size):
        return (KINDS[kind](*piece)[0] for piece in x.split(size, dim=1))

    x = data(5, 7, 4)
    _, args, kwargs = KINDS[kind](*x)
    assert_as_plain(
        Mixer(),
        lambda model: GradCache([model], 2, coupled, chunks)(x),
        lambda twin: coupled(twin(*args, **kwargs)),
    )


@pytest.mark.parametrize("split_input_fn", [r.split_side, None])
def test_a_tied_retriever_with_nested_inputs(split_input_fn):
    query, passage = r.texts(5), r.texts(5 * r.PASSAGES)

    def cached(model):
        cache = GradCache([model, model], [2, 4], r.ranking_loss, split_input_fn, r.side_of)
        return cache.cache_step({"query": query}, {"passage": passage}, no_sync_except_last=True)

    assert_as_plain(r.Retriever(), cached, lambda twin: r.plain_loss(twin, query, passage))


def test_two_berts_on_a_tokenizer_s_output():
    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    berts = nn.ModuleList([BertModel(config), BertModel(config)]).double().eval()
    x, y = BatchEncoding(r.texts(5)), BatchEncoding(r.texts(5))
    assert_as_plain(
        berts,
        lambda m: GradCache(m, 2, r.ranking_loss, get_rep_fn=lambda v: v.pooler_output)(x, y),
        lambda m: r.ranking_loss(m[0](**x).pooler_output, m[1](**y).pooler_output),
    )


def test_chunks_may_have_several_rows_for_each_sample():
    def chunks(x, size):
        return list(map(list, zip(x[0].split(size), x[1].split(3 * size), strict=True)))

    model = Apply(lambda m, x, near: m.net(x + near.view(len(x), 3, 4).mean(1)), net=mlp())
    x = data(5, 4), data(15, 4)
    assert_as_plain(
        model, lambda m: GradCache([m], 2, coupled, chunks)(x), lambda twin: coupled(twin(*x))
    )


def test_each_model_has_its_chunk_size_and_later_steps_make_no_extra_calls():
    models, sizes = [mlp(), mlp()], ([], [])
    for model, seen in zip(models, sizes, strict=True):
        model.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(len(args[0])))
    cache = GradCache(models, (3, 4), r.ranking_loss, get_rep_fn=lambda z: z[:, :2])
    for _ in range(3):
        for seen in sizes:
            seen.clear()
        cache(data(6, 4), data(12, 4), reduction="sum")
    assert sizes == ([3] * 4, [4] * 5)  # The last chunk's graph is kept, so it runs once.


def test_dropout_is_replayed_and_gradients_accumulate():
    model, (x, y) = mlp(nn.Dropout(0.3)), data(2, 6, 4)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)

    def plain(twin):
        for weight in twin.parameters():
            weight.grad = torch.ones_like(weight)
        return r.ranking_loss(*(torch.cat([twin(c) for c in z.split(2)]) for z in (x, y)))

    assert_as_plain(model, lambda m: GradCache([m, m], 2, r.ranking_loss)(x, y), plain)


def test_keywords_reach_the_loss_with_their_graphs():
    x, y = data(2, 6, 4)

    def loss_fn(queries, *, passages, reduction):
        return r.ranking_loss(queries, passages, reduction)

    assert_as_plain(
        nn.ModuleList([mlp(), mlp()]),
        lambda m: GradCache(m[:1], 2, loss_fn)(x, passages=m[1](y), reduction="sum"),
        lambda twin: r.ranking_loss(twin[0](x), twin[1](y), "sum"),
    )


def test_a_loss_module_may_define_call_in_place_of_forward():
    class Loss(nn.Module):
        def __call__(self, z, weight):
            return weight * coupled(z)

    x = data(5, 4)
    assert_as_plain(
        mlp(), lambda m: GradCache([m], 2, Loss())(x, weight=3), lambda m: 3 * coupled(m(x))
    )


def test_a_frozen_encoder_a_head_in_get_rep_fn_and_a_learnt_temperature():
    head = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    parts = nn.ModuleList([mlp().requires_grad_(False), head, InfoNCELoss(learnable=True).double()])
    x, y = data(2, 6, 4)
    assert_as_plain(
        parts,
        lambda m: GradCache([m[0], m[0]], 2, m[2], get_rep_fn=lambda z: m[1](z))(x, y),
        lambda m: m[2](m[1](m[0](x)), m[1](m[0](y))),
    )


def test_methods_serve_as_encoders():
    query, passage = r.texts(4), r.texts(4)
    assert_as_plain(
        r.Retriever(),
        lambda m: GradCache([m.pool, m.pool], 2, r.ranking_loss)(query, passage),
        lambda m: r.ranking_loss(m.pool(**query), m.pool(**passage)),
    )


def test_every_attribute_may_be_reassigned():
    cache, (x, y) = GradCache([mlp()], 5, coupled), data(2, 6, 4)
    cache(x)

    def cached(model):
        cache.models, cache.chunk_sizes, cache.loss_fn = [model, model], 2, r.ranking_loss
        cache.split_input_fn, cache.get_rep_fn = lambda x, n: (-x).split(n), torch.sin
        return cache(x, y)

    assert_as_plain(mlp(), cached, lambda m: r.ranking_loss(m(-x).sin(), m(-y).sin()))


def test_model_call_may_be_replaced_on_the_object_as_gritlm_does():
    def model_call(self, model, model_input):
        return model(model_input)

    def cached(model):
        cache = GradCache([model], 2, coupled, get_rep_fn=r.side_of)
        cache.model_call = model_call.__get__(cache)
        return cache(query)

    query = r.texts(5)
    assert_as_plain(r.Retriever(), cached, lambda twin: coupled(twin(query).queries))


def test_a_subclass_may_extend_each_hook():
    class Extended(GradCache):
        def split_inputs(self, model_input, chunk_size):
            return super().split_inputs(model_input["x"], chunk_size)

        def model_call(self, model, model_input):
            return super().model_call(model, 2 * model_input)

        def get_reps(self, model_out):
            return super().get_reps(model_out) + 1

        def compute_loss(self, *reps, weight):
            return weight * super().compute_loss(*reps)

    x = data(5, 4)
    assert_as_plain(
        mlp(),
        lambda model: Extended([model], 2, coupled, get_rep_fn=torch.sin)({"x": x}, weight=3),
        lambda twin: 3 * coupled(twin(2 * x).sin() + 1),
    )


def test_the_options_of_step_are_passed_on():
    x = data(6, 4)
    assert_as_plain(
        mlp(nn.BatchNorm1d(6)),
        lambda model: GradCache([model], 3, coupled, batch_norm="micro")(x),
        lambda twin: coupled(torch.cat([twin(chunk) for chunk in x.split(3)])),
    )


def test_fp16_scales_the_gradient_but_not_the_returned_loss():
    twin, (x, y), dtypes = mlp(), data(2, 8, 4), set()
    model, scaler = copy.deepcopy(twin).float(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    model.register_forward_hook(lambda _, args, output: dtypes.add(output.dtype))

    def loss_fn(queries, passages):
        dtypes.add((queries @ passages.T).dtype)
        return r.ranking_loss(queries, passages)

    cache = GradCache([model, model], 2, loss_fn, fp16=True, scaler=scaler, check=False)
    loss = cache(x.float(), y.float())  # The audit's calls would run without autocast.
    expected = r.ranking_loss(twin(x), twin(y))
    expected.backward()
    assert dtypes == {torch.float16}
    assert not torch.is_autocast_enabled("cpu")
    rounding = 2 * torch.finfo(torch.float16).eps
    assert_close(loss.double(), expected.detach(), rounding)
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad.double(), theirs.grad, rounding)


def test_fp16_leaves_an_overflow_to_the_scaler():
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    before = copy.deepcopy(model)
    GradCache([model], 2, coupled, fp16=True, scaler=scaler)(torch.randn(6, 4))
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    scaler.update()
    model.zero_grad()
    assert scaler.get_scale() == 2.0**39
    assert_same(model, before, 0)


def test_a_scaler_without_fp16_is_not_used():
    x, scaler = data(6, 4), torch.amp.GradScaler("cpu")
    assert_as_plain(
        mlp(), lambda m: GradCache([m], 2, coupled, scaler=scaler)(x), lambda m: coupled(m(x))
    )


@pytest.mark.parametrize("passages", [1, 3])
def test_info_nce_replaces_the_simple_contrastive_loss(passages):
    queries, flat = data(4, 3), data(4 * passages, 3)
    grouped = flat.view(4, passages, 3)
    loss = InfoNCELoss(temperature=1.0, normalize=False)(queries, grouped[:, 0], grouped[:, 1:])
    assert_close(loss, r.ranking_loss(queries, flat))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": nn.Linear(4, 3)}, r"must be a list .* `\[model, model\]`"),
        ({"models": []}, "must be a list"),
        ({"models": [torch.sin]}, r"`models\[0\]` must be an nn.Module"),
        *(({"chunk_sizes": n}, "at least 1") for n in (0, -1, 2.0, True, "2", None, [0])),
        ({"chunk_sizes": [2, 2]}, "one for each of the 1 encoder"),
        ({"loss_fn": InfoNCELoss}, "a function or a loss object"),
        ({"split_input_fn": lambda x: [x]}, r"function of \(model_input, chunk_size\)"),
        ({"get_rep_fn": "pooler_output"}, r"function of \(model_output\)"),
        ({"fp16": True}, "Pass `scaler="),
        ({"fp16": True, "scaler": 1024}, "must be a torch.amp.GradScaler"),
        ({"chunk_size": 2}, "no option `chunk_size`"),
        ({"forward": print}, "Use `get_rep_fn`"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(GradCacheError, match=message):
        GradCache(**{"models": [mlp()], "chunk_sizes": 2, "loss_fn": coupled} | settings)


X = torch.ones(4, 4, dtype=torch.float64)


@pytest.mark.parametrize(
    ("attributes", "inputs", "keywords", "message"),
    [
        ({}, [X, X], {}, "1 encoder.* 2 input"),
        ({}, [], {}, "1 encoder.* 0 input"),
        ({}, [X], {"reduction": "mean"}, r"cannot take .*\['reduction'\]"),
        ({}, [{"x": X}], {}, r"keywords \['x'\].* put it in a list"),
        ({}, [[X, X[:3]]], {}, "Pass a `split_input_fn.* sizes disagree"),
        ({}, [["some", "text"]], {}, "Pass a `split_input_fn"),
        ({"split_input_fn": lambda x, size: x}, [X], {}, "returned one Tensor"),
        ({"split_input_fn": lambda x, size: None}, [X], {}, "returned one NoneType"),
        ({"split_input_fn": lambda x, size: []}, [X], {}, "no micro-batch"),
        ({"get_rep_fn": lambda z: None}, [X], {}, "`get_rep_fn` returned None"),
        ({"chunk_sizes": [2, 2]}, [X], {}, "one for each"),
        ({"fp16": True}, [X], {}, "Pass `scaler="),
        ({"forward_backward": print}, [X], {}, "`forward_backward` is overridden"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(attributes, inputs, keywords, message):
    model = mlp()
    before, cache = copy.deepcopy(model), GradCache([model], 2, coupled)
    vars(cache).update(attributes)
    with pytest.raises(GradCacheError, match=message):
        cache(*inputs, **keywords)
    assert_same(model, before, 0)


def test_a_subclass_with_passes_of_its_own_is_refused():
    class Accelerated(GradCache):
        def build_cache(self, *reps): ...

    with pytest.raises(GradCacheError, match=r"`build_cache` is overridden.*cached_loss"):
        Accelerated([mlp()], 2, coupled)


def test_a_model_that_mixes_samples_is_refused():
    with pytest.raises(GradCacheError, match="sample"):
        GradCache([mlp(Apply(lambda _, x: x - x.mean(0)))], 2, coupled, torch.split)(data(6, 4))
