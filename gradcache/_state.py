"""Everything that a step changes: rewound for the replay, and rolled back after an error."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradcache import _cudagraphs
from gradcache._autocast import autocast_dtype
from gradcache._buffers import Buffers, Values
from gradcache._gradients import Gradients
from gradcache._graph import Graph, clock
from gradcache._random import Randomness, RandomState
from gradcache._reach import Reach
from gradcache._tower import MicroBatch


class State:
    """A transaction over gradients, buffers, modes and random generators."""

    def __init__(self, reaches: list[Reach], devices: Iterable[torch.device]) -> None:
        devices = {*devices, *(device for reach in reaches for device in reach.devices)}
        leaves = dict.fromkeys(leaf for reach in reaches for leaf in reach.leaves)
        self.modules = list({id(m): m for reach in reaches for m in reach.modules}.values())
        self.dtypes = {leaf.dtype for leaf in leaves}
        self.random = Randomness((g for reach in reaches for g in reach.generators), devices)
        self.gradients = Gradients()
        self.buffers = Buffers(self.modules)
        self.leaves = [leaf for leaf in leaves if not (is_lazy(leaf) or leaf.is_inference())]
        self._versions = [leaf._version for leaf in self.leaves]
        self._modes = [getattr(module, "training", None) for module in self.modules]
        kinds = {"cpu", *(device.type for device in devices)}
        self._autocast = [kind for kind in kinds if autocast_dtype(kind)]
        self.frees_shared_graph = True
        self._shares_graph = False
        self._rescued: set[Tensor] = set()
        self._backward_random: RandomState | None = None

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
        for module, mode in zip(self.modules, self._modes, strict=True):
            if mode is not None and module.training != mode:
                module.training = mode

    def mark(self, first: bool) -> Buffers:
        """The buffers as they are now. Before the first tower, the rollback's copy serves."""
        return self.buffers if first else Buffers(self.modules)

    def record(self, batch: MicroBatch, inputs: list[Any]) -> None:
        """Note where the random generators and autograd stand before a first pass."""
        for leaf in inputs:
            if isinstance(leaf, Tensor) and not leaf.is_cpu:
                self.random.include(leaf.device)
        batch.random, batch.clock = self.random.capture(), clock()

    def survey(self, roots: Iterable[Any], since: int) -> Graph:
        """Learn a graph's leaves, and whether part of it must survive its backward pass."""
        graph = Graph(roots, since)
        self.gradients.watch(graph.leaves)
        self._shares_graph |= bool(graph.borrowed)
        return graph

    def backward(
        self, roots: list[Any], grads: list[Any], last: bool = False, only: Any = None
    ) -> None:
        """A backward pass as plain training runs it: outside autocast, freeing what it can."""
        retain = self._shares_graph and not (last and self.frees_shared_graph)
        if self._backward_random is not None:
            self.random.restore(self._backward_random)
        if self._autocast:
            with ExitStack() as stack:
                for kind in self._autocast:
                    stack.enter_context(torch.autocast(kind, enabled=False))
                torch.autograd.backward(roots, grads, retain_graph=retain, inputs=only)
        else:
            torch.autograd.backward(roots, grads, retain_graph=retain, inputs=only)
        if self._backward_random is not None:
            self._backward_random = self.random.capture()
        if _cudagraphs.in_use():
            _cudagraphs.rescue_gradients(self.leaves, self._rescued)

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
        versions = zip(self.leaves, self._versions, strict=True)
        written = Values(leaf for leaf, version in versions if leaf._version != version)
        yield
        self.random.restore(self._backward_random or random)
        self._backward_random = None
        buffers.restore()
        written.restore()
