"""Batch statistics that a graph shows, and that were not pooled."""

from collections.abc import Iterable, Iterator

from gradcache._cache.latents import Latents
from gradcache._errors import InexactError
from gradcache._model.graphs import Graph


def refuse_unseen_batch_norm(graph: Graph, since: int) -> None:
    """The graph's last word on BatchNorm, for a call that the search of the model's code missed."""
    for rows in _batch_norm_rows(graph, since):
        if rows > 1:  # Instance norm is BatchNorm of one row.
            raise InexactError(
                "The model takes batch statistics in a place where gradcache cannot pool them. "
                "Call `F.batch_norm` from a module's `forward`, or accept the statistics of each "
                'micro-batch with batch_norm="micro".'
            )


def refuse_local_batch_norm(graph: Graph, since: int, caches: Iterable[Latents]) -> None:
    """For the loss's graph, where there are several ranks."""
    local = {sum(c.rows) for latents in caches for c in latents.columns.values() if not c.shared}
    if not local.isdisjoint(_batch_norm_rows(graph, since)):
        raise InexactError(
            "The loss takes BatchNorm statistics of this rank's rows alone. Move that layer into "
            'the model, apply it after `gradcache.gather`, or accept batch_norm="micro".'
        )


def _batch_norm_rows(graph: Graph, since: int) -> Iterator[int]:
    for node in graph.nodes:
        is_batch_norm = "BatchNorm" in node.name() and getattr(node, "_saved_training", False)
        if is_batch_norm and node._sequence_nr() >= since:
            yield node._input_metadata[0].shape[0]
