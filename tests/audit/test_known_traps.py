"""Ordinary programs in which micro-batches do not simply add up to the full batch.

Each is exact against plain autograd in float64, or is refused with advice. Where there is advice,
the test follows it to an exact step.
"""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import transformers
from timm.layers import EvoNorm2dB0, EvoNorm2dS0
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, global_add_pool

from gradcache import GradCacheError, GradCacheWarning, split, step
from gradcache.losses import MaxSimLoss, NTXentLoss
from tests.support.reference import Apply, assert_matches, coupled, data, mlp

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")


def assert_exact(model, whole, batches, loss_fn, forward, **options):
    def plain(twin):
        output = forward(twin, whole)
        return loss_fn(*output) if isinstance(output, tuple) else loss_fn(output)

    assert_matches(model, batches, loss_fn, plain, forward=forward, **options)


def assert_refused(message, model, batches, loss_fn, forward=None):
    with pytest.raises(GradCacheError, match=message):
        step(model, batches, loss_fn, forward=forward)
    assert all(weight.grad is None for weight in model.parameters())


@contextmanager
def one_warning(message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GradCacheWarning)
        warnings.filterwarnings("ignore", ".*The gradient is still exact")
        yield
    found = [str(each.message) for each in caught if each.category is GradCacheWarning]
    assert len(found) == 1 and message in found[0], found


def call(model, batch):
    return model(batch)


def encoding(lengths, width):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1, 20, mask.shape) * mask, "attention_mask": mask}


def mean_over(tokens, mask):
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


# Samples on another dimension, and stacked views.


@pytest.mark.parametrize(
    ("layers", "bidirectional", "size"),
    [(2, False, 2), (1, True, 2), (1, False, 1), (2, True, 4), (1, False, 2), (3, False, 2)],
)
def test_the_last_state_of_a_gru(layers, bidirectional, size):
    gru = nn.GRU(4, 3, layers, batch_first=True, bidirectional=bidirectional).double()
    x = data(8, 5, 4)
    assert_exact(gru, x, split(x, size), lambda _, state: coupled(state[-1]), call)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "forward",
    [lambda m, x: torch.stack([m(x * k) for k in range(1, 5)]), lambda m, x: m(x)[:, :2].T],
    ids=["four layers", "two heads"],
)
def test_a_stack_of_layers_or_heads(forward, size):
    x = data(8, 4)
    assert_exact(mlp(), x, split(x, size), lambda z: coupled(z.transpose(0, 1)), forward)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("layer", [nn.Identity, nn.BatchNorm1d])
def test_two_views_in_one_call(layer, size):
    model, views, loss = mlp(layer(6)), (data(8, 4), data(8, 4)), NTXentLoss()
    batches, forward = split(views, size), lambda m, b: m(torch.cat(b))
    assert_exact(model, views, batches, lambda z: loss(*z.chunk(2)), forward)
    model.zero_grad()
    assert_exact(model, views, split(views, size), loss, lambda m, b: m(torch.cat(b)).chunk(2))


@pytest.mark.parametrize("size", [2, 4])
def test_two_views_on_a_new_dimension(size):
    views, loss = (data(8, 4), data(8, 4)), NTXentLoss()
    forward = lambda m, b: torch.stack([m(view) for view in b])  # noqa: E731
    assert_exact(mlp(), views, split(views, size), lambda z: loss(z[0], z[1]), forward)


def multi_crop(model, crops):
    """As in DINO: one call of the backbone for each resolution, and one of the head for all."""
    counts = torch.tensor([crop.shape[-1] for crop in crops]).unique_consecutive(return_counts=True)
    start, output = 0, torch.empty(0)
    for end in counts[1].cumsum(0):
        output, start = torch.cat([output, model.backbone(torch.cat(crops[start:end]))]), end
    return model.head(output)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("layer", [nn.Identity, nn.BatchNorm1d])
def test_dinos_multi_crop_wrapper(layer, size):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = Apply(multi_crop, backbone=backbone.double(), head=mlp(layer(6)))
    crops = [data(8, 3, side, side) for side in (6, 6, 4, 4, 4)]
    assert_exact(model, crops, split(crops, size), coupled, call)


# Padding.


@pytest.mark.parametrize(
    "loss_fn", [lambda q, p: coupled(mean_over(*q) * mean_over(*p)), MaxSimLoss()]
)
def test_the_masks_of_two_packed_encodings(loss_fn):
    def forward(model, batch):
        return tuple((model(batch[k]["input_ids"]), batch[k]["attention_mask"]) for k in "qp")

    batch = {"q": encoding([2, 3, 2, 6], 6), "p": encoding([20, 18, 17, 4], 20)}
    assert_exact(nn.Embedding(20, 4).double(), batch, split(batch, tokens=32), loss_fn, forward)


