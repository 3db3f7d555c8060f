"""Tensors that wait off the device, in host memory or in a file."""

from gradcache._stash.stash import Stash, Stored

__all__ = ["Stash", "Stored"]
