"""Keeps the host's allocator from handing a micro-batch's memory back after each one."""

import ctypes
import functools
import sys
from contextlib import suppress

_BLOCK = 31 * 2**20  # glibc learns from blocks of up to 32 MiB.


@functools.cache
def retain_freed_memory() -> None:
    """Free one large block that was never touched.

    glibc returns free memory to the system beyond twice the largest block that it has seen freed.
    A graph is often larger than that, and every micro-batch would fault its pages in again. This is
    the state that a process reaches by itself when it frees a tensor of this size, and it has no
    effect where the user has set the allocator's thresholds.
    """
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.malloc.restype = ctypes.c_void_p
            libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_BLOCK))))
