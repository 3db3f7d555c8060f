"""The state of every random generator that a step can draw from."""

import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from gradcache._threads import (
    Tripwire,
    sign_of_numpy,
    sign_of_python,
    sign_of_torch,
    work_of_other_threads,
)
from gradcache._torch.modules import is_compiled

_CHUNK = 256  # Bytes. A generator's state changes a little at a time, so states share the rest.

_Entry = tuple[bytes, ...]
RandomState = list[_Entry | None]  # One entry for each generator. None means "leave it alone".


class _Source(NamedTuple):
    """One generator. Its state is given as bytes, which are quick to compare."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    is_torch: bool


class _Sighting(NamedTuple):
    """How a generator stood when it was last looked at or set."""

    raw: bytes
    entry: _Entry
    others: Hashable  # The work of the other threads up to then.


class Randomness:
    """torch's generators on the CPU and on each device, Python's, NumPy's, and the given ones.

    Other threads may draw from the global ones, and would get numbers twice if those were rewound.
    So one that has only moved while other threads ran is not set until this thread is about to
    draw from it. `settle` drops what is still waiting for that.
    """

    def __init__(
        self,
        generators: Iterable[Any],
        devices: Iterable[torch.device],
        modules: Iterable[torch.nn.Module] = (),
    ) -> None:
        self._modules = list(modules)
        self.reseeds_cudnn = any(map(_draws_in_cudnn, self._modules))
        self._sources: list[_Source] = []
        self._devices: set[torch.device] = set()
        self._seen: list[_Sighting] = []
        self._moved: set[int] = set()  # The generators that anything was seen to draw from.
        python = random._inst  # type: ignore[attr-defined]
        defaults = {torch.default_generator: sign_of_torch, python: partial(sign_of_python, python)}
        if numpy := sys.modules.get("numpy"):  # This loads `numpy.random`, as a forward might.
            defaults[numpy.random.mtrand._rand] = partial(sign_of_numpy, numpy.random.mtrand._rand)
        given = {id(each): each for each in generators}
        self._generators = {id(each): each for each in defaults} | given
        self._sources += map(_source, self._generators.values())
        # For each generator that the step is not known to draw from, how to see a draw coming.
        signs = enumerate(defaults.items())
        self._doubtful: dict[int, Any] = {n: sign for n, (x, sign) in signs if id(x) not in given}
        self._waiting: dict[int, _Entry] = {}
        self._tripwire = Tripwire()
        for device in (*devices, *_accelerator_in_use()):
            self.include(device)

    def include(self, device: torch.device) -> None:
        if device not in self._devices and device.type not in ("cpu", "meta"):
            self._devices.add(device)
            module = torch.get_device_module(device)
            get, set_ = module.get_rng_state, module.set_rng_state
            self._sources.append(_torch_source(partial(get, device), lambda x: set_(x, device)))

    def capture(self) -> RandomState:
        """The state of all generators. One that has not moved shares its entry with the last."""
        state: RandomState = [self._look_at(index) for index in range(len(self._seen))]
        for source in self._sources[len(self._seen) :]:
            others = work_of_other_threads()
            self._seen.append(_Sighting(raw := source.get(), _in_chunks(raw, ()), others))
            state.append(self._seen[-1].entry)
        return state

    def _look_at(self, index: int) -> _Entry:
        if index in self._waiting:
            return self._waiting[index]
        seen, is_doubtful = self._seen[index], index in self._doubtful
        others = work_of_other_threads() if is_doubtful else 0
        if (raw := self._sources[index].get()) != seen.raw:
            self._moved.add(index)
            if is_doubtful and work_of_other_threads() == seen.others:
                del self._doubtful[index]
            self._seen[index] = _Sighting(raw, _in_chunks(raw, seen.entry), others)
        elif others != seen.others:
            self._seen[index] = _Sighting(raw, seen.entry, others)
        return self._seen[index].entry

    def _set(self, index: int, entry: _Entry) -> None:
        if index in self._doubtful and not self.reseeds_cudnn:
            if self._look_at(index) == entry:
                return
            action = partial(self._set_before_a_draw, index)
            can_wait = index in self._doubtful and not self._hides_draws
            if can_wait and self._tripwire.arm(index, self._doubtful[index], action):
                self._waiting[index] = entry
                return
        self._sources[index].set(b"".join(entry))

    def _set_before_a_draw(self, index: int) -> None:
        self._doubtful.pop(index, None)
        self._sources[index].set(b"".join(self._waiting.pop(index)))

    @cached_property
    def _hides_draws(self) -> bool:
        return any(is_compiled(m) or isinstance(m, torch.jit.ScriptModule) for m in self._modules)

    def claim_all(self) -> None:
        """From now on, set every generator at once, whoever else may draw from it."""
        self._doubtful.clear()

    def settle(self) -> None:
        self._tripwire.disarm()
        self._waiting.clear()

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

    def has_gaps(self, state: RandomState) -> bool:
        """Whether this quick checkpoint lacks a generator that has moved since."""
        return any(index >= len(state) or state[index] is None for index in self._moved)

    def rewind(self, state: RandomState) -> None:
        """Set only the generators that were seen moving: the quick way between micro-batches."""
        for index in range(len(state)) if self.reseeds_cudnn else self._moved:
            if index < len(state) and (entry := state[index]) is not None:
                self._set(index, entry)

    def restore(self, state: RandomState) -> None:
        for index, entry in enumerate(state):
            if entry is not None:
                self._set(index, entry)

    def tracks(self, generator: torch.Generator) -> bool:
        return id(generator) in self._generators

    def python_has_moved(self, since: RandomState) -> bool:
        """Whether a generator other than torch's has moved."""
        states = zip(self._sources, self.capture(), since, strict=False)
        return any(now != then for source, now, then in states if not source.is_torch)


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


def _source(generator: Any) -> _Source:
    if isinstance(generator, torch.Generator):
        return _torch_source(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return _pickled_source(generator.getstate, generator.setstate)
    if hasattr(generator, "get_state"):  # NumPy's `RandomState`.
        return _pickled_source(partial(generator.get_state, legacy=False), generator.set_state)
    bits = getattr(generator, "bit_generator", generator)
    return _pickled_source(lambda: bits.state, partial(setattr, bits, "state"))


def _pickled_source(get: Callable[[], Any], set_: Callable[[Any], object]) -> _Source:
    return _Source(lambda: pickle.dumps(get()), lambda raw: set_(pickle.loads(raw)), False)


def _torch_source(get: Callable[[], torch.Tensor], set_: Callable[[Any], object]) -> _Source:
    def get_bytes() -> bytes:
        state = get()
        return ctypes.string_at(state.data_ptr(), state.numel())

    def set_bytes(raw: bytes) -> None:
        set_(torch.frombuffer(bytearray(raw), dtype=torch.uint8))

    return _Source(get_bytes, set_bytes, True)
