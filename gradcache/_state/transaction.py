"""Everything that a step changes: rewound for the replay, and rolled back after an error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from gradcache._device import cudagraphs
from gradcache._model.graphs import Graph, clock
from gradcache._model.reach import Reach
from gradcache._state.autocast import autocast_dtype, without_autocast
from gradcache._state.buffers import Buffers, Values
from gradcache._state.generators import Randomness, RandomState, draws_in_cudnn
from gradcache._state.gradients import Gradients
from gradcache._state.sums import WideSums
from gradcache._state.weights import Norms
from gradcache._tower import MicroBatch


class State:
    """A transaction over gradients, buffers, modes and random generators."""

    def __init__(self, reaches: list[Reach], devices: Iterable[torch.device]) -> None:
        devices = {*devices, *(device for reach in reaches for device in reach.devices)}
        leaves = dict.fromkeys(leaf for reach in reaches for leaf in reach.leaves)
        self.modules = list({id(m): m for reach in reaches for m in reach.modules}.values())
        self.dtypes = {leaf.dtype for leaf in leaves}
        self.random = Randomness((g for reach in reaches for g in reach.generators), devices)
        self.random.reseeds_cudnn = any(map(draws_in_cudnn, self.modules))
        self.gradients = Gradients()
        self.buffers = Buffers(self.modules)
        self.leaves = [leaf for leaf in leaves if not (is_lazy(leaf) or leaf.is_inference())]
        self._versions = [leaf._version for leaf in self.leaves]
        self._idle = Norms()
        self._moved: list[Tensor] = []
        self._modes = self.modes()
        self.device_types = {"cpu", *(device.type for device in devices)}
        self._autocast = [kind for kind in self.device_types if autocast_dtype(kind)]
        self.frees_shared_graph = True
        self.bypasses_accumulators = False
        self.reached: set[Tensor] = set()  # The leaves of the graphs that were surveyed.
        self.has_reentrant_checkpoint = False
        self.proxies: list[dict[Tensor, Tensor]] = []  # Each tower's.
        self._shares_graph = False
        self._rescued: set[Tensor] = set()
        self._backward_random: RandomState | None = None
        self._sums = WideSums([])

    def __enter__(self) -> "State":
        if torch.is_grad_enabled():
            self.gradients.watch(self.leaves)
            # Weights that autocast cast under `no_grad` have no graph on some versions of torch.
            torch.clear_autocast_cache()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            self.roll_back()

    def roll_back(self) -> None:
        self.gradients.restore()
        self.buffers.restore()
        self.random.restore(self.random.start)
        self._set_modes(self._modes)

    def restart(self) -> None:
        """From here on, a rollback returns to this moment."""
        self.gradients, self.buffers = Gradients(), Buffers(self.modules)
        self.random.start, self._modes = self.random.capture(), self.modes()

    def modes(self) -> list[bool | None]:
        return [getattr(module, "training", None) for module in self.modules]

    @contextmanager
    def in_modes(self, modes: list[bool | None]) -> Iterator[None]:
        before = self.modes()
        self._set_modes(modes)
        try:
            yield
        finally:
            self._set_modes(before)

    def _set_modes(self, modes: list[bool | None]) -> None:
        for module, mode in zip(self.modules, modes, strict=True):
            if mode is not None and module.training != mode:
                module.training = mode

    def written(self) -> list[Tensor]:
        """The parameters that something has written to since the call began."""
        versions = zip(self.leaves, self._versions, strict=True)
        return [*{*self._moved, *(x for x, version in versions if x._version != version)}]

    def watch_idle(self, weights: Iterable[Tensor]) -> None:
        """After a first forward. A change to weights that its graph reaches shows in the replay."""
        capped = {  # An embedding rescales each row once, whatever the order.
            m._parameters.get("weight") for m in self.modules if vars(m).get("max_norm")
        }
        self._idle.add(x for x in weights if x not in self.reached and x not in capped)

    def find_moved(self) -> list[Tensor]:
        """The idle weights that later forwards have changed."""
        self._moved = self._idle.changed(beyond_rounding=True)
        return self._moved

    def mark(self, first: bool) -> Buffers:
        """The buffers as they are now. Before the first tower, the rollback's copy serves."""
        return self.buffers if first else Buffers(self.modules)

    def record(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Note where the random generators and autograd stand before a first pass."""
        for leaf in inputs:
            if isinstance(leaf, Tensor) and not leaf.is_cpu:
                self.random.include(leaf.device)
        batch.random, batch.clock = self.random.checkpoint(), clock()

    def survey(self, roots: Iterable[Any], since: int) -> Graph:
        """Learn a graph's leaves, and whether part of it must survive its backward pass."""
        graph = Graph(roots, since)
        self.gradients.watch(graph.leaves)
        self.reached.update(graph.leaves)
        self.has_reentrant_checkpoint |= graph.has_reentrant_checkpoint
        self._shares_graph |= bool(graph.borrowed)
        return graph

    def backward(
        self, roots: list[Any], grads: list[Any], last: bool = False, only: Any = None
    ) -> None:
        """A backward pass as plain training runs it: outside autocast, freeing what it can."""
        retain = self._shares_graph and not (last and self.frees_shared_graph)
        if self._backward_random is not None:
            self.random.restore(self._backward_random)
        if only is None:
            self._sums.before_backward()
        run = _add_without_accumulators if self.bypasses_accumulators else torch.autograd.backward
        with without_autocast(self._autocast) if self._autocast else nullcontext():
            run(roots, grads, retain_graph=retain, inputs=only)
        if self._backward_random is not None:
            self._backward_random = self.random.capture()
        if cudagraphs.in_use():
            inputs = (proxy for proxies in self.proxies for proxy in proxies.values())
            cudagraphs.rescue_gradients((*self.gradients.leaves, *inputs), self._rescued)

    def begin_sums(self, leaves: Iterable[Tensor]) -> None:
        self._sums = WideSums(leaves)

    def finish_sums(self) -> None:
        self._sums.finish()
        self._sums = WideSums([])

    @contextmanager
    def discarding(self, others: Iterable[Tensor]) -> Iterator[None]:
        """For backward passes whose gradients are not wanted."""
        sums, self._sums = self._sums, WideSums([])
        with self.gradients.discarding(others):
            yield
        self._sums = sums

    def deliver_to_inputs(self, proxies: list[tuple[Tensor, Tensor]]) -> None:
        """Backpropagate, once, through whatever made the inputs that require gradients."""
        pairs = [(tensor, proxy.grad) for tensor, proxy in proxies if proxy.grad is not None]
        if pairs:
            roots, grads = map(list, zip(*pairs, strict=True))
            self.gradients.watch(Graph(roots, since=0).leaves)
            self.backward(roots, grads, last=True)

    @contextmanager
    def rewound(self, before_backward: RandomState) -> Iterator[None]:
        """Let replays repeat the past, then return to where one pass left everything."""
        random, buffers = self.random.capture(), Buffers(self.modules)
        if random != before_backward:  # Gradient noise, say: it continues a stream of its own.
            self._backward_random = random
        written = Values(self.written())
        yield
        self.random.restore(self._backward_random or random)
        self._backward_random = None
        buffers.restore()
        written.restore()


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
        if grad is not None and leaf.grad is None:
            leaf.grad = grad.clone()  # It may be another leaf's too, or part of the cache.
        elif grad is not None and leaf.grad is not None:
            leaf.grad = leaf.grad + grad if leaf.grad.is_sparse else leaf.grad.add_(grad)
