"""The state of every random generator that a step can draw from."""

import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from gradcache._compat import outside_modes, outside_transforms

_CHUNK = 256  # Bytes. A generator's state changes a little at a time, so states share the rest.
_LONGEST_PAUSE = 0.03  # Seconds.

_Entry = tuple[bytes, ...]
RandomState = list[_Entry | None]  # One entry for each generator. None means "leave it alone".


class _Source(NamedTuple):
    """One generator. Its state is given as bytes, which are quick to compare."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    generator: Any  # None for a device's own.


class Randomness:
    """torch's generators on the CPU and on each device, Python's, NumPy's, and the given ones.

    Another thread, such as a prefetcher, would get numbers twice if a global generator that it
    draws from were rewound. So with `spares_others`, and if there are other threads, the global
    generators are `spared`: they are not set until the model is known to draw from them.
    """

    def __init__(
        self,
        generators: Iterable[Any],
        devices: Iterable[torch.device],
        modules: Iterable[torch.nn.Module] = (),
        spares_others: bool = False,
    ) -> None:
        self.reseeds_cudnn = any(map(_draws_in_cudnn, modules))
        self._devices: set[torch.device] = set()
        self._seen: list[tuple[bytes, _Entry]] = []  # Each one's state when it was last looked at.
        self._moved: set[int] = set()  # The generators that anything was seen to draw from.
        defaults = [torch.default_generator, random.getstate.__self__]  # type: ignore[attr-defined]
        if numpy := sys.modules.get("numpy"):  # This loads `numpy.random`, as a forward might.
            defaults.append(numpy.random.get_state.__self__)
        given = {id(each): each for each in generators}
        self._generators = {id(each): each for each in defaults} | given
        self._sources = list(map(_source, self._generators.values()))
        is_shared = spares_others and threading.active_count() > 1
        self.spared = {n for n, x in enumerate(defaults) if is_shared and id(x) not in given}
        for device in (*devices, *_accelerator_in_use()):
            self.include(device)

    def track(self, generators: Iterable[Any]) -> None:
        new = {id(each): each for each in generators if id(each) not in self._generators}
        self._generators |= new
        self._sources += map(_source, new.values())

    def include(self, device: torch.device) -> None:
        if device not in self._devices and device.type not in ("cpu", "meta"):
            self._devices.add(device)
            module = torch.get_device_module(device)
            get, set_ = module.get_rng_state, module.set_rng_state
            self._sources.append(_torch_source(partial(get, device), lambda x: set_(x, device)))

    def capture(self) -> RandomState:
        """The state of all generators. One that has not moved shares its entry with the last."""
        for source in self._sources[len(self._seen) :]:
            self._seen.append((raw := source.get(), _in_chunks(raw, ())))
        return [self._look_at(index) for index in range(len(self._seen))]

    def _look_at(self, index: int) -> _Entry:
        before, entry = self._seen[index]
        if (raw := self._sources[index].get()) != before:
            self._moved.add(index)
            self._seen[index] = raw, _in_chunks(raw, entry)
        return self._seen[index][1]

    def checkpoint(self, quick: bool = False) -> RandomState:
        """The state to `rewind` to for a replay of what comes next.

        A quick one leaves out the generators that have not moved so far. If one of them moves
        later, replays that run in order from a full checkpoint still repeat its draws.
        """
        if self.reseeds_cudnn:  # Setting the state reseeds cuDNN, as it will before the replay.
            self.restore(state := self.capture())
            return state
        if not quick or len(self._seen) < len(self._sources):
            return self.capture()
        if not self._moved:
            return []
        return [self._look_at(i) if i in self._moved else None for i in range(len(self._seen))]

    def has_gaps(self, states: Iterable[RandomState]) -> bool:
        """Whether one of these quick checkpoints lacks a generator that has moved since."""
        states = states if self._moved else ()
        return any(n >= len(state) or state[n] is None for state in states for n in self._moved)

    def rewind(self, state: RandomState) -> None:
        """Set only the generators that were seen moving: the quick way between micro-batches."""
        if not state:
            return
        for index in range(len(state)) if self.reseeds_cudnn else self._moved - self.spared:
            if index < len(state) and index not in self.spared and (entry := state[index]):
                self._sources[index].set(b"".join(entry))

    def restore(self, state: RandomState) -> None:
        for index, entry in enumerate(state):
            if entry is not None and index not in self.spared:
                self._sources[index].set(b"".join(entry))

    def claim_all(self) -> None:
        """From now on, set every generator, whoever else may draw from it."""
        self.spared = set()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Take back all draws in here, even those from a generator that is spared."""
        start = self.capture()
        try:
            yield
        finally:
            for index in self.moved_since(start):
                self._sources[index].set(b"".join(start[index] or ()))

    def moved_since(self, state: RandomState) -> set[int]:
        pairs = enumerate(zip(self.capture(), state, strict=False))
        return {index for index, (now, then) in pairs if now != then}

    def drawn_by(self, call: Callable[[], object]) -> set[int]:
        """The spared generators that move during each of three calls, and rest between them."""
        start, suspects = self.capture(), set(self.spared)
        for _ in range(3):
            before, began = self.capture(), time.perf_counter()
            call()
            if not (suspects := suspects & self.moved_since(before)):
                break
            before = self.capture()
            time.sleep(min(time.perf_counter() - began, _LONGEST_PAUSE))
            suspects -= self.moved_since(before)
        self.spared -= suspects
        self.restore(start)
        return suspects

    def tracks(self, generator: torch.Generator) -> bool:
        return id(generator) in self._generators

    def outside_torch(self, indices: Iterable[int] | None = None) -> list[Any]:
        """Python's and NumPy's generators among these, or among all, unless they are spared."""
        chosen = set(range(len(self._sources)) if indices is None else indices) - self.spared
        found = (self._sources[index].generator for index in sorted(chosen))
        return [each for each in found if each is not None]

    def python_has_moved(self, since: RandomState) -> bool:
        """Whether a generator other than torch's has moved."""
        return bool(self.outside_torch(self.moved_since(since)))


