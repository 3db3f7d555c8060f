"""What the audit tells the user."""

from gradcache._errors import InexactError

_END = "The result would not be the full batch's, so nothing was changed."
_ON_PURPOSE = "If each micro-batch is meant to be treated on its own, pass check=False."
MIXING = (
    "{name} for one sample depends on the other samples in its micro-batch, so the model mixes the "
    "samples. Look for a mean, a maximum or attention over dimension 0, hand-written "
    "normalisation or a wrong `batch_first`. Move what needs the whole batch into `loss_fn`, and "
    "use torch's BatchNorm layers, which are made exact."
)
REDUCTION = (
    "{name} has no row for each sample, yet it depends on the samples, as a mean does. Return what "
    "it is computed from, with one row for each sample, and compute it in `loss_fn`: "
    "`step(model, batches, loss_fn, forward=lambda model, b: model.encode(b))`. For a mean over "
    "samples or tokens, you can also return their sum and their count, which are added up. A loss "
    "that compares or balances samples must move to `loss_fn` as a whole."
)
VALUES = (
    "{name} for the same samples changes with the number of rows in the call, or with their place "
    "in it (by {distance:.2g} of its size). Look for `len(x)`, `arange(len(x))`, indices into the "
    "batch, position encodings on dimension 0, unmasked padding, or code that mixes the samples. "
    "Compute such values in `loss_fn`, which sees the whole batch. In place of an index such as a "
    "graph batch's `batch`, return each sample's count (`ptr.diff()`), and rebuild the index with "
    "`torch.repeat_interleave(counts)`."
)
SHAPES = (
    "{name} cannot be joined: it has {found[0]} for {sizes[0]} samples, but {found[1]} and "
    "{found[2]} for {sizes[1]} of them at a time. Return tensors with the samples on one "
    "dimension, and token-level outputs together with their mask. Compute whatever depends on the "
    "number of rows in `loss_fn`."
)
PADDING = (
    "{name} is wider for several samples than for each, and the loss is not told which positions "
    "are padding. Return token-level outputs together with their mask. If it holds a score for "
    "each pair of samples, return the embeddings, and compare them in `loss_fn`."
)
BACKWARD = (
    "The backward pass is not a sum over micro-batches: the gradient of a few samples in one call "
    "differs by {distance:.2g} of its size from the sum of their gradients in two. Look for a hook "
    "or a custom autograd function that clips or normalises an activation's gradient, or attaches "
    "an auxiliary loss, as some mixtures of experts do. Return that loss's inputs with `forward=`, "
    "and compute it in `loss_fn`. Clip the weights' gradients after the step. If a frozen "
    "BatchNorm gets single rows on a CPU, the fault may be torch's: use two or more rows."
)
BATCH_NORM = (
    "A BatchNorm layer with {channels} channels is not given the same values for a few samples in "
    "one call as in two, so pooling its statistics would not give the full batch's. Look for a "
    "loop that calls it on each sample or on groups of samples, or for padding that it counts. "
    'Call it once on all rows, or pass batch_norm="micro".'
)
STATE = (
    "A replay did not repeat its first pass: its gradient differs by {distance:.2g} of its size. "
    "Each forward changes an attribute of a module, such as a call counter. Keep that state in a "
    "registered buffer, or change it between steps."
)
READS_BUFFER = (
    "The forward reads a buffer that it also writes ({names}), so each micro-batch sees what the "
    "earlier ones have left. The gradient is that of the micro-batches run in order, not the full "
    "batch's. To get the full batch's, update a queue or a running centre in `loss_fn`."
)
UNTRIMMED = (
    "Trimming the padding changes this model's result, so split(tokens=...) runs untrimmed, and "
    "its micro-batches are larger than you asked for. To save that work, mask the padding in the "
    "model, and return token-level outputs together with their mask. Otherwise split by rows."
)
NOT_AUDITED = (
    "This {model} could not be audited, because {reason}. Its outputs are joined on dimension 0, "
    "and a model that mixes samples would go unnoticed. Run `gradcache.verify` once, and then pass "
    "check=False or filter this warning."
)
PARTLY_AUDITED = (
    "The audit could not compare this model's values, because it makes random draws for each "
    "sample that cannot be held still, even in eval mode. An output that depends on the number of "
    "rows would go unnoticed. Draw with `torch.rand` or `torch.randn`, or in the data loader."
)


def _in_full(message: str, values: dict[str, object]) -> str:
    """The message, with the ways out that apply to it."""
    sentences = [message.format(**values), _END]
    if message not in (STATE, BATCH_NORM):  # check=False would not mend these two.
        sentences.append(_ON_PURPOSE)
    return " ".join(sentences)


class Mismatch(Exception):
    """The audit's samples gave another result in one call than in two.

    Args:
        is_proven: Rounding cannot be the cause, so no other samples need be tried.
    """

    def __init__(self, message: str, is_proven: bool = False, **values: object) -> None:
        super().__init__(_in_full(message, values) if values else message)
        self.is_proven = is_proven
        self.output = str(values.get("name", ""))  # The output at fault, if there is one.


class RefusedByAudit(InexactError):
    """The model gives another result for micro-batches than for the full batch."""
