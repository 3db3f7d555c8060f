"""One loss, applied to several prefixes of the embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._distributed.collectives import Communicator, SpansRanks
from gradcache._errors import UsageError
from gradcache.losses._ranks import failing_together


class MatryoshkaLoss(nn.Module, SpansRanks):
    """Matryoshka representation learning (Kusupati et al., 2022): a weighted sum over prefixes.

    Call it like `loss`. It cuts the floating-point arguments that have two or more dimensions and
    the width of the first such argument, but not `guide`; in a tuple such as `(tokens, mask)`, only
    the first member. If `loss` returns metrics too, so does this: those of the widest prefix.

    >>> from gradcache.losses import CLIPLoss
    >>> MatryoshkaLoss(CLIPLoss(temperature=1.0), dims=[2, 4])(torch.eye(2, 4), torch.eye(2, 4))
    tensor(0.6265)

    Args:
        loss: Any loss module or function.
        dims: The widths of the prefixes. `loss` gets the first `dim` features, for each of them.
        weights: One factor for each of `dims`. By default they are all 1.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        dims: Sequence[int],
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if not callable(loss) or isinstance(loss, type):
            raise UsageError(f"`loss` must be a loss such as `CLIPLoss()`, but got {loss!r}.")
        if (
            not isinstance(dims, Sequence)
            or not dims
            or any(type(d) is not int or d < 1 for d in dims)
        ):
            raise UsageError(f"`dims` must be positive widths such as [64, 256], but got {dims!r}.")
        if weights is not None and len(weights) != len(dims):
            raise UsageError(
                f"There are {len(weights)} weights for {len(dims)} dims. Give one for each."
            )
        self.loss = loss
        self.dims = tuple(dims)
        self.weights = (1.0,) * len(dims) if weights is None else tuple(weights)

    @property
    def temperature(self) -> Tensor:
        """That of `loss`. Assigning to it sets that."""
        return self.loss.temperature  # type: ignore[attr-defined]

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not hasattr(self.loss, "temperature"):
            raise UsageError(
                "The loss inside this MatryoshkaLoss has no `temperature`. Set its own scale "
                "instead, through the attribute `loss`."
            )
        self.loss.temperature = value

    def _communicator(self) -> Communicator | None:
        return self.loss._communicator() if isinstance(self.loss, SpansRanks) else None

    @failing_together
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        whole = {"guide": kwargs.pop("guide")} if "guide" in kwargs else {}
        widths = [width for value in (*args, *kwargs.values()) if (width := _width(value))]
        if not widths or widths[0] < max(self.dims):
            found = f"have width {widths[0]}" if widths else "are missing"
            raise UsageError(
                f"`dims` goes up to {max(self.dims)}, but the embeddings {found}. Pass "
                "[rows, width] tensors at least that wide."
            )

        def prefix(value: Any, dim: int) -> Any:
            if _width(value) != widths[0]:
                return value
            return (
                value[..., :dim] if isinstance(value, Tensor) else (value[0][..., :dim], *value[1:])
            )

        results = [
            self.loss(
                *(prefix(value, dim) for value in args),
                **{name: prefix(value, dim) for name, value in kwargs.items()},
                **whole,
            )
            for dim in self.dims
        ]
        widest = results[self.dims.index(max(self.dims))]
        has_metrics = isinstance(widest, tuple)
        values = [result[0] for result in results] if has_metrics else results
        total = torch.stack([w * x for w, x in zip(self.weights, values, strict=True)]).sum()
        return (total, *widest[1:]) if has_metrics else total

    def extra_repr(self) -> str:
        return f"dims={self.dims}, weights={self.weights}"


def _width(value: Any) -> int | None:
    first = value[0] if isinstance(value, (tuple, list)) and value else value
    is_embedding = isinstance(first, Tensor) and first.is_floating_point() and first.ndim >= 2
    return first.shape[-1] if is_embedding else None
