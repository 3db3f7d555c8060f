"""What a loss brings to a trainer beside its value: parameters, such as a temperature, and metrics.

The parameters are kept out of the model, so that it is saved as it always is. DeepSpeed and FSDP's
checkpoints know only a model's parameters, so for as long as those need it, the model borrows them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from gradcache._compat import parameter_table
from gradcache._distributed.deepspeed import gather_parameters
from gradcache._errors import UsageError

LOSS_FILE = "loss.pt"
_BORROWED = "_of_the_loss_"  # What a borrowed parameter's name in the model starts with.


class LossTrainer(Trainer):
    """A `Trainer` whose loss may have a state of its own. A subclass says what that is."""

    def _tensors_of_loss(self) -> dict[str, Tensor]:
        """The loss's parameters and buffers, by name. Some may be the model's."""
        raise NotImplementedError

    def _set_loss_state(self, state: dict[str, Tensor]) -> None:
        with torch.no_grad():
            for key, tensor in self._loss_state().items():
                tensor.copy_(state[key])

    def _adopt_loss(self) -> None:
        """Call this at the end of the constructor, with the loss on the device."""
        if self.is_deepspeed_enabled and self.model_init and self._loss_parameters():
            raise UsageError(
                "A DeepSpeed engine takes over the loss's parameters, so they cannot start anew "
                "with each `model_init`. Make them part of the model, or freeze them."
            )
        broadcast([tensor.detach() for tensor in self._loss_state().values()])
        self.add_callback(_ZeroGradients(self._loss_parameters))

    def _loss_state(self) -> dict[str, Tensor]:
        """The loss's parameters and buffers, less any that are the model's."""
        named = self.model.named_parameters()
        shared = {*(x for name, x in named if _BORROWED not in name), *self.model.buffers()}
        return {key: x for key, x in self._tensors_of_loss().items() if x not in shared}

    def _loss_parameters(self) -> list[Tensor]:
        return [x for x in dict.fromkeys(self._loss_state().values()) if x.requires_grad]

    @contextmanager
    def _lending_loss(self, is_needed: bool) -> Iterator[None]:
        model, parameters = self.model, self._loss_parameters() if is_needed else []
        borrowed = {f"{_BORROWED}{index}": x for index, x in enumerate(parameters)}
        try:
            parameter_table(model).update(borrowed)
            yield
        finally:
            for name in borrowed:  # ZeRO-3 replaces the table, and keeps the first one.
                for table in (parameter_table(model), vars(model).get("_original_parameters", {})):
                    table.pop(name, None)

    # Optimising.

    def create_accelerator_and_postprocess(self) -> None:
        """A search for hyperparameters calls this again for each trial."""
        super().create_accelerator_and_postprocess()
        clip, prepare = self.accelerator.clip_grad_norm_, self.accelerator.prepare

        def clip_with_loss(parameters: Iterable[Tensor], *args: Any, **kwargs: Any) -> Tensor:
            return clip([*parameters, *self._loss_parameters()], *args, **kwargs)

        def prepare_without_loss(*objects: Any, **kwargs: Any) -> Any:
            """Accelerate looks for a shard of each of the optimizer's parameters in the model."""
            if self.optimizer is None or not any(each is self.optimizer for each in objects):
                return prepare(*objects, **kwargs)
            with _set_aside(self._loss_parameters(), self.optimizer):
                return prepare(*objects, **kwargs)

        self.accelerator.clip_grad_norm_ = clip_with_loss
        if self.is_fsdp_enabled:
            self.accelerator.prepare = prepare_without_loss

    def _mixed_mesh_grad_norm(self, *args: Any) -> Tensor:
        """The Trainer clips here, without Accelerate, if FSDP has left a part unsharded."""
        with self._lending_loss(self.is_fsdp_enabled):
            return super()._mixed_mesh_grad_norm(*args)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        with self._lending_loss(self.is_deepspeed_enabled):
            result = super()._inner_training_loop(batch_size=batch_size, **kwargs)
        gather_parameters(self._loss_parameters())
        return result

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        own = set(self._loss_parameters())
        spared = {name for name, x in model.named_parameters(remove_duplicate=False) if x in own}
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]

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

    # Saving and resuming.

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        gather_parameters(self._loss_parameters())
        if self.args.should_save and (state := self._loss_state()):
            write_state(Path(output_dir or self.args.output_dir, LOSS_FILE), state)
        super().save_model(output_dir, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict:
            state_dict = {key: x for key, x in state_dict.items() if _BORROWED not in key}
        super()._save(output_dir, state_dict=state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._lending_loss(self.is_fsdp_enabled):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._lending_loss(self.is_fsdp_enabled):
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self.is_deepspeed_enabled:  # `_load_from_checkpoint` is not called.
            self._load_loss(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._lending_loss(self.is_fsdp_enabled):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._load_loss(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        with self._lending_loss(self.is_fsdp_enabled):
            super()._load_best_model()
        self._load_loss(self.state.best_model_checkpoint)

    def _load_loss(self, checkpoint: str) -> None:
        remedy = "that it was saved with, or load the model and start a new run"
        state = read_state(Path(checkpoint, LOSS_FILE), self._loss_state(), remedy)
        gather_parameters(self._loss_parameters())
        self._set_loss_state(state)


class _ZeroGradients(TrainerCallback):
    """Clears the loss's gradients after each update. The Trainer clears only the model's."""

    def __init__(self, get_parameters: Callable[[], list[Tensor]]) -> None:
        self._get_parameters = get_parameters

    def on_step_end(self, *_: Any, **__: Any) -> None:
        for parameter in self._get_parameters():
            parameter.grad = None

    on_train_begin = on_step_end


@contextmanager
def _set_aside(parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """In here, the optimizer lacks these parameters. They return in groups of their own."""
    own, kept, aside = set(parameters), [], []
    for group in optimizer.param_groups:
        if found := [x for x in group["params"] if x in own]:
            aside.append(group | {"params": found})
            group["params"] = [x for x in group["params"] if x not in own]
        if group["params"] or not found:
            kept.append(group)
    optimizer.param_groups = kept
    try:
        yield
    finally:
        optimizer.param_groups += aside


def write_state(file: Path, state: dict[str, Tensor]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: x.detach().to("cpu", copy=True) for key, x in state.items()}, file)


def read_state(file: Path, keys: Iterable[str], remedy: str) -> dict[str, Tensor]:
    """The saved state, which must have exactly these keys. A missing file has none."""
    expected, state = list(keys), torch.load(file, weights_only=True) if file.exists() else {}
    if set(state) != set(expected):
        raise UsageError(
            f"The loss has the state {expected}, but {file.parent} holds {list(state)}. Resume "
            f"with the loss {remedy}."
        )
    return state


def scalar_metrics(aux: Any, device: torch.device) -> dict[str, Tensor]:
    """`aux` as named floating-point scalars on `device`, which later updates do not change."""
    if not isinstance(aux, Mapping):
        raise UsageError(
            f"A trainer logs `aux` by name, so it must be a dict, but it is a "
            f'{type(aux).__name__}. Return, for example, `loss, {{"accuracy": accuracy}}`.'
        )
    for name, value in aux.items():
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise UsageError(
                f"The metric {name!r} must be one number, but is {value!r:.60}. Reduce it in the "
                "loss, for example with `.mean()`."
            )
        if name in ("loss", "steps"):
            raise UsageError(f"The trainer uses the name {name!r} itself. Rename that metric.")
    return {
        str(name): torch.as_tensor(value).to(device, torch.float32, copy=True).reshape(())
        for name, value in aux.items()
    }