@pytest.mark.parametrize(
    ("forward", "loss_fn"),
    [
        (lambda m, b: (m(b[0]), b[1], b[2]), lambda z, labels, _: F.cross_entropy(z.mT, labels)),
        (lambda m, b: (m(b[0]), ~b[2]), lambda z, padding: coupled(mean_over(z, ~padding))),
    ],
    ids=["labels of -100", "true for padding"],
)
def test_a_loader_that_pads_each_micro_batch(forward, loss_fn):
    lengths = [2, 3, 9, 8, 4, 2, 6, 5]
    ids, mask = encoding(lengths, 9).values()
    whole = ids, torch.randint(3, (8, 9)).masked_fill(mask == 0, -100), mask.bool()
    loader = [tuple(x[i : i + 2, : max(lengths[i : i + 2])] for x in whole) for i in (0, 2, 4, 6)]
    assert_exact(nn.Embedding(20, 3).double(), whole, loader, loss_fn, forward)


def test_colberts_expansion_tokens_are_not_trimmed():
    def forward(model, batch):  # Nothing attends to the expansion tokens, but they are scored.
        tokens = model(**batch).last_hidden_state
        return tokens, torch.ones_like(batch["attention_mask"])

    config = transformers.BertConfig(
        vocab_size=20, hidden_size=12, num_hidden_layers=1, intermediate_size=8
    )
    model, documents = transformers.BertModel(config).double().eval(), data(6, 5, 12)
    queries = encoding([2, 3, 5, 2, 4, 3], 8)
    loss_fn = lambda *query: MaxSimLoss()(query, (documents, torch.ones(6, 5)))  # noqa: E731
    with one_warning("runs untrimmed"):
        assert_exact(model, queries, split(queries, tokens=10), loss_fn, forward)
    model.zero_grad()
    assert_exact(model, queries, split(queries, 2), loss_fn, forward)


def test_padding_that_batch_norm_counts_is_not_trimmed():
    def forward(model, batch):
        return mean_over(model(batch["input_values"][:, None]).mT, batch["attention_mask"])

    mask = encoding([5, 40, 12, 33, 8, 21, 17, 29], 40)["attention_mask"]
    batch = {"input_values": data(8, 40) * mask, "attention_mask": mask}
    model = nn.Sequential(nn.Conv1d(1, 4, 1), nn.BatchNorm1d(4), nn.ReLU()).double()
    with one_warning("runs untrimmed"):
        assert_exact(model, batch, split(batch, tokens=80), coupled, forward)


# Outputs that are equal in every micro-batch.


def token_losses(model, batch):
    return F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none")


def labelled_tokens():
    return data(8, 5, 4), torch.randint(3, (8, 5))


def test_a_count_of_tokens_is_added_up():
    batch, forward = labelled_tokens(), lambda m, b: (token_losses(m, b), (b[1] != -100).sum())
    assert_exact(mlp(), batch, split(batch, 2), lambda each, count: each.sum() / count, forward)


def test_a_python_count_of_rows():
    model, batch, loss_fn = mlp(), labelled_tokens(), lambda each, count: each.sum() / count
    forward = lambda m, b: (token_losses(m, b), len(b[0]))  # noqa: E731
    assert_refused(
        r"output\[1\].*number of rows in `loss_fn`", model, split(batch, 2), loss_fn, forward
    )
    assert_exact(model, batch, split(batch, 2), lambda each: loss_fn(each, len(each)), token_losses)


def test_row_numbers_as_targets():
    model, x, loss_fn = mlp(), data(8, 4), lambda z, targets: F.cross_entropy(z @ z.T, targets)
    forward = lambda m, x: (m(x), torch.arange(len(x)))  # noqa: E731
    assert_refused(r"output\[1\].*arange", model, split(x, 2), loss_fn, forward)
    assert_exact(model, x, split(x, 2), lambda z: loss_fn(z, torch.arange(len(z))), call)


def with_zero_head():
    model = mlp()
    for weight in model[-1].parameters():
        nn.init.zeros_(weight)
    return model


def test_the_mean_loss_of_a_zero_head():
    model, batch = with_zero_head(), labelled_tokens()
    forward = lambda m, b: token_losses(m, b).mean()  # noqa: E731
    assert_refused(
        "output has no row.*their sum and their count", model, split(batch, 2), torch.sum, forward
    )
    forward = lambda m, b: (token_losses(m, b).sum(), (b[1] != -100).sum())  # noqa: E731
    assert_exact(model, batch, split(batch, 2), torch.div, forward)


