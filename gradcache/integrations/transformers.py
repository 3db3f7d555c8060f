"""A Hugging Face `Trainer` whose batches may be larger than the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcache import _tree, cached_loss, split
from gradcache._arguments import for_each
from gradcache._calling import call_model
from gradcache._errors import UsageError
from gradcache._inventory import Inventory
from gradcache._options import Forwards, Options
from gradcache._parallel import ddp
from gradcache._parallel.root_forward import as_root_forward
from gradcache.integrations._extras import needs_extra
from gradcache.integrations._metrics import scalar_metrics

with needs_extra("transformers"):
    from gradcache.integrations._trainer import checks
    from gradcache.integrations._trainer.evaluation import Evaluation
    from gradcache.integrations._trainer.loading import HostLoading
    from gradcache.integrations._trainer.loss_training import LossTrainer
    from gradcache.integrations._trainer.means import Means
    from gradcache.integrations._trainer.saved_loss import SavedLoss

__all__ = ["CachedTrainer"]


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
        self._training_means = Means()
        self._loss_module = loss_fn if isinstance(loss_fn, nn.Module) else nn.Module()
        self._first_loss: SavedLoss | None = None
        super().__init__(*args, **kwargs)
        self.loss_fn, self._towers = loss_fn, towers
        self._micro_batch, self._tokens = micro_batch, tokens
        checks.refuse_unsupported(self)
        checks.check_towers(self.model, towers)
        if self.is_fsdp_enabled:
            checks.refuse_shared_parameters(self.model, self._loss_module)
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
        self._first_loss = self._first_loss or SavedLoss(self._loss_module, self.model)
        self._first_loss.restore()
        model = super().call_model_init(*args, **kwargs)
        checks.check_towers(model, self._towers)
        return model

    # Training and evaluation take their loss from `cached_loss`.

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        received: list[Any] = []
        loss_fn = partial(_record, self.loss_fn, received) if return_outputs else self.loss_fn
        loss, self._metrics = self._cached_loss(model, inputs, loss_fn)
        return (loss, tuple(received)) if return_outputs else loss

    def _cached_loss(
        self, model: nn.Module, inputs: Any, loss_fn: Callable[..., Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of one batch, and its metrics."""
        self._loss_module.train(self.model.training)
        models, batches = self._streams(inputs)
        options = {"scaler": self.accelerator.scaler, **self._options}
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            options = {"device": self.args.device, **options}  # The shards may be on the host.
            if self._towers or options["forward"]:
                options["forward"] = self._through_wrapper(options["forward"])
            else:
                models = self.model_wrapped
        metrics: dict[str, Tensor] = {}

        def call() -> Tensor:
            result = cached_loss(models, batches, loss_fn, **options)
            loss, aux = result if self._has_metrics else (result, {})
            metrics.update(scalar_metrics(aux, loss.device))
            return loss

        # Accelerate's own autocast is inside `forward`, which towers and methods do not pass.
        with self.accelerator.autocast():
            if isinstance(model, DistributedDataParallel):
                return ddp.as_forward(model, call).reshape(()), metrics
            return call().reshape(()), metrics

    def _through_wrapper(self, forward: Any) -> Any:
        if isinstance(forward, (tuple, list)):
            return tuple(map(self._through_wrapper, forward))
        return partial(as_root_forward, self.model_wrapped, forward or call_model)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self._training_means.add(self._metrics, 1)
        known = {*self.model.parameters(), *self._loss_module.parameters()}
        for leaf in Inventory(self.loss_fn, self._options["forward"]).weights:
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
