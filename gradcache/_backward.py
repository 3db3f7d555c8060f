"""Runs a step's many backward passes so that together they act as plain training's one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradcache import _cudagraphs
from gradcache._cache.replay_check import ReplayCheck
from gradcache._compat import run_backward
from gradcache._distributed.ranks import Ranks
from gradcache._errors import blaming_the_loss
from gradcache._graphs import Graph, GraphInfo
from gradcache._precision import autocast_dtype, without_autocast
from gradcache._random import RandomState
from gradcache._state.buffers import TensorCopies
from gradcache._state.gradients import Gradients
from gradcache._state.snapshot import Snapshot, State
from gradcache._state.sums import RowSums, WideSums, large_tables
from gradcache._state.weights import WeightWatch


class Backward:
    """The backward passes of one step. They run outside autocast, and free what they can.

    A graph that several passes share, such as one made before the step, is kept until the last
    pass. It is then freed if `frees_shared_graph`. With `bypasses_accumulators`, the passes add to
    `.grad` themselves, so that hooks on autograd's accumulator nodes do not see the partial sums.
    """

    def __init__(
        self,
        state: State,
        gradients: Gradients,
        graph_info: GraphInfo,
        weights: WeightWatch,
        check: ReplayCheck,
        ranks: Ranks,
        proxies: list[tuple[Tensor, Tensor]],
        *,
        frees_shared_graph: bool,
        bypasses_accumulators: bool,
    ) -> None:
        gradients.watch(graph_info.trainables)
        self._state, self._gradients, self._weights = state, gradients, weights
        self._check, self._ranks, self._proxies = check, ranks, proxies
        self._has_shared_graph, self._frees_shared_graph = (
            graph_info.shares_graph,
            frees_shared_graph,
        )
        self._bypasses_accumulators = bypasses_accumulators
        self._autocast = [kind for kind in state.device_types if autocast_dtype(kind)]
        self._sums = WideSums(x for x in gradients.leaves if not ranks.sums_itself(x))
        self._rows = RowSums(x for x in large_tables(state.modules) if not ranks.owns(x))
        self._before, self._rescued = state.random.capture(), set[Tensor]()
        self._own_random: RandomState | None = None  # Set if the backward passes draw numbers.

    def through_loss(self, loss: Tensor, weight: Tensor | None) -> None:
        with blaming_the_loss():
            self._run([loss], [torch.ones_like(loss) if weight is None else weight], frees=False)

    def through_model(self, roots: list[Any], grads: list[Tensor], ends_step: bool = False) -> None:
        frees = ends_step and not self._proxies
        if frees:  # A retry after a failed check would need the shared graph.
            self._check.conclude()
        self._ranks.before_backward()
        self._sums.before_backward()
        if self._rows:
            with self._rows.taking_rows(roots):
                self._run(roots, grads, frees)
        else:
            self._run(roots, grads, frees)

    def probe(self, roots: list[Any], grads: list[Tensor], leaves: list[Tensor] | None) -> None:
        """A pass that adds only to these leaves, or with None to all that are not the user's."""
        if leaves is not None:
            self._run(roots, grads, frees=False, only=list(map(get_gradient_edge, leaves)))
            return
        with self._gradients.discarding(proxy for _, proxy in self._proxies):
            self._run(roots, grads, frees=False)

    @property
    def leaves(self) -> list[Tensor]:
        return [*self._gradients.leaves, *(proxy for _, proxy in self._proxies)]

    def through_inputs(self) -> None:
        """Backpropagate, once, through whatever made the inputs that require gradients."""
        pairs = [(tensor, proxy.grad) for tensor, proxy in self._proxies if proxy.grad is not None]
        if pairs:
            roots, grads = map(list, zip(*pairs, strict=True))
            self._gradients.watch(Graph(roots, since=0).leaves)
            self._run(roots, grads, frees=True)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Let replays repeat the past, then return to where one pass left things (invariant 2)."""
        after, written = Snapshot(self._state), TensorCopies(self._weights.written())
        if after.random != self._before:  # Gradient noise, say, continues a stream of its own.
            self._own_random = after.random
        yield
        self._check.conclude()
        self._sums.finish()
        self._rows.finish()
        after.restore()
        written.restore()
        if self._own_random is not None:
            self._state.random.restore(self._own_random)
            self._own_random = None

    def _run(self, roots: list[Any], grads: list[Any], frees: bool, only: Any = None) -> None:
        retain = self._has_shared_graph and not (frees and self._frees_shared_graph)
        run = _add_without_accumulators if self._bypasses_accumulators else run_backward
        if self._autocast or self._own_random:
            with without_autocast(*self._autocast), self._drawing_its_own_numbers():
                run(roots, grads, retain_graph=retain, inputs=only)
        else:
            run(roots, grads, retain_graph=retain, inputs=only)
        if _cudagraphs.in_use():
            _cudagraphs.rescue_gradients(self.leaves, self._rescued)

    @contextmanager
    def _drawing_its_own_numbers(self) -> Iterator[None]:
        if self._own_random is None:
            yield
            return
        random = self._state.random
        of_the_replay = random.capture()
        random.restore(self._own_random)
        yield
        self._own_random = random.capture()
        random.restore(of_the_replay)


def _add_without_accumulators(
    roots: list[Any], grads: list[Any], retain_graph: bool, inputs: Any
) -> None:
    """`backward`, without running the nodes that add to `.grad`, or the hooks on them."""
    if inputs is None:
        leaves = list(dict.fromkeys(Graph(roots, since=0).leaves))
    else:
        leaves = [edge.node.variable for edge in inputs]
    if not (roots and leaves):
        return
    edges: list[Any] = [get_gradient_edge(leaf) for leaf in leaves]
    found = torch.autograd.grad(roots, edges, grads, retain_graph, allow_unused=True)
    for leaf, grad in zip(leaves, found, strict=True):
        if grad is not None:
            _add(leaf, grad)


def _add(leaf: Tensor, grad: Tensor) -> None:
    if leaf.grad is None:
        leaf.grad = grad.clone()  # It may be another leaf's too, or part of the cache.
    else:
        leaf.grad = leaf.grad + grad if leaf.grad.is_sparse else leaf.grad.add_(grad)