@pytest.mark.parametrize(
    ("head", "loss_fn"),
    [
        (lambda m, b: [m(b[0]).flatten(0, 1)], lambda logits: F.softplus(-logits).mean()),
        (
            lambda m, b: [token_losses(m, b).flatten()],
            lambda each: each @ torch.arange(40.0).double(),
        ),
        (lambda m, b: [m(b[0]).flatten(0, 1), b[1].flatten()], F.cross_entropy),
    ],
    ids=["logits", "losses", "logits and labels"],
)
def test_flat_outputs_of_a_zero_head_beside_an_embedding(head, loss_fn):
    batch, forward = labelled_tokens(), lambda m, b: (m[0](b[0]).mean(1), *head(m, b))
    total = lambda z, *rest: coupled(z) + loss_fn(*rest)  # noqa: E731
    assert_exact(with_zero_head(), batch, split(batch, 2), total, forward)


def test_a_gate_of_zeros_on_single_rows():
    gate = Apply(lambda m, x: x * m.gamma, gamma=nn.Parameter(torch.zeros(1, 4).double()))
    x, target = data(8, 4), data(8, 4)
    assert_exact(gate, x, split(x, 1), lambda z: F.mse_loss(z, target), call)


@pytest.mark.parametrize("rows", [8, 10])
@pytest.mark.parametrize(
    "prototypes",
    [
        lambda m: m.encoder(m.prototypes),
        lambda m: F.normalize(m.prototypes.detach()[:, :3]),
        lambda m: m.prototypes[:, :3] / m.prototypes.square().sum(1, keepdim=True).sqrt(),
    ],
    ids=["projected", "frozen", "normalised by hand"],
)
def test_as_many_prototypes_as_rows(prototypes, rows):
    model = Apply(
        lambda m, x: (m.encoder(x), prototypes(m)),
        encoder=mlp(),
        prototypes=nn.Parameter(data(4, 4)),
    )
    x = data(rows, 4)
    assert_exact(model, x, split(x, 4), lambda z, p: F.softplus(z @ p.T).sum(1).mean(), call)


# State that a forward changes.


@pytest.mark.parametrize(
    ("gain", "autocast"), [(1, False), (0, False), (0.01, False), (0.01, True)]
)
def test_dropout_that_is_seeded_by_a_call_counter(gain, autocast):
    def forward(m, x):
        m.calls += 1
        generator = torch.Generator().manual_seed(int(m.calls))
        return m.base(x) + m.adapter(x * (torch.rand(x.shape, generator=generator) > 0.5) * 2)

    layers = {"base": nn.Linear(16, 16).requires_grad_(False), "adapter": nn.Linear(16, 16, False)}
    layers["adapter"].weight.data *= gain
    batches = split(torch.randn(16, 16), 4)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_refused("registered buffer", Apply(forward, calls=0, **layers), batches, coupled)

    model, x = Apply(forward, {"calls": torch.tensor(0)}, **layers).double(), data(16, 16)
    in_order = lambda twin: coupled(torch.cat([twin(piece) for piece in x.split(4)]))  # noqa: E731
    assert_matches(model, split(x, 4), coupled, in_order, state="micro")


def contrast_and_enqueue(model, queries, keys):
    logits = torch.cat([(queries * keys).sum(1, True), queries @ model.queue.clone()], 1)
    start = int(model.pointer)
    model.queue[:, start : start + len(keys)] = keys.T
    model.pointer[0] = (start + len(keys)) % model.queue.shape[1]
    return logits, torch.zeros(len(logits), dtype=torch.long)


def test_mocos_queue():
    def encode(model, views):
        return F.normalize(model.query(views[0])), F.normalize(model.key(views[1]))

    model = Apply(
        lambda m, *views: contrast_and_enqueue(m, *encode(m, views)),
        {"queue": data(3, 32), "pointer": torch.zeros(1, dtype=torch.long)},
        query=mlp(),
        key=mlp().requires_grad_(False),
    )
    mended, views = copy.deepcopy(model), (data(8, 4), data(8, 4))

    def in_order(twin):
        outputs = [twin(*batch) for batch in split(views, 4)]
        return F.cross_entropy(*map(torch.cat, zip(*outputs, strict=True)))

    assert_refused(r'(?s)queue.*state="micro"', model, split(views, 4), F.cross_entropy)
    for _ in range(2):
        assert_matches(model, split(views, 4), F.cross_entropy, in_order, state="micro")
        model.zero_grad()

    loss_fn = lambda *pair: F.cross_entropy(*contrast_and_enqueue(mended, *pair))  # noqa: E731
    plain = lambda twin: F.cross_entropy(*twin(*views))  # noqa: E731
    assert_matches(mended, split(views, 4), loss_fn, plain, forward=encode)


