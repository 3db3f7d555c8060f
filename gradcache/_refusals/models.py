"""Models whose gradient would be wrong, and that are refused."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gradcache._errors import InexactError
from gradcache._tower import Tower

_MARKS = {  # The attributes that wrappers leave on parameters.
    "ds_id": "DeepSpeed",
    "_hp_mapping": "DeepSpeed",
    "_fsdp_flattened": "FSDP1",
    "_is_flat_param": "FSDP1",
}
_opacus_allowed = ContextVar("opacus_allowed", default=False)


@contextmanager
def allowing_opacus() -> Iterator[None]:
    """For the one caller that clips and noises the gradient itself."""
    token = _opacus_allowed.set(True)
    try:
        yield
    finally:
        _opacus_allowed.reset(token)


def refuse_unsupported(tower: Tower, is_managed: Callable[[Tensor], bool]) -> None:
    is_private = any(hasattr(leaf, "grad_sample") for leaf in tower.reach.leaves)
    if is_private and torch.is_grad_enabled() and not _opacus_allowed.get():
        raise InexactError(
            "This model is wrapped by Opacus. Clipping each sample's replayed gradient does not "
            "give the reported epsilon, because one record changes every other record's term. Use "
            "`group_step` or `per_example_step` from gradcache.integrations.opacus."
        )
    refuse_partitioned(tower.reach.leaves, is_managed)
    for module in tower.reach.modules:
        if _is_replicated(type(module)):  # type: ignore[arg-type]
            raise InexactError(
                "replicate() reduces gradients after each backward pass in a way that has not "
                "been shown to add up over replays. Use DistributedDataParallel, or FSDP2 "
                "(torch.distributed.fsdp.fully_shard)."
            )
        if (
            getattr(module, "scale_grad_by_freq", False)
            and module.get_parameter("weight").requires_grad
        ):
            raise InexactError(
                "An embedding with scale_grad_by_freq=True would count words in each micro-batch, "
                "not in the batch. Switch that option off."
            )


@functools.lru_cache(maxsize=1024)
def _is_replicated(kind: Any) -> bool:
    """By name, so that nothing need be imported."""
    return any(
        base.__name__ == "DDP" and base.__module__.startswith("torch.distributed._composable")
        for base in kind.__mro__
    )


def refuse_partitioned(leaves: Iterable[Tensor], is_managed: Callable[[Tensor], bool]) -> None:
    """The module inside such a wrapper can be told by its parameters."""
    for leaf in leaves:
        for mark in vars(leaf).keys() & _MARKS.keys():
            if not is_managed(leaf):
                raise InexactError(
                    f"{_MARKS[mark]} reduces and frees this model's gradients, and the call does "
                    "not reach its wrapper. Pass the outermost wrapper as the model, from your own "
                    "loop. Under a trainer, use DistributedDataParallel."
                )
