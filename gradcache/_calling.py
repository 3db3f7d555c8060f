"""The call rule, used twice: micro-batch to model, and joined output to loss."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from gradcache import _tree
from gradcache._compat import compiled_module
from gradcache._errors import UsageError

MODEL_RECIPE = (
    "Say how to call it with `forward=`. For (input, label) batches: "
    "`step(model, batches, loss_fn, forward=lambda model, b: (model(b[0]), b[1]))`, "
    "which calls `loss_fn(outputs, labels)`."
)
LOSS_RECIPE = (
    "Select what the loss needs with `forward=`, for example "
    "`forward=lambda model, b: model(**b).pooler_output`."
)
NEGATIVES_RECIPE = (
    "If the last outputs are several columns of negatives, use a loss that takes them: "
    "`InfoNCELoss()`, or for both directions `InfoNCELoss(symmetric=True)`."
)


class Parts(list[Any]):
    """A list that `split` has read as the parts of a batch. It is passed as a plain list is."""


def call_model(model: nn.Module, batch: Any) -> Any:
    return _call(model, batch, "The model cannot take this micro-batch", MODEL_RECIPE)


def call_loss(loss_fn: Callable[..., Any], outputs: Any) -> Tensor:
    return call_loss_with_aux(loss_fn, outputs, has_aux=False)[0]


def call_loss_with_aux(
    loss_fn: Callable[..., Any], outputs: Any, has_aux: bool
) -> tuple[Tensor, Any]:
    """The scalar loss, and whatever else `loss_fn` returned, detached."""
    arguments = outputs if type(outputs) in (tuple, list) else (outputs,)
    recipe = f"{LOSS_RECIPE} {NEGATIVES_RECIPE}" if _are_columns(arguments) else LOSS_RECIPE
    try:
        result = _call(loss_fn, outputs, "The loss cannot take the model's output", recipe)
    except (TypeError, AttributeError, UsageError) as error:
        if not (any(each is None for each in arguments) and "NoneType" in str(error)):
            raise
        raise UsageError(
            f"The forward returned None, and the loss failed on it ({error}). Make the model, or "
            "the function in `forward=`, return what the loss needs."
        ) from error
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if has_aux and not is_pair:
        raise UsageError(
            f"With has_aux=True, `loss_fn` must return a pair (loss, aux), but it returned a "
            f"{type(result).__name__}. Put several extra values in one dict, or drop `has_aux`."
        )
    if is_pair and not has_aux:
        raise UsageError(
            f"The loss must be a scalar tensor, but `loss_fn` returned a {type(result).__name__} "
            "of two values. Pass has_aux=True to minimise the first and get the second back."
        )
    loss, aux = result if has_aux else (result, None)
    return _scalar(loss), _tree.map_tensors(Tensor.detach, aux)


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise UsageError(
            f"The loss must be a scalar tensor, but `loss_fn` returned a {type(loss).__name__}. "
            "Return the one tensor to minimise, without `.item()`. To get other values back too, "
            "return `(loss, values)` and pass has_aux=True."
        )
    if loss.is_complex():
        raise UsageError("The loss must be real, but is complex. Take its `.real` or `.abs()`.")
    if loss.numel() != 1:
        raise UsageError(
            f"The loss must be a scalar, but has shape {tuple(loss.shape)}. "
            "Reduce it with `.mean()` or `.sum()`."
        )
    return loss


def _are_columns(outputs: Any) -> bool:
    """Whether these look like the embeddings of queries, positives and several negatives."""
    shapes = {each.shape if type(each) is Tensor else None for each in outputs}
    return len(outputs) > 3 and len(shapes) == 1 and None not in shapes


def _call(function: Callable[..., Any], value: Any, problem: str, recipe: str) -> Any:
    args: Any = ()
    kwargs: Any = {}
    if type(value) in (tuple, list, Parts):
        args = value
    elif type(value) is not Tensor and isinstance(value, Mapping):
        kwargs = value
    else:
        args = (value,)
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if accepts(function, args, kwargs):
            raise  # The fault lies deeper.
        given = f"the keywords {list(kwargs)}" if kwargs else f"{len(args)} positional argument(s)"
        raise UsageError(f"{problem}, passed as {given}: {error}. {recipe}") from error


def accepts(function: Callable[..., Any], args: Any, kwargs: Any, inside: bool = True) -> bool:
    """Whether the arguments fit; with `inside`, the function inside any decorators."""
    if isinstance(function, nn.Module):
        function = _unwrap(function).forward
    try:
        inspect.signature(function, follow_wrapped=inside).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A built-in without a signature.
        pass
    return True


def _unwrap(model: nn.Module) -> nn.Module:
    """The module that gets the arguments, inside `torch.compile` and any wrapper that takes all."""
    if (compiled := compiled_module(model)) is not None:
        return _unwrap(compiled)
    if not isinstance(inner := getattr(model, "module", None), nn.Module):
        return model
    kinds = {each.kind for each in inspect.signature(model.forward).parameters.values()}
    takes_all = kinds == {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    return _unwrap(inner) if takes_all else model
