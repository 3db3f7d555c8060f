"""Surrounds each entry point, so that after any error the process is as the call found it."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from gradcache._cleanup import finish_down_to, notes
from gradcache._torch.threads import ThreadState

T = TypeVar("T")


def guarded(function: Callable[..., T], *args: Any) -> T:
    """Call it. If that fails at any instant up to its return, finish what was left to undo."""
    cleanups, rollbacks, state = notes.cleanups, notes.rollbacks, ThreadState()
    depth, kept = len(cleanups), len(rollbacks)
    try:
        result = copy_context().run(function, *args)
    except BaseException as error:
        while True:
            with suppress(KeyboardInterrupt):  # An impatient user presses it again.
                try:
                    finish_down_to(cleanups, depth)
                    _close_abandoned_contexts(error)
                    while len(rollbacks) > kept:
                        rollbacks[-1]()
                        rollbacks.pop()
                except Exception:  # The device is lost, say. The first error tells more.
                    del rollbacks[kept:]
                state.restore()
                break
        raise
    del rollbacks[kept:]
    return result


def _close_abandoned_contexts(error: BaseException) -> None:
    """The traceback keeps a context alive that was interrupted on its way in or out.

    It would otherwise close whenever that is freed, and put back a state that is stale by then.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package in ("contextlib", "gradcache", "torch") and not isinstance(error, Exception):
            with suppress(RuntimeError):  # That frame is still running.
                frame.clear()
