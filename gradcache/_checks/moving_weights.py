"""A forward that keeps changing a weight, as one that updates a momentum encoder does."""

from torch import Tensor, nn

from gradcache._errors import InexactError, warn_once

_REMEDY = "Update a momentum encoder between steps, and keep running values in buffers."


def refuse_moving_weights(moved: list[Tensor], feature: str) -> None:
    """For features that call the model more often than once for each micro-batch."""
    if moved:
        raise InexactError(
            f"Each forward changes a weight of shape {tuple(moved[0].shape)}, and {feature} calls "
            f"the model several times for a micro-batch. The changes so far remain. {_REMEDY}"
        )


def warn_of_moving_weights(moved: list[Tensor], model: nn.Module) -> None:
    if moved:
        warn_once(
            (model, "moving weights"),
            f"Each forward changes a weight of shape {tuple(moved[0].shape)}, so it moves once for "
            f"each micro-batch, not once for the batch. {_REMEDY}",
        )
