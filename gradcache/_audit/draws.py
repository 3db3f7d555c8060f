"""Replaces torch's common random draws by constants, which do not depend on a batch's shape."""

from typing import Any

import torch
from torch import Tensor

from gradcache._random import Randomness
from gradcache._torch.modes import FunctionMode

_UNIFORM, _NORMAL = 0.6, 0.3  # Not the middle, where noise would cancel.
_MOST = 2_000  # Draws. A model may be drawing again until it likes the result.
_DROPOUTS = {"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"}
_DROPOUTS |= {"alpha_dropout", "feature_alpha_dropout"}
# Where the probability of dropout stands among a function's arguments.
_ATTENTIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class FixedDraws(FunctionMode):
    """Dropout drops nothing, and other draws are constants. One that is not listed stays random."""

    def __init__(self, random: Randomness) -> None:
        super().__init__()
        self._random, self._draws = random, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in _DROPOUTS and args:  # The model may write to the result, so that is a copy.
            return args[0] if name.endswith("_") or kwargs.get("inplace") else args[0].clone()
        if name == "gumbel_softmax":
            return _without_gumbel_noise(*args, **kwargs)
        if (place := _ATTENTIONS.get(name)) is not None:
            if len(args) > place:
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **{**kwargs, "dropout_p": 0.0})
        if name in _RECURRENT:  # Its only argument of this type is the probability.
            return func(*(0.0 if type(arg) is float else arg for arg in args), **kwargs)
        if (fix := _FIXES.get(name)) is None:
            return func(*args, **kwargs)
        self._draws += 1
        if self._draws > _MOST:
            raise RuntimeError("The model does not end with constants for its draws.")
        # The real call gives the result its shape, dtype and device. Its draw is taken back, so
        # that a generator which has moved shows a draw that is still random.
        before = self._random.capture()
        result = func(*args, **kwargs)
        self._random.restore(before)
        with torch.no_grad():
            return result.copy_(torch.as_tensor(fix(result, *args, **kwargs)))


def _uniform(result: Tensor, _: Any, low: float = 0, high: float = 1, **named: Any) -> Any:
    low, high = named.get("from", low), named.get("to", high)
    return low + _UNIFORM * (high - low)


def _normal(result: Tensor, mean: Any = 0, std: Any = 1, *_: Any, **__: Any) -> Any:
    return mean + _NORMAL * std


def _largest(result: Tensor, *args: Any, **named: Any) -> Any:
    high = named.get("high", named.get("to"))
    return (max((arg for arg in args if type(arg) is int), default=1) if high is None else high) - 1


def _first_possible(result: Tensor, *args: Any, **named: Any) -> Any:
    """For `multinomial`. The likeliest choices would do too, but rounding could flip them."""
    is_possible = (args[0] if args else named["input"]) > 0
    first = is_possible.byte().argsort(dim=-1, descending=True, stable=True)
    may_repeat = args[2] if len(args) > 2 else named.get("replacement", False)
    return first[..., : 1 if may_repeat else result.shape[-1]]


def _without_gumbel_noise(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    """Always a soft sample, because rounding could flip a hard one."""
    return (logits / tau).softmax(dim)


_FIXES: dict[str, Any] = {
    **dict.fromkeys(["rand", "rand_like"], lambda *_, **__: _UNIFORM),
    **dict.fromkeys(["randn", "randn_like"], lambda *_, **__: _NORMAL),
    **dict.fromkeys(["bernoulli", "bernoulli_", "exponential_", "poisson"], lambda *_, **__: 1),
    **dict.fromkeys(["randint", "randint_like", "random_"], _largest),
    "multinomial": _first_possible,
    "uniform_": _uniform,
    "normal": _normal,
    "normal_": lambda result, _, *args, **named: _normal(result, *args, **named),
    "randperm": lambda result, *_, **__: torch.arange(len(result)).roll(1),
}
