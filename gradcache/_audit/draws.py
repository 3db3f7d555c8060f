"""Replaces random draws by constants, which do not depend on a batch's shape."""

import math
import pickle
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcache._random import Randomness, accessors

# What a uniform draw gives. The first is not the middle, where noise would cancel, and makes the
# two values of `random.gauss` equal. The others take random branches both ways.
LEVELS = USUAL, LOW, HIGH = 0.625, 0.001, 0.999
_MOST = 2_000  # Draws. A model may be drawing again until it likes the result.
_WORDS = 624  # In the state of a Mersenne Twister.
_DROPOUTS = {"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"}
_DROPOUTS |= {"alpha_dropout", "feature_alpha_dropout"}
# Where the probability of dropout stands among a function's arguments.
_ATTENTIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class FixedDraws(TorchFunctionMode):
    """Dropout drops nothing, and other draws are constants. One that is not listed stays random.

    Python's and NumPy's `generators` are set, before each of torch's calls, to a state that gives
    one number over and over. That lasts for 312 draws. A longer run of them is noted in
    `unheld`, and the array that it makes is replaced by its first element.
    """

    def __init__(
        self,
        random: Randomness,
        generators: Sequence[Any],
        level: float = USUAL,
        seeds_move: bool = False,
    ) -> None:
        super().__init__()
        self._random, self._level, self._seeds_move = random, level, seeds_move
        self._held = [_HeldGenerator(generator, level) for generator in generators]
        self.draws, self._awaits_array = 0, False
        self.unheld: list[bytes] = []  # A generator's state after each run that was not constant.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def __enter__(self) -> "FixedDraws":
        self.hold()
        return super().__enter__()

    def hold(self) -> None:
        for generator in self._held:
            if (was_constant := generator.reset()) is not None:
                self._count()
                self._awaits_array |= not was_constant
                self.unheld += [] if was_constant else [generator.end]

    def _count(self) -> None:
        self.draws += 1
        if self.draws > _MOST:
            raise RuntimeError("The model does not end with constants for its draws.")

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        self.hold()
        if self._awaits_array and name != "__get__":
            args, self._awaits_array = [_first_element(arg) for arg in args], False
        if name in _DROPOUTS and args:  # The model may write to the result, so that is a copy.
            return args[0] if name.endswith("_") or kwargs.get("inplace") else args[0].clone()
        if name == "gumbel_softmax":
            return _without_gumbel_noise(*args, **kwargs)
        if name == "rrelu":
            return func(*args, **{**kwargs, "training": False})
        if (place := _ATTENTIONS.get(name)) is not None:
            if len(args) > place:
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **{**kwargs, "dropout_p": 0.0})
        if name in _RECURRENT:  # Its only argument of this type is the probability.
            return func(*(0.0 if type(arg) is float else arg for arg in args), **kwargs)
        # A generator that the call has seeded for itself gives the same numbers every time, unless
        # its seed may come from state that moves with each micro-batch.
        is_seeded = (own := kwargs.get("generator")) is not None and not self._random.tracks(own)
        if (is_seeded and not self._seeds_move) or (fix := _FIXES.get(name)) is None:
            return func(*args, **kwargs)
        self._count()
        # The real call gives the result its shape, dtype and device. Its draw is taken back, so
        # that a generator which has moved shows a draw that is still random.
        before = self._random.capture()
        result = func(*args, **kwargs)
        self._random.restore(before)
        result.data.copy_(torch.as_tensor(fix(self._level, result, *args, **kwargs)))
        return result


class _HeldGenerator:
    """One of Python's or NumPy's generators. Only a Mersenne Twister can give a constant."""

    def __init__(self, generator: Any, level: float) -> None:
        self._get, self._set = accessors(generator)
        state, words = self._get(), (_untempered(int(level * 2**12) << 20),) * _WORDS
        self._gauss, self._level = -math.sqrt(-math.log(1 - USUAL)), level
        if isinstance(generator, random.Random):
            state = state[0], (*words, 0), self._gauss
        elif state["bit_generator"] == "MT19937":
            state = {**state, "state": {"key": words, "pos": 0}, "has_gauss": 0, "gauss": 0.0}
        self._state, self._word, self._seen, self.end = state, words[0], b"", b""

    def reset(self) -> bool | None:
        """Returns None if nothing was drawn, and otherwise whether all draws were the constant."""
        self.end = pickle.dumps(state := self._get())
        if self.end == self._seen:
            return None
        self._set(self._state)
        is_first, self._seen = not self._seen, self._seen or pickle.dumps(self._get())
        if is_first:
            return None
        if isinstance(state, tuple):
            return state[1][0] == self._word and (self._level == USUAL or state[2] == self._gauss)
        return bool(state["state"].get("key", [None])[0] == self._word)


