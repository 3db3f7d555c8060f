"""What the audit tells the user."""

from gradcache._errors import InexactError

END = "The result would not be the full batch's, so nothing was changed."
ON_PURPOSE = "If each micro-batch is meant to be treated on its own, pass check=False."
MIXING = (
    "{name} for one sample depends on the other samples in its micro-batch, so the model mixes the "
    "samples. Look for a mean, a maximum or attention over dimension 0, hand-written "
    "normalisation or a wrong `batch_first`. Move what needs the whole batch into `loss_fn`, and "
    "use torch's BatchNorm layers, which are made exact. If the forward cuts the batch into "
    "halves, such as chosen and rejected, cut it in `loss_fn`, or pass pairs with `collate=`."
)
REDUCTION = (
    "{name} has no row for each sample, yet it depends on the samples, as a mean does. Return what "
    "it is computed from, with one row for each sample, and compute it in `loss_fn`: "
    "`step(model, batches, loss_fn, forward=lambda model, b: model.encode(b))`. For a mean over "
    "samples or tokens, you can also return their sum and their count, which are added up. A loss "
    "that compares or balances samples must move to `loss_fn` as a whole. If dimension 0 holds "
    "the parts of one sample, such as the tiles of a slide, pass `split(samples, 1, collate=list)` "
    "and stack the samples' results in `forward=`."
)
VALUES = (
    "{name} for the same samples changes with the number of rows in the call, or with their place "
    "in it (by {distance:.2g} of its size). Look for `len(x)`, `arange(len(x))`, indices into the "
    "batch, position encodings on dimension 0, unmasked padding, or code that mixes the samples. "
    "Compute such values, and select rows or tokens, in `loss_fn`, which sees the whole batch. In "
    "place of an index such as a graph batch's `batch`, return each sample's count (`ptr.diff()`), "
    "and rebuild the index with `torch.repeat_interleave(counts)`."
)
SHAPES = (
    "{name} cannot be joined: it has {found[0]} for {total} samples, but {found[1]} and "
    "{found[2]} for the same samples in two calls. Return tensors with the samples on one "
    "dimension, and token-level outputs together with their mask. Turn lists and strings, such as "
    "labels, into tensors. Compute whatever depends on the number of rows in `loss_fn`."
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
    "and compute it in `loss_fn`. Clip the weights' gradients after the step. If a gradient is "
    "scaled by a count of elements, as in LSQ, use the full batch's count. If a frozen BatchNorm "
    "gets single rows on a CPU, the fault may be torch's: use two or more rows."
)
BATCH_NORM = (
    "A BatchNorm layer with {channels} channels is not given the same values for a few samples in "
    "one call as in two, so pooling its statistics would not give the full batch's. Look for a "
    "loop that calls it on each sample or on groups of samples, or for padding that it counts. "
    'Call it once on all rows, or pass batch_norm="micro".'
)
PYTHON_STATE = (
    "A replay did not repeat its first pass: its gradient differs by {distance:.2g} of its size. "
    "Each forward changes an attribute of a module, such as a call counter. Keep that state in a "
    "registered buffer, or change it between steps."
)
STATE = (
    "The forward changes `{name}` in a way that micro-batches cannot reproduce: neither continuing "
    "from one to the next, nor averaging their results, gives what one call on all samples leaves. "
    'Update it in `loss_fn`, which sees the whole batch. Or pass state="micro" to let it advance '
    "once for each micro-batch, as under gradient accumulation."
)
SORTED = (
    "The forward changes `{name}` in the order of the samples, but split(tokens=...) sorts them. "
    'Update it in `loss_fn`, split by rows, or pass state="micro".'
)
LATE_WRITE = (
    "The forward has changed a weight of shape {shape}, which it did not write to when the model "
    "was audited. That weight has moved once for each micro-batch, and this cannot be undone. The "
    "rest of the step was. Restore the weight, and update it between steps or in every forward."
)
UNTRIMMED = (
    "Trimming the padding changes this model's result, so split(tokens=...) runs untrimmed, and "
    "its micro-batches are larger than you asked for. To save that work, mask the padding in the "
    "model, and return token-level outputs together with their mask. Otherwise split by rows."
)
NOT_AUDITED = (
    "This {model} could not be audited, because {reason}. So it is not known whether its "
    "micro-batches add up to the full batch. If they are indices or cannot be put together, pass "
    "the samples and their collator: `split(samples, size, collate=fn)`. Otherwise compare one "
    "step with `gradcache.verify(..., check=False)`, and then pass check=False."
)
UNCUT = "its micro-batches cannot be cut into samples or put together"
RANDOM = (
    "The audit could not compare {name}, because the model makes random draws for each sample that "
    "cannot be held still. Draw with torch's or NumPy's global generator, or in the data set. If "
    "no sample affects another, pass check=False."
)

# Further causes, which are named where the audit has seen their signs.
ALSO_STATE = (
    "The forward also changes {names}. If it reads that state afterwards, update it in `loss_fn`, "
    'or pass state="micro" to let it advance once for each micro-batch.'
)
ALSO_ATTRIBUTE = (
    "The forward also sets an attribute of a module. If it reads that later, as it would a call "
    'counter, keep it in a registered buffer and pass state="micro".'
)
ALSO_DRAWS = (
    "The forward also draws random numbers. If it picks rows at random, as mixup or drop path by a "
    "subset of the rows does, draw a mask for each sample instead, as timm's DropPath does, or mix "
    "the samples before `split`."
)
ALSO_PADDING = (
    "The samples were padded to the longest in each call. If the model reads that padding, mask "
    "it, or pad all samples to one fixed length, as `split(collate(samples), size)` does."
)
ALSO_COLLATOR = (
    "The collator counts as part of the model: it must not number the rows, share a pool among "
    "them or take a statistic of the batch. If it does, pass `split(collate(samples), size)`."
)


class CannotAudit(Exception):
    """The reason completes "The model could not be audited, because ..."."""


class RefusedByAudit(InexactError):
    """The model gives another result for micro-batches than for the full batch."""
