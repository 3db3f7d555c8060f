"""Draws tiny random training programs. All sizes are small, so that they often coincide."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import nn

from tests.support.programs import layers, outputs, state
from tests.support.programs.inputs import (
    BY_HAND,
    MIXING,
    PACKED,
    STACKING,
    WORDS,
    Inputs,
    draw_inputs,
)
from tests.support.programs.layers import DOUBLE, LAYERS, POOLINGS, linear
from tests.support.programs.outputs import OUTPUTS


@dataclass
class Tower:
    """The description of one model and its input."""

    inputs: Inputs
    layers: list[str]
    outputs: list[str]
    prototypes: int
    returns_mapping: bool
    pooling: str  # How text becomes one vector for each sample.

    @property
    def is_right(self):
        """Whether the library has no reason to refuse this."""
        forms = [OUTPUTS[name] for name in self.outputs]
        return (
            all(form.is_right for form in forms)
            and all(name in layers.RIGHT for name in self.layers)
            and (not self._reorders_rows or all(form.has_whole_rows for form in forms))
            and self.inputs.arrangement not in MIXING
            # The step leaves the padding in packed text, if it gets the list that `split` made.
            and (not self._reads_changed_padding or self.inputs.stream == "tokens")
            and not self._has_state_out_of_order
        )

    @property
    def _reorders_rows(self):
        return self.inputs.stream in PACKED or self.inputs.arrangement in STACKING

    @property
    def _reads_changed_padding(self):
        """Whether the model reads padding that a micro-batch need not have as the whole has it."""
        if self.pooling in layers.MASKED:
            return False
        is_real = self.pooling == "last position" and self.inputs.side == "left"
        return self.inputs.stream in PACKED or (self.inputs.is_self_padded and not is_real)

    @property
    def _has_state_out_of_order(self):
        """A queue records the order of the rows, and a second call reads the first one's centre."""
        calls_again = bool(outputs.CALLS_TRUNK_AGAIN & set(self.outputs))
        if "written queue" in self.layers and (calls_again or self._reorders_rows):
            return True
        return "running centre" in self.layers and calls_again

    @property
    def is_plain(self):
        """Whether the fixed rules of check=False are enough for it."""
        return set(self.outputs) <= {"rows", "numbers", "labels", "scale"} and not (
            self._reads_changed_padding or self.inputs.arrangement or self.moves_state
        )

    @property
    def moves_state(self):
        return any(name in state.MOVING for name in self.layers)

    @property
    def depends_on_size(self):
        return any(name in layers.SIZE_DEPENDENT for name in self.layers)

    @property
    def has_batch_norm(self):
        return "batch norm" in self.layers or "norm" in self.pooling

    def loss(self, groups):
        groups = groups.values() if self.returns_mapping else groups
        pairs = zip(self.outputs, groups, strict=True)
        return sum(OUTPUTS[name].loss(*group) for name, group in pairs)


class Model(nn.Module):
    def __init__(self, tower):
        super().__init__()
        self.tower, width = tower, tower.inputs.width
        self.trunk = nn.Sequential(*(LAYERS[name](width) for name in tower.layers))
        if tower.inputs.kind == "text":
            self.words = nn.Embedding(WORDS, width, **DOUBLE)
            if "norm" in tower.pooling:
                self.norm = LAYERS["batch norm"](width)
        else:
            self.stem = linear(width)
        # Only what the outputs use is built, to keep the programs fast.
        names = " ".join(tower.outputs)
        if "zero" in names:
            self.zero = linear(width, is_zero=True)
        if "prototypes" in names or "classes" in names:
            self.prototypes = nn.Parameter(torch.randn(tower.prototypes, width, **DOUBLE))
            self.head = linear(width)
        if "scale" in names:
            self.scale = nn.Parameter(torch.tensor(0.1, **DOUBLE))
        if "last state" in names:
            self.cell = nn.RNN(1, width, num_layers=2, batch_first=True, **DOUBLE)

    def forward(self, *args, **kwargs):
        c = SimpleNamespace(**self.tower.inputs.fields(args, kwargs))
        if self.tower.inputs.kind == "text":
            c.real, c.tokens = c.attention_mask > 0, self.words(c.input_ids)
            c.tokens = c.tokens + 0.1 * c.real.cumsum(1).to(c.tokens)[..., None]
            c.rows = POOLINGS[self.tower.pooling](self, c)
            if hasattr(c, "other_ids"):
                c.rows = c.rows + (self.words(c.other_ids) * c.other_ids[..., None]).sum(1) / 4
        elif self.tower.inputs.kind == "ragged":
            c.rows = self.stem(torch.stack([x.mean(0) for x in c.x]).to(self.stem.weight))
        else:
            c.rows = self.stem(c.x.to(self.stem.weight))
        if hasattr(c, "pool"):
            c.rows = c.rows + (c.rows[:, :1] + c.pool).sin().mean(1, keepdim=True)
        if hasattr(c, "shift"):
            c.rows = c.rows + c.shift[:, None]
        c.z = self.trunk(c.rows)
        groups = {name: OUTPUTS[name].make(self, c) for name in self.tower.outputs}
        return groups if self.tower.returns_mapping else tuple(groups.values())


