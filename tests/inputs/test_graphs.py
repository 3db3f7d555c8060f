"""`split` on PyTorch Geometric's batches."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from gradcache import GradCacheError, split
from tests.support.cutting import assert_cuts_again, assert_splits
from tests.support.reference import assert_matches, coupled, data, mlp


def graphs():
    sizes = 3, 1, 4, 2, 5
    return [Data(x=data(n, 4), edge_index=torch.randint(n, (2, 2 * n)), y=data(1)) for n in sizes]


def embed(model, graph, nodes=None, edges=None):
    nodes, edges = nodes or graph, graph.edge_index if edges is None else edges
    hidden = model(nodes.x.index_add(0, edges[1], nodes.x[edges[0]]))
    return hidden.new_zeros(graph.num_graphs, 3).index_add(0, nodes.batch, hidden)


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_alone(size):
    batch = Batch.from_data_list(graphs(), follow_batch=["x"])
    assert_splits(mlp(), batch, lambda m, b: embed(m, b) * b.y[:, None] * len(b.x_ptr[:1]), size)


@pytest.mark.parametrize("kind", [tuple, list])
def test_two_views_beside_targets(kind):
    batch = kind([Batch.from_data_list(graphs()), Batch.from_data_list(graphs()), data(5, 3)])
    assert_splits(mlp(), batch, lambda m, b: embed(m, b[0]) * embed(m, b[1]) + b[2])
    assert_splits(mlp(), batch[:2], lambda m, b: embed(m, b[0]) * embed(m, b[1]))


def test_with_batch_norm():
    batch, model = Batch.from_data_list(graphs()), mlp(nn.BatchNorm1d(6))
    assert_matches(
        model, split(batch, 2), coupled, lambda m: coupled(embed(m, batch)), forward=embed
    )


def test_heterogeneous_graphs():
    mixed = [HeteroData() for _ in range(5)]
    for graph, plain in zip(mixed, graphs(), strict=True):
        graph["atom"].x, graph["atom", "to", "atom"].edge_index = plain.x, plain.edge_index
    batch = Batch.from_data_list(mixed)
    assert_splits(mlp(), batch, lambda m, b: embed(m, b, b["atom"], b["atom", "atom"].edge_index))


def test_a_loaders_micro_batches_can_be_cut():
    for piece in DataLoader(graphs(), 3):
        assert_cuts_again(mlp(), piece, embed)


@pytest.mark.parametrize(
    "change",
    [
        lambda b: {"edge_index": b.edge_index[:, ::2]},
        lambda b: {"edge_index": b.edge_index.flip(1)},
        lambda b: {"extra": b.x},
    ],
)
def test_a_batch_that_was_changed_since_batching_is_refused(change):
    batch = Batch.from_data_list(graphs())
    batch.update(change(batch))
    with pytest.raises(GradCacheError, match="collate="):
        split(batch, 2)
