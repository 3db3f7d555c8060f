"""The samples of random programs, how they are collated, and how they are cut into a stream."""

from collections import namedtuple
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from gradcache import group, split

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
COLLATED = ["collate", "loader", "group", "by hand"]
PACKED = ["tokens", "tokens", "tokens in a generator"]


@dataclass
class Inputs:
    kind: str
    container: str
    stream: str
    side: str  # Where text is padded.
    width: int
    shows_padding: bool = False  # Whether the first micro-batch must have a padded row.

    def samples(self, rng, count, longest):
        lengths = [rng.randint(1, longest) for _ in range(count)]
        if self.shows_padding:
            lengths[0] = lengths[1] + 1
        could_be_views = set(lengths) == {count} or self.stream not in ("split", "auto")
        if self.kind == "ragged" and self.stream != "collate" and could_be_views:
            lengths[0] = 6  # Two samples of two rows each could also be two views.
        return [self._sample(rng, length) for length in lengths]

    def _sample(self, rng, length):
        sample = {"y": torch.tensor(rng.randrange(3))}
        if self.kind == "text":
            ids, tags = torch.randint(1, WORDS, (length,)), torch.randint(3, (length,))
            return sample | {"input_ids": ids, "attention_mask": ids.sign(), "tags": tags}
        shape = (length, self.width) if self.kind == "ragged" else (self.width,)
        return sample | {"x": torch.randn(shape, dtype=torch.float64)}

    def collate(self, samples):
        batch = {key: self._column(key, [each[key] for each in samples]) for key in samples[0]}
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

    def _column(self, key, values):
        if key == "y" or self.kind == "vectors":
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

    def micro_batches(self, rng, samples, size):
        size = max(size, 1 + self.shows_padding)
        if self.stream == "collate":
            return split(samples, size, collate=self.collate)
        if self.stream == "tokens with collate":
            return split(samples, tokens=4 * size, collate=self.collate)
        if self.stream in ("loader", "group"):
            loader = DataLoader(samples, size, collate_fn=self.collate, generator=torch.Generator())
            return loader if self.stream == "loader" else next(iter(group(loader, len(samples))))
        if self.stream == "by hand":
            ends = accumulate(
                (rng.randint(1 + self.shows_padding, size + 1) for _ in samples), initial=0
            )
            return [self.collate(samples[a:b]) for a, b in pairwise(ends) if samples[a:b]]
        batch = self.collate(samples)
        if self.stream == "chunks":
            return list(batch.split(size))
        if self.stream in PACKED:
            pieces = split(batch, tokens=4 * size)
        else:
            pieces = split(batch, "auto" if self.stream == "auto" else size)
        if self.stream.endswith("generator"):
            return (piece for piece in pieces)
        return list(pieces) if self.stream == "list" else pieces


def draw_inputs(rng):
    kind = rng.choice(["vectors"] * 4 + ["text"] * 4 + ["ragged"])
    container, streams = rng.choice(CONTAINERS[kind]), CUT + COLLATED
    if kind == "text" and container != "tuple":
        streams = streams + PACKED * 2 + ["tokens with collate"]
    if container == "tensor":
        streams = streams + ["chunks"] * 2
    side = rng.choice(["right", "right", "left"])
    return Inputs(kind, container, rng.choice(streams), side, rng.randint(2, 4))
