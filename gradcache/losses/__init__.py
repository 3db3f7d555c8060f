"""Contrastive losses whose memory is linear in the batch size, and the base class for your own."""

from gradcache.losses._base import ContrastiveLoss
from gradcache.losses._family import CLIPLoss, DCLLoss, NTXentLoss, SupConLoss
from gradcache.losses._infonce import InfoNCELoss
from gradcache.losses._matryoshka import MatryoshkaLoss
from gradcache.losses._maxsim import MaxSimLoss
from gradcache.losses._pairs import Pairs, masked_logsumexp, masked_mean
from gradcache.losses._siglip import SigLIPLoss

__all__ = [
    "CLIPLoss",
    "ContrastiveLoss",
    "DCLLoss",
    "InfoNCELoss",
    "MatryoshkaLoss",
    "MaxSimLoss",
    "NTXentLoss",
    "Pairs",
    "SigLIPLoss",
    "SupConLoss",
    "masked_logsumexp",
    "masked_mean",
]
