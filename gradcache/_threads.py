"""Tells this thread's random draws from those of other threads, such as a prefetcher's."""

import functools
import re
import sys
import threading
import time
from collections.abc import Callable, Hashable
from types import CodeType, FrameType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

OWN_THREADS = "gradcache"  # The name of those that run a part of the step.

Sign = Callable[[FrameType, str, Any], bool]  # Takes a profiler's event. Might a draw follow?

# Parts of the names of torch's functions that draw, or that read or set a generator.
_TORCH_DRAWS = re.compile(
    "rand|dropout|bernoulli|normal(?!ize)|uniform|multinomial|poisson|exponential|cauchy|geometric"
    "|gamma|dirichlet|binomial|rrelu|attention|lstm|gru|rnn|seed|[gs]et_state"
)


def work_of_other_threads() -> Hashable:
    """A value that changes whenever another Python thread has run."""
    if threading.active_count() == 1:
        return 0
    this = threading.current_thread()
    others = [t for t in threading.enumerate() if t is not this and t.name != OWN_THREADS]
    if others and sys.platform != "linux":
        return object()  # There is no safe way to read their clocks.
    try:  # This is the number of a thread's CPU clock.
        return sum(time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6) for thread in others)
    except OSError:  # It has just ended.
        return object()


class Tripwire:
    """Puts actions off until this thread is about to draw. It watches as a profiler does."""

    def __init__(self) -> None:
        self._armed: dict[Hashable, tuple[Sign, Callable[[], None]]] = {}
        self._outer: Tripwire | None = None

    def arm(self, key: Hashable, sign: Sign, action: Callable[[], None]) -> bool:
        """Returns False, and does nothing, if a real profiler is in the way."""
        if (present := sys.getprofile()) is not self:
            if not (present is None or isinstance(present, Tripwire)):
                return False
            self._outer = present
            sys.setprofile(self)
        self._armed[key] = sign, action
        return True

    def disarm(self) -> None:
        self._armed.clear()
        if sys.getprofile() is self:
            sys.setprofile(self._outer)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._outer is not None:
            self._outer(frame, event, argument)
        package = _package(frame)
        # Of our own code, only the interpreter of a recording makes the model's calls.
        is_ours = package.startswith("gradcache.") and not package.endswith(".interpreter")
        if event in ("call", "c_call") and not is_ours:
            hands_over = event == "call" and frame.f_code.co_name in ("submit", "apply_async")
            for key, (sign, action) in list(self._armed.items()):
                if hands_over or sign(frame, event, argument):
                    del self._armed[key]
                    action()
        if not self._armed:
            self.disarm()


def sign_of_torch(frame: FrameType, event: str, argument: Any) -> bool:
    if event == "c_call":
        return _names_a_draw(getattr(argument, "__name__", ""))
    is_operator = _package(frame) == "torch._ops" and frame.f_code.co_name == "__call__"
    return is_operator and _names_a_draw(str(frame.f_locals.get("self")))


def sign_of_python(generator: Any, frame: FrameType, event: str, argument: Any) -> bool:
    is_its_method = event == "c_call" and getattr(argument, "__self__", None) is generator
    return is_its_method and argument.__name__ != "getstate"


def sign_of_numpy(generator: Any, frame: FrameType, event: str, argument: Any) -> bool:
    """Its methods give no event. So this is any code that has NumPy at hand and names one."""
    if event != "call" or _package(frame).partition(".")[0] == "torch":
        return False
    if (code := frame.f_code) not in _numpy_verdicts:
        scope, methods = frame.f_globals, set(dir(generator))
        has_alias = any(getattr(scope.get(n), "__self__", None) is generator for n in code.co_names)
        modules = (value for value in list(scope.values()) if isinstance(value, ModuleType))
        has_numpy = any(module.__name__.startswith("numpy") for module in modules)
        names_one = any(name in methods and name[0] != "_" for name in code.co_names)
        _numpy_verdicts[code] = has_alias or (names_one and has_numpy)
    return _numpy_verdicts[code]


_numpy_verdicts: WeakKeyDictionary[CodeType, bool] = WeakKeyDictionary()


@functools.lru_cache(maxsize=4096)
def _names_a_draw(name: str) -> bool:
    return _TORCH_DRAWS.search(name) is not None


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
