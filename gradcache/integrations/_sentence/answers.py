"""Runs a loss with stand-ins for its encoders, which answer each call from the cache."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from sentence_transformers.base.losses.merged_forward import column_merging_disabled
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from gradcache import _tree, step
from gradcache._errors import InexactError
from gradcache._process import shadowed
from gradcache._ranks.communicator import alone
from gradcache.integrations._sentence import plan, tampering
from gradcache.integrations._sentence.plan import Call, Features, Unplanned

Cut = Callable[[Features, int], Any]  # Makes the micro-batches of the column with that index.


class Encoders:
    """The model, any other encoders that a loss holds, and the attributes that lead to them."""

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        self.wrapped = [model]  # A trainer may have put the model in DDP or a DeepSpeed engine.
        self.bare = [unwrapped(model)]
        self.places: list[tuple[nn.Module, str, int]] = []
        self.other_modules: list[nn.Module] = []  # The loss, and its parts outside any encoder.
        self._search(loss)

    def _search(self, owner: nn.Module) -> None:
        self.other_modules.append(owner)
        for name, child in owner._modules.items():
            if child is self.wrapped[0] or child is self.bare[0]:
                self.places.append((owner, name, 0))
            elif isinstance(child, BaseModel):
                if child not in self.bare:
                    self.wrapped.append(child)
                    self.bare.append(child)
                self.places.append((owner, name, self.bare.index(child)))
            elif child is not None and child not in self.other_modules:
                self._search(child)


def unwrapped(model: nn.Module) -> Any:
    """The sentence-transformers model that `model` is or holds, or None."""
    return next((module for module in model.modules() if isinstance(module, BaseModel)), None)


class Encode:
    """The `forward=` of one call. It returns the planned outputs, and notes which others exist."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self.available: dict[str, None] = {}

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        outputs = model(dict(batch["features"]), **batch["keywords"])
        self.available.update(dict.fromkeys(outputs))
        return {key: outputs[key] for key in self._keys if key in outputs}


