"""Replaces torch's common random draws by constants, so that a full batch can be compared."""

from typing import Any

import torch
from torch import Tensor

from gradcache._torch.tensors import TorchDispatchMode

_UNIFORM, _NORMAL = 0.6, 0.3  # Not the middle, where noise would cancel.
_MOST = 20_000  # Draws. A model may be drawing again until it likes the result.


class FixedDraws(TorchDispatchMode):
    """A draw that is not listed here, such as a permutation, stays random."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags and "out" not in kwargs:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            if (fixed := _fixed(name, args, options)) is not None:
                self._draws += 1
                if self._draws > _MOST:
                    raise RuntimeError("The model does not end with constants for its draws.")
                return fixed
        return func(*args, **kwargs)


def _fixed(name: str, args: Any, options: dict[str, Any]) -> Tensor | None:
    call: Any = name, *args
    match call:
        case "rand" | "randn", size:
            return torch.full(size, _UNIFORM if name == "rand" else _NORMAL, **options)
        case "rand_like" | "randn_like", x:
            return torch.full_like(x, _UNIFORM if name == "rand_like" else _NORMAL, **options)
        case "randint", *bounds, size:
            return torch.full(size, bounds[-1] - 1, **{"dtype": torch.long, **options})
        case "uniform_", x, *bounds:
            low, high = bounds + [0, 1][len(bounds) :]
            return x.fill_(low + _UNIFORM * (high - low))
        case "normal_", x, *moments:
            mean, deviation = moments + [0, 1][len(moments) :]
            return x.fill_(mean + _NORMAL * deviation)
        case "exponential_" | "bernoulli_", x, *_:
            return x.fill_(1)
        case "bernoulli", x, *_:
            return torch.ones_like(x)
    return None
