"""Contrastive losses whose memory is linear in the batch size, and the base class for your own."""

from gradcache.losses._base import ContrastiveLoss
from gradcache.losses._family import CLIPLoss, NTXentLoss
from gradcache.losses._masked import masked_logsumexp, masked_mean
from gradcache.losses._pairs import Pairs

__all__ = ["CLIPLoss", "ContrastiveLoss", "NTXentLoss", "Pairs", "masked_logsumexp", "masked_mean"]