def _untempered(output: int) -> int:
    """The word of state from which a Mersenne Twister makes this output."""
    for shift, mask in ((-18, -1), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, -1)):
        word = output
        for _ in range(5):
            word = output ^ ((word << shift if shift > 0 else word >> -shift) & mask)
        output = word
    return output


def _first_element(value: Any) -> Any:
    """For noise or a mask that comes from NumPy. Anything else is left as it is."""
    if type(value).__name__ == "ndarray" and value.dtype.kind in "fb" and value.size:
        value = value.copy()
        value[...] = value.flat[0]
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.numel():
        is_noise = value.is_floating_point() or value.dtype == torch.bool
        if is_noise and value.layout == torch.strided and not value.untyped_storage().resizable():
            return value.flatten()[0].expand_as(value).clone()
    return value


def _uniform(level: float, _: Any, __: Any, low: float = 0, high: float = 1, **named: Any) -> Any:
    low, high = named.get("from", low), named.get("to", high)
    return low + level * (high - low)


def _normal(level: float, _: Any, mean: Any = 0, std: Any = 1, *__: Any, **___: Any) -> Any:
    return mean + 3 * (level - 0.5) * std


def _whole_number(level: float, _: Any, *args: Any, **named: Any) -> Any:
    bounds = [0, *(arg for arg in args if type(arg) is int)]
    bounds += [named[key] for key in ("low", "from", "high", "to") if named.get(key) is not None]
    low, high = bounds[-2:] if len(bounds) > 1 else (0, 1)
    return {USUAL: high - 1, LOW: low, HIGH: (low + high) // 2}[level]


def _coin(level: float, result: Tensor, *args: Any, **named: Any) -> Any:
    """For `bernoulli`. It comes up unless it cannot, or at the highest level only if it must."""
    chance = torch.as_tensor(
        named.get("p", args[-1] if args[-1:] and args[-1] is not result else 0.5)
    )
    return chance >= 1 if level == HIGH else chance > 0


def _first_possible(level: float, result: Tensor, *args: Any, **named: Any) -> Any:
    """For `multinomial`. The likeliest choices would do too, but rounding could flip them."""
    is_possible = (args[0] if args else named["input"]) > 0
    first = is_possible.byte().argsort(dim=-1, descending=True, stable=True)
    if level == HIGH:
        first = is_possible.byte().argsort(dim=-1, stable=True).flip(-1)
    may_repeat = args[2] if len(args) > 2 else named.get("replacement", False)
    return first[..., : 1 if may_repeat else result.shape[-1]]


def _without_gumbel_noise(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    """Always a soft sample, because rounding could flip a hard one."""
    return (logits / tau).softmax(dim)


_POSITIVE = "exponential_ poisson binomial geometric_ cauchy_ log_normal_ _standard_gamma"
_FIXES: dict[str, Any] = {
    **dict.fromkeys(["rand", "rand_like"], lambda level, *_, **__: level),
    **dict.fromkeys(["randn", "randn_like"], lambda level, *_, **__: _normal(level, None)),
    **dict.fromkeys(["bernoulli", "bernoulli_"], _coin),
    **dict.fromkeys(_POSITIVE.split(), lambda *_, **__: 1),
    **dict.fromkeys(["randint", "randint_like", "random_"], _whole_number),
    "_sample_dirichlet": lambda _, result, *__, **___: 1 / result.shape[-1],
    "multinomial": _first_possible,
    "uniform_": _uniform,
    "normal": _normal,
    "normal_": lambda level, result, _, *args, **named: _normal(level, result, *args, **named),
    "randperm": lambda _, result, *__, **___: torch.arange(len(result)).roll(1),
}
