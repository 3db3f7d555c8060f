"""The `.grad` of every leaf that a step reaches: restored on failure, and hooked only once."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcache._compat import after_backward, leaf_hook_tables, version
from gradcache._errors import InexactError


class Gradients:
    """Remembers each leaf's gradient before the step adds to it.

    A hook on a parameter expects the whole gradient: it may clip it, or step an optimizer. So
    hooks are taken off while the micro-batches' shares add up, and `deliver` sends them the sum.
    The leaves that are `left_alone` keep their hooks, and are not watched.
    """

    def __init__(self, left_alone: Container[Tensor] = frozenset()) -> None:
        self._left_alone = left_alone
        self._before: dict[Tensor, tuple[Tensor, Tensor] | None] = {}  # The gradient and a copy.
        self._held_back: list[Tensor] = []
        self._hooks: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def watch(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf in self._before or leaf in self._left_alone or not leaf.requires_grad:
                continue
            grad = leaf.grad
            self._before[leaf] = None if grad is None else (grad, grad.detach().clone())
            if leaf_hook_tables(leaf):
                self._hold_back(leaf)

    def divert(self, leaves: Iterable[Tensor]) -> None:
        """Let these start from no gradient and without hooks, until `collect`."""
        for leaf in leaves:
            self._before[leaf] = None if leaf.grad is None else (leaf.grad, leaf.grad)
            self._hold_back(leaf)

    def collect(self, leaves: list[Tensor]) -> list[Tensor | None]:
        """Take what diverted leaves have gained, and leave them as they were."""
        totals = [leaf.grad for leaf in leaves]
        self._reattach_hooks()
        self._put_back(leaves)
        collected = set(leaves)
        self._held_back = [leaf for leaf in self._held_back if leaf not in collected]
        return totals

    def _hold_back(self, leaf: Tensor) -> None:
        for hooks in leaf_hook_tables(leaf):
            self._hooks.append((hooks, dict(hooks)))
            hooks.clear()  # In place: autograd holds this very dictionary.
        self._held_back.append(leaf)
        leaf.grad = None

    @contextmanager
    def discarding(self, others: Iterable[Tensor]) -> Iterator[None]:
        """For backward passes whose gradients are not wanted."""
        grads = {leaf: leaf.grad for leaf in (*self._before, *others)}
        for leaf in grads:
            leaf.grad = None
        try:
            yield
        finally:
            for leaf, grad in grads.items():
                leaf.grad = grad

    def deliver(self) -> None:
        """Send each leaf with hooks its whole gradient, as one backward pass would."""
        self._reattach_hooks()
        # Copied, because the old gradient and the new can be one view of a wrapper's bucket.
        totals = {leaf: leaf.grad.clone() for leaf in self._held_back if leaf.grad is not None}
        self._put_back(self._held_back)
        if totals:
            torch.autograd.backward(list(totals), list(totals.values()))

    def restore(self) -> None:
        self._reattach_hooks()
        self._put_back(self._before)

    @property
    def leaves(self) -> list[Tensor]:
        return list(self._before)

    def held_back(self, leaves: list[Tensor]) -> list[Tensor]:
        """The earlier gradients of those with hooks, to which `deliver` will add."""
        held_back = set(self._held_back)
        return [before[1] for x in leaves if x in held_back and (before := self._before[x])]

    def _put_back(self, leaves: Iterable[Tensor]) -> None:
        with torch.no_grad():
            for leaf in leaves:
                before = self._before[leaf]
                if before is not None and before[0] is not before[1]:
                    before[0].copy_(before[1])
                leaf.grad = None if before is None else before[0]

    def _reattach_hooks(self) -> None:
        while self._hooks:
            hooks, saved = self._hooks[-1]
            hooks.update(saved)
            self._hooks.pop()


def skip_hooks_without_a_gradient(leaf: Tensor) -> None:
    """In the running backward pass, let this leaf's hooks run only if it gets a gradient.

    Autograd runs them for any input of a custom function, even if that returns None for it.
    """
    tables, arrived = [(table, dict(table)) for table in leaf_hook_tables(leaf)], list[bool]()

    def guarded(hook: Any, value: Tensor | None) -> Any:
        return None if value is None or (value is leaf and not any(arrived)) else hook(value)

    def restore() -> None:
        handle.remove()
        for table, hooks in tables:
            table.update({key: hook for key, hook in hooks.items() if key in table})

    if tables:
        for table, hooks in tables:
            table.update({key: partial(guarded, hook) for key, hook in hooks.items()})
        handle = leaf.register_hook(lambda grad: arrived.append(grad is not None))
        after_backward(restore)


@contextmanager
def forbidding_writes(leaves: list[Tensor]) -> Iterator[None]:
    """Refuse a forward that changes `.grad`, because its replay would do so again."""
    before = [(leaf, leaf.grad, _version(leaf.grad)) for leaf in leaves]
    yield
    if any(x.grad is not grad or _version(grad) != count for x, grad, count in before):
        raise InexactError(
            "The model's forward calls backward() or zero_grad(), which a replay would repeat. "
            "Take an inner gradient with `torch.autograd.grad`, which leaves `.grad` alone."
        )


def _version(grad: Tensor | None) -> int | None:
    return None if grad is None else version(grad)
