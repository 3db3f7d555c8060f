"""The sigmoid loss, which has a bias beside its temperature."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradcache.losses._base import FORMULAS, ContrastiveLoss
from gradcache.losses._chunks import running
from gradcache.losses._fused import Scorer
from gradcache.losses._pairs import Pairs

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PAPER_BIAS = -10.0


class SigLIPLoss(ContrastiveLoss):
    """The loss of SigLIP (Zhai et al., 2023): each pair is a binary problem of its own.

    The sum over all pairs, divided by the number of images. It takes the options of
    `ContrastiveLoss`, and the default temperature is 0.1.

    >>> SigLIPLoss()(torch.eye(2), torch.eye(2))
    tensor(0.6932)

    Args:
        bias: Added to the logits, and trained along with the temperature if `learnable`. By
            default the paper's -10; but as in open_clip, a call that brings a `logit_scale` and no
            `logit_bias` then has none.

    Call args:
        image_features, text_features: `[N, D]` each. Row i matches row i.
        logit_scale, logit_bias, ids, weights: As in `contrast`.
    """

    logit_bias: nn.Parameter | None
    _default_temperature = 0.1

    def __init__(
        self,
        temperature: float | None = None,
        *,
        bias: float | None = None,
        learnable: bool = False,
        normalize: bool = True,
        tile_size: int | None = None,
        distributed: "bool | ProcessGroup" = True,
        absolute_margin: float | None = None,
        relative_margin: float | None = None,
        accuracy: bool = False,
    ) -> None:
        super().__init__(
            temperature,
            learnable=learnable,
            normalize=normalize,
            tile_size=tile_size,
            distributed=distributed,
            absolute_margin=absolute_margin,
            relative_margin=relative_margin,
            accuracy=accuracy,
        )
        self._fixed_bias = bias
        initial = torch.full([1], _PAPER_BIAS if bias is None else float(bias))
        # Checkpoints depend on this name and shape.
        self.register_parameter("logit_bias", nn.Parameter(initial) if learnable else None)

    @property
    def bias(self) -> Tensor:
        """A 0-d tensor. Inside a hook it is the call's."""
        batch = running.get(self)
        if batch is not None and batch.bias is not None:
            return batch.bias
        return torch.as_tensor(self._own_bias(has_logit_scale=False)).reshape(())

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float | None = None,
        logit_bias: Tensor | float | None = None,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        return self.contrast(
            image_features,
            text_features,
            ids=ids,
            weights=weights,
            logit_scale=logit_scale,
            logit_bias=logit_bias,
        )

    def anchor_loss(self, scores: Tensor, pairs: Pairs) -> Tensor:
        logits = scores / self.temperature + self.bias
        return -F.logsigmoid(logits.where(pairs.positive, -logits)).where(pairs.valid, 0).sum(1)

    def _scorer(self) -> Scorer | None:
        return super()._scorer() if type(self).bias is SigLIPLoss.bias else None

    def _own_bias(self, has_logit_scale: bool) -> Tensor | float:
        if self.logit_bias is not None:
            return self.logit_bias
        if self._fixed_bias is not None:
            return self._fixed_bias
        return 0.0 if has_logit_scale else _PAPER_BIAS


FORMULAS[SigLIPLoss.anchor_loss] = "sigmoid"