@dataclass
class Step:
    rows: int
    size: int
    longest: int = 0
    # The samples of each tower. Without them, they are drawn.
    samples: list | None = field(default=None, repr=False)


@dataclass
class Program:
    towers: list[Tower]
    shares_model: bool  # Whether two towers are one model.
    steps: list[Step]
    entry: str
    options: dict
    has_gradients: bool  # Whether `.grad` holds something before the step.
    precision: str = "float64"  # Or "autocast" or "bfloat16", the dtype of the weights.

    @property
    def is_right(self):
        return all(tower.is_right for tower in self.towers)

    def build(self):
        dtype = {"float64": torch.float64, "autocast": torch.float32, "bfloat16": torch.bfloat16}
        towers = self.towers[:1] if self.shares_model else self.towers
        models = [Model(tower).to(dtype[self.precision]) for tower in towers]
        return models * 2 if self.shares_model else models

    def loss(self, *args, **kwargs):
        """It takes the outputs as the library passes them, and is no sum over the samples."""
        each = args if len(self.towers) > 1 else [kwargs or args]
        total = sum(tower.loss(groups) for tower, groups in zip(self.towers, each, strict=True))
        return total + 0.05 * total**2


def draw_tower(rng):
    inputs = draw_inputs(rng)
    names = rng.choices(list(layers.RIGHT), k=rng.choice([0, 1, 1, 2, 3]))
    if rng.random() < 0.2:
        names.insert(rng.randint(0, len(names)), rng.choice(list(layers.WRONG)))
    forms = rng.sample(list(outputs.OF_ANY_INPUT), rng.choice([1, 1, 2]))
    if inputs.kind == "text" and rng.random() < 0.7:
        forms[0] = rng.choice(list(outputs.OF_TEXT))
    if inputs.arrangement == "row numbers":
        forms.append("row numbers")
    # Without an output that has rows, the audit cannot know how other streams were cut.
    is_known = inputs.has_known_collator or inputs.stream in ("split", "auto", "tokens")
    # A sum over the rows would show a random mixup only as a random factor.
    mixes_at_times = any(name.startswith("mix up ") for name in names)
    if "rows" not in forms and (rng.random() < 0.7 or not is_known or mixes_at_times):
        forms.insert(rng.randint(0, len(forms)), "rows")
    pooling = rng.choice(["masked mean"] * 6 + list(POOLINGS)) if inputs.kind == "text" else ""
    return Tower(inputs, names, forms, rng.randint(1, 4), rng.random() < 0.3, pooling)


def draw_16_bit_tower(rng):
    inputs = draw_inputs(rng)
    if inputs.arrangement in MIXING:
        inputs.arrangement = ""
    names = rng.choices(layers.RIGHT_IN_16_BITS, k=rng.choice([0, 1, 2]))
    if rng.random() < 0.3:
        names.append(rng.choice(layers.WRONG_IN_16_BITS))  # No later layer makes it smaller.
    forms = ["rows", *rng.sample(outputs.IN_16_BITS, rng.randint(0, 1))]
    pooling = "masked mean" if inputs.kind == "text" else ""
    return Tower(inputs, names, forms, rng.randint(1, 4), rng.random() < 0.3, pooling)


def draw_step(rng, towers):
    if any(tower.depends_on_size for tower in towers):
        size = rng.randint(3, 5)  # Two micro-batches together are large enough to show the fault.
        return Step(rng.randint(2 * size, 3 * size + 1), size, rng.randint(1, 5))
    size = rng.choice([1, 2, 2, 3, 4])
    return Step(rng.randint(2, 3 * size + 1), size, rng.randint(1, 5))


def draw_program(seed):
    rng = random.Random(seed)
    precision = rng.choice(["float64"] * 18 + ["autocast", "bfloat16"])
    draw = draw_tower if precision == "float64" else draw_16_bit_tower
    towers, shares_model = [draw(rng)], False
    if rng.random() < 0.1:
        shares_model = rng.random() < 0.5
        towers.append(towers[0] if shares_model else draw(rng))
        # Uneven sizes that equal a packed tower's are taken for a lost order, and refused.
        for tower in towers if any(each.inputs.stream in PACKED for each in towers) else ():
            if tower.inputs.stream in (*BY_HAND, "tokens with collate"):
                tower.inputs.stream = "loader"
    # In 16 bits, the states of the twins would drift apart from one step to the next.
    count = rng.choice([1, 1, 1, 2]) if precision == "float64" else 1
    steps = [draw_step(rng, towers) for _ in range(count)]
    options = {}
    if rng.random() < 0.2:
        options["memory"] = rng.choice([2048, "1MiB"])
    if rng.random() < 0.05:
        options["offload"] = "directory"
    if rng.random() < 0.05:
        options["scaler"] = 4.0
    if rng.random() < 0.1 and not any(tower.has_batch_norm for tower in towers):
        options["batch_norm"] = "micro"
    if rng.random() < 0.05 and not any(tower.moves_state for tower in towers):
        options["state"] = "micro"
    if rng.random() < 0.1:
        options["forward"] = "explicit"
    if rng.random() < 0.5 and all(tower.is_right and tower.is_plain for tower in towers):
        options["check"] = False
    entry = rng.choice(["step", "step", "cached_loss"])
    return Program(towers, shares_model, steps, entry, options, rng.random() < 0.2, precision)
