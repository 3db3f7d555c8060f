"""`CachedLoss` against the uncached losses of sentence-transformers, one batch at a time."""

import copy
import importlib
import random
import sys
from functools import partial
from itertools import cycle

import pytest
import sentence_transformers as st
import torch
from sentence_transformers.base.modules import Dense, Router
from sentence_transformers.multi_vector_encoder import losses as multi
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from sentence_transformers.sentence_transformer import losses as theirs
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from sentence_transformers.sparse_encoder import losses as sparse
from sentence_transformers.sparse_encoder.modules import SparseAutoEncoder
from torch import nn

from gradcache import GradCacheError, losses
from gradcache.integrations.sentence_transformers import CachedLoss
from tests.support import sentences as s
from tests.support.measure import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*has parameters of its own")

Ranking = theirs.MultipleNegativesRankingLoss
ROWS = 7
SCORES = torch.linspace(0, 1, ROWS, dtype=torch.float64).roll(3)
CLASSES = torch.tensor([0, 1, 2, 0, 1, 2, 0])
TARGETS = torch.linspace(-1, 1, ROWS * s.WIDTH, dtype=torch.float64).reshape(ROWS, -1).sin()
expanding = partial(s.multi_vector, query_expansion={"strategy": "fixed", "length": 16})


def columns_for(model, count, rows=ROWS):
    """As the trainers' collators make them."""
    dataset, columns = s.data(count, rows=rows), []
    for index, name in enumerate(dataset.column_names):
        has_tasks = isinstance(model, st.MultiVectorEncoder) or isinstance(model[0], Router)
        task = {"task": "document" if index else "query"} if has_tasks else {}
        columns.append({**model.preprocess(list(dataset[name]), **task), **task})
    return columns


def value_and_gradient(loss, columns, labels):
    random.seed(0)
    loss.zero_grad()
    value = loss([dict(column) for column in columns], labels)
    value = sum(value.values()) if isinstance(value, dict) else value
    value.backward()
    return value.detach(), {id(x): x.grad for x in loss.parameters() if x.grad is not None}


def assert_equal(plain, cached, columns, labels=None):
    expected = value_and_gradient(plain, columns, labels)
    assert max(grad.norm() for grad in expected[1].values()) > 1e-4
    for _ in range(2):  # The second time, the plan is remembered.
        found = value_and_gradient(cached, columns, labels)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def autoencoded():
    coder = SparseAutoEncoder(s.WIDTH, 64, 4, 8, dead_threshold=1000)  # It counts the calls.
    modules = [s.transformer(), Pooling(s.WIDTH), coder.double()]
    return st.SparseEncoder(modules=modules, device="cpu")


def static_queries():
    table = StaticEmbedding(s.transformer().tokenizer, embedding_dim=s.WIDTH).double()
    router = Router.for_query_document([table], [s.transformer(), Pooling(s.WIDTH)])
    return st.SentenceTransformer(modules=[router], device="cpu")


class Written(nn.Module):
    """A user's loss: it skips a column, encodes another twice, and reads tokens and its input."""

    def __init__(self, model):
        super().__init__()
        self.encoder = model

    def forward(self, columns, labels):
        last, _ = self.encoder(columns[2]), self.encoder(first := dict(columns[0]))
        with torch.no_grad():
            target = self.encoder(dict(columns[0]))["sentence_embedding"].flip(0)
        tokens = (last["token_embeddings"] * last["attention_mask"][..., None]).sum(1)
        return (first["sentence_embedding"] @ (tokens + target).T).logsumexp(1).mean()


def pooled(model):
    ranking = multi.MultiVectorMultipleNegativesRankingLoss(model)
    poolings = [None, HierarchicalTokenPooling(pool_factor=2)]
    return multi.MultiVectorTokenPoolingLoss(model, ranking, poolings)


FOUR_WAYS = "query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"
CASES = {
    "four directions": (s.dense, partial(Ranking, directions=FOUR_WAYS), 4, None),
    "GIST": (s.dense, lambda m: theirs.GISTEmbedLoss(m, copy.deepcopy(m), 0.1), 3, None),
    "AnglE": (s.dense, theirs.AnglELoss, 2, SCORES),
    "cosine": (s.dense, theirs.CosineSimilarityLoss, 2, SCORES),
    "softmax": (s.dense, lambda m: theirs.SoftmaxLoss(m, s.WIDTH, 3).double(), 2, CLASSES),
    "triplet": (s.dense, theirs.TripletLoss, 3, None),
    "batch-hard triplet": (s.dense, theirs.BatchHardTripletLoss, 1, CLASSES),
    "online contrastive": (s.dense, theirs.OnlineContrastiveLoss, 2, CLASSES % 2),
    "margin MSE": (s.dense, theirs.MarginMSELoss, 3, SCORES),
    "KL": (s.dense, theirs.DistillKLDivLoss, 3, TARGETS[:, :2]),
    "Matryoshka of MSE": (
        *(s.dense, lambda m: theirs.MatryoshkaLoss(m, theirs.MSELoss(m), [16, 4]), 2, TARGETS),
    ),
    "orthogonal": (s.dense, theirs.GlobalOrthogonalRegularizationLoss, 2, None),
    "tension": (s.dense, theirs.ContrastiveTensionLossInBatchNegatives, 1, None),
    "mega-batch": (
        *(s.dense, partial(theirs.MegaBatchMarginLoss, use_mini_batched_version=False), 2, None),
    ),
    "written by a user": (s.dense, Written, 3, None),
    "static queries": (static_queries, Ranking, 2, None),
    "query expansion": (expanding, multi.MultiVectorMultipleNegativesRankingLoss, 3, None),
    "multi-vector KL": (s.multi_vector, multi.MultiVectorDistillKLDivLoss, 3, TARGETS[:, :2]),
    "token pooling": (s.multi_vector, pooled, 2, None),
}


