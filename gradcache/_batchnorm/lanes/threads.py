"""A function that runs in a thread of its own, and only while its caller waits for it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from gradcache._threads import OWN_THREADS

T = TypeVar("T")


class _Stopped(BaseException):
    """Unwinds a thread that will not be resumed. Not an Exception, which a model might catch."""


class _Outcome(NamedTuple):
    """What a function returned or raised in the other thread."""

    value: Any = None
    error: BaseException | None = None


class Coroutine:
    """The caller uses `resume` and `stop`. The function, in its thread, uses `pause` and `ask`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.is_done = self._is_starting = self._is_stopping = self._has_unwound = False
        self._to_thread: SimpleQueue[_Outcome] = SimpleQueue()
        self._to_caller: SimpleQueue[Callable[[], Any] | _Outcome] = SimpleQueue()
        arguments = self._run, function
        self._thread = threading.Thread(target=copy_context().run, args=arguments, daemon=True)
        self._thread.name = OWN_THREADS

    def start(self) -> None:
        self._is_starting = True
        self._thread.start()
        self._is_starting = False

    def resume(self) -> None:
        """Run until it pauses or ends, and raise what it raises."""
        self._to_thread.put(_Outcome())
        while not isinstance(message := self._to_caller.get(), _Outcome):
            try:
                answer = [_Outcome(message())]
            except Exception as error:  # The function may want to handle it.
                answer = [_Outcome(error=error)]
            del message  # Nothing of a request may stay alive here.
            self._to_thread.put(answer.pop())
        if message.error is not None:
            try:
                raise message.error
            finally:
                del message

    def stop(self, patience: float | None) -> bool:
        """Unwind it at its next pause or request. Returns whether it ended within `patience`."""
        self._is_stopping = True
        self._to_thread.put(_Outcome())
        while self._is_starting and not (self.is_done or self._thread.is_alive()):
            self._is_starting = self._thread in threading.enumerate()  # Its start was interrupted.
            time.sleep(0.001)
        with suppress(RuntimeError):  # It was never started.
            self._thread.join(patience)
        return not self._thread.is_alive()

    def pause(self) -> None:
        self._to_caller.put(_Outcome())
        self._listen()

    def ask(self, request: Callable[[], T]) -> T:
        """Have the caller's thread do this."""
        if self._has_unwound:
            return request()
        self._to_caller.put(request)
        return self._listen()

    def _listen(self) -> Any:
        value, error = _Outcome() if self._is_stopping else self._to_thread.get()
        if self._is_stopping:
            self._has_unwound = True
            raise _Stopped
        if error is None:
            return value
        try:
            raise error
        finally:
            del error

    def _run(self, function: Callable[[], None]) -> None:
        outcome = [_Outcome()]
        try:
            self._listen()
            function()
        except BaseException as error:
            outcome = outcome if self._is_stopping else [_Outcome(error=error)]
        self.is_done = True
        self._to_caller.put(outcome.pop())
