"""BERT-base retrieval under bf16 autocast, beside sentence-transformers and the rival loops."""

import random
from functools import partial

import torch

from tests.benchmarks import bert, rivals, text
from tests.benchmarks.harness import DEVICE, compare, table, tf32
from tests.gpu_check.grading import computing_in, grade, gradient_of
from tests.gpu_check.sizes import pick

PAIRS, ROWS, TOKENS = pick(128, 8), pick(16, 3), pick(4096, 64)
QUERY_WORDS, PASSAGE_WORDS = pick(30, 6), pick(254, 20)


def random_pairs():
    """Most texts are short and a few are long, as in real data."""
    generator = random.Random(0)

    def sentence(longest):
        length = max(1, min(longest, round(longest * generator.lognormvariate(-1.2, 0.6))))
        return " ".join(str(generator.randrange(30_000)) for _ in range(length))

    return [(sentence(QUERY_WORDS), sentence(PASSAGE_WORDS)) for _ in range(PAIRS)]


def dense_step(model, columns):
    queries, passages = (torch.nn.functional.normalize(text.embed(model, c)) for c in columns)
    labels = torch.arange(PAIRS, device=DEVICE)
    torch.nn.functional.cross_entropy(20 * queries @ passages.T, labels).backward()


def check(findings):
    model = bert.RandomBert(pick(bert.BASE, bert.TINY)).to(DEVICE).eval()
    columns = text.tokenize(model, random_pairs())
    with tf32(False):
        expected = gradient_of(model, partial(dense_step, model, columns))
    # Accelerate, and so each Hugging Face trainer, puts autocast around the forward in this way.
    model.forward = computing_in("bf16")(model.forward)

    ours = {
        f"gradcache, `tokens={TOKENS}`": partial(text.packed_step, model, columns, TOKENS),
        f'gradcache, `tokens={TOKENS}`, `memory="auto"`': partial(
            text.packed_step, model, columns, TOKENS, memory="auto"
        ),
    }
    loops = {
        f"{name}, with our packing": partial(text.packed_rival, loop, model, columns, TOKENS)
        for name, loop in list(rivals.LOOPS.items())[:2]
    }
    peer_name, peer = text.peer_by_rows(model, columns, ROWS)
    findings.say(
        f"{PAIRS} pairs of random texts, and {pick('BERT-base', 'a tiny BERT')} from its config, "
        "with random weights and no dropout. Errors are against the full batch in float32."
    )
    if not text.has_peer():
        findings.say(text.NO_PEER)
    try:
        peer()
        loops[peer_name] = peer
    except Exception as error:  # Another version of the peer says nothing about gradcache.
        findings.say(f"{peer_name} is left out, because it raised `{error!r}`.")

    methods = {**ours, **loops, rivals.FULL: partial(dense_step, model, columns)}
    rows = compare(methods, model.parameters(), expected=expected, rounds=pick(5, 1))
    findings.say(table(rows))
    for row in rows[: len(ours)]:
        grade(findings, row.name, row.error, rows[-1].error, "bf16")
