"""The constructor and call of luyug/GradCache, on this library's `step`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from gradcache._calling import Parts, accepts
from gradcache._errors import UsageError
from gradcache._inputs.splitting import MicroBatches, split
from gradcache._options import Options
from gradcache._step import step

__all__ = ["GradCache"]

# Subclasses of the original override these phases. The engine has its own, and would ignore them.
_PHASES = ("forward_no_grad", "build_cache", "forward_backward")


class GradCache:
    """A stand-in for `grad_cache.GradCache`. Calling it adds the whole batch's gradient to `.grad`.

    Each argument becomes an attribute, which may be reassigned between calls. `split_inputs`,
    `model_call`, `get_reps` and `compute_loss` may be overridden.

    Args:
        models: One encoder for each input: a module, or a method of one. They may repeat.
        chunk_sizes: The rows in a micro-batch, for all encoders or for each.
        loss_fn: Takes one representation for each encoder, and the call's keywords.
        split_input_fn: `split_input_fn(model_input, chunk_size)` returns the micro-batches. By
            default `gradcache.split` cuts them.
        get_rep_fn: Takes the representation out of an encoder's output.
        fp16: Run the encoders and the loss under float16 autocast, and scale the gradients.
        scaler: The GradScaler that `fp16` needs. Without `fp16` it is not used.
        **options: Further options of `gradcache.step`, such as `memory` or `batch_norm`.

    >>> encoder, (x, y) = nn.Linear(8, 4), torch.randn(2, 32, 8)
    >>> cache = GradCache([encoder, encoder], [4, 2], nn.functional.mse_loss)
    >>> cache(x, y, reduction="sum").requires_grad, encoder.weight.grad.shape
    (False, torch.Size([4, 8]))
    """

    def __init__(
        self,
        models: Sequence[Any],
        chunk_sizes: int | Sequence[int],
        loss_fn: Callable[..., Tensor],
        split_input_fn: Callable[[Any, int], Iterable[Any]] | None = None,
        get_rep_fn: Callable[[Any], Any] | None = None,
        fp16: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        **options: Any,
    ) -> None:
        self.models = models
        self.chunk_sizes = _sizes(chunk_sizes, len(_modules(models)))
        self.loss_fn, self.split_input_fn, self.get_rep_fn = loss_fn, split_input_fn, get_rep_fn
        self.fp16, self.scaler = fp16, scaler
        self._options = options
        self._check_settings()

    def __call__(self, *model_inputs: Any, **keywords: Any) -> Tensor:
        """The same as `cache_step`."""
        return self.cache_step(*model_inputs, **keywords)

    def cache_step(
        self, *model_inputs: Any, no_sync_except_last: bool = False, **loss_kwargs: Any
    ) -> Tensor:
        """Add the gradient to `.grad`, and return what `loss_fn` did, detached and unscaled.

        Args:
            model_inputs: One whole batch for each encoder, in the order of `models`.
            no_sync_except_last: Has no effect, because DDP always reduces once in a step.
            loss_kwargs: Passed on to `loss_fn`.
        """
        self._check_settings()
        modules = _modules(self.models)
        sizes = _sizes(self.chunk_sizes, len(modules))
        if len(model_inputs) != len(modules):
            raise UsageError(
                f"`models` has {len(modules)} encoder(s), but the call has {len(model_inputs)} "
                "input(s). Pass one for each, as in `cache(queries, passages)`, and pass the "
                "loss's other arguments by keyword. List a shared encoder once for each input."
            )
        streams = list(map(self._micro_batches, model_inputs, sizes))
        # `step` searches its callables for the modules and weights that they use, a few lookups
        # deep. So it gets the user's own functions where it can, and not this object.
        get_rep = self.get_reps if self._overrides("get_reps") else self.get_rep_fn
        forwards = [partial(_encode, model, self.model_call, get_rep) for model in self.models]
        loss_fn = self.compute_loss if self._overrides("compute_loss") else self.loss_fn
        _check_loss(loss_fn, len(modules), loss_kwargs)
        loss_fn = partial(loss_fn, **loss_kwargs) if loss_kwargs else loss_fn
        scaler = self.scaler if self.fp16 else None
        kinds = {x.device.type for m in modules for x in m.parameters()} if self.fp16 else ()
        with ExitStack() as autocasts:
            for device_type in filter(torch.amp.is_autocast_available, kinds):
                autocasts.enter_context(torch.autocast(device_type, torch.float16))
            return step(modules, streams, loss_fn, forward=forwards, scaler=scaler, **self._options)

    def split_inputs(self, model_input: Any, chunk_size: int) -> Iterable[Any]:
        """Cut one encoder's input into micro-batches."""
        if self.split_input_fn is not None:
            return self.split_input_fn(model_input, chunk_size)
        try:
            return split(_marked(model_input), chunk_size)
        except UsageError as error:
            raise UsageError(
                "An input could not be cut into chunks. Pass a `split_input_fn(model_input, "
                f"chunk_size)` that returns a list of them. The reason: {error}"
            ) from error

    @staticmethod
    def model_call(model: Any, model_input: Any) -> Any:
        """Call an encoder on a micro-batch: a tensor, a list, a mapping or `(args, kwargs)`."""
        args, kwargs = _arguments(model_input)
        try:
            return model(*args, **kwargs)
        except TypeError as error:
            if accepts(model, args, kwargs):
                raise  # The fault lies deeper.
            raise UsageError(
                f"The encoder cannot take {len(args)} positional argument(s) and the keywords "
                f"{list(kwargs)}: {error}. A list is passed as `model(*x)` and a mapping as "
                "`model(**x)`. To pass either as one argument, put it in a list: `[x]`."
            ) from error

    def get_reps(self, model_out: Any) -> Any:
        """Take the representation out of an encoder's output."""
        return model_out if self.get_rep_fn is None else self.get_rep_fn(model_out)

    def compute_loss(self, *reps: Any, **loss_kwargs: Any) -> Tensor:
        """The loss of the whole batch's representations."""
        return self.loss_fn(*reps, **loss_kwargs)

    def _micro_batches(self, model_input: Any, size: int) -> MicroBatches:
        chunks = self.split_inputs(model_input, size)
        if isinstance(chunks, MicroBatches):
            return chunks
        if isinstance(chunks, (Tensor, Mapping, str)) or not isinstance(chunks, Iterable):
            raise UsageError(
                f"`split_input_fn` returned one {type(chunks).__name__}. Return a list with one "
                "input for each chunk, such as `list(x.split(chunk_size))`."
            )
        return MicroBatches(chunks if self._overrides("model_call") else map(_marked, chunks))

    def _overrides(self, name: str) -> bool:
        """Whether a subclass, or an assignment to this object, has replaced the method."""
        own = getattr(GradCache, name, None)
        return name in vars(self) or getattr(type(self), name, None) is not own

    def _check_settings(self) -> None:
        for name in filter(self._overrides, _PHASES):
            raise UsageError(
                f"`{name}` is overridden, but this class runs the passes itself and would never "
                "call it. Move the change into `split_inputs`, `model_call`, `get_reps` or "
                "`compute_loss`. Where a framework must call `backward`, use "
                "`gradcache.cached_loss`."
            )
        is_loss = callable(self.loss_fn) and not isinstance(self.loss_fn, type)
        if not (is_loss or self._overrides("compute_loss")):
            raise UsageError(
                "`loss_fn` must be a function or a loss object, such as `InfoNCELoss()`, but is "
                f"{self.loss_fn!r:.60}."
            )
        _check_function("split_input_fn", self.split_input_fn, "model_input", "chunk_size")
        _check_function("get_rep_fn", self.get_rep_fn, "model_output")
        if self.fp16 and self.scaler is None:
            raise UsageError(
                "With `fp16=True`, small gradients vanish unless they are scaled. Pass "
                '`scaler=torch.amp.GradScaler("cuda")`, or in a Trainer `self.accelerator.scaler`.'
            )
        if "forward" in self._options:
            raise UsageError(
                "GradCache calls the encoders itself, and takes no `forward=`. Use `get_rep_fn` to "
                "select an output, or override `model_call`."
            )
        Options.of(self._options | {"scaler": self.scaler if self.fp16 else None})


