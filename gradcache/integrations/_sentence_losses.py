"""Gives every loss the form that sentence-transformers uses, or says why it cannot be cached."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMatryoshkaLoss
from sentence_transformers.sentence_transformer.losses import AdaptiveLayerLoss, MatryoshkaLoss
from torch import Tensor, nn
from transformers import PreTrainedModel

from gradcache import losses
from gradcache._errors import InexactError, UsageError
from gradcache.integrations._sentence_calls import Encoders, Features, unwrapped, usual_call
from gradcache.integrations._trainer_loss import scalar_metrics


class OnColumns(nn.Module):
    """Calls a loss with one argument for each column's embeddings, as our losses take them."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.metrics: list[Any] = []  # Kept aside, since a wrapper around this expects a tensor.
        while isinstance(loss, losses.MatryoshkaLoss):
            loss = loss.loss
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
        self._takes_labels = "labels" in signature.parameters

    def forward(self, columns: Sequence[Features], labels: Tensor | None) -> Any:
        embeddings = []
        for index, features in enumerate(columns):
            call = usual_call(unwrapped(self), index, features)
            outputs = self.model(features, **call.keywords)
            values = tuple(outputs[key] for key in call.keys)
            embeddings.append(values if values[1:] else values[0])
        keywords = {"labels": labels} if self._takes_labels and labels is not None else {}
        result = Result.of(self.loss(*embeddings, **keywords))
        self.metrics.append(result.metrics)
        return result.loss


class Result(NamedTuple):
    """A loss is one tensor, or a dict of terms that the trainer adds up. Metrics are logged."""

    loss: Any
    metrics: Any

    @staticmethod
    def of(returned: Any) -> "Result":
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        return Result(*returned) if is_pair else Result(returned, {})

    @property
    def total(self) -> Any:
        is_sum = isinstance(self.loss, Mapping)
        return torch.stack(list(self.loss.values())).sum() if is_sum else self.loss

    def for_trainer(self, total: Tensor) -> Tensor | dict[str, Tensor]:
        """This result, which is detached, with the gradient of the cached `total`."""
        metrics = scalar_metrics(self.metrics, total.device)
        if not isinstance(self.loss, Mapping):
            return _Logged(metrics, [total]) if metrics else total
        terms = dict(zip(self.loss, _Terms.apply(total, *self.loss.values()), strict=True))
        return _Logged(terms | metrics, list(terms.values())) if metrics else terms


class _Logged(dict[str, Tensor]):
    """The trainer logs a dict's `items()`, and minimises the sum of its `values()`."""

    def __init__(self, logged: dict[str, Tensor], minimised: list[Tensor]) -> None:
        super().__init__(logged)
        self._minimised = minimised

    def values(self) -> list[Tensor]:  # type: ignore[override]
        return self._minimised


class _Terms(torch.autograd.Function):
    """The terms of a cached sum. Only the sum can be backpropagated, so they must weigh alike."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
        return tuple(term.to(total).reshape(total.shape).clone() for term in terms)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not all(torch.equal(grads[0], grad) for grad in grads[1:]):
            raise UsageError(
                "CachedLoss caches the gradient of the sum of its terms, but they were given "
                "different weights. Weight them inside the loss that CachedLoss wraps."
            )
        return grads[0], *(None for _ in grads)


def takes_features(model: nn.Module, loss: Any) -> bool:
    """Whether the loss calls the model itself. It is refused if that cannot be cached."""
    if not isinstance(model, nn.Module) or unwrapped(model) is None:
        raise UsageError(
            "CachedLoss takes a SentenceTransformer, SparseEncoder or MultiVectorEncoder first, "
            f"but got a {type(model).__name__}. Call it as `CachedLoss(model, loss, tokens=...)`."
        )
    if isinstance(unwrapped(model), CrossEncoder):
        raise UsageError(
            "A CrossEncoder scores pairs and has no embeddings to cache. Use its own losses, with "
            "their `mini_batch_size` or with gradient accumulation."
        )
    if not callable(loss) or isinstance(loss, type):
        raise UsageError(
            "`loss` must be a loss object, such as `MultipleNegativesRankingLoss(model)` or "
            f"`gradcache.losses.InfoNCELoss()`, but is {loss!r:.60}."
        )
    if not isinstance(loss, nn.Module) or isinstance(loss, losses.ContrastiveLoss):
        return False
    encoders = Encoders(model, loss)
    if encoders.places and not any(index == 0 for _, _, index in encoders.places):
        raise UsageError(
            f"This {type(loss).__name__} was made for another model. Give it the model that "
            "CachedLoss gets."
        )
    for module in encoders.other_modules:
        _refuse_part(type(loss).__name__, module)
    return bool(encoders.places)


def _refuse_part(name: str, part: nn.Module) -> None:
    kind = type(part).__name__
    if isinstance(part, AdaptiveLayerLoss):
        raise InexactError(
            f"{kind} cannot be cached: it reads the model's inner layers, and the cache holds "
            "only the outputs. Train without it, or without CachedLoss."
        )
    if isinstance(part, PreTrainedModel):
        raise InexactError(
            f"{name} cannot be cached: it runs a {kind} of its own on the whole batch. Train "
            "without CachedLoss, and use gradient accumulation to save memory."
        )
    if getattr(part, "uses_gradient_cache", False) and not hasattr(part, "matryoshka_dims"):
        plain = kind.removeprefix("Cached")
        plain += "(model, ...)" if plain != kind else "(model, use_mini_batched_version=False)"
        raise UsageError(f"{kind} has a gradient cache of its own. Give CachedLoss {plain}.")


def matryoshka_of(decorator: Any, model: nn.Module, loss: nn.Module) -> nn.Module:
    """The uncached wrapper that computes what a wrapper around CachedLoss has asked for."""
    if not hasattr(decorator, "matryoshka_dims"):
        raise UsageError(
            f"The loss in {type(decorator).__module__} cannot go around CachedLoss. Put it inside: "
            "`CachedLoss(model, Wrapper(model, loss), ...)`."
        )
    model = unwrapped(model)
    kind = MultiVectorMatryoshkaLoss if isinstance(model, MultiVectorEncoder) else MatryoshkaLoss
    settings = decorator.matryoshka_dims, decorator.matryoshka_weights, decorator.n_dims_per_step
    return kind(model, loss, *settings)


def refuse_wrapper_around(model: nn.Module) -> None:
    """Some wrappers replace the model's `forward` while they call the loss inside them."""
    home = type(vars(unwrapped(model)).get("forward")).__module__
    if home.startswith("sentence_transformers."):
        name, remedy = "A loss", "Put that loss inside CachedLoss"
        if "adaptive" in home:
            name, remedy = "AdaptiveLayerLoss or Matryoshka2dLoss", "Train without one of the two"
        raise InexactError(
            f"{name} around CachedLoss has replaced the model's `forward`, and will have put it "
            f"back before the replay. {remedy}."
        )
