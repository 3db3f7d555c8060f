"""Late interaction: scores from token embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from gradcache._errors import UsageError
from gradcache.losses._arguments import check_widths, describe, join_columns, join_ids, parts
from gradcache.losses._base import SCORERS, ContrastiveLoss
from gradcache.losses._false_negatives import join_guide
from gradcache.losses._tiles import spans

Tokens = tuple[Tensor, Tensor]  # [rows, length, width] embeddings and their [rows, length] mask.

_NUMBERS = 2**19  # The size of a temporary tensor. It fits a CPU's cache.
_NUMBERS_ON_DEVICE = 2**26  # There, launches cost more.


class MaxSimLoss(ContrastiveLoss):
    """InfoNCE over the scores of ColBERT (Khattab and Zaharia, 2020): the mean over queries.

    A score is the sum, over a query's tokens, of each one's best cosine with a document's tokens.
    The options are those of `ContrastiveLoss`, and the default temperature is 1.0.

    >>> side = torch.eye(4).view(2, 2, 4), torch.ones(2, 2)
    >>> MaxSimLoss()(side, side)
    tensor(0.1269)

    Call args:
        queries, documents: `(tokens, mask)` each: `[N, length, D]`, and `[N, length]` that is
            nonzero for real tokens. Row i matches row i. A row without real tokens scores 0.
        negatives, more_negatives: Any number of columns of further documents.
        negative_ids, guide: As for `InfoNCELoss`. A guide has one vector for each text.
        ids, weights, logit_scale: As in `contrast`.
    """

    _default_temperature = 1.0
    _chunk_rows = 32

    def forward(
        self,
        queries: Tokens,
        documents: Tokens,
        negatives: Tokens | None = None,
        *more_negatives: Tokens,
        ids: Tensor | None = None,
        negative_ids: Tensor | Sequence[Tensor] | None = None,
        weights: Tensor | None = None,
        guide: Sequence[Tensor] | None = None,
        logit_scale: Tensor | float | None = None,
    ) -> Tensor:
        queries, documents = _checked(queries, "queries"), _checked(documents, "documents")
        mined = [_checked(x, "negatives") for x in (negatives, *more_negatives) if x is not None]
        rows, count = [mask.shape[:1] for _, mask in mined], len(queries[0])
        check_widths(*(tokens for tokens, _ in (queries, documents, *mined)))
        return self.contrast(
            queries,
            documents,
            negatives=_joined(mined, rows, count) if mined else None,
            ids=ids,
            negative_ids=join_ids(negative_ids, rows, count),
            weights=weights,
            guide=join_guide(guide, rows, count),
            logit_scale=logit_scale,
        )

    def similarity(self, anchors: Any, candidates: Any) -> Tensor:
        return _Scores.apply(*anchors, *candidates)


def _best_matches(queries: Tokens, documents: Tokens) -> tuple[Tensor, Tensor]:
    """The scores, and `[documents, query tokens]` positions of each token's best match."""
    (tokens, query_mask), (others, mask) = queries, documents
    check_widths(tokens, others)
    tokens, length = tokens.flatten(0, 1), others.shape[1]
    best = tokens.new_empty(len(others), len(tokens))
    index = torch.empty_like(best, dtype=torch.long)
    padding = torch.zeros_like(mask, dtype=tokens.dtype).masked_fill_(~mask, -torch.inf)
    for block in _blocks(others, len(tokens) * length):
        dots = torch.addmm(padding[block].flatten(), tokens, others[block].flatten(0, 1).T)
        best[block], index[block] = (x.T for x in dots.unflatten(1, (-1, length)).max(dim=2))
    index += length * torch.arange(len(others), device=index.device)[:, None]
    is_real = mask.any(dim=1)[:, None, None] & query_mask
    return best.view(is_real.shape).where(is_real, 0).sum(dim=2).T, index


def _add_gradient(
    queries: Tokens, documents: Tokens, index: Tensor, slopes: Tensor, *grads: Tensor | None
) -> None:
    """Pass the scores' gradient on to the best matches. No other pair of tokens has one."""
    tokens, others = queries[0].flatten(0, 1), documents[0].flatten(0, 1)
    is_real = documents[1].any(dim=1)[:, None, None] & queries[1]
    weights, (for_queries, for_documents) = (slopes.T[..., None] * is_real).flatten(1), grads
    for block in _blocks(documents[0], tokens.numel()):
        weight, matches = weights[block, :, None], index[block]
        if for_queries is not None:
            for_queries += (weight * embedding(matches, others)).sum(dim=0).view_as(for_queries)
        if for_documents is not None:
            rows = (weight * tokens).flatten(0, 1)
            for_documents.flatten(0, 1).index_add_(0, matches.flatten(), rows)


def _scorer(queries: Tokens, documents: Tokens) -> tuple[Tensor, Callable[..., None]]:
    scores, index = _best_matches(queries, documents)
    return scores, partial(_add_gradient, queries, documents, index)


SCORERS[MaxSimLoss.similarity] = _scorer


class _Scores(torch.autograd.Function):
    """`_best_matches` for autograd."""

    @staticmethod
    def forward(ctx: Any, *sides: Any) -> Tensor:
        scores, index = _best_matches(sides[:2], sides[2:])
        ctx.save_for_backward(*sides, index)
        return scores.clone()  # A hook could not change a view in place.

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        queries, query_mask, documents, mask, index = ctx.saved_tensors
        grads = queries.new_zeros(queries.shape), documents.new_zeros(documents.shape)
        _add_gradient((queries, query_mask), (documents, mask), index, slopes[0], *grads)
        return grads[0], None, grads[1], None


def _blocks(documents: Tensor, numbers_for_each: int) -> list[slice]:
    numbers = _NUMBERS if documents.is_cpu else _NUMBERS_ON_DEVICE
    return spans(0, len(documents), max(1, numbers // max(1, numbers_for_each)))


def _joined(mined: Sequence[Tokens], rows: Sequence[torch.Size], queries: int) -> Tokens:
    """The columns of negatives as one, padded to the length of the longest."""
    if len(mined) == 1:
        return mined[0]
    length = max(mask.shape[1] for _, mask in mined)
    return (
        join_columns([pad(x, (0, 0, 0, length - x.shape[1])) for x, _ in mined], rows, queries),
        join_columns([pad(x, (0, length - x.shape[1])) for _, x in mined], rows, queries),
    )


def _checked(side: Any, name: str) -> Tokens:
    members = parts(side)
    if (
        len(members) != 2
        or not all(isinstance(member, Tensor) for member in members)
        or members[0].ndim != 3
        or members[0].shape[:2] != members[1].shape
        or members[0].shape[1] == 0
    ):
        raise UsageError(
            f"The {name} must be a pair of [rows, length, width] tokens and their [rows, length] "
            f"mask, but got {describe(*members)}. Return both from the model: "
            '`forward=lambda m, b: (m(**b).last_hidden_state, b["attention_mask"])`.'
        )
    tokens, mask = members[0], members[1] != 0
    return tokens.where(mask[..., None], 0), mask  # Padding may hold anything, even NaN.
