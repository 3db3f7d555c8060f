"""The state of every random generator that a step can draw from."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

RandomState = list[Any]  # One entry for each source.


class Source(NamedTuple):
    """One generator. What `get` returns can be compared with `==`."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class Randomness:
    """torch's generators on the CPU and on each device, Python's, NumPy's, and the given ones."""

    def __init__(self, generators: Iterable[Any], devices: Iterable[torch.device]) -> None:
        self._sources: list[Source] = []
        self._devices: set[torch.device] = set()
        self.start: RandomState = []
        self._latest: RandomState = []
        self.reseeds_cudnn = False
        self._moved: set[int] = set()  # The sources that anything has drawn from.
        defaults: list[Any] = [torch.default_generator, random._inst]  # type: ignore[attr-defined]
        if numpy := _numpy_random(load=True):
            defaults.append(numpy.mtrand._rand)
        self._generators = {id(each): each for each in (*defaults, *generators)}
        for generator in self._generators.values():
            self._add(_source(generator))
        for device in (*devices, *_accelerator_in_use()):
            self.include(device)

    def include(self, device: torch.device) -> None:
        if device not in self._devices and device.type not in ("cpu", "meta"):
            self._devices.add(device)
            module = torch.get_device_module(device)
            self._add(
                _torch_source(
                    lambda: module.get_rng_state(device),
                    lambda state: module.set_rng_state(state, device),
                )
            )

    def _add(self, source: Source) -> None:
        self._sources.append(source)
        self.start.append(source.get())
        self._latest.append(self.start[-1])

    def capture(self) -> RandomState:
        """A generator that has not moved shares its entry with the capture before."""
        for index, source in enumerate(self._sources):
            if (state := source.get()) != self._latest[index]:
                self._latest[index] = state
                self._moved.add(index)
        return self._latest.copy()

    def checkpoint(self) -> RandomState:
        """The state to `rewind` to for a replay of what comes next."""
        state = self.capture()
        if self.reseeds_cudnn:  # Setting the state does, as it will before the replay.
            self.restore(state)
        return state

    def tracks(self, generator: torch.Generator) -> bool:
        return id(generator) in self._generators

    def python_has_moved(self, since: RandomState) -> bool:
        """Whether a generator other than torch's has. Only torch's states are bytes."""
        states = zip(self.capture(), since, strict=False)
        return any(now != then for now, then in states if not isinstance(now, bytes))

    def rewind(self, state: RandomState) -> None:
        """Set the generators that captures saw moving: the quick way between micro-batches."""
        for index in range(len(state)) if self.reseeds_cudnn else self._moved:
            if index < len(state):
                self._sources[index].set(state[index])

    def restore(self, state: RandomState) -> None:
        for source, entry in zip(self._sources, state, strict=False):
            source.set(entry)


def draws_in_cudnn(module: torch.nn.Module) -> bool:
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


def is_generator(value: Any) -> bool:
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)  # Which has no state.
    numpy = _numpy_random()
    return numpy is not None and isinstance(
        value, (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    )


def _numpy_random(load: bool = False) -> Any:
    """NumPy is optional, and loads `numpy.random` on first use, which may be inside the model."""
    if load and (numpy := sys.modules.get("numpy")):
        return numpy.random
    return sys.modules.get("numpy.random")


def _source(generator: Any) -> Source:
    if isinstance(generator, torch.Generator):
        return _torch_source(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return Source(generator.getstate, generator.setstate)
    numpy = _NumpySource(generator)
    return Source(numpy.get, numpy.set)


def _torch_source(get: Callable[[], torch.Tensor], set_: Callable[[Any], object]) -> Source:
    """Keeps the state as bytes, which compare several times faster than a tensor."""

    def get_bytes() -> bytes:
        state = get()
        return ctypes.string_at(state.data_ptr(), state.numel())

    return Source(get_bytes, lambda raw: set_(torch.frombuffer(bytearray(raw), dtype=torch.uint8)))


class _NumpyState(NamedTuple):
    comparable: Any
    state: dict[str, Any]

    def __ne__(self, other: Any) -> bool:
        return self.comparable != other.comparable

    def __eq__(self, other: Any) -> bool:
        return self.comparable == other.comparable


class _NumpySource:
    """NumPy takes tens of microseconds to export a Mersenne Twister, so look before asking."""

    _TWISTER_BYTES = 625 * 4  # 624 words and a position.

    def __init__(self, generator: Any) -> None:
        self._legacy = generator if hasattr(generator, "get_state") else None
        self._bits = getattr(generator, "_bit_generator", generator)
        self._is_twister = isinstance(self._bits, _numpy_random().MT19937)
        self._last: _NumpyState | None = None

    def get(self) -> _NumpyState:
        raw = None
        if self._is_twister:
            raw = ctypes.string_at(self._bits.ctypes.state_address, self._TWISTER_BYTES)
            # A spare normal value is handed out without moving the words.
            if self._last is not None and self._last.comparable == (raw, 0):
                return self._last
        state = self._legacy.get_state(legacy=False) if self._legacy else self._bits.state
        self._last = _NumpyState((raw or repr(state), state.get("has_gauss", 0)), state)
        return self._last

    def set(self, entry: _NumpyState) -> None:
        self._last = entry
        if self._legacy:
            self._legacy.set_state(entry.state)
        else:
            self._bits.state = entry.state
