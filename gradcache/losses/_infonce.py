"""The loss of retrieval: queries against their positives and any number of mined negatives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradcache._errors import UsageError
from gradcache.losses._arguments import count_rows, describe, join_columns, join_ids
from gradcache.losses._base import ContrastiveLoss
from gradcache.losses._false_negatives import join_guide
from gradcache.losses._fused import dot_products
from gradcache.losses._pairs import ANCHORS, CANDIDATES, NEGATIVES, Term

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The scores that each direction adds to a query's own.
_DIRECTIONS: dict[str, list[Term]] = {
    "query_to_doc": [],
    "query_to_query": [(ANCHORS, ANCHORS)],
    "doc_to_query": [(CANDIDATES, ANCHORS)],
    "doc_to_doc": [(CANDIDATES, CANDIDATES), (CANDIDATES, NEGATIVES)],
    "positive_to_positive": [(CANDIDATES, CANDIDATES)],
}


class InfoNCELoss(ContrastiveLoss):
    """Cross-entropy from each query to all passages, as in DPR (Karpukhin et al., 2020): the mean.

    The options are those of `ContrastiveLoss`, and the default temperature is 0.05.

    >>> import torch
    >>> InfoNCELoss(temperature=1.0)(torch.eye(2), torch.eye(2), -torch.eye(2))
    tensor(0.6265)

    Args:
        symmetric: Average with the cross-entropy from each positive to all queries.
        directions: Which scores share a query's softmax. "query_to_doc" is required. The others
            are "query_to_query", "doc_to_query", "doc_to_doc" and "positive_to_positive".

    Call args:
        query, positive: `[N, D]` each. Row i matches row i.
        negatives, more_negatives: One `[M, D]` tensor, or any number of columns, each `[N, D]` or
            `[N, K, D]`. Either way, every query meets all of them.
        negative_ids: A tensor of ids for each column of negatives.
        guide: A guide model's embeddings of each column, from the queries on.
        ids, weights, logit_scale: As in `contrast`.
    """

    _default_temperature = 0.05
    _symmetric = False

    def __init__(
        self,
        temperature: float | None = None,
        *,
        symmetric: bool = False,
        directions: Sequence[str] = ("query_to_doc",),
        learnable: bool = False,
        normalize: bool = True,
        tile_size: int | None = None,
        distributed: "bool | ProcessGroup" = True,
        absolute_margin: float | None = None,
        relative_margin: float | None = None,
        accuracy: bool = False,
    ) -> None:
        super().__init__(
            temperature,
            learnable=learnable,
            normalize=normalize,
            tile_size=tile_size,
            distributed=distributed,
            absolute_margin=absolute_margin,
            relative_margin=relative_margin,
            accuracy=accuracy,
        )
        self._symmetric = symmetric
        self._further_terms = _terms(directions)
        if symmetric and self._further_terms:
            raise UsageError(
                "`symmetric=True` averages two softmaxes, while `directions` puts all scores in "
                'one. Leave `symmetric` out, and add "doc_to_query" to the directions.'
            )

    def forward(
        self,
        query: Tensor,
        positive: Tensor,
        negatives: Tensor | None = None,
        *more_negatives: Tensor,
        ids: Tensor | None = None,
        negative_ids: Tensor | Sequence[Tensor] | None = None,
        weights: Tensor | None = None,
        guide: Sequence[Tensor] | None = None,
        logit_scale: Tensor | float | None = None,
    ) -> Tensor:
        mined, rows = [x for x in (negatives, *more_negatives) if x is not None], []
        queries = count_rows(query, "queries")
        is_plain = isinstance(negatives, Tensor) and negatives.ndim in (2, 3)
        # A subclass's `similarity` may take one set of negatives in a form of its own.
        if mined and (is_plain or more_negatives or self._scorer() is dot_products):
            self._check_negatives(mined, queries)
            rows = [column.shape[:-1] for column in mined]
            negatives = join_columns(mined, rows, queries)
        return self.contrast(
            query,
            positive,
            negatives=negatives,
            ids=ids,
            negative_ids=join_ids(negative_ids, rows, queries),
            weights=weights,
            guide=join_guide(guide, rows, queries),
            symmetric=self._symmetric,
            logit_scale=logit_scale,
        )

    def _check_negatives(self, mined: Sequence[Any], queries: int) -> None:
        are_vectors = all(isinstance(x, Tensor) and x.ndim in (2, 3) for x in mined)
        if not are_vectors or len({x.shape[-1] for x in mined}) > 1:
            raise UsageError(
                "Each column of negatives must be [queries, width] or [queries, K, width], all of "
                f"one width, but got {describe(*mined)}. Call `loss(queries, "
                "positives, *negatives)`, and pass `ids`, `weights` or `logit_scale` by keyword."
            )
        is_pool = len(mined) == 1 and mined[0].ndim == 2 and len(mined[0]) not in (0, queries)
        if is_pool and (CANDIDATES, NEGATIVES) in self._further_terms:
            raise UsageError(
                '"doc_to_doc" leaves out the negatives of a positive\'s own query, but '
                f"{len(mined[0])} negatives for {queries} queries do not say whose they are. Pass "
                'columns with one row for each query, or use "positive_to_positive".'
            )


def _terms(directions: Sequence[str]) -> tuple[Term, ...]:
    names = list(directions) if isinstance(directions, list | tuple | set) else []
    if "query_to_doc" not in names or any(name not in list(_DIRECTIONS) for name in names):
        raise UsageError(
            f'`directions` must be a tuple of "query_to_doc" and any of {list(_DIRECTIONS)[1:]}, '
            f"but got {directions!r}."
        )
    return tuple(sorted({term for name in names for term in _DIRECTIONS[name]}))
