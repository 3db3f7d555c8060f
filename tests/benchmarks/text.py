"""MiniLM-L6 retrieval on docstrings, at their real lengths."""

from functools import partial

import torch

import gradcache
from tests.benchmarks import bert, peers, rivals
from tests.benchmarks.docstrings import docstring_pairs
from tests.benchmarks.harness import DEVICE, compare, table
from tests.support.measure import MIB, interleaved

LOSS = gradcache.losses.InfoNCELoss(temperature=0.05)
ROWS = 16  # sentence-transformers at this micro-batch sets the memory that all may use.
SPARE = "512MiB"  # With the gradients, that is a little less.
RANDOM_WEIGHTS = (
    "MiniLM could not be loaded, so the model is built from its config, with random weights and "
    "one token for each word."
)
NO_PEER = (
    "sentence-transformers is not installed, so a bare two-pass loop that trims each "
    "micro-batch's padding stands in for it."
)


def load_model():
    try:
        from sentence_transformers import SentenceTransformer  # Slow to import.

        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(DEVICE))
    except (ImportError, OSError):
        model = bert.RandomBert(bert.MINILM).to(DEVICE)
    return model.eval()  # No dropout, so that gradients can be compared.


def remarks(model):
    return [RANDOM_WEIGHTS] if isinstance(model, bert.RandomBert) else []


def has_peer():
    return peers.optional("sentence_transformers") is not None


def tokenize(model, pairs):
    columns = [model.preprocess(list(texts)) for texts in zip(*pairs, strict=True)]
    return [{k: v.to(DEVICE) for k, v in c.items() if torch.is_tensor(v)} for c in columns]


def embed(model, batch):
    return model(dict(batch))["sentence_embedding"]


def packed_step(model, columns, tokens, forward=embed, **options):
    streams = [gradcache.split(column, tokens=tokens) for column in columns]
    gradcache.step((model, model), streams, LOSS, forward=forward, **options)


def packed_rival(loop, model, columns, tokens):
    """A rival loop that is lent our packing, which leaves only the engines to compare."""
    whole = [c | {"row": torch.arange(len(c["input_ids"]), device=DEVICE)} for c in columns]
    streams = [gradcache.split(column, tokens=tokens) for column in whole]
    orders = [torch.cat([batch.pop("row") for batch in stream]).argsort() for stream in streams]

    def loss_fn(z):
        return LOSS(*(part[order] for part, order in zip(z.chunk(2), orders, strict=True)))

    loop(lambda batch: (embed(model, batch),), [*streams[0], *streams[1]], loss_fn)


def trimmed_rival(loop, model, columns, rows):
    """A rival loop over `rows` texts at a time, unsorted, each piece trimmed to its longest."""
    pieces = []
    for column in columns:
        for start in range(0, len(column["input_ids"]), rows):
            width = int(column["attention_mask"][start : start + rows].sum(1).max())
            pieces.append({k: v[start : start + rows, :width] for k, v in column.items()})
    loop(lambda batch: (embed(model, batch),), pieces, lambda z: LOSS(*z.chunk(2)))


def peer_by_rows(model, columns, rows):
    """The name and the step of sentence-transformers' cached loss, or of its stand-in."""
    if has_peer():
        step = partial(rivals.sentence_transformers, model, columns, mini_batch_size=rows)
        return f"sentence-transformers, `mini_batch_size={rows}`", step
    step = partial(trimmed_rival, rivals.two_pass, model, columns, rows)
    return f"{rivals.BARE}, {rows} rows", step


def cost_model(model, column):
    """Predicts the time of micro-batches of given padded sizes, from a tiny and a large one."""
    batches = [{k: v[:n, :m] for k, v in column.items()} for n, m in ((1, 8), (ROWS, 64))]
    runs = {b["input_ids"].numel(): lambda b=b: embed(model, b).sum().backward() for b in batches}
    (few, short), (many, long) = ((n, min(t)) for n, t in interleaved(runs, 2, DEVICE).items())
    per_token = max(long - short, 0) / (many - few)
    return lambda sizes: sum(short + per_token * (size - few) for size in sizes)


