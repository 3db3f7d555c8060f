"""What a step changes in the process for a while: Ctrl-C, settings and attributes."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from gradcache._compat import compiler, get_stance, set_stance

_interrupts: list[Callable[[], object]] = []  # The one that waits to be handled, if any.


class _Deferral:
    """A handler for SIGINT that lets the first signal wait, as `asyncio.Runner` does."""

    def __init__(self, previous: Callable[..., object]) -> None:
        self._previous, self._process = previous, os.getpid()

    def __call__(self, *arguments: Any) -> None:
        if _interrupts or os.getpid() != self._process:  # A forked worker has inherited this.
            _interrupts.clear()
            self._previous(*arguments)
        else:
            _interrupts.append(partial(self._previous, *arguments))


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """In here, Ctrl-C waits for `handle_interrupt`, so that it cuts no clean-up short.

    A second one is raised at once, so a model that hangs can still be stopped.
    """
    previous = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(previous)) or isinstance(previous, _Deferral):
        yield
        return
    signal.signal(signal.SIGINT, deferral := _Deferral(previous))
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is deferral:
            signal.signal(signal.SIGINT, previous)
        handle_interrupt()


def handle_interrupt() -> None:
    """Call this where a step can be undone, such as between two micro-batches."""
    if _interrupts and _is_main_thread():
        _interrupts.pop()()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def shadowed(owner: Any, /, **values: Any) -> Iterator[None]:
    """In here, this one object has other attributes or methods. Its class is not changed."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in attributes.keys() & values.keys()}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


class SharedSetting:
    """A setting of the whole process that stays in force while any thread needs it."""

    def __init__(self, get: Callable[[], Any], set_: Callable[[Any], object], value: Any) -> None:
        self._get, self._set, self._value = get, set_, value
        self._lock, self._holders = threading.Lock(), 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._before = self._get()
            self._set(self._value)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._set(self._before)


_EAGER = SharedSetting(get_stance, set_stance, "force_eager")


def eagerly() -> AbstractContextManager[None]:
    """In here, `torch.compile` is off."""
    return _EAGER.held() if compiler() else nullcontext()
