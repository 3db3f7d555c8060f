"""Finds the encodings in a batch: mappings of padded text, each with an attention mask."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcache import _tree
from gradcache._inputs.adapters import text

MASK = "attention_mask"
_TOKEN_KEYS = {MASK, "input_ids", "token_type_ids", "position_ids", "inputs_embeds"}
_CHANCE = 1e-3  # Below this, equal values under the padding are no coincidence.

Encoding = Mapping[str, Any]


class Trim(NamedTuple):
    """How one encoding's padding is trimmed."""

    keys: list[str]  # Its token-level entries.
    lengths: Tensor  # The columns that each row needs.
    is_left: bool

    @staticmethod
    def of(encoding: Encoding, is_left: bool = False) -> "Trim":
        keys, is_safe = _token_level_keys(encoding)
        is_needed = encoding[MASK] != 0 if is_safe else torch.ones_like(encoding[MASK]).bool()
        places = torch.arange(1, is_needed.shape[1] + 1, device=is_needed.device)
        lengths = (is_needed * (places.flip(0) if is_left else places)).amax(1).clamp(min=1)
        return Trim(keys, lengths.cpu(), is_left)

    def apply(self, tensor: Tensor, dim: int, width: int) -> tuple[Tensor, Tensor]:
        """The `width` columns that stay, and the padding that goes."""
        rest = tensor.shape[dim] - width
        short = tensor.narrow(dim, rest if self.is_left else 0, width).contiguous()
        return short, tensor.detach().narrow(dim, 0 if self.is_left else width, rest)


def find(value: Any) -> Iterator[Encoding]:
    if _is_encoding(value):
        yield value
    else:
        for child in (_tree.contents_of(value) or ((), ()))[1]:
            yield from find(child)


def rewritten(value: Any, rewrite: Callable[[Encoding], Encoding]) -> Any:
    """The batch with each encoding replaced, in the order in which `find` yields them."""
    if _is_encoding(value):
        new = rewrite(value)
        return _tree.build(type(value), list(new), list(new.values()))
    if (contents := _tree.contents_of(value)) is None:
        return value
    return _tree.build(type(value), contents[0], [rewritten(x, rewrite) for x in contents[1]])


def _is_encoding(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get(MASK), Tensor)
        and value[MASK].dim() == 2
        and text.read(value, "batch") is None
    )


def is_left_padded(encoding: Encoding) -> bool:
    """Whether every row ends with a real token, and some row starts with padding."""
    mask = encoding[MASK]
    return bool(mask[:, -1:].all() and not mask[:, :1].all())


def _token_level_keys(encoding: Encoding) -> tuple[list[str], bool]:
    """The token-level entries, and whether it is safe to trim them.

    A feature may be as wide as the mask by chance. Trimming it would be wrong, and so would be
    trimming all but one of the token-level entries. So if one could be either, none is trimmed.
    """
    is_padding, found, is_safe = encoding[MASK] == 0, [], True
    for key, value in encoding.items():
        if not isinstance(value, Tensor) or value.is_sparse:
            continue
        value = value.detach().movedim(0, 2) if token_dim(encoding, key) == 2 else value.detach()
        if value.shape[:2] != is_padding.shape:
            continue
        padding = value[is_padding.to(value.device)].flatten()
        if key in _TOKEN_KEYS or not len(padding):
            found.append(key)
        elif (padding == padding[0]).all():
            found.append(key)
            share = (int((value == padding[0]).sum()) - len(padding) + 1) / (
                value.numel() - len(padding) + 1
            )
            is_marked = padding[0].item() == -100 or str(key).endswith(("_mask", "_ids"))
            is_safe &= is_marked or share ** len(padding) < _CHANCE
    return found, is_safe


def token_dim(encoding: Encoding, key: str) -> int:
    return 2 if key == text.POSITIONS and text.has_axes(encoding) else 1