def best_settings(model, columns):
    """Our token budget, their rows and their token budget: the fastest that fit the memory."""
    from sentence_transformers.base.losses.gradcache import _minibatch_ranges

    def ours(tokens):
        pieces = (piece for c in columns for piece in gradcache.split(c, tokens=tokens))
        return [piece["input_ids"].numel() for piece in pieces]

    def theirs(rows, tokens=None):
        return [
            (stop - start) * int(c["attention_mask"][start:stop].sum(1).max())
            for c in columns
            for start, stop in _minibatch_ranges(c, rows, tokens)
        ]

    cost, room = cost_model(model, columns[1]), max(theirs(ROWS))

    def best(sizes, settings):
        fitting = [setting for setting in settings if max(sizes(setting)) <= room]
        return min(fitting, key=lambda setting: cost(sizes(setting)))

    budgets = range(128, room + 1, 128)
    return best(ours, budgets), best(theirs, range(1, ROWS + 1)), best(partial(theirs, 1), budgets)


def minilm(rounds):
    model = load_model()
    columns = tokenize(model, docstring_pairs(128))
    name, peer = peer_by_rows(model, columns, ROWS)
    budgets, theirs, notes = [1024], {name: peer}, remarks(model)
    if has_peer():
        tokens, their_rows, their_tokens = best_settings(model, columns)
        budgets.append(tokens)
        for key, value in ("mini_batch_size", their_rows), ("mini_batch_num_tokens", their_tokens):
            theirs[f"sentence-transformers, `{key}={value}`"] = partial(
                rivals.sentence_transformers, model, columns, **{key: value}
            )
    else:
        notes.append(NO_PEER)
    ours = partial(packed_step, model, columns)
    methods = {
        **{f"gradcache, `tokens={budget}`": partial(ours, budget) for budget in budgets},
        f"gradcache, `tokens=1024`, `memory={SPARE!r}`": partial(ours, 1024, memory=SPARE),
        **theirs,
        rivals.FULL: lambda: LOSS(*(embed(model, c) for c in columns)).backward(),
    }
    rows = compare(methods, model.parameters(), reference=[rivals.FULL, name], rounds=rounds)
    real = torch.cat([column["attention_mask"].flatten() for column in columns]).float().mean()
    return "\n\n".join([table(rows), f"Real tokens are {real:.0%} of the padded batch.", *notes])


def memory(rounds, count=32, tokens=256):
    model = load_model()
    columns = tokenize(model, docstring_pairs(count))
    ours = partial(packed_step, model, columns, tokens)
    rival = partial(packed_rival, model=model, columns=columns, tokens=tokens)

    def forward_only(encode, batches, loss_fn):
        return [encode(batch) for batch in batches]

    (graphs,) = compare({"": partial(rival, forward_only)}, model.parameters(), rounds=0)
    budget, seen = graphs.peak // 2, []

    def counting(model, batch):
        seen.append(batch["input_ids"].shape)
        return embed(model, batch)

    def at_half():
        seen.clear()
        ours(memory=budget, forward=counting)

    methods = {
        "Graphs kept": partial(rival, rivals.kept),
        "gradcache, `memory=` all": partial(ours, memory=4 * budget),
        "gradcache, `memory=` half": at_half,
        "gradcache": ours,
        **{name: partial(rival, loop) for name, loop in list(rivals.LOOPS.items())[:2]},
    }
    rows = compare(methods, model.parameters(), reference=["Graphs kept"], rounds=rounds)
    padded = sum(p["input_ids"].numel() for c in columns for p in gradcache.split(c, tokens=tokens))
    by_row, by_token = sum(s[0] for s in seen) / (2 * count), sum(s.numel() for s in seen) / padded
    gradients = sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)
    summary = (
        f"Half is {budget / MIB:.0f} MiB, and takes {by_row:.2f} forwards a "
        f"sample ({by_token:.2f} a token). The peaks include {gradients / MIB:.0f} MiB of "
        "parameter gradients."
    )
    return "\n\n".join([table(rows), summary, *remarks(model)])
