"""Whether a list or a tuple holds one entry for each sample, or parts that each have all the rows.

Shapes cannot always tell, least of all in a micro-batch of two rows. So a piece of such a list
gets a type that says how the list was read.
"""

from typing import Any

from gradcache import _tree
from gradcache._calling import Parts
from gradcache._errors import UsageError
from gradcache._inputs.arrays import COLLATE, is_array, leading_sizes

_FEW = 3  # Up to this many similar items are usually views: an anchor, a positive and a negative.


class Samples(list[Any]):
    """A list of samples. As a whole micro-batch it is one argument, not being a plain list."""


class SampleTuple(tuple[Any, ...]):
    """A tuple of samples."""


class PartTuple(tuple[Any, ...]):
    """A tuple whose entries are not samples, although there may be as many."""


OF_SAMPLES, OF_PARTS = (Samples, SampleTuple), (Parts, PartTuple)


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and not hasattr(value, "_fields")


def is_column(value: Any) -> bool:
    """Lists are per-sample, and so are the tuples of strings that a DataLoader collates."""
    return isinstance(value, list) or all(isinstance(item, str) for item in value)


def entries(value: Any, rows: int) -> int | None:
    """The number of samples in a sequence inside a batch, or None if its entries are parts."""
    if isinstance(value, (*OF_SAMPLES, *OF_PARTS)):
        return len(value) if isinstance(value, OF_SAMPLES) else None
    if inner := leading_sizes(value):  # A few views of the batch, or one tensor for each sample.
        whole = inner == {rows} or (isinstance(value, tuple) and inner == {rows, 1})
        return rows if len(value) == rows and not whole else None
    if is_column(value):
        return len(value)
    columns = any(is_sequence(item) and len(item) == rows for item in value)
    return rows if len(value) == rows and not columns else None


def kind_of_samples(value: Any) -> Any:
    """The type for the pieces of a per-sample sequence."""
    if isinstance(value, list):
        return Samples if isinstance(value, Samples) or leading_sizes(value) else list
    return tuple if type(value) is tuple and is_column(value) else SampleTuple


def marked_as_parts(pieces: list[Any], sizes: list[int], is_batch: bool) -> list[Any]:
    """The pieces of a sequence of parts, in a type that says so if they could be misread."""
    kind = type(pieces[0])
    if kind not in (list, tuple):
        return pieces
    tried = dict(zip(sizes, pieces, strict=True)).items()
    could_be_misread = not is_batch and any(entries(piece, size) for size, piece in tried)
    if kind is list and (could_be_misread or len(pieces[0]) > _FEW or not leading_sizes(pieces[0])):
        return [Parts(piece) for piece in pieces]
    return [PartTuple(piece) for piece in pieces] if could_be_misread else pieces


def is_batch_of_samples(batch: Any) -> bool:
    """Whether the whole batch is a list of samples, such as sentences or recordings."""
    if not isinstance(batch, list) or isinstance(batch, (Samples, Parts)):
        return isinstance(batch, Samples)
    if leading_sizes(batch):
        return len(batch) > _FEW and is_ragged(batch)
    if len(batch) > 1 and all(is_sequence(row) and len(row) == len(batch[0]) for row in batch):
        raise UsageError(
            f"This list could be {len(batch)} samples, or {len(batch)} columns of "
            f"{len(batch[0])} samples. Pass samples as `(batch,)` and columns as `tuple(batch)`."
        )
    return True


