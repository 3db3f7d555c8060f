"""Models whose gradient would be wrong, and that are refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from gradcache._errors import InexactError
from gradcache._model.inventory import Inventory

_opacus_allowed = ContextVar("opacus_allowed", default=False)


@contextmanager
def allowing_opacus() -> Iterator[None]:
    """For the one caller that clips and noises the gradient itself."""
    token = _opacus_allowed.set(True)
    try:
        yield
    finally:
        _opacus_allowed.reset(token)


def refuse_unsupported(inventory: Inventory) -> None:
    is_private = any(hasattr(leaf, "grad_sample") for leaf in inventory.weights)
    if is_private and torch.is_grad_enabled() and not _opacus_allowed.get():
        raise InexactError(
            "This model is wrapped by Opacus. Clipping each sample's replayed gradient does not "
            "give the reported epsilon, because one record changes every other record's term. Use "
            "`group_step` or `per_example_step` from gradcache.integrations.opacus."
        )
    for module in inventory.modules:
        if (
            getattr(module, "scale_grad_by_freq", False)
            and module.get_parameter("weight").requires_grad
        ):
            raise InexactError(
                "An embedding with scale_grad_by_freq=True would count words in each micro-batch, "
                "not in the batch. Switch that option off."
            )