def _encode(encoder: Any, call: Any, get_rep: Any, module: nn.Module, chunk: Any) -> Any:
    """A tower's forward. The encoder is the `module` that `step` passes, or one of its methods."""
    output = call(encoder, chunk)
    if get_rep is not None and (output := get_rep(output)) is None:
        raise UsageError("`get_rep_fn` returned None. Return the tensor that the loss needs.")
    return output


def _is_args_and_kwargs(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return is_pair and isinstance(value[0], (list, tuple)) and isinstance(value[1], Mapping)


def _arguments(model_input: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if _is_args_and_kwargs(model_input):
        return model_input
    if isinstance(model_input, Mapping):
        return (), model_input
    return model_input if isinstance(model_input, (list, tuple)) else (model_input,), {}


def _marked(model_input: Any) -> Any:
    """The same input, with a type that tells a list of arguments from a list of samples."""
    if _is_args_and_kwargs(model_input):
        return Parts(model_input[0]), model_input[1]
    return Parts(model_input) if type(model_input) is list else model_input


def _modules(models: Any) -> list[nn.Module]:
    if not isinstance(models, (list, tuple, nn.ModuleList)) or len(models) == 0:
        raise UsageError(
            "`models` must be a list with one encoder for each input, such as `[model, model]`, "
            f"but is {models!r:.60}."
        )
    modules: list[Any] = [
        m if isinstance(m, nn.Module) else getattr(m, "__self__", m) for m in models
    ]
    for index, module in enumerate(modules):
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"`models[{index}]` must be an nn.Module or a method of one, but is "
                f"{models[index]!r:.60}. Call it from the `forward` of a module, and pass that."
            )
    return modules


def _sizes(chunk_sizes: Any, count: int) -> list[int]:
    is_one = isinstance(chunk_sizes, str) or not isinstance(chunk_sizes, Iterable)
    sizes = [chunk_sizes] * count if is_one else list(chunk_sizes)
    are_counts = all(isinstance(n, Integral) and n is not True and int(n) > 0 for n in sizes)
    if len(sizes) != count or not are_counts:
        raise UsageError(
            "`chunk_sizes` must be a whole number of at least 1, or a list with one for each of "
            f"the {count} encoder(s), but is {chunk_sizes!r:.60}."
        )
    return sizes


def _check_function(name: str, function: Any, *parameters: str) -> None:
    if function is not None and not (
        callable(function) and accepts(function, parameters, {}, inside=False)
    ):
        raise UsageError(
            f"`{name}` must be None or a function of ({', '.join(parameters)}), but is "
            f"{function!r:.60}."
        )


def _check_loss(loss_fn: Any, count: int, keywords: dict[str, Any]) -> None:
    # A module with a `__call__` of its own may take other arguments than its `forward`.
    if isinstance(loss_fn, nn.Module) and type(loss_fn).__call__ is not nn.Module.__call__:
        return
    if not accepts(loss_fn, [None] * count, keywords, inside=False):
        raise UsageError(
            f"`loss_fn` cannot take {count} representation(s) and the keywords {list(keywords)}. "
            "It gets one positional argument for each encoder, and every keyword of the call "
            "except `no_sync_except_last`. Change the loss or the call."
        )
