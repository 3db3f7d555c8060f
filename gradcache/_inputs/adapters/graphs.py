"""A `Batch` of PyTorch Geometric: many graphs as one, with their nodes numbered throughout."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache._inputs.arrays import COLLATE, Reading

_LIBRARY = "torch_geometric.data"


def is_batch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(_LIBRARY), "Batch", ()))


def read(batch: Any, path: str) -> Reading:
    graphs: list[Any] = []

    def take(rows: Sequence[int]) -> Any:
        graphs[:] = graphs or _separate(batch, path)
        return _collate([graphs[row] for row in rows], like=batch)

    try:
        return Reading(batch.num_graphs, take)
    except ValueError as error:
        raise _changed(path, "it does not know its graphs") from error


def join(pieces: Sequence[Any]) -> Any:
    return _collate([graph for piece in pieces for graph in _separate(piece, "batch")], pieces[0])


def _collate(graphs: list[Any], like: Any) -> Any:
    own = set(graphs[0].keys())
    added = (key for key in set(like.keys()) - own if key.endswith("_batch"))
    followed = [key.removesuffix("_batch") for key in added]
    return sys.modules[_LIBRARY].Batch.from_data_list(graphs, follow_batch=followed)


def _separate(batch: Any, path: str) -> list[Any]:
    """The graphs. A batch takes itself apart by notes that are stale if it was changed since."""
    library = sys.modules[_LIBRARY]
    try:
        graphs = batch.to_data_list()
        again = _collate(graphs, like=batch)
        for graph in graphs:  # Edges that were reordered would lead out of their graph.
            if type(graph) in (library.Data, library.HeteroData) and "edge_index" in graph:
                _check_edges(graph)
    except (RuntimeError, ValueError, KeyError, IndexError, AttributeError) as error:
        raise _changed(path, str(error).rstrip(".")) from error
    for store, other in zip(batch.stores, again.stores, strict=True):
        for key, value in store.items():
            if key not in other or not _are_equal(value, other[key]):
                raise _changed(path, f"`{key}` was added or resized after batching")
    return graphs


def _check_edges(graph: Any) -> None:
    for store in graph.edge_stores:
        edges = store.get("edge_index")
        if isinstance(edges, Tensor) and edges.layout == torch.strided and edges.numel():
            ends = zip(edges, store.size(), strict=True)
            if edges.min() < 0 or any(size and nodes.max() >= size for nodes, size in ends):
                raise ValueError("its edges were changed after batching")


def _are_equal(left: Any, right: Any) -> bool:
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        return type(left) is type(right) and (not isinstance(left, list) or len(left) == len(right))
    if left.shape != right.shape:
        return False
    # Real values are only cut and joined. Indices, such as `batch`, are computed again.
    is_index = left.layout == torch.strided and not left.is_floating_point()
    return not is_index or torch.equal(left, right.to(left.device))


def _changed(path: str, reason: str) -> UsageError:
    return UsageError(
        f"{path} is a batch of graphs that cannot be taken apart: {reason}. Change the graphs "
        f"before batching them, or the micro-batch in `forward=`. Or {COLLATE}"
    )
