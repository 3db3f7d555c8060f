"""Draws tiny random training programs. All sizes are small, so that they often coincide."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from tests.support.programs import layers, outputs
from tests.support.programs.inputs import CUT, PACKED, WORDS, Inputs, draw_inputs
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
        can_unpack = self.inputs.stream not in PACKED or all(f.has_whole_rows for f in forms)
        reads_padding = self.inputs.stream in PACKED and self.pooling not in layers.MASKED
        return (
            can_unpack
            and not (reads_padding and self.inputs.stream != "tokens")
            and all(form.is_right for form in forms)
            and all(name in layers.RIGHT for name in self.layers)
        )

    @property
    def is_plain(self):
        """Whether the fixed rules of check=False are enough for it."""
        is_trimmed = self.inputs.stream in PACKED and self.pooling not in layers.MASKED
        return not is_trimmed and set(self.outputs) <= {"rows", "numbers", "labels", "scale"}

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
            c.tokens = c.tokens + 0.1 * c.real.cumsum(1).double()[..., None]
            c.rows = POOLINGS[self.tower.pooling](self, c)
            if hasattr(c, "other_ids"):
                c.rows = c.rows + (self.words(c.other_ids) * c.other_ids[..., None]).sum(1) / 4
        elif self.tower.inputs.kind == "ragged":
            c.rows = self.stem(torch.stack([x.mean(0) for x in c.x]))
        else:
            c.rows = self.stem(c.x)
        c.z = self.trunk(c.rows)
        groups = {name: OUTPUTS[name].make(self, c) for name in self.tower.outputs}
        return groups if self.tower.returns_mapping else tuple(groups.values())


@dataclass
class Step:
    rows: int
    size: int
    longest: int


@dataclass
class Program:
    towers: list[Tower]
    shares_model: bool  # Whether two towers are one model.
    steps: list[Step]
    entry: str
    options: dict
    has_gradients: bool  # Whether `.grad` holds something before the step.

    @property
    def is_right(self):
        return all(tower.is_right for tower in self.towers)

    def build(self):
        if self.shares_model:
            return [Model(self.towers[0])] * 2
        return [Model(tower) for tower in self.towers]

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
    # Without an output that has rows, the audit cannot know how other streams were cut.
    is_known = inputs.stream in ("split", "auto", "collate", "tokens")
    # A buffer that no output depends on follows the micro-batches, without a warning.
    needs_rows = not is_known or "running centre" in names
    if "rows" not in forms and (rng.random() < 0.7 or needs_rows):
        forms.insert(rng.randint(0, len(forms)), "rows")
    if outputs.READS_PADDING & set(forms) and inputs.stream not in CUT + PACKED:
        inputs.shows_padding = True
        inputs.stream = inputs.stream.removeprefix("tokens with ")
    # The full batch is no reference for a model that reads the padding of a loader.
    poolings = list(POOLINGS) if inputs.stream in CUT + PACKED else layers.MASKED
    if inputs.stream not in CUT + PACKED:
        forms = ["lengths" if name == "width" else name for name in forms]
    pooling = rng.choice(["masked mean"] * 6 + poolings) if inputs.kind == "text" else ""
    tower = Tower(inputs, names, forms, rng.randint(1, 4), rng.random() < 0.3, pooling)
    if not tower.is_right:
        tower.layers = [name for name in names if name not in layers.HIDING]
    return tower


def draw_program(seed):
    rng = random.Random(seed)
    towers, shares_model = [draw_tower(rng)], False
    if rng.random() < 0.1:
        shares_model = rng.random() < 0.5
        towers.append(towers[0] if shares_model else draw_tower(rng))
        # Uneven sizes that equal a packed tower's are taken for a lost order, and refused.
        for tower in towers if any(each.inputs.stream in PACKED for each in towers) else ():
            if tower.inputs.stream in ("by hand", "tokens with collate"):
                tower.inputs.stream = "loader"
    steps = [
        Step(rng.randint(2, 3 * size + 1), size, rng.randint(1, 5))
        for size in rng.choices([1, 2, 2, 3, 4], k=rng.choice([1, 1, 1, 2]))
    ]
    options = {}
    if rng.random() < 0.2:
        options["memory"] = rng.choice([2048, "1MiB"])
    if rng.random() < 0.05:
        options["offload"] = "directory"
    if rng.random() < 0.05:
        options["scaler"] = 4.0
    if rng.random() < 0.1 and not any(tower.has_batch_norm for tower in towers):
        options["batch_norm"] = "micro"
    if rng.random() < 0.1:
        options["forward"] = "explicit"
    if rng.random() < 0.5 and all(tower.is_right and tower.is_plain for tower in towers):
        options["check"] = False
    entry = rng.choice(["step", "step", "cached_loss"])
    return Program(towers, shares_model, steps, entry, options, rng.random() < 0.2)
