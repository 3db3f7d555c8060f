"""Three updates under the real trainers, with `CachedLoss` and with the uncached loss."""

from functools import partial
from pathlib import Path

import pytest
import torch
from sentence_transformers.multi_vector_encoder import losses as multi
from sentence_transformers.multi_vector_encoder.scoring import colbert_scores
from sentence_transformers.sentence_transformer import losses as theirs
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from sentence_transformers.sparse_encoder import losses as sparse

from gradcache import GradCacheError, losses
from gradcache.integrations.sentence_transformers import CachedLoss
from tests.support import sentences as s
from tests.support.trainers import fresh

Ranking = partial(theirs.MultipleNegativesRankingLoss, gather_across_devices=True)
cached = partial(CachedLoss, tokens=24)


def train(rank, world, make_model, make_loss, dataset, **settings):
    with fresh(rank, world) as directory:
        model = make_model()
        start = s.weights(model)
        trainer = s.trainer(directory, model, make_loss(model), dataset, world, **settings)
        trainer.train()
    return s.weights(model) - start, trainer.state.log_history[:-1]


def compare(rank, world, make_model, plain, dataset, ours=None, **settings):
    """Returns our log, whose every entry that the uncached loss has too is equal."""
    ours = ours or (lambda model: cached(model, plain(model)))
    expected, expected_log = train(rank, world, make_model, plain, dataset, **settings)
    found, log = train(rank, world, make_model, ours, dataset, **settings)
    assert expected.norm() > 1e-3
    assert (found - expected).norm() < 1e-9 * expected.norm()
    for entry, wanted in zip(log, expected_log, strict=True):
        wanted = {k: v for k, v in wanted.items() if not k.endswith(("runtime", "second"))}
        assert {key: entry[key] for key in wanted} == pytest.approx(wanted, rel=1e-6)
    return log


def check_ranking_with_prompts_negatives_and_evaluation(rank, world):
    dataset = s.data(4)
    evaluator = TripletEvaluator(*(list(dataset[f"text{index}"]) for index in range(3)))
    log = compare(
        *(rank, world, partial(s.dense, include_prompt=False), Ranking, dataset),
        prompts={"text0": "w1 w2 ", "text1": "w3 "},
        eval_strategy="epoch",
        keywords={"eval_dataset": dataset, "evaluator": evaluator},
    )
    assert {"eval_loss", "eval_cosine_accuracy"} <= log[-1].keys()


def check_ranking_on_each_rank_alone_with_accumulation_and_checkpointing(rank, world):
    plain, settings = theirs.MultipleNegativesRankingLoss, {"gradient_checkpointing": True}
    compare(rank, world, s.dense, plain, s.data(rows=48), gradient_accumulation_steps=2, **settings)


def check_gist(rank, world):
    def plain(model):  # The guide has another vocabulary, so the loss tokenises again.
        return theirs.GISTEmbedLoss(model, s.dense(1), 0.1, gather_across_devices=True)

    compare(rank, world, s.dense, plain, s.data(3))


def check_cosent(rank, world):
    compare(rank, world, s.dense, theirs.CoSENTLoss, s.data(label=lambda g: g.random()))


def check_matryoshka_inside_and_around(rank, world):
    def plain(model, wrap=lambda model, loss: loss):
        return theirs.MatryoshkaLoss(model, wrap(model, Ranking(model)), [16, 8, 4], [1, 2, 3], 2)

    compare(rank, world, s.dense, plain, s.data())
    compare(rank, world, s.dense, plain, s.data(), partial(plain, wrap=cached))


def check_splade_with_the_trainer_s_warm_up(rank, world):
    def plain(model):
        ranking = sparse.SparseMultipleNegativesRankingLoss(model, gather_across_devices=True)
        return sparse.SpladeLoss(model, ranking, 0.03, 0.05)

    log = compare(rank, world, s.sparse, plain, s.data())
    assert [entry["document_regularizer_loss"] > 0 for entry in log] == [False, True, True]


def check_multi_vector(rank, world):
    options = {"similarity_fct": colbert_scores, "gather_across_devices": True}
    plain = partial(multi.MultiVectorMultipleNegativesRankingLoss, **options)
    compare(rank, world, s.multi_vector, plain, s.data(3))


class OfTokens(torch.nn.Module):
    """It reads an output that is not cached at first, so its first step is taken again."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, columns, labels):
        queries, passages = (self.model(column)["token_embeddings"][:, 0] for column in columns)
        return (queries @ passages.T).logsumexp(1).mean()


def check_a_loss_that_needs_other_outputs(rank, world):
    compare(
        rank,
        world,
        s.dense,
        OfTokens,
        s.data(),
        lambda m: CachedLoss(m, OfTokens(m), micro_batch=3),
    )


def check_router(rank, world):
    mapping = {"text0": "query", "text1": "document"}
    # The uncached loss fails if DDP looks for unused parameters after each of its two calls.
    settings = {"router_mapping": mapping, "ddp_find_unused_parameters": False}
    compare(rank, world, s.routed, Ranking, s.data(), **settings)


def check_our_loss_and_its_metrics(rank, world):
    def loss_fn(queries, passages):
        loss, metrics = losses.InfoNCELoss(0.05, accuracy=True)(queries, passages)
        return loss, metrics | {"rows": len(queries)}

    dataset = s.data()
    log = compare(
        *(rank, world, s.dense, Ranking, dataset, lambda model: cached(model, loss_fn)),
        eval_strategy="epoch",
        keywords={"eval_dataset": dataset},
    )
    assert log[0]["rows"] == log[-1]["eval_rows"] == s.ROWS // world
    assert 0 < log[-1]["eval_accuracy"] < 1 and "accuracy" in log[0]


def check_resume_with_a_learnable_temperature_and_the_model_card(rank, world):
    def run(directory, checkpoint=None, has_callback=False):
        loss = cached(model := s.dense(), losses.CLIPLoss(0.1, learnable=True).double())
        keywords = {"callbacks": [loss.callback()] if has_callback else []}
        saving = {"save_strategy": "steps"}
        trainer = s.trainer(
            directory, model, loss, s.data(), world, keywords, save_steps=2, **saving
        )
        trainer.train(checkpoint and str(checkpoint))
        return s.weights(loss)

    with fresh(rank, world) as directory:
        checkpoint = Path(directory, "checkpoint-2")
        straight = run(directory)
        for has_callback in (False, True):
            resumed = run(directory, checkpoint, has_callback)
            torch.testing.assert_close(resumed, straight, rtol=0, atol=1e-12)
        assert [file.name for file in Path(directory).glob("checkpoint-3/loss*")] == ["loss.pt"]
        card = (checkpoint / "README.md").read_text()
        for part in ("loss:CachedLoss", "loss:CLIPLoss", '"tokens": 24', "gao2021scaling"):
            assert part in card
        with pytest.raises(GradCacheError, match="log_scale"):
            run(str(Path(directory, "elsewhere")), checkpoint)
