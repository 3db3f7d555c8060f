"""The softmax losses over one vector for each sample, other than that of retrieval."""

import torch
from einops import rearrange
from torch import Tensor

from gradcache._errors import UsageError
from gradcache.losses._arguments import describe
from gradcache.losses._base import FORMULAS, ContrastiveLoss
from gradcache.losses._infonce import InfoNCELoss  # noqa: F401 (older pickles look for it here)
from gradcache.losses._pairs import Pairs, masked_logsumexp, masked_mean


class CLIPLoss(ContrastiveLoss):
    """The symmetric cross-entropy of CLIP (Radford et al., 2021): the mean of both directions.

    The options are those of `ContrastiveLoss`, and the default temperature is 0.07.

    >>> CLIPLoss(temperature=1.0)(torch.eye(2), torch.eye(2))
    tensor(0.3133)

    Call args:
        image_features, text_features: `[N, D]` each. Row i matches row i.
        logit_scale: The multiplier itself, as open_clip's models return it.
        logit_bias: Some of those models return one. It cancels in a softmax.
        ids, weights: As in `contrast`.
    """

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
            symmetric=True,
            logit_scale=logit_scale,
        )


class NTXentLoss(ContrastiveLoss):
    """The loss of SimCLR (Chen et al., 2020), averaged over every row of every view.

    The options are those of `ContrastiveLoss`, and the default temperature is 0.5.

    >>> NTXentLoss(temperature=1.0)(torch.eye(2), torch.eye(2))
    tensor(0.5514)

    Call args:
        views: Two or more `[N, D]` tensors, whose rows i show sample i. With more than two, an
            anchor's loss is the mean over its positives.
        ids, weights, logit_scale: As in `contrast`.
    """

    _default_temperature = 0.5

    def forward(
        self,
        *views: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        logit_scale: Tensor | float | None = None,
    ) -> Tensor:
        if len(views) < 2 or not all(
            isinstance(view, Tensor) and view.ndim >= 2 and view.shape == views[0].shape
            for view in views
        ):
            raise UsageError(
                f"{type(self).__name__} takes two or more views of the same shape [rows, width], "
                f"but got {describe(*views)}. Call it as "
                "`loss(view_a, view_b)`, where row i of each view shows sample i."
            )
        return self.contrast(
            torch.cat(views), views=len(views), ids=ids, weights=weights, logit_scale=logit_scale
        )


class DCLLoss(NTXentLoss):
    """Decoupled contrastive learning (Yeh et al., 2022): NT-Xent without positives in the sum.

    It takes the options and call arguments of `NTXentLoss`, and the default temperature is 0.1.
    An anchor without negatives keeps its positive term.

    >>> DCLLoss(temperature=1.0)(torch.eye(2), torch.eye(2))
    tensor(-0.3069)
    """

    _default_temperature = 0.1

    def anchor_loss(self, scores: Tensor, pairs: Pairs) -> Tensor:
        logits = scores / self.temperature
        return masked_logsumexp(logits, pairs.negative) - masked_mean(logits, pairs.positive)


FORMULAS[DCLLoss.anchor_loss] = "decoupled"


class SupConLoss(ContrastiveLoss):
    """Supervised contrastive learning (Khosla et al., 2020), with the sum outside the logarithm.

    The options are those of `ContrastiveLoss`, and the default temperature is 0.1.

    >>> SupConLoss(temperature=1.0)(torch.eye(3), torch.tensor([0, 0, 1]))
    tensor(0.6931)

    Call args:
        embeddings: `[N, D]` or `[N, views, D]`.
        labels: `[N]` integers. Equal labels match, and the mean is over the anchors with a match.
        ids, weights, logit_scale: As in `contrast`.
    """

    _default_temperature = 0.1

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        logit_scale: Tensor | float | None = None,
    ) -> Tensor:
        views = 1
        if isinstance(embeddings, Tensor) and embeddings.ndim == 3:
            views = embeddings.shape[1]
            embeddings = rearrange(embeddings, "sample view width -> (view sample) width")
        return self.contrast(
            embeddings,
            views=views,
            labels=labels,
            ids=ids,
            weights=weights,
            logit_scale=logit_scale,
        )
