"""Runs a loss of sentence-transformers with stand-ins for its encoders, which read the cache.

Such a loss calls the model itself, so the columns are encoded first, by a plan of its calls. A plan
starts as what the usual losses do. A loss that needs anything else interrupts the step with
`Unplanned`, and the step is taken again with a plan that covers it. So a plan is never trusted.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.losses.merged_forward import column_merging_disabled
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from gradcache import _tree, step
from gradcache._compat import version
from gradcache._distributed.collectives import alone
from gradcache._errors import InexactError
from gradcache._precision import autocast_dtype
from gradcache._process import shadowed

Features = Mapping[str, Any]
Cut = Callable[[Features, int], Any]  # Makes the micro-batches of the column with that index.

_LONGEST = 64  # A longer container is data, such as a vocabulary, and only its length is compared.


@dataclass(frozen=True)
class Call:
    """One call of an encoder on one column. It becomes one tower of the step."""

    encoder: int  # The model is 0. Any other encoders that the loss holds come after it.
    column: int
    keywords: Mapping[str, Any]
    keys: tuple[str, ...] = field(default=(), compare=False)  # The outputs that are cached.


class Unplanned(Exception):
    """The loss needs what has not been cached. `calls` is a plan that includes it."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__("The loss needs an output that has not been cached.")
        self.calls = calls


def usual_call(model: nn.Module, column: int, features: Features) -> Call:
    """A multi-vector encoder treats queries and documents differently, and is told which it has."""
    if isinstance(model, MultiVectorEncoder):
        task = features.get("task", "document" if column else "query")
        return Call(0, column, {"task": task}, ("token_embeddings", "attention_mask"))
    return Call(0, column, {}, ("sentence_embedding",))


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
        self,
        encoders: Encoders,
        calls: list[Call],
        columns: Sequence[Features],
        cut: Cut,
        options: Features,
    ) -> None:
        self._encoders, self._calls, self._columns, self._cut = encoders, calls, columns, cut
        self._for_guides = {name: options[name] for name in options.keys() & {"check", "state"}}
        self.models = [encoders.wrapped[call.encoder] for call in calls]
        self.streams = [self._stream(call, columns[call.column]) for call in calls]
        self.forwards = [Encode(call.keys) for call in calls]
        self._outputs: Sequence[dict[str, Any]] = ()
        self._answered: list[int] = []
        self._readings: list[
            dict[tuple[str, str], Any]
        ] = []  # Of each encoder, as the loss found it.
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
            stack.enter_context(shadowed(self, _outputs=outputs, _given=[]))
            self._answered = []
            self._readings = [self._read(encoder) for encoder in range(len(encoders.bare))]
            for owner, name, index in encoders.places:
                # This hides the submodule, which stays registered.
                stack.enter_context(shadowed(owner, **{name: stand_ins[index]}))
            yield

    def _read(self, encoder: int) -> dict[tuple[str, str], Any]:
        """The columns, and the modes, hooks, adapters and weights, by their owner and their name.

        The cache was filled before the loss began, so it would not reflect a change to these.
        """
        model = self._encoders.bare[encoder]
        tables: dict[str, Any] = {path: vars(module) for path, module in model.named_modules()}
        tables |= {f"column {index}": column for index, column in enumerate(self._columns)}
        found = {(path, k): _summary(v) for path, each in tables.items() for k, v in each.items()}
        kinds = sorted({weight.device.type for weight in model.parameters()})
        found["", "autocast"] = [autocast_dtype(kind) for kind in kinds]
        found["", "default dtype"] = torch.get_default_dtype()
        return found

    def _stream(self, call: Call, features: Features) -> Any:
        return self._cut({"features": dict(features), "keywords": dict(call.keywords)}, call.column)

    def _answer(self, encoder: int, features: Features, **keywords: Any) -> "_Outputs":
        keys = usual_call(self._encoders.bare[encoder], 0, features).keys
        if encoder and not torch.is_grad_enabled():
            return self._encode_now(Call(encoder, -1, keywords, keys), features)
        before, now = self._readings[encoder], self._read(encoder)
        for path, name in (key for key in before | now if before.get(key) != now.get(key)):
            raise self._refusal(
                f"it changes `{name.lstrip('_')}` of {path or 'the model'} before it calls the "
                "model, and the columns were encoded before that. Make the change outside the "
                "loss, or use `gradcache.step` with a `forward=` for each column that makes it."
            )
        wanted = [Call(encoder, column, keywords, keys) for column in self._columns_of(features)]
        for index, call in enumerate(self._calls):
            if call in wanted and index not in self._answered:
                self._answered.append(index)
                return self._cached(index, features)
        # The call goes after those made so far, in place of any that was foreseen for its column.
        others = (call for index, call in enumerate(self._calls) if index not in self._answered)
        later = [call for call in others if call.column != wanted[0].column]
        raise Unplanned([*self.calls_made, wanted[0], *later])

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
        call, outputs = self._calls[index], self._outputs[index]

        def interrupt(keys: Sequence[str]) -> dict[str, Any]:
            wider = replace(call, keys=tuple(dict.fromkeys([*call.keys, *keys])))
            raise Unplanned([*self._calls[:index], wider, *self._calls[index + 1 :]])

        if not torch.is_grad_enabled():
            outputs = _tree.map_tensors(Tensor.detach, outputs)
        if isinstance(features, dict):  # The real model adds its outputs to the features too.
            column = self._columns[call.column]
            features |= (added := {k: v for k, v in outputs.items() if k not in column})
            self._given += added.values()
        return _Outputs(outputs, self.forwards[index].available, interrupt)

    def _encode_now(self, call: Call, features: Features) -> "_Outputs":
        """A guide or a teacher needs no gradient, so it takes one pass over its micro-batches."""
        model, available = self._encoders.wrapped[call.encoder], dict[str, None]()

        def encode(keys: Sequence[str]) -> dict[str, Any]:
            forward, batches = Encode(keys), self._stream(call, features)
            with torch.no_grad(), alone():
                options = {"forward": forward, "has_aux": True, **self._for_guides}
                _, outputs = step([model], [batches], _as_aux, **options)
            available.update(forward.available)
            return outputs

        return _Outputs(encode(call.keys), available, encode)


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

    def __init__(self, known: Features, keys: Features, fetch: Callable[..., Features]) -> None:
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


def _summary(value: Any) -> Any:
    if isinstance(value, (bool, int, float, str, type(None))):
        return repr(value)  # So that NaN equals itself.
    if isinstance(value, Tensor):
        return id(value), value.requires_grad, version(value)
    if isinstance(value, (dict, list, tuple, set)):
        if len(value) > _LONGEST:
            return len(value)
        return [_summary(item) for item in (value.items() if isinstance(value, dict) else value)]
    return id(value)