def is_ragged(value: Any) -> bool:
    """Whether the items have one form, and sizes that the parts of one batch cannot have."""
    if len(value) <= _FEW:  # Queries beside several passages for each are not two samples.
        sizes = leading_sizes(value) - {0, 1}
        if not all(map(is_array, value)) or all(size % min(sizes) == 0 for size in sizes):
            return False
    flats = [_tree.flatten(item) for item in value]
    arrays = [[leaf for leaf in flat.items if is_array(leaf)] for flat in flats]
    forms = {tuple((len(x.shape), str(getattr(x, "dtype", ""))) for x in each) for each in arrays}
    if len(forms) > 1:
        return False
    if any(len({x.shape[0] for x in column} - {1}) > 1 for column in zip(*arrays, strict=True)):
        return True
    # Recordings of shape [1, length], or images of shape [3, height, width]. Two shapes are those
    # of large and small crops, or of queries and passages.
    shapes = {tuple(x.shape) for x in value if is_array(x)}
    return len(shapes) > 2 and len(value) > max(_FEW, *leading_sizes(value))


def refuse_ambiguous(value: Any, path: str) -> None:
    """Many items of one form are more likely samples, such as images or records, than views."""
    if not isinstance(value, list) or isinstance(value, (Samples, Parts)) or len(value) <= _FEW:
        return
    first, sizes = value[0], leading_sizes(value)
    if len({repr(_tree.flatten(item).structure) for item in value}) > 1 or len(sizes) != 1:
        return
    shapes = {tuple(getattr(leaf, "shape", ())) for leaf in _tree.flatten(value).items}
    ranks, is_long = set(map(len, shapes)), len(value) > max(sizes)
    if is_array(first):
        is_ambiguous = is_long and len(ranks) == 1 and len(shapes) != 2
    else:  # Collated records have matrices, and no bare numbers.
        is_ambiguous = is_long or 0 in ranks or ranks == {1}
    if is_ambiguous:
        raise UsageError(f"{_two_readings(value, path)} {_REMEDY}")


def doubt(value: Any, rows: int, path: str = "batch") -> tuple[bool, str] | None:
    """Whether a list that was cut as views is likely to be samples, and a message about it.

    Nothing in the batch tells the two apart. Only running the model does.
    """
    if isinstance(value, OF_SAMPLES) or (contents := _tree.contents_of(value)) is None:
        return None
    if type(value) is list and len(value) > 1 and leading_sizes(value) == {rows}:
        forms = {
            repr([getattr(leaf, "shape", None) for leaf in _tree.flatten(item).items])
            for item in value
        }
        if len(forms) == 1:
            is_likely = is_array(value[0]) and (len(value) > _FEW or len(value) == rows == _FEW)
            taken = "" if is_likely else " It was cut as views."
            return is_likely, f"{_two_readings(value, path)}{taken} {_REMEDY}"
    found = (
        doubt(child, rows, _tree.child_path(path, type(value), key))
        for key, child in zip(*contents, strict=True)
        if not isinstance(child, (str, int, float))
    )
    return max(filter(None, found), default=None)


_REMEDY = f"Pass views as a tuple. Stack samples with `torch.stack`, or {COLLATE}"


def _two_readings(value: Any, path: str) -> str:
    first = value[0]
    kind = f"of shape {tuple(first.shape)}" if is_array(first) else f"as {type(first).__name__}s"
    return f"{path} could be {len(value)} samples {kind}, or {len(value)} views of a batch."


def has_lists_of_samples(batch: Any) -> bool:
    """Whether its inner lists are as long as its other tensors, and hold a tensor that is not."""
    marked, is_shown = as_samples(batch), False
    parts = _tree.flatten(marked, lambda part: type(part) is Samples).items
    sizes = {part.shape[0] for part in parts if is_array(part)}
    sizes = sizes - {1} or sizes
    for part in (part for part in parts if type(part) is Samples):
        if (inner := leading_sizes(part)) and sizes != {len(part)}:
            return False
        is_shown |= bool(inner - sizes)
    return is_shown


def as_samples(batch: Any) -> Any:
    items, structure = _tree.flatten(batch)
    return _tree.unflatten(items, _lists_as_samples(structure))


def _lists_as_samples(node: _tree.Node | None, is_root: bool = True) -> _tree.Node | None:
    if node is None:
        return None
    if node.kind is list and not is_root:
        return node._replace(kind=Samples)
    return node._replace(children=tuple(_lists_as_samples(x, False) for x in node.children))