def _in_chunks(raw: bytes, previous: _Entry) -> _Entry:
    chunks = (raw[start : start + _CHUNK] for start in range(0, len(raw), _CHUNK))
    return tuple(old if old == new else new for new, old in zip_longest(chunks, previous) if new)


def is_generator(value: Any) -> bool:
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)  # That one has no state.
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(
        value, (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    )


def _draws_in_cudnn(module: torch.nn.Module) -> bool:
    """cuDNN's recurrent layers keep a state for dropout, which they seed from torch's generator."""
    return (
        isinstance(module, torch.nn.RNNBase)
        and module.dropout > 0
        and any(weight.is_cuda for weight in module.parameters())
    )


def _accelerator_in_use() -> list[torch.device]:
    """A forward or a loss may draw on a device that holds none of its parameters or inputs."""
    accelerator = torch.accelerator.current_accelerator()
    module = None if accelerator is None else torch.get_device_module(accelerator)
    if accelerator is None or not getattr(module, "is_initialized", lambda: False)():
        return []
    return [torch.device(accelerator.type, torch.accelerator.current_device_index())]


def accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The getter and the setter of the state of one of Python's or NumPy's generators."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if hasattr(generator, "get_state"):  # NumPy's `RandomState`.
        return partial(generator.get_state, legacy=False), generator.set_state
    bits = getattr(generator, "bit_generator", generator)
    return lambda: bits.state, partial(setattr, bits, "state")


def _source(generator: Any) -> _Source:
    if isinstance(generator, torch.Generator):
        return _torch_source(generator.get_state, generator.set_state)
    get, set_ = accessors(generator)
    return _Source(lambda: pickle.dumps(get()), lambda raw: set_(pickle.loads(raw)), generator)


def _torch_source(get: Callable[[], torch.Tensor], set_: Callable[[Any], object]) -> _Source:
    def get_bytes() -> bytes:
        with outside_modes(), outside_transforms():
            raw = bytearray((state := get()).numel())
            torch.frombuffer(raw, dtype=torch.uint8).copy_(state)
        return bytes(raw)

    def set_bytes(raw: bytes) -> None:
        set_(torch.frombuffer(bytearray(raw), dtype=torch.uint8))

    return _Source(get_bytes, set_bytes, None)