@pytest.mark.parametrize(
    ("case", "sizes"), list(zip(CASES, cycle([{"tokens": 32}, {"micro_batch": 3}]))), ids=str
)
def test_a_cached_loss_equals_the_uncached_one(case, sizes):
    make_model, make_loss, count, labels = CASES[case]
    plain = make_loss(model := make_model())
    assert_equal(plain, CachedLoss(model, plain, **sizes), columns_for(model, count), labels)


def test_an_autoencoder_that_counts_its_calls_needs_micro_state():
    plain = sparse.CSRLoss(model := autoencoded())
    with pytest.raises(GradCacheError, match=r'stats_last_nonzero.*state="micro"'):
        CachedLoss(model, plain, tokens=32)(columns_for(model, 2))
    assert_equal(plain, CachedLoss(model, plain, tokens=32, state="micro"), columns_for(model, 2))


def test_multi_vector_matryoshka_around():
    model = s.multi_vector()
    ranking = multi.MultiVectorMultipleNegativesRankingLoss(model)
    plain = multi.MultiVectorMatryoshkaLoss(model, ranking, [8, 4])
    cached = multi.MultiVectorMatryoshkaLoss(model, CachedLoss(model, ranking, tokens=32), [8, 4])
    assert_equal(plain, cached, columns_for(model, 2))


def test_our_losses_get_columns_and_labels():
    model = s.dense()
    plain = theirs.MatryoshkaLoss(model, Ranking(model), [16, 4])
    inside = losses.MatryoshkaLoss(losses.InfoNCELoss(0.05), [16, 4])
    around = CachedLoss(model, losses.InfoNCELoss(0.05), micro_batch=(2, 3, "auto"))
    assert_equal(plain, CachedLoss(model, inside, tokens=32), columns_for(model, 3))
    assert_equal(plain, theirs.MatryoshkaLoss(model, around, [16, 4]), columns_for(model, 3))
    (column,), supcon = columns_for(model, 1), losses.SupConLoss()
    expected = supcon(model(dict(column))["sentence_embedding"], CLASSES)
    torch.testing.assert_close(CachedLoss(model, supcon, tokens=32)([column], CLASSES), expected)


def test_our_maxsim_gets_tokens_and_masks():
    def scores(queries, documents, queries_mask, documents_mask):
        products = torch.einsum("qid,pjd->qpij", queries, documents[:, 0])
        best = products.masked_fill(~documents_mask[None, :, 0, None], -torch.inf).amax(-1)
        return (best * queries_mask[:, None]).sum(-1)

    model = expanding()
    plain = multi.MultiVectorMultipleNegativesRankingLoss(model, similarity_fct=scores)
    cached = CachedLoss(model, losses.MaxSimLoss(normalize=False), tokens=32)
    assert_equal(plain, cached, columns_for(model, 2))


def test_each_route_is_audited():
    """Trimming is harmless for the queries, and not for the documents, which pool their padding."""

    class MeanOfAll(Pooling):
        def forward(self, features, **_):
            return features | {"sentence_embedding": features["token_embeddings"].mean(1)}

    queries = [s.transformer(), Pooling(s.WIDTH), Dense(s.WIDTH, s.WIDTH).double()]
    router = Router.for_query_document(queries, [s.transformer(), MeanOfAll(s.WIDTH)])
    model = st.SentenceTransformer(modules=[router], device="cpu")
    assert_equal(
        Ranking(model), CachedLoss(model, Ranking(model), tokens=32), columns_for(model, 2)
    )


def test_memory_does_not_grow_with_the_batch_and_the_guide_is_cut_too():
    model, guide, widest = s.dense(), s.dense(1), [0]
    guide.register_forward_pre_hook(lambda _, args: widest.append(len(args[0]["input_ids"])))
    options = {"micro_batch": 4, "check": False}  # The audit would join two micro-batches.
    CachedLoss(model, theirs.GISTEmbedLoss(model, guide), **options)(columns_for(model, 2, 16))
    assert max(widest) == 4
    columns, plain = columns_for(model, 2, 64), Ranking(model)
    peaks = [
        peak_bytes(partial(value_and_gradient, loss, columns, None))
        for loss in (plain, CachedLoss(model, plain, micro_batch=4))
    ]
    assert peaks[1] < peaks[0] / 8


