"""A true large batch in a tiny batch's memory."""

from gradcache import losses
from gradcache._errors import GradCacheError

__all__ = ["GradCacheError", "losses"]
