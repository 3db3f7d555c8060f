"""A true large batch in a tiny batch's memory."""

from gradcache import losses
from gradcache._deferred import cached_loss
from gradcache._errors import GradCacheError, GradCacheWarning
from gradcache._inputs.groups import group
from gradcache._inputs.splitting import split
from gradcache._ranks.gather import gather
from gradcache._step import step
from gradcache._verify import verify

__all__ = [
    "GradCacheError",
    "GradCacheWarning",
    "cached_loss",
    "gather",
    "group",
    "losses",
    "split",
    "step",
    "verify",
]
