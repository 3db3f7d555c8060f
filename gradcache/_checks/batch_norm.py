"""Refuses batch statistics that a graph shows, and that were not pooled."""

from collections.abc import Iterable, Iterator
from typing import Any

from gradcache._cache.column import Column
from gradcache._errors import InexactError
from gradcache._model.batch_statistics import may_use_batch_statistics
from gradcache._model.graphs import Graph
from gradcache._model.inventory import Inventory
from gradcache._torch.autograd import made_at, result_shape, took_batch_statistics


def refuse_unseen_batch_norm(graph: Graph, since: int) -> None:
    """For a micro-batch's graph, which shows a call that the search of the model's code missed."""
    for node in _batch_norms(graph, since):
        if result_shape(node)[0] > 1:  # Instance norm is BatchNorm of one row.
            raise InexactError(
                "The model takes batch statistics in a place where gradcache cannot pool them. "
                "Call `F.batch_norm` from a module's `forward`, or accept the statistics of each "
                'micro-batch with batch_norm="micro".'
            )


def refuse_local_batch_norm(graph: Graph, since: int) -> None:
    """For the loss's graph, where there are several ranks."""
    pending, seen = list(_batch_norms(graph, since)), {None}
    while pending:
        if (node := pending.pop()) in seen or _is_all_gather(node):
            continue
        if isinstance(getattr(node, "column", None), Column) and not node.column.layout.is_shared:
            raise InexactError(
                "The loss takes BatchNorm statistics of this rank's rows alone. Move that layer "
                'into the model, apply it after `gradcache.gather`, or accept batch_norm="micro".'
            )
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]


def refuse_unpooled_batch_norm(models: Iterable[Inventory]) -> None:
    """For a step that learnt of the other ranks only when its loss communicated."""
    if any(map(may_use_batch_statistics, models)):
        raise InexactError(
            "The loss spans several ranks, but the step could not know that until it called the "
            "loss, so BatchNorm has seen this rank's rows alone. Pass the wrapper as the model, "
            "with `forward=` to choose a tower; or use a loss from gradcache.losses that was made "
            'before the step; or accept batch_norm="micro".'
        )


def _is_all_gather(node: Any) -> bool:
    """Ours, torch's or another library's; not the `Tensor.gather` that indexes."""
    return "gather" in node.name().lower() and not node.name().startswith("GatherBackward")


def _batch_norms(graph: Graph, since: int) -> Iterator[Any]:
    return (node for node in graph.nodes if took_batch_statistics(node) and made_at(node) >= since)
