"""A Hugging Face `Trainer` whose batches may be larger than the device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from gradcache import _tree, cached_loss, split
from gradcache._arguments import for_each
from gradcache._errors import InexactError, UsageError
from gradcache._model.inventory import Inventory
from gradcache._options import Forwards, Options
from gradcache._parallel import ddp
from gradcache._ranks.communicator import alone
from gradcache.integrations._extras import needs_extra

with needs_extra("transformers"):
    from accelerate.utils import broadcast
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_pt_utils import find_batch_size

    from gradcache.integrations._dealing import dealing_loader
    from gradcache.integrations._tails import (
        Tail,
        finding_tail,
        refuse_copies_in_one_batch,
        refuse_unknown_filling,
    )

__all__ = ["CachedTrainer"]

_LOSS_FILE = "loss.pt"


class CachedTrainer(Trainer):
    """A `Trainer` that takes each batch's loss with `cached_loss`. The batch stays on the host.

    Other arguments are the `Trainer`'s.

    Args:
        loss_fn: The loss of the joined outputs. If it is a module, its parameters are optimised,
            clipped, averaged over ranks, saved and resumed with the model's.
        micro_batch, tokens: `split`'s size and tokens. With towers, one for all or one for each.
        towers: For each key of the batch, the model or the part of it that encodes that entry.
            The loss gets one argument for each, in this order.
        forward: `forward(model, micro_batch)`, where the model or tower is not wrapped.
        options: More keywords for `cached_loss`, such as `memory`.
    """

    def __init__(
        self,
        *args: Any,
        loss_fn: Callable[..., Tensor],
        micro_batch: int | str | Sequence[int | str | None] | None = None,
        tokens: int | Sequence[int | None] | None = None,
        towers: Mapping[str, nn.Module] | None = None,
        forward: Forwards = None,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if micro_batch is None and tokens is None:
            raise UsageError("Say how much fits on the device, with `micro_batch=` or `tokens=`.")
        self._options = {"forward": forward, **(options or {})}
        Options.of(self._options)
        self._tail: Tail | None = None
        self._loss_module = loss_fn if isinstance(loss_fn, nn.Module) else nn.Module()
        self._first_loss: _SavedLoss | None = None
        super().__init__(*args, **kwargs)
        self.loss_fn, self._towers = loss_fn, towers
        self._micro_batch, self._tokens = micro_batch, tokens
        _refuse_unsupported(self)
        _check_towers(self.model, towers)
        # Otherwise a batch with `labels` is not divided by the number of accumulation steps.
        self.model_accepts_loss_kwargs = False
        if towers or forward:  # The model's signature no longer says which columns are used.
            self.args.remove_unused_columns = False
        self._adopt_loss()

    # Training and evaluation take their loss from `cached_loss`.

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        received: list[Any] = []
        loss_fn = partial(_record, self.loss_fn, received) if return_outputs else self.loss_fn
        self._loss_module.train(self.model.training)
        options = {"scaler": self.accelerator.scaler, **self._options}
        call = partial(cached_loss, *self._streams(inputs), loss_fn, **options)
        # Accelerate's own autocast is inside `forward`, which towers and methods do not pass.
        with self.accelerator.autocast():
            if isinstance(model, DistributedDataParallel):
                call = partial(ddp.as_forward, model, call)
            loss = call().reshape(())
        return (loss, tuple(received)) if return_outputs else loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        known = {*self.model.parameters(), *self._loss_module.parameters()}
        for leaf in Inventory(self.loss_fn, self._options["forward"]).weights:
            if leaf not in known and leaf.grad is not None:
                raise UsageError(
                    f"`loss_fn` or `forward` uses a parameter of shape {tuple(leaf.shape)} that "
                    "the trainer cannot optimise or save. Make it part of the model, or make the "
                    "loss an nn.Module that owns it."
                )
        return loss

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with finding_tail(dataloader, self.accelerator.num_processes) as self._tail:
                return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._tail = None

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, **_: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        """The predictions are the tensors with rows that the loss was given."""
        of_tail = self._loss_of_tail(model, inputs)
        if prediction_loss_only:
            return self.compute_loss(model, inputs) if of_tail is None else of_tail, None, None
        loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        loss = loss if of_tail is None else of_tail
        rows = len(outputs[0])
        outputs = tuple(output for output in outputs if len(output) == rows)
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        # Without labels the Trainer would not call `compute_metrics`.
        labels = torch.zeros(rows, dtype=torch.long) if labels is None else labels
        return loss, outputs if len(outputs) > 1 else outputs[0], labels.to(loss.device)

    def _loss_of_tail(self, model: nn.Module, inputs: Any) -> Tensor | None:
        """The loss of the real samples, if this is a short last batch on several ranks."""
        accelerator, loader = self.accelerator, self.callback_handler.eval_dataloader
        rank, ranks = accelerator.process_index, accelerator.num_processes
        if not getattr(loader, "end_of_dataloader", False):
            return None
        # The Trainer keeps `remainder` predictions of the last batch, and weights its loss by it.
        if self._tail is None:
            refuse_unknown_filling(loader, ranks)
            if ranks == 1 and loader.remainder == -1:
                loader.remainder = find_batch_size(inputs) or -1
            return None
        loader.remainder = count = len(self._tail.samples)
        if not count:
            return None
        is_too_short = count < ranks  # A rank would have no sample, so each takes all by itself.
        batch, rows = self._tail.share(0, 1) if is_too_short else self._tail.share(rank, ranks)
        with alone() if is_too_short else nullcontext():
            loss = self.compute_loss(model, batch)
        return loss if is_too_short else accelerator.reduce(loss * (rows / count), "sum")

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

    # These two keep the batch on the host. The loader and the Trainer would each move all of it.

    def _get_dataloader(
        self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any
    ) -> Any:
        accelerator = self.accelerator
        before, accelerator.device_placement = accelerator.device_placement, False
        try:
            loader = super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        finally:
            accelerator.device_placement = before
        if isinstance(dataset, IterableDataset) and accelerator.num_processes > 1:
            reads_once = accelerator.dispatch_batches is None
            if reads_once or not is_training:
                loader = dealing_loader(dataset, loader, reads_once, is_training)
                if (key := kwargs.get("dataloader_key")) in getattr(self, "_eval_dataloaders", {}):
                    self._eval_dataloaders[key] = loader
        elif is_training:
            refuse_copies_in_one_batch(loader)
        return loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    # The loss's parameters are kept out of the model, so that it is saved as it always is.

    def _adopt_loss(self) -> None:
        self._loss_module.to(self.args.device)
        broadcast([tensor.detach() for tensor in self._loss_state().values()])
        self.add_callback(_ZeroGradients(self._loss_module))

    def create_accelerator_and_postprocess(self) -> None:
        """A search for hyperparameters calls this again for each trial."""
        super().create_accelerator_and_postprocess()
        clip = self.accelerator.clip_grad_norm_

        def clip_with_loss(parameters: Iterable[Tensor], *args: Any, **kwargs: Any) -> Tensor:
            return clip([*parameters, *self._loss_parameters()], *args, **kwargs)

        self.accelerator.clip_grad_norm_ = clip_with_loss

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Each new model starts with the loss that the first call of `train` found."""
        if not hasattr(self, "loss_fn"):  # The Trainer's own constructor is calling.
            return super().call_model_init(*args, **kwargs)
        self._first_loss = self._first_loss or _SavedLoss(self._loss_module, self.model)
        self._first_loss.restore()
        model = super().call_model_init(*args, **kwargs)
        _check_towers(model, self._towers)
        return model

    def _loss_state(self) -> dict[str, Tensor]:
        """The loss's parameters and buffers, less any that are the model's."""
        shared = {*self.model.parameters(), *self.model.buffers()}
        state = self._loss_module.state_dict(keep_vars=True)
        return {key: x for key, x in state.items() if isinstance(x, Tensor) and x not in shared}

    def _loss_parameters(self) -> list[Tensor]:
        return [x for x in dict.fromkeys(self._loss_state().values()) if x.requires_grad]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_given = self.optimizer is not None
        optimizer = super().create_optimizer(*args, **kwargs)
        known = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if missing := [x for x in self._loss_parameters() if x not in known]:
            if is_given:
                raise UsageError(
                    "The optimizer lacks the loss's parameters. Give it `loss_fn.parameters()` "
                    "too, or freeze them."
                )
            optimizer.add_param_group({"params": missing, "weight_decay": 0.0})
        return optimizer

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save and (state := self._loss_state()):
            directory = Path(output_dir or self.args.output_dir)
            directory.mkdir(parents=True, exist_ok=True)
            torch.save({key: x.detach().cpu() for key, x in state.items()}, directory / _LOSS_FILE)
        super().save_model(output_dir, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._load_loss(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_loss(self.state.best_model_checkpoint)

    def _load_loss(self, checkpoint: str) -> None:
        file, expected = Path(checkpoint, _LOSS_FILE), list(self._loss_state())
        state = torch.load(file, weights_only=True) if file.exists() else {}
        if set(state) != set(expected):
            raise UsageError(
                f"The loss has the state {expected}, but {checkpoint} holds {list(state)}. Resume "
                "with the loss that it was saved with, or load the model and start a new run."
            )
        self._loss_module.load_state_dict(state, strict=False)


class _SavedLoss:
    """Copies of a loss's parameters, buffers and extra state, less any that are the model's."""

    def __init__(self, loss: nn.Module, model: nn.Module | None) -> None:
        shared = {*model.modules(), *model.parameters()} if model is not None else set()
        own = [module for module in loss.modules() if module not in shared]
        self._parameters = {x: x.detach().clone() for x in loss.parameters() if x not in shared}
        self._buffers = {module: deepcopy(module._buffers) for module in own}
        with_extra = (m for m in own if type(m).get_extra_state is not nn.Module.get_extra_state)
        self._extra = {module: deepcopy(module.get_extra_state()) for module in with_extra}

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, value in self._parameters.items():
            parameter.copy_(value)
        for module, buffers in self._buffers.items():
            module._buffers.update(deepcopy(buffers))  # A queue may have grown since.
        for module, state in self._extra.items():
            module.set_extra_state(deepcopy(state))


class _ZeroGradients(TrainerCallback):
    """Clears the loss's gradients after each update. The Trainer clears only the model's."""

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._loss.zero_grad()

    on_train_begin = on_step_end


def _record(
    loss_fn: Callable[..., Tensor], received: list[Any], /, *args: Any, **kwargs: Any
) -> Tensor:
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


def _refuse_unsupported(trainer: Trainer) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    optimizer = getattr(args.optim, "value", args.optim)
    mesh = getattr(accelerator, "parallelism_config", None)
    use_ddp = "Use plain data parallelism: one process for each device, started with torchrun."
    for name, is_used, remedy in [
        ("DeepSpeed", trainer.is_deepspeed_enabled, use_ddp),
        ("FSDP", trainer.is_fsdp_enabled or args.fsdp, use_ddp),
        (kind, kind != "NO" and not kind.startswith("MULTI_"), use_ddp),
        ("a parallelism_config", mesh and mesh.total_size != mesh.dp_replicate_size, use_ddp),
        (
            "a model sharded at load time",
            any(hasattr(x, "device_mesh") for x in trainer.model.parameters()),
            use_ddp,
        ),
        ("nn.DataParallel (several GPUs in one process)", args.n_gpu > 1, use_ddp),
        ("fp8", accelerator.mixed_precision == "fp8", "Use bf16."),
        (
            f"{optimizer}, which updates inside the backward pass",
            "lomo" in optimizer or "layerwise" in optimizer,
            "Choose another `optim`.",
        ),
    ]:
        if is_used:
            raise InexactError(f"CachedTrainer has not been shown exact with {name}. {remedy}")
    for name, is_used, remedy in [
        ("compute_loss_func", trainer.compute_loss_func, "Pass the loss as `loss_fn`."),
        ("label_smoothing_factor", args.label_smoothing_factor, "Smooth in `loss_fn`."),
        ("dispatch_batches", accelerator.dispatch_batches, "It moves the batch: leave it unset."),
        (
            "torch_compile",
            accelerator.state.dynamo_plugin.backend.value != "NO",
            "Call `.compile()` on the model or on each tower.",
        ),
    ]:
        if is_used:
            raise UsageError(f"CachedTrainer does not take `{name}`. {remedy}")
