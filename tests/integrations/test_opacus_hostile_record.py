"""One hostile record, under random layouts, precisions and options.

Either the clipped sum moves by at most the bound and the accountant's history is the same, or the
set-up is refused with and without the record.
"""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from gradcache import GradCacheError
from gradcache.integrations.opacus import group_step, per_example_step
from gradcache.losses import CLIPLoss, NTXentLoss
from tests.support.privacy import BOUND, QUIET, private, sum_before_noise
from tests.support.reference import Apply, seed

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore::gradcache.GradCacheWarning")]

# A record is a vector, a sequence of vectors and a label.
HOSTILE = {
    "empty": lambda x, tokens, y: (x, tokens[:0], y),
    "huge": lambda x, tokens, y: (x * 10.0 ** random.choice([4, 18, 30]), tokens * 1e4, y),
    "NaN": lambda x, tokens, y: (x * torch.nan, tokens, y),
    "infinite": lambda x, tokens, y: (x, tokens * torch.inf, y),
    "longest": lambda x, tokens, y: (x, tokens.repeat(30, 1), y),
    "bad label": lambda x, tokens, y: (x, tokens, torch.tensor(random.choice([-100, 99]))),
}
# How the fields are put into a batch, and taken out again.
CONTAINERS = [
    (tuple, tuple),
    (list, tuple),
    (lambda fields: dict(zip("abcd", fields, strict=False)), lambda b: tuple(b.values())),
    (lambda fields: [{"x": fields[0]}, tuple(fields[1:])], lambda b: (b[0]["x"], *b[1])),
]


def pad(sequences):
    mask = pad_sequence([torch.ones(len(each), 1, dtype=torch.bool) for each in sequences], True)
    return [pad_sequence(list(sequences), True), mask]


def masked_mean(tokens, mask):
    return tokens.where(mask, 0).sum(1) / mask.sum(1)


# How the sequences are collated, and pooled. An empty one gives zero, NaN or an error.
SEQUENCES = [
    (lambda each: [list(each)], lambda each: torch.stack([x.sum(0) for x in each])),
    (lambda each: [tuple(each)], lambda each: torch.stack([x.amax(0) for x in each])),
    (pad, masked_mean),
]
# A group's gradient would not be exact with this one, so it is for single examples only.
UNMASKED = (lambda each: [list(each)], lambda each: pad(each)[0].mean(1))


class Setup:
    """A random program. `is_safe` says whether it must be accepted."""

    def __init__(self):
        self.groups = random.choice([None, None, 1, 3, 6])
        fault = random.choice([None] * 12 + ["weights", "batch_first", "poisson_sampling", "mean"])
        self.autocast = random.choice([None, None, torch.bfloat16, torch.float16])
        self.dtype = (
            torch.float32 if self.autocast else random.choice([torch.float32, torch.double])
        )
        self.dtype = torch.bfloat16 if fault == "weights" else self.dtype
        self.private = {"loss_reduction": random.choice(["mean", "sum"])}
        self.private |= {fault: False} if fault in ("batch_first", "poisson_sampling") else {}
        middle = random.choice([nn.Tanh(), nn.ReLU(), nn.LayerNorm(6)])
        if fault == "mean" and not self.groups:
            middle = Apply(lambda m, x: x - x.mean(0))
        elif self.groups and random.random() < 0.2:
            middle = nn.BatchNorm1d(6, affine=False, track_running_stats=False)
        self.is_safe = fault is None or (fault == "mean" and bool(self.groups))
        self.module = nn.Sequential(nn.Linear(4, 6), middle, nn.Linear(6, 3)).to(self.dtype)
        self.module.requires_grad_(False)  # `forward` reaches it, and it is not private.
        self.pack, self.unpack = random.choice(CONTAINERS)
        self.collate, self.pool = random.choice(SEQUENCES + [UNMASKED] * (not self.groups))
        self.options = {"micro_batch": random.choice([1, 2, 3, 8, 64])}
        self.contrast = random.choice([None, CLIPLoss(), NTXentLoss()]) if self.groups else None
        if self.groups:
            self.options |= {"check": random.random() < 0.7, "memory": random.choice([None, 2**20])}

    def forward(self, model, batch):
        x, y, *sequences = self.unpack(batch)
        first, second = model(x), model(self.pool(*sequences))
        return (first, second) if self.contrast else (first + second, y)

    def record(self):
        x, tokens = torch.randn(4), torch.randn(random.randint(1, 3), 4)
        return x.to(self.dtype), tokens.to(self.dtype), torch.tensor(random.randrange(3))

    def run(self, records, assignment):
        """The clipped sum and the accountant's history, or None for a refusal."""
        module = copy.deepcopy(self.module).requires_grad_()
        model, optimizer, _, engine = private(module, 1.0, **self.private)
        x, sequences, y = zip(*records, strict=True)
        batch = self.pack([torch.stack(x), torch.stack(y), *self.collate(sequences)])
        loss = self.contrast or partial(F.cross_entropy, reduction=self.private["loss_reduction"])
        take = per_example_step
        if self.groups:
            take = partial(group_step, groups=self.groups, assignment=torch.tensor(assignment))
        try:
            with torch.autocast("cpu", self.autocast, enabled=bool(self.autocast)):
                take(model, batch, loss, optimizer, forward=self.forward, **self.options)
        except Exception as error:
            if not engine.accountant.history:
                assert isinstance(error, GradCacheError)
                return None
            assert self.groups == 1, "An error follows a step only if nothing was computed."
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return sum_before_noise(optimizer), engine.accountant.history


@pytest.mark.parametrize("case", range(60))
def test_one_hostile_record(case):
    seed(case)
    setup, count = Setup(), random.randint(17, 22)
    records = [setup.record() for _ in range(count)]
    assignment = [row % (setup.groups or 1) for row in random.sample(range(count + 1), count + 1)]
    place = random.choice([0, 1, random.randint(0, count)])
    hostile = list(HOSTILE.values())[case % len(HOSTILE)](*setup.record())
    without = setup.run(records, assignment[:place] + assignment[place + 1 :])
    with_it = setup.run([*records[:place], hostile, *records[place:]], assignment)
    assert (without is not None) == (with_it is not None) == setup.is_safe
    if setup.is_safe:
        assert with_it[1] == without[1] == [(1.0, 0.1, 1)]
        bound = 2 * BOUND if setup.groups else BOUND
        assert (with_it[0] - without[0]).norm() <= bound * (1 + 1e-5)
        assert without[0].any()
