"""The built-in losses."""

import torch
from torch import Tensor

from gradcache._errors import UsageError
from gradcache.losses._base import ContrastiveLoss
from gradcache.losses._features import describe


class CLIPLoss(ContrastiveLoss):
    """The symmetric cross-entropy of CLIP (Radford et al., 2021): the mean of both directions.

    Row i of the images matches row i of the texts. `logit_scale` is the multiplier itself, as
    open_clip's models return it. Pairs with equal `ids` are not each other's negatives.

    >>> CLIPLoss(temperature=1.0)(torch.eye(2), torch.eye(2))
    tensor(0.3133)
    """

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float | None = None,
        *,
        ids: Tensor | None = None,
    ) -> Tensor:
        return self.contrast(
            image_features, text_features, ids=ids, symmetric=True, logit_scale=logit_scale
        )


class NTXentLoss(ContrastiveLoss):
    """The loss of SimCLR (Chen et al., 2020), averaged over every row of every view.

    Row i of each view shows sample i. With more than two views an anchor's loss is the mean over
    its positives. Samples with equal `ids` are not each other's negatives.

    >>> NTXentLoss(temperature=1.0)(torch.eye(2), torch.eye(2))
    tensor(0.5514)
    """

    def __init__(
        self,
        temperature: float = 0.5,
        *,
        learnable: bool = False,
        normalize: bool = True,
        tile_size: int | None = None,
    ) -> None:
        super().__init__(temperature, learnable=learnable, normalize=normalize, tile_size=tile_size)

    def forward(
        self, *views: Tensor, ids: Tensor | None = None, logit_scale: Tensor | float | None = None
    ) -> Tensor:
        if len(views) < 2 or not all(
            isinstance(view, Tensor) and view.ndim >= 2 and view.shape == views[0].shape
            for view in views
        ):
            raise UsageError(
                f"{type(self).__name__} takes two or more views of the same shape [rows, width], "
                f"but got {', '.join(map(describe, views)) or 'none'}. Call it as "
                "`loss(view_a, view_b)`, where row i of each view shows sample i."
            )
        return self.contrast(torch.cat(views), views=len(views), ids=ids, logit_scale=logit_scale)
