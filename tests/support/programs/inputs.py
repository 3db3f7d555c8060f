"""The samples of random programs, how they are collated, and how they are cut into a stream."""

from collections import namedtuple
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from gradcache import group, split
from gradcache._inputs import rows

WORDS = 7
Vectors = namedtuple("Vectors", "x y")
CONTAINERS = {
    "vectors": [
        "tensor",
        "tuple",
        "mapping",
        "named tuple",
        "with constants",
        "list of views",
        "written to",
    ],
    "text": ["mapping", "mapping", "tuple", "two texts"],
    "ragged": ["mapping"],
}
CUT = ["split", "split", "auto", "list", "generator"]
PACKED = ["tokens", "tokens", "tokens in a generator"]
# In the rest, each micro-batch is collated on its own. Only in the first can the step know how.
COLLATED = ["collate", "loader", "group"]
BY_HAND = ["by hand", "by hand in a generator"]
# What a collator may do besides stacking and padding.
STACKING = ["stacked views", "chosen and rejected"]
MIXING = ["row numbers", "shared pool", "batch statistic"]


@dataclass
class Inputs:
    kind: str
    container: str
    stream: str
    side: str  # Where text is padded.
    width: int
    arrangement: str = ""  # One of STACKING or MIXING.

    @property
    def has_known_collator(self):
        return self.stream in (*COLLATED, "tokens with collate")

    @property
    def is_self_padded(self):
        return self.kind == "text" and self.stream not in CUT + PACKED

    def samples(self, rng, count, longest):
        return [self._sample(rng, rng.randint(1, longest)) for _ in range(count)]

    def _sample(self, rng, length):
        sample = {"y": torch.tensor(rng.randrange(3))}
        if self.arrangement in MIXING:
            sample["number"] = torch.randn((), dtype=torch.float64)
        if self.kind == "text":
            ids, tags = torch.randint(1, WORDS, (length,)), torch.randint(3, (length,))
            return sample | {"input_ids": ids, "attention_mask": ids.sign(), "tags": tags}
        shape = (length, self.width) if self.kind == "ragged" else (self.width,)
        return sample | {"x": torch.randn(shape, dtype=torch.float64)}

    def collate(self, samples):
        if self.arrangement in STACKING:
            samples = [*samples, *map(self._partner, samples)]
        batch = {key: self._column(key, [each[key] for each in samples]) for key in samples[0]}
        if self.arrangement == "row numbers":
            return batch | {"row_numbers": torch.arange(len(samples))}
        if self.arrangement == "shared pool":
            return batch | {"pool": batch["number"][None]}
        if self.arrangement == "batch statistic":
            return batch | {"shift": batch["number"] - batch["number"].mean()}
        if self.container == "tensor":
            return batch["x"]
        if self.container == "named tuple":
            return Vectors(**batch)
        if self.container == "list of views":
            return {"y": batch["y"], "views": [batch["x"], batch["x"].sin()]}
        if self.container == "two texts":
            other = [each["tags"][: int(each["y"]) + 1] + 1 for each in samples]
            ids = self._column("input_ids", other)
            return {"first": batch, "second": {"input_ids": ids, "attention_mask": ids.sign()}}
        if self.container == "with constants":
            return batch | {"task": "train", "gain": torch.ones(1, self.width).double()}
        return tuple(batch.values()) if self.container == "tuple" else batch

    def _partner(self, sample):
        """The second view of a sample, or the answer that was rejected, which has its own label."""
        is_view = self.arrangement == "stacked views"
        y = sample["y"] if is_view else (sample["y"] + 1) % 3
        if self.kind == "vectors":
            return {"y": y, "x": sample["x"].cos()}
        length = None if is_view else int(y) + 1
        ids, tags = (sample["input_ids"] % (WORDS - 1) + 1)[:length], sample["tags"][:length]
        return {"y": y, "input_ids": ids, "attention_mask": ids.sign(), "tags": tags}

    def _column(self, key, values):
        if key in ("y", "number") or self.kind == "vectors":
            return torch.stack(values)
        if self.kind == "ragged":
            return values
        return pad_sequence(values, True, -100 if key == "tags" else 0, self.side)

    def fields(self, args, kwargs):
        """The batch as a mapping, from the arguments of the default call."""
        if self.container == "tensor":
            return {"x": args[0], "y": (args[0][:, 0] * 100).long() % 3}
        if self.container == "named tuple":
            return args[0]._asdict()
        if self.container == "list of views":
            first, second = kwargs["views"]
            return {"y": kwargs["y"], "x": first + second}
        if self.container == "two texts":
            return kwargs["first"] | {"other_ids": kwargs["second"]["input_ids"]}
        if self.container == "written to":
            return kwargs | {"x": kwargs["x"].mul_(2)}
        keys = ["y", "input_ids", "attention_mask", "tags"] if self.kind == "text" else ["y", "x"]
        return kwargs or dict(zip(keys, args, strict=True))

    def pieces(self, rng, count, size):
        """The slice of the samples that each micro-batch holds, unless the library chooses it."""
        sizes = [rng.randint(1, size + 1) if self.stream in BY_HAND else size for _ in range(count)]
        ends = pairwise(accumulate(sizes, initial=0))
        return [slice(start, min(stop, count)) for start, stop in ends if start < count]

    def actual_pieces(self, samples, size, pieces):
        """For packed text, slices of the sizes that `split` chooses."""
        if self.stream not in (*PACKED, "tokens with collate"):
            return pieces
        sizes = map(rows.count_or_largest, self.micro_batches(samples, size, pieces))
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def may_be_views(self, samples, pieces):
        """Whether a list of samples could as well be a list of views, each with all the rows."""
        if self.kind != "ragged" or self.has_known_collator:
            return False
        lists = [samples, *(samples[piece] for piece in pieces if self.stream != "split")]
        return any(all(len(each["x"]) == len(some) for each in some) for some in lists)

    def hides_padding(self, samples, pieces):
        """Whether the step cannot learn how the texts are padded."""
        is_even = (len({len(each["tags"]) for each in samples[piece]}) == 1 for piece in pieces)
        return self.kind == "text" and self.stream in BY_HAND and all(is_even)

    def micro_batches(self, samples, size, pieces):
        if self.stream == "collate":
            return split(samples, size, collate=self.collate)
        if self.stream == "tokens with collate":
            return split(samples, tokens=4 * size, collate=self.collate)
        if self.stream in ("loader", "group"):
            loader = DataLoader(samples, size, collate_fn=self.collate, generator=torch.Generator())
            return loader if self.stream == "loader" else next(iter(group(loader, len(samples))))
        if self.stream in BY_HAND:
            batches = (self.collate(samples[piece]) for piece in pieces)
            return list(batches) if self.stream == "by hand" else batches
        batch = self.collate(samples)
        if self.stream == "chunks":
            return list(batch.split(size))
        if self.stream in PACKED:
            batches = split(batch, tokens=4 * size)
        else:
            batches = split(batch, "auto" if self.stream == "auto" else size)
        if self.stream.endswith("generator"):
            return (each for each in batches)
        return list(batches) if self.stream == "list" else batches


def draw_inputs(rng):
    kind = rng.choice(["vectors"] * 4 + ["text"] * 4 + ["ragged"])
    side, width = rng.choice(["right", "right", "left"]), rng.randint(2, 4)
    if kind != "ragged" and rng.random() < 0.12:
        arrangement = rng.choice(STACKING * 2 + MIXING)
        return Inputs(kind, "mapping", rng.choice(COLLATED), side, width, arrangement)
    container, streams = rng.choice(CONTAINERS[kind]), CUT + COLLATED + BY_HAND
    if kind == "text" and container != "tuple":
        streams = streams + PACKED * 2 + ["tokens with collate"]
    if container == "tensor":
        streams = streams + ["chunks"] * 2
    return Inputs(kind, container, rng.choice(streams), side, width)