def test_terms_cannot_be_weighted_outside():
    model = s.sparse()
    splade = sparse.SpladeLoss(model, sparse.SparseMultipleNegativesRankingLoss(model), 0.1, 0.1)
    loss = CachedLoss(model, splade, tokens=32)
    with pytest.raises(GradCacheError, match="different weights"):
        loss(columns_for(model, 2))["base_loss"].backward()
    loss.document_regularizer_weight, splade.document_regularizer_weight = 0.2, 0.3
    with pytest.raises(GradCacheError, match="not the loss inside"):
        loss(columns_for(model, 2))


class Masking(Written):
    def forward(self, columns, labels):
        return self.encoder(columns[0] | {"input_ids": columns[0]["input_ids"] // 2})


class Bypassing(Written):
    def forward(self, columns, labels):
        return self.encoder[0](columns[0])["token_embeddings"].sum()


class Tampering(Written):
    def __init__(self, model, change):
        super().__init__(model)
        self.change = change

    def forward(self, columns, labels):
        queries = self.encoder(columns[0])["sentence_embedding"]
        self.change(self.encoder, columns[1])
        return (queries * self.encoder(columns[1])["sentence_embedding"]).sum()


def tampering(change):
    return cached(partial(Tampering, change=change))


def cached(make_loss):
    return lambda model: CachedLoss(model, make_loss(model), tokens=32)


REFUSALS = {
    "AdaptiveLayerLoss cannot be cached": cached(lambda m: theirs.AdaptiveLayerLoss(m, Ranking(m))),
    "Matryoshka2dLoss cannot be": cached(lambda m: theirs.Matryoshka2dLoss(m, Ranking(m), [16])),
    "AdaptiveLayerLoss .* around": lambda m: theirs.AdaptiveLayerLoss(m, cached(Ranking)(m)),
    "DenoisingAutoEncoderLoss cannot be cached": cached(theirs.DenoisingAutoEncoderLoss),
    "Give CachedLoss MultipleNegatives": cached(theirs.CachedMultipleNegativesRankingLoss),
    "use_mini_batched_version=False": cached(theirs.MegaBatchMarginLoss),
    "Masking cannot be cached: .* features of its own": cached(Masking),
    "Bypassing cannot be cached: it does not call": cached(Bypassing),
    "changes `training` of the model": tampering(lambda m, _: m.train(not m.training)),
    "changes `parameters` of 0": tampering(lambda m, _: m.requires_grad_(False)),
    "changes `forward_hooks` of 1": tampering(lambda m, _: m[1].register_forward_hook(print)),
    "changes `include_prompt` of 1": tampering(lambda m, _: setattr(m[1], "include_prompt", 0)),
    "changes `input_ids` of column 1": tampering(
        lambda _, column: column["input_ids"].clamp_(0, 9)
    ),
    "has 3 entries for 2 columns": lambda m: CachedLoss(m, Ranking(m), tokens=[8, 8, 8]),
    "made for another model": cached(lambda m: Ranking(s.dense())),
    "must be a loss object": cached(lambda m: Ranking),
    "takes a SentenceTransformer": lambda m: CachedLoss(losses.CLIPLoss(), m, tokens=32),
    "Say how much fits": lambda m: CachedLoss(m, Ranking(m)),
    "no option `mini_batch_size`": lambda m: CachedLoss(m, Ranking(m), mini_batch_size=4),
    r"CoSENTLoss failed .* 2 input column\(s\) and no label": cached(theirs.CoSENTLoss),
    r"TripletLoss failed .* 2 input column": cached(theirs.TripletLoss),
    r"SupConLoss failed .* 2 input column": cached(lambda m: losses.SupConLoss()),
}


@pytest.mark.filterwarnings("ignore:AdaptiveLayerLoss is not compatible")
@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_cause_and_changes_nothing(message):
    model = s.dense()
    with pytest.raises(GradCacheError, match=message):
        REFUSALS[message](model)(columns_for(model, 2), None)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_loss_has_its_model_back_after_an_error():
    loss = CachedLoss(model := s.dense(), theirs.TripletLoss(model), tokens=32)
    with pytest.raises(GradCacheError):
        loss(columns_for(model, 2))
    assert loss.loss.model is model


def test_a_missing_extra_is_named(monkeypatch):
    name = "gradcache.integrations.sentence_transformers"
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "sentence_transformers.sparse_encoder.losses", None)
    with pytest.raises(GradCacheError, match=r"gradcache\[sentence-transformers\]"):
        importlib.import_module(name)
