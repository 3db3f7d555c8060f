"""A loss for the trainers of sentence-transformers, whose batches may be larger than the device."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from gradcache import cached_loss, split
from gradcache._arguments import for_each
from gradcache._errors import GradCacheError, InexactError, UsageError
from gradcache._inputs.packing import has_padded_text
from gradcache._options import Options
from gradcache.integrations import needs_extra

with needs_extra("sentence_transformers"):
    from sentence_transformers.sparse_encoder.losses import SpladeLoss
    from transformers import Trainer

    from gradcache.integrations import _sentence_losses as losses
    from gradcache.integrations._sentence_calls import (
        Answers,
        Call,
        Encoders,
        Features,
        Unplanned,
        unwrapped,
        usual_call,
    )
    from gradcache.integrations._sentence_losses import Result
    from gradcache.integrations._sentence_trainers import (
        SavesLoss,
        ShardedTraining,
        prepare_stock_trainer,
    )

__all__ = ["CachedLoss", "ShardedTraining"]

_MOST_ATTEMPTS = 100  # Each learns of one more call or output that the loss needs.
_CITATION = """
@inproceedings{gao2021scaling,
    title = {Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup},
    author = {Gao, Luyu and Zhang, Yunyi and Han, Jiawei and Callan, Jamie},
    booktitle = {Proceedings of the 6th Workshop on Representation Learning for NLP},
    year = {2021},
    url = {https://arxiv.org/abs/2101.06983},
}
"""


class CachedLoss(nn.Module):
    """`loss` on the whole batch, with the model run on one micro-batch at a time.

    Args:
        model: A `SentenceTransformer`, `SparseEncoder` or `MultiVectorEncoder`.
        loss: An uncached loss of sentence-transformers, or a module in their style. Or a loss of
            embeddings, such as ours: it gets one argument for each column, and the label column
            if it has a parameter `labels`. It may return `(loss, metrics)`, for the trainer's log.
        micro_batch, tokens: `split`'s size and tokens, for all columns or one for each.
        options: More keywords for `cached_loss`, such as `memory`.

    >>> from sentence_transformers import SentenceTransformer
    >>> from gradcache.losses import InfoNCELoss
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    >>> columns = model.preprocess(["Why?", "When?"]), model.preprocess(["Because.", "At noon."])
    >>> CachedLoss(model, InfoNCELoss(), micro_batch=1)(columns, None).backward()
    """

    # This makes a MatryoshkaLoss around this loss assign to `calculate_loss`.
    uses_gradient_cache = True
    citation = _CITATION

    def __new__(cls, model: Any = None, loss: Any = None, **_: Any) -> "CachedLoss":
        is_splade = cls is CachedLoss and isinstance(loss, SpladeLoss)
        return super().__new__(_CachedSplade if is_splade else cls)

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Any],
        *,
        micro_batch: int | str | Sequence[int | str | None] | None = None,
        tokens: int | Sequence[int | None] | None = None,
        **options: Any,
    ) -> None:
        nn.Module.__init__(self)
        takes_features = losses.takes_features(model, loss)
        if Options.of(options).forward is not None:
            raise UsageError("CachedLoss calls the model as its loss does, and takes no `forward`.")
        if micro_batch is None and tokens is None:
            raise UsageError("Say how much fits on the device, with `micro_batch=` or `tokens=`.")
        self.model, self.loss = model, loss
        self._sizes, self._options = {"micro_batch": micro_batch, "tokens": tokens}, options
        # What is run, from the inside out. It is a list, so that the trainer sees no more modules.
        self._layers: list[Any] = [loss if takes_features else losses.OnColumns(model, loss)]
        self._plans: dict[Hashable, list[Call]] = {}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A trainer that is being made moves its loss to the device, and tells it nothing else."""
        trainer = _preparing_trainer()
        if trainer is not None and not isinstance(trainer, ShardedTraining):
            prepare_stock_trainer(trainer, self._own_state)
        return super()._apply(*args, **kwargs)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Any:
        """The loss of one batch's columns, or a dict of its terms and metrics for the trainer."""
        columns = list(sentence_features)
        self._check(columns)
        for layer in self._layers:
            if layer is not self.loss:  # The trainer has given the model to the others itself.
                layer.model = self.model
        encoders, cut = Encoders(self.model, self._layers[-1]), partial(self._cut, len(columns))
        kind = torch.is_grad_enabled(), *(str(column.get("task")) for column in columns)
        usual = [usual_call(unwrapped(self.model), *each) for each in enumerate(columns)]
        calls = self._plans.get(kind) or usual
        for _ in range(_MOST_ATTEMPTS):
            answers = Answers(encoders, calls, columns, cut, self._options)
            loss_fn = partial(self._loss_of_outputs, answers, columns, labels)
            options = self._options | {"forward": answers.forwards, "has_aux": True}
            try:
                total, result = cached_loss(answers.models, answers.streams, loss_fn, **options)
            except Unplanned as unplanned:
                calls = unplanned.calls
                continue
            self._plans[kind] = answers.calls_made
            return result.for_trainer(total.reshape(()))
        raise InexactError(
            f"{self._name} cannot be cached: it calls the model differently each time that it runs "
            "on one batch. Make its calls depend on the batch alone."
        )

    def _loss_of_outputs(
        self, answers: Answers, columns: list[Features], labels: Tensor | None, *outputs: Any
    ) -> tuple[Tensor, Result]:
        inner = self._layers[0]
        metrics = inner.metrics if inner is not self.loss else []
        metrics.clear()
        try:
            with answers.standing_in(outputs):
                result = Result.of(self._layers[-1]([dict(each) for each in columns], labels))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            if isinstance(error, GradCacheError) and inner is self.loss:
                raise
            found = "no label" if labels is None else f"labels of shape {tuple(labels.shape)}"
            raise UsageError(
                f"{self._name} failed on a batch with {len(columns)} input column(s) and {found}: "
                f"{str(error).rstrip('.')}. A column named `label` or `score` gives the labels, "
                "and every other column is an input, in the data set's order. Use "
                "`dataset.select_columns` to keep those that the loss takes."
            ) from error
        if not answers.calls_made and torch.is_grad_enabled():
            raise InexactError(
                f"{self._name} cannot be cached: it does not call the model as `model(features)`, "
                "through an attribute. Have it do so, or give CachedLoss a loss of embeddings."
            )
        if metrics:  # Under MatryoshkaLoss, the first are those of the widest embeddings.
            result = result._replace(metrics=metrics[0])
        return result.total, result

    def _cut(self, count: int, batch: Any, column: int) -> Any:
        size, tokens = (for_each(v, k, count, "columns")[column] for k, v in self._sizes.items())
        if "offsets" in batch["features"]:  # A StaticEmbedding's, which saves no activations.
            return [batch]
        is_text = has_padded_text(batch) or "cu_seq_lens_q" in batch["features"]
        if not is_text and size is None:
            raise UsageError(
                f"`tokens=` counts the tokens of text, but a column has only the features "
                f"{list(batch['features'])}. Give `micro_batch=` too, for such columns."
            )
        return split(batch, size, tokens=tokens if is_text else None)

    def _check(self, columns: list[Features]) -> None:
        if not columns:
            raise UsageError(
                "The batch has no input columns. A column named `label` or `score` gives the "
                "labels, so the data set needs at least one other."
            )
        losses.refuse_wrapper_around(self.model)

    @property
    def _name(self) -> str:
        return getattr(self.loss, "__name__", type(self.loss).__name__)

    def callback(self, name: str = "loss.pt") -> SavesLoss:
        """A trainer callback that keeps the loss's own state in each checkpoint's `name`.

        A trainer gets one by itself if the loss has trainable parameters.
        """
        return SavesLoss(self._own_state, name)

    def _own_state(self) -> dict[str, Tensor]:
        """The parameters and buffers of the loss, without those of any encoder."""
        if not isinstance(self.loss, nn.Module):
            return {}
        own = Encoders(self.model, self.loss).other_modules
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, module in self.loss.named_modules()
            if module in own
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        }

    @property
    def calculate_loss(self) -> None:
        return None

    @calculate_loss.setter
    def calculate_loss(self, decorator: Any) -> None:
        self._layers.append(losses.matryoshka_of(decorator, self.model, self._layers[-1]))

    def get_config_dict(self) -> dict[str, Any]:
        """What the model card says about this loss."""
        text = " ".join(repr(self.loss).split()) if isinstance(self.loss, nn.Module) else self._name
        described = self.loss if hasattr(self.loss, "get_config_dict") else text
        settings = {k: v for k, v in (self._sizes | self._options).items() if v is not None}
        return {"loss": described, **settings}


