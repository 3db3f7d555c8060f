"""Finds trainable tensors that a graph reaches and that the private optimizer does not hold."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradcache.integrations._privacy.requirements import unnoised


class Outsiders:
    """Refuses such a tensor if it outlives the step. One that a forward makes for itself does not.

    An input that is made trainable for a gradient penalty is of the second kind.
    """

    def __init__(self, private: Iterable[Tensor]) -> None:
        self._private = set(private)
        self._gradients: Any = WeakIdKeyDictionary()  # As they were before the step.

    def note(self, leaves: Iterable[Tensor]) -> None:
        """Call this before the backward pass that reaches these leaves."""
        for leaf in leaves:
            if leaf in self._private or leaf in self._gradients:
                continue
            if isinstance(leaf, nn.Parameter):
                raise unnoised(leaf)
            self._gradients[leaf], leaf.grad = leaf.grad, None

    def restore_gradients(self) -> None:
        for leaf, gradient in list(self._gradients.items()):
            leaf.grad = gradient

    def refuse_survivors(self) -> None:
        if self._gradients:
            gc.collect()
        for leaf in self._gradients:
            raise unnoised(leaf)
