"""A Hugging Face `Trainer` whose batches may be larger than the device."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcache import _tree, cached_loss, split
from gradcache._arguments import for_each
from gradcache._calling import call_model
from gradcache._distributed import as_root_forward, ddp
from gradcache._errors import InexactError, UsageError
from gradcache._options import Forwards, Options
from gradcache._reachable import Reachable
from gradcache._state.buffers import Buffers
from gradcache.integrations import needs_extra

with needs_extra("transformers"):
    from gradcache.integrations._trainer_data import HostLoading
    from gradcache.integrations._trainer_evaluation import Evaluation, Means
    from gradcache.integrations._trainer_loss import LossTrainer, scalar_metrics

__all__ = ["CachedTrainer"]

_USE_RANKS = "Start one process for each device with torchrun, under DDP, FSDP2 or DeepSpeed."


class CachedTrainer(Evaluation, HostLoading, LossTrainer):
    """A `Trainer` that takes each batch's loss with `cached_loss`. The batch stays on the host.

    Other arguments are the `Trainer`'s.

    Args:
        loss_fn: The loss of the joined outputs. If it is a module, its parameters are optimised,
            clipped, averaged over ranks, saved and resumed with the model's.
        micro_batch, tokens: `split`'s size and tokens. With towers, one for all or one for each.
        towers: For each key of the batch, the model or the part of it that encodes that entry.
            The loss gets one argument for each, in this order.
        forward: `forward(model, micro_batch)`, where the model or tower is not wrapped.
        has_aux: `loss_fn` returns `(loss, metrics)`, and that dict of scalars is logged.
        options: More keywords for `cached_loss`, such as `memory`.

    >>> import contextlib, tempfile, torch
    >>> from transformers import TrainingArguments
    >>> model, samples = torch.nn.Linear(4, 2), [{"input": torch.randn(4)} for _ in range(8)]
    >>> with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(None):
    ...     args = TrainingArguments(out, per_device_train_batch_size=8, max_steps=1)
    ...     options = {"train_dataset": samples, "loss_fn": torch.var, "micro_batch": 2}
    ...     result = CachedTrainer(model, args, **options).train()
    >>> result.global_step
    1
    """

    def __init__(
        self,
        *args: Any,
        loss_fn: Callable[..., Any],
        micro_batch: int | str | Sequence[int | str | None] | None = None,
        tokens: int | Sequence[int | None] | None = None,
        towers: Mapping[str, nn.Module] | None = None,
        forward: Forwards = None,
        has_aux: bool = False,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if micro_batch is None and tokens is None:
            raise UsageError("Say how much fits on the device, with `micro_batch=` or `tokens=`.")
        self._options = {"forward": forward, "has_aux": has_aux, **(options or {})}
        Options.of(self._options)
        self._metrics, self._has_metrics = {}, bool(self._options["has_aux"])
        self._means, self._training_means = Means(), Means()
        self._loss_module = loss_fn if isinstance(loss_fn, nn.Module) else nn.Module()
        self._reset_loss: Callable[[], None] | None = None
        super().__init__(*args, **kwargs)
        self.loss_fn, self._towers = loss_fn, towers
        self._micro_batch, self._tokens = micro_batch, tokens
        _refuse_unsupported(self)
        _check_towers(self.model, towers)
        if self.is_fsdp_enabled:
            _refuse_shared_parameters(self.model, self._loss_module)
        # Otherwise a batch with `labels` is not divided by the number of accumulation steps.
        self.model_accepts_loss_kwargs = False
        if towers or forward:  # The model's signature no longer says which columns are used.
            self.args.remove_unused_columns = False
        self._loss_module.to(self.args.device)
        self._adopt_loss()

    def _tensors_of_loss(self) -> dict[str, Tensor]:
        state = self._loss_module.state_dict(keep_vars=True)
        return {key: x for key, x in state.items() if isinstance(x, Tensor)}

    def _set_loss_state(self, state: dict[str, Tensor]) -> None:
        self._loss_module.load_state_dict(state, strict=False)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Each new model starts with the loss that the first call of `train` found."""
        if not hasattr(self, "loss_fn"):  # The Trainer's own constructor is calling.
            return super().call_model_init(*args, **kwargs)
        self._reset_loss = self._reset_loss or _saved(self._loss_module, self.model)
        self._reset_loss()
        model = super().call_model_init(*args, **kwargs)
        _check_towers(model, self._towers)
        return model

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        """The loss of one batch. With `return_outputs`, also the tensors that `loss_fn` got."""
        received: list[Any] = []
        loss_fn = partial(_record, self.loss_fn, received) if return_outputs else self.loss_fn
        self._loss_module.train(self.model.training)
        models, batches = self._streams(inputs)
        options = {"scaler": self.accelerator.scaler, **self._options}
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            options = {"device": self.args.device, **options}  # The shards may be on the host.
            if self._towers or options["forward"]:
                options["forward"] = self._through_wrapper(options["forward"])
            else:
                models = self.model_wrapped

        def call() -> Tensor:
            result = cached_loss(models, batches, loss_fn, **options)
            loss, aux = result if self._has_metrics else (result, {})
            self._metrics = scalar_metrics(aux, loss.device)
            return loss

        # Accelerate's own autocast is inside `forward`, which towers and methods do not pass.
        with self.accelerator.autocast():
            is_ddp = isinstance(model, DistributedDataParallel)
            loss = (ddp.as_forward(model, call) if is_ddp else call()).reshape(())
        return (loss, tuple(received)) if return_outputs else loss

    def _through_wrapper(self, forward: Any) -> Any:
        if isinstance(forward, (tuple, list)):
            return tuple(map(self._through_wrapper, forward))
        return partial(as_root_forward, self.model_wrapped, forward or call_model)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self._training_means.add(self._metrics, 1)
        known = {*self.model.parameters(), *self._loss_module.parameters()}
        for leaf in Reachable(self.loss_fn, self._options["forward"]).weights:
            if leaf not in known and leaf.grad is not None:
                raise UsageError(
                    f"`loss_fn` or `forward` uses a parameter of shape {tuple(leaf.shape)} that "
                    "the trainer cannot optimise or save. Make it part of the model, or make the "
                    "loss an nn.Module that owns it."
                )
        return loss

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._training_means = Means()
        return super().train(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._has_metrics:
            for name, mean in self._training_means.take().items():
                logs.setdefault(name, mean)
        super().log(logs, *args, **kwargs)

    def _streams(self, batch: Any) -> tuple[Any, Any]:
        """`cached_loss`'s model and batches."""
        if not self._towers:
            return self.model, split(batch, self._micro_batch, tokens=self._tokens)  # type: ignore[arg-type]
        keys = list(batch) if isinstance(batch, Mapping) else []
        if missing := [key for key in self._towers if key not in keys]:
            raise UsageError(
                f"`towers` names {missing}, but the batch's keys are {keys}. Have the data "
                "collator return a mapping with one entry for each tower."
            )
        sizes = for_each(self._micro_batch, "micro_batch", len(self._towers))
        limits = for_each(self._tokens, "tokens", len(self._towers))
        return tuple(self._towers.values()), [
            split(batch[key], size, tokens=tokens)
            for key, size, tokens in zip(self._towers, sizes, limits, strict=True)
        ]


def _record(loss_fn: Callable[..., Any], received: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    leaves, _ = _tree.flatten((args, kwargs))
    received[:] = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
    return loss_fn(*args, **kwargs)


def _check_towers(model: nn.Module, towers: Mapping[str, nn.Module] | None) -> None:
    if towers is None:
        return
    parts = list(model.modules())
    if not isinstance(towers, Mapping) or any(tower not in parts for tower in towers.values()):
        raise UsageError(
            "`towers` must map keys of the batch to the model or its submodules, as in "
            '{"image": model.visual, "text": model.text}: only those are optimised and saved. '
            "Hold separate networks in an nn.ModuleDict, and pass it as `model`, not `model_init`."
        )


def _refuse_shared_parameters(model: nn.Module, loss: nn.Module) -> None:
    """FSDP puts new parameters in the model's modules, and the loss would keep the old one."""
    own = set(loss.modules()) - set(model.modules())
    held = {parameter for module in own for parameter in module.parameters(recurse=False)}
    if not held.isdisjoint(model.parameters()):
        raise UsageError(
            "The loss holds one of the model's parameters, which FSDP replaces with a shard. "
            "Return it from the model's forward, or give the loss a parameter of its own."
        )


def _refuse_unsupported(trainer: CachedTrainer) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    optimizer = getattr(args.optim, "value", args.optim)
    mesh = getattr(accelerator, "parallelism_config", None)
    if kind not in ("NO", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):
        raise _untested(kind)
    if kind == "FSDP" and not accelerator.is_fsdp2:
        remedy = 'Use FSDP2: fsdp_config={"version": 2}.'
        raise _untested("FSDP1, which would end its backward pass at the first replay", remedy)
    if mesh and mesh.total_size != mesh.dp_replicate_size * mesh.dp_shard_size:
        raise _untested("tensor, context or sequence parallelism")
    if kind != "FSDP" and any(hasattr(x, "device_mesh") for x in trainer.model.parameters()):
        remedy = "Load the whole model, and let the trainer shard it with `fsdp=` or `deepspeed=`."
        raise _untested("a model sharded at load time", remedy)
    if args.n_gpu > 1:
        raise _untested("nn.DataParallel (several GPUs in one process)")
    if accelerator.mixed_precision == "fp8":
        raise _untested("fp8", "Use bf16.")
    if "lomo" in optimizer or "layerwise" in optimizer:
        remedy = "Choose another `optim`."
        raise _untested(f"{optimizer}, which updates inside the backward pass", remedy)
    compiles = accelerator.state.dynamo_plugin.backend.value != "NO"
    for name, is_used, remedy in [
        ("compute_loss_func", trainer.compute_loss_func, "Pass the loss as `loss_fn`."),
        ("label_smoothing_factor", args.label_smoothing_factor, "Smooth in `loss_fn`."),
        ("dispatch_batches", accelerator.dispatch_batches, "It moves the batch: leave it unset."),
        ("torch_compile", compiles, "Call `.compile()` on the model or on each tower."),
    ]:
        if is_used:
            raise UsageError(f"CachedTrainer does not take `{name}`. {remedy}")


def _untested(name: str, remedy: str = _USE_RANKS) -> InexactError:
    return InexactError(f"CachedTrainer has not been shown exact with {name}. {remedy}")


def _saved(loss: nn.Module, model: nn.Module | None) -> Callable[[], None]:
    """A function that gives the loss its present state back, less what is the model's."""
    shared = {*model.modules(), *model.parameters()} if model is not None else set()
    own = [module for module in loss.modules() if module not in shared]
    tensors = Buffers(own, (x for x in loss.parameters() if x not in shared))
    with_extra = (m for m in own if type(m).get_extra_state is not nn.Module.get_extra_state)
    extra = {module: deepcopy(module.get_extra_state()) for module in with_extra}

    def restore() -> None:
        tensors.restore()
        for module, state in extra.items():
            module.set_extra_state(deepcopy(state))

    return restore