class Answers:
    """One attempt to serve a loss from the outputs of the planned `calls`."""

    def __init__(
        self, encoders: Encoders, calls: list[Call], columns: Sequence[Features], cut: Cut
    ) -> None:
        self._encoders, self._calls, self._columns, self._cut = encoders, calls, columns, cut
        self.models = [encoders.wrapped[call.encoder] for call in calls]
        self.streams = [self._stream(columns[c.column], c.keywords, c.column) for c in calls]
        self.forwards = [Encode(call.keys) for call in calls]
        self._outputs: Sequence[dict[str, Any]] = ()
        self._answered: list[int] = []
        self._readings: list[tampering.Reading] = []  # Of each encoder, as the loss found it.
        self._given: list[Any] = []  # The outputs that were written into the loss's features.

    @property
    def calls_made(self) -> list[Call]:
        return [self._calls[index] for index in self._answered]

    @contextmanager
    def standing_in(self, outputs: Sequence[dict[str, Any]]) -> Iterator[None]:
        """In here, each attribute of the loss that holds an encoder gives its stand-in."""
        encoders = self._encoders
        stand_ins = [_StandIn(e, partial(self._answer, i)) for i, e in enumerate(encoders.bare)]
        with ExitStack() as stack:
            stack.enter_context(column_merging_disabled())
            stack.callback(self._let_go)
            self._outputs, self._answered = outputs, []
            self._readings = [self._read(encoder) for encoder in range(len(encoders.bare))]
            for owner, name, index in encoders.places:
                # This hides the submodule, which stays registered.
                stack.enter_context(shadowed(owner, **{name: stand_ins[index]}))
            yield

    def _let_go(self) -> None:
        self._outputs, self._given = (), []

    def _read(self, encoder: int) -> tampering.Reading:
        model = self._encoders.bare[encoder]
        return tampering.read_encoder(model) | tampering.read_columns(self._columns)

    def _stream(self, features: Features, keywords: Mapping[str, Any], column: int) -> Any:
        return self._cut({"features": dict(features), "keywords": dict(keywords)}, column)

    def _answer(self, encoder: int, features: Features, **keywords: Any) -> "_Outputs":
        if encoder and not torch.is_grad_enabled():
            return self._encode_now(encoder, features, keywords)
        for change in tampering.changes(self._readings[encoder], self._read(encoder)):
            raise self._refusal(
                f"it changes {change} before it calls the model, and the columns were encoded "
                "before that. Make the change outside the loss, or use `gradcache.step` with a "
                "`forward=` for each column that makes it."
            )
        keys = plan.usual_keys(self._encoders.bare[encoder])
        wanted = [Call(encoder, column, keywords, keys) for column in self._columns_of(features)]
        for index, call in enumerate(self._calls):
            if call in wanted and index not in self._answered:
                self._answered.append(index)
                return self._cached(index, features)
        raise Unplanned(plan.with_call(self._calls, self._answered, wanted[0]))

    def _columns_of(self, features: Features) -> list[int]:
        inputs = {k: v for k, v in features.items() if not any(v is x for x in self._given)}
        found = [
            index
            for index, column in enumerate(self._columns)
            if inputs.keys() == column.keys() and all(inputs[k] is column[k] for k in column)
        ]
        if not found:
            raise self._refusal(
                "it calls the model on features of its own making, and only the data set's "
                "columns are encoded in advance. Make those features a column. If the loss has a "
                "`mini_batch_size`, leave it out."
            )
        return found

    def _refusal(self, reason: str) -> InexactError:
        name = type(self._encoders.other_modules[0]).__name__
        return InexactError(f"{name} cannot be cached: {reason}")

    def _cached(self, index: int, features: Features) -> "_Outputs":
        def interrupt(keys: Sequence[str]) -> dict[str, Any]:
            raise Unplanned(plan.with_keys(self._calls, index, keys))

        outputs = self._outputs[index]
        if not torch.is_grad_enabled():
            outputs = _tree.map_tensors(Tensor.detach, outputs)
        if isinstance(features, dict):  # The real model adds its outputs to the features too.
            column = self._columns[self._calls[index].column]
            features |= (added := {k: v for k, v in outputs.items() if k not in column})
            self._given += added.values()
        return _Outputs(outputs, self.forwards[index].available, interrupt)

    def _encode_now(
        self, encoder: int, features: Features, keywords: Mapping[str, Any]
    ) -> "_Outputs":
        """A guide or a teacher needs no gradient, so it takes one pass over its micro-batches."""
        model, available = self._encoders.wrapped[encoder], dict[str, None]()

        def encode(keys: Sequence[str]) -> dict[str, Any]:
            forward, batches = Encode(keys), self._stream(features, keywords, -1)
            with torch.no_grad(), alone():
                _, outputs = step([model], [batches], _as_aux, forward=forward, has_aux=True)
            available.update(forward.available)
            return outputs

        return _Outputs(encode(plan.usual_keys(model)), available, encode)


def _as_aux(outputs: Any) -> tuple[Tensor, Any]:
    return torch.zeros(()), outputs


class _StandIn:
    """Answers the calls of an encoder, and has the encoder's attributes."""

    def __init__(self, encoder: Any, answer: Callable[..., Any]) -> None:
        self._encoder = encoder
        self.forward = answer  # MatryoshkaLoss replaces this for a while.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)

    def __getitem__(self, index: Any) -> Any:
        return self._encoder[index]


class _Outputs(MutableMapping[str, Any]):
    """An encoder's outputs. It has all of their keys, and calls `fetch` for those not `known`."""

    def __init__(
        self,
        known: dict[str, Any],
        keys: Mapping[str, None],
        fetch: Callable[[Sequence[str]], dict[str, Any]],
    ) -> None:
        self._known, self._keys, self._fetch = dict(known), dict(keys), fetch

    def __getitem__(self, key: str) -> Any:
        if key in self._keys and key not in self._known:
            self._known.update(self._fetch([key]))
        return self._known[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._known[key], self._keys[key] = value, None

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        self._known.pop(key, None)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        """A loss that copies the outputs reads them all, so they are fetched together."""
        if missing := [key for key in self._keys if key not in self._known]:
            self._known.update(self._fetch(missing))
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
