"""A true large batch in a tiny batch's memory."""

from gradcache import losses
from gradcache._batches.splitting import group, split
from gradcache._deferred import cached_loss
from gradcache._engine import step
from gradcache._errors import GradCacheError
from gradcache._gather import gather
from gradcache._verify import verify

__all__ = ["GradCacheError", "cached_loss", "gather", "group", "losses", "split", "step", "verify"]