# Models that mix their samples.


def test_evonorm_b0():
    def network(norm):
        return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Flatten()).double()

    x = data(8, 3, 4, 4)
    assert_refused("hand-written normalisation", network(EvoNorm2dB0(4)), split(x, 2), coupled)
    assert_exact(network(nn.BatchNorm2d(4)), x, split(x, 2), coupled, call)
    assert_exact(network(EvoNorm2dS0(4, groups=2)), x, split(x, 2), coupled, call)


class AttachedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


def test_a_router_loss_that_is_attached_in_the_backward_pass():
    def route(model, x):
        logits = model.gate(x)
        return (logits.softmax(-1)[..., None] * model.experts(x).view(-1, 3, 4)).sum(1), logits

    def z_loss(logits):
        return 0.1 * logits.logsumexp(-1).square().mean()

    def attached(model, x):
        output, logits = route(model, x)
        return AttachedLoss.apply(output, z_loss(logits))

    model, x = Apply(attached, gate=nn.Linear(4, 3), experts=nn.Linear(4, 12)).double(), data(8, 4)
    assert_refused("auxiliary loss", model, split(x, 2), coupled)
    assert_exact(model, x, split(x, 2), lambda z, logits: coupled(z) + z_loss(logits), route)


def test_the_pairwise_scores_in_clips_output():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**sizes, "num_attention_heads": 2, "image_size": 4, "patch_size": 2},
    )
    model = transformers.CLIPModel(config).double()
    batch = {**encoding([3, 5, 2, 6] * 2, 6), "pixel_values": data(8, 3, 4, 4)}

    def loss_fn(image_embeds, text_embeds, **_):
        return coupled(image_embeds * text_embeds)

    def scores(logits_per_image, **_):
        return logits_per_image.logsumexp(1).mean()

    assert_refused("logits_per_image.*Compute whatever", model, split(batch, 2), scores)
    assert_matches(model, split(batch, 2), loss_fn, lambda twin: loss_fn(**twin(**batch)))


def test_mixtrals_balancing_loss():
    def reading(extra):
        def forward(model, batch):
            output = model(**batch, output_router_logits=True)
            return output.logits[:, 0], extra(output)

        return forward

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation="eager")
    model, batch = transformers.MixtralForCausalLM(config).double(), encoding([3, 5, 2, 6] * 2, 6)
    loss_fn = lambda z, aux: coupled(z) + aux.mean()  # noqa: E731

    scalar, repeated = (
        reading(lambda o: o.aux_loss),
        reading(lambda o: o.aux_loss.expand(len(o.logits))),
    )
    assert_refused(r"output\[1\].*balances samples", model, split(batch, 4), loss_fn, scalar)
    assert_refused(r"output\[1\].*mixes the samples", model, split(batch, 4), loss_fn, repeated)

    def balanced(z, logits):
        balance = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
        return coupled(z) + balance(logits, 4, 2, batch["attention_mask"])

    assert_exact(model, batch, split(batch, 4), balanced, reading(lambda o: o.router_logits))


@pytest.mark.parametrize(
    "cut", [lambda g: list(DataLoader(g, 4)), lambda g: split(Batch.from_data_list(g), 4)]
)
def test_infographs_index_of_graphs(cut):
    def forward(model, graphs, index=lambda graphs: graphs.batch):
        nodes = model(graphs.x, graphs.edge_index)
        return nodes, global_add_pool(nodes, graphs.batch), index(graphs)

    def loss_fn(nodes, graphs, index):
        return F.cross_entropy(nodes @ graphs.T / 10, index)

    graphs = [Data(data(n, 4), torch.randint(n, (2, 2 * n))) for n in range(3, 11)]
    model = GINConv(mlp()).double()
    assert_refused(r"output\[2\].*ptr.diff", model, cut(graphs), loss_fn, forward)

    def counting(model, graphs):
        return forward(model, graphs, lambda graphs: graphs.ptr.diff())

    def from_counts(nodes, graphs, counts):
        return loss_fn(nodes, graphs, torch.repeat_interleave(counts))

    assert_exact(model, Batch.from_data_list(graphs), cut(graphs), from_counts, counting)
