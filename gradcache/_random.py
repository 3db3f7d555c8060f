"""The state of every random generator that a step can draw from."""

import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

RandomState = list[bytes | None]  # One entry for each generator. None means "leave it alone".


class _Source(NamedTuple):
    """One generator. Its state is given as bytes, which are small and quick to compare."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    is_torch: bool


class Randomness:
    """torch's generators on the CPU and on each device, Python's, NumPy's, and the given ones."""

    def __init__(
        self,
        generators: Iterable[Any],
        devices: Iterable[torch.device],
        modules: Iterable[torch.nn.Module] = (),
    ) -> None:
        self.reseeds_cudnn = any(map(_draws_in_cudnn, modules))
        self._sources: list[_Source] = []
        self._devices: set[torch.device] = set()
        self._latest: RandomState = []
        self._moved: set[int] = set()  # The generators that anything was seen to draw from.
        defaults: list[Any] = [torch.default_generator, random._inst]  # type: ignore[attr-defined]
        if numpy := sys.modules.get("numpy"):  # This loads `numpy.random`, as a forward might.
            defaults.append(numpy.random.mtrand._rand)
        self._generators = {id(each): each for each in (*defaults, *generators)}
        self._sources += map(_source, self._generators.values())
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
        for index in range(len(self._latest)):
            self._look_at(index)
        self._latest += [source.get() for source in self._sources[len(self._latest) :]]
        return self._latest.copy()

    def _look_at(self, index: int) -> bytes | None:
        if (state := self._sources[index].get()) != self._latest[index]:
            self._latest[index] = state
            self._moved.add(index)
        return self._latest[index]

    def checkpoint(self, quick: bool = False) -> RandomState:
        """The state to `rewind` to for a replay of what comes next.

        A quick one leaves out the generators that have not moved so far. If one of them moves
        later, replays that run in order from a full checkpoint still repeat its draws.
        """
        if self.reseeds_cudnn:  # Setting the state reseeds cuDNN, as it will before the replay.
            self.restore(state := self.capture())
            return state
        if not quick or len(self._latest) < len(self._sources):
            return self.capture()
        if not self._moved:
            return []
        return [self._look_at(i) if i in self._moved else None for i in range(len(self._latest))]

    def has_gaps(self, state: RandomState) -> bool:
        """Whether this quick checkpoint lacks a generator that has moved since."""
        return any(index >= len(state) or state[index] is None for index in self._moved)

    def rewind(self, state: RandomState) -> None:
        """Set only the generators that were seen moving: the quick way between micro-batches."""
        for index in range(len(state)) if self.reseeds_cudnn else self._moved:
            if index < len(state) and (entry := state[index]) is not None:
                self._sources[index].set(entry)

    def restore(self, state: RandomState) -> None:
        for source, entry in zip(self._sources, state, strict=False):
            if entry is not None:
                source.set(entry)

    def tracks(self, generator: torch.Generator) -> bool:
        return id(generator) in self._generators

    def python_has_moved(self, since: RandomState) -> bool:
        """Whether a generator other than torch's has moved."""
        states = zip(self._sources, self.capture(), since, strict=False)
        return any(now != then for source, now, then in states if not source.is_torch)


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
