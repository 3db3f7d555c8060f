"""Adds to the trainers of sentence-transformers what they lack under FSDP2 and DeepSpeed.

They train a sharded model, but save each rank's shards as if those were the whole, cannot resume
under FSDP, and leave a loss's own parameters outside the engine.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sentence_transformers.base.modules import Dense
from torch import Tensor, nn
from transformers import Trainer

from gradcache._errors import InexactError, UsageError
from gradcache._process import shadowed
from gradcache.integrations._trainer.loss_training import LossTrainer

_REMEDY = "Use `class Trainer(ShardedTraining, SentenceTransformerTrainer)` as the trainer."


class _WholeCheckpoints(Trainer):
    """Saves the whole model, and loads it as the `Trainer` of transformers does."""

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            super()._save(output_dir, state_dict=state_dict)
        elif self.args.should_save:
            # The model card would run the model for an example, which one rank cannot do.
            card = shadowed(self.model.model_card_data, run_usage_snippet=lambda: None)
            with card, _showing(self.model, state_dict or {}):
                super()._save(output_dir, state_dict=state_dict)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self.is_fsdp_enabled:
            Trainer._load_from_checkpoint(self, resume_from_checkpoint, *args, **kwargs)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            self.model.model_card_data.set_best_model_step(self.state.best_global_step)
            Trainer._load_best_model(self)
        else:
            super()._load_best_model()


class ShardedTraining(LossTrainer, _WholeCheckpoints):
    """A first base class for a trainer of sentence-transformers, under FSDP2 or DeepSpeed.

    Checkpoints then hold the whole model and can be resumed. The parameters of a `CachedLoss`, such
    as a temperature, are optimised, clipped and saved with the model's.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt_loss()
        known = {*self.model.parameters(), *self._loss_parameters()}
        others = (x for x in self._losses().parameters() if x.requires_grad and x not in known)
        if (self.is_fsdp_enabled or self.is_deepspeed_enabled) and list(others):
            raise UsageError(
                "The loss holds trainable parameters that the engine cannot take, such as a guide "
                "model's. Freeze them, as with `guide.requires_grad_(False)`."
            )

    def _losses(self) -> nn.Module:
        return nn.ModuleList(self.loss.values()) if isinstance(self.loss, dict) else self.loss

    def _cached_losses(self) -> list[Any]:
        return [each for each in self._losses().modules() if hasattr(each, "_own_state")]

    def _tensors_of_loss(self) -> dict[str, Tensor]:
        return {
            f"{index}.{key}" if index else key: tensor
            for index, loss in enumerate(self._cached_losses())
            for key, tensor in loss._own_state().items()
        }


def refuse_stock_trainer(trainer: Trainer, has_parameters: bool) -> None:
    """For a trainer without `ShardedTraining`, whose loss may have parameters of its own."""
    has_engine = trainer.is_deepspeed_enabled
    if has_engine and has_parameters:
        raise InexactError(
            "The loss has parameters of its own, which this trainer leaves outside the DeepSpeed "
            f"engine's model. {_REMEDY}"
        )
    is_zero3 = has_engine and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
    has_dense = any(isinstance(module, Dense) for module in trainer.model.modules())
    if trainer.is_fsdp_enabled or is_zero3 or (has_engine and has_dense):
        raise InexactError(
            "This trainer would train the model, but cannot save it: it writes empty weights under "
            f"ZeRO-3, and fails under FSDP and on a Dense layer under DeepSpeed. {_REMEDY}"
        )


@contextmanager
def _showing(model: nn.Module, whole: dict[str, Tensor]) -> Iterator[None]:
    """In here, each module's `state_dict` has the whole tensors in place of its shards."""
    shards = model.state_dict(keep_vars=True)
    by_shard = {id(shard): whole[key] for key, shard in shards.items() if key in whole}
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_state_dict_post_hook(partial(_replace, by_shard)))
        yield


def _replace(
    by_shard: dict[int, Tensor], module: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        if id(shard) in by_shard:
            state[prefix + name] = by_shard[id(shard)]