def _preparing_trainer() -> Any:
    """The trainer whose `prepare_loss` has led to this call, if there is one."""
    frames = (f for f, _ in walk_stack(sys._getframe()) if f.f_code.co_name == "prepare_loss")
    callers = (frame.f_locals.get("self") for frame in frames)
    return next((each for each in callers if isinstance(each, Trainer)), None)


def _regularizer_weight(name: str) -> property:
    def assign(self: "_CachedSplade", value: float | None) -> None:
        self.scheduled[name] = value
        setattr(self.loss, name, value)

    return property(lambda self: getattr(self.loss, name), assign)


class _CachedSplade(CachedLoss, SpladeLoss):
    """The trainer warms up the regularisers of any SpladeLoss, so a cached one must be one too."""

    document_regularizer_weight = _regularizer_weight("document_regularizer_weight")
    query_regularizer_weight = _regularizer_weight("query_regularizer_weight")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scheduled: dict[str, float | None] = {}

    def _check(self, columns: list[Features]) -> None:
        super()._check(columns)
        if any(getattr(self.loss, name) != value for name, value in self.scheduled.items()):
            raise UsageError(
                "Both the trainer's scheduler and other code set the weights of this SpladeLoss. "
                "Give SpladeRegularizerWeightSchedulerCallback the CachedLoss, not the loss inside."
            )


_CachedSplade.__name__ = CachedLoss.__name__  # For the model card.
