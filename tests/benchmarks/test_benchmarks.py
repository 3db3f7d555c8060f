"""The benchmarks compare like with like: each rival is right or wrong as the page says."""

import re
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from tests.benchmarks import __main__ as command
from tests.benchmarks import bert, docstrings, harness, losses, page, peers, rivals, text

RIGHT = [rivals.two_pass, rivals.kept, rivals.checkpointed, rivals.open_clip_accumulate]


def info_nce(a, b):
    scores = 20 * normalize(a) @ normalize(b).T
    return cross_entropy(scores, torch.arange(len(a), device=a.device))


def error(model, method, reference):
    grads = []
    for run in (method, reference):
        torch.manual_seed(1)
        model.zero_grad()
        run()
        grads.append(harness.gradient(model.parameters()))
    return float((grads[0] - grads[1]).norm() / grads[1].norm())


def loop_error(loop, layer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), layer, nn.Linear(6, 4)).double()
    whole = torch.randn(11, 2, 5, dtype=torch.float64)

    def encode(batch):
        return tuple(model(view) for view in batch.unbind(1))

    # With dropout, the right gradient is that of the same micro-batches, run once.
    pieces = whole.split(3) if isinstance(layer, nn.Dropout) else [whole]
    return error(
        model,
        lambda: loop(encode, whole.split(3), info_nce),
        lambda: info_nce(*map(torch.cat, zip(*map(encode, pieces), strict=True))).backward(),
    )


@pytest.mark.parametrize("loop", [*RIGHT, rivals.accumulate])
@pytest.mark.parametrize(
    ("layer", "right"),
    [
        (nn.Tanh, RIGHT),
        (nn.Dropout, [rivals.kept, rivals.checkpointed]),
        (partial(nn.BatchNorm1d, 6), []),
    ],
    ids=["plain", "dropout", "batchnorm"],
)
def test_loops_are_right_or_wrong_as_expected(loop, layer, right):
    found = loop_error(loop, layer())
    assert found < 1e-12 if loop in right else found > page.WRONG


def test_the_peers_own_loops_give_the_full_batchs_gradient():
    assert loop_error(rivals.open_clip_own, nn.Tanh()) < 1e-12
    assert not rivals.ORIGINAL.exists() or loop_error(rivals.original, nn.Dropout()) < 1e-12


@pytest.fixture(scope="module")
def retrieval():
    model = bert.RandomBert(bert.TINY).to(harness.DEVICE)
    words = ["open", "a", "file", "and", "return", "its", "lines", "as", "one", "list"]
    pairs = [(" ".join(words[n % 4 : n + 1]), " ".join(words[n:] * 2)) for n in (3, 9, 1, 6, 4)]
    return model.double().eval(), text.tokenize(model, pairs)


@pytest.mark.parametrize(
    "method",
    [
        partial(text.packed_step, tokens=40),
        partial(text.packed_rival, rivals.two_pass, tokens=40),
        partial(text.trimmed_rival, rivals.two_pass, rows=3),
        partial(rivals.sentence_transformers, mini_batch_size=3),
        partial(rivals.sentence_transformers, mini_batch_num_tokens=40),
    ],
    ids=["gradcache", "packed rival", "trimmed rival", "by rows", "by tokens"],
)
def test_text_methods_give_the_full_gradient(retrieval, method):
    model, columns = retrieval

    def full():
        info_nce(*(text.embed(model, column) for column in columns)).backward()

    assert error(model, lambda: method(model, columns), full) < 1e-10


def test_without_sentence_transformers_the_text_job_says_what_stands_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.setattr(bert, "MINILM", bert.TINY)
    monkeypatch.setattr(text, "docstring_pairs", lambda _: [("a b", "c d e"), ("f", "g h")])
    result = text.minilm(rounds=1)
    assert text.RANDOM_WEIGHTS in result and text.NO_PEER in result
    assert all(error < 1e-4 for *_, error in page.points(result))


@pytest.mark.parametrize("name", peers.DENSE)
def test_a_dense_loss_equals_the_peer_that_it_stands_in_for(name):
    arguments, peer = losses.problem(name, 12, 5)[1], peers.loss(name)
    assert peer is not peers.DENSE[name]
    torch.testing.assert_close(peers.DENSE[name](*arguments), peer(*arguments))


@pytest.mark.parametrize("peer", ["sentence-transformers", "Our rewrite"])
def test_maxsim_has_the_gradient_of_its_peer(monkeypatch, peer):
    if peer == "Our rewrite":
        monkeypatch.setattr(peers, "optional", lambda module: None)
    *_, ours, theirs = losses.maxsim(rounds=1, rows=4, width=8).splitlines()
    assert peer in theirs and float(ours.split("|")[-2]) < 1e-5


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightly.loss", None)
    result = losses.all_losses(8, rounds=1)
    assert "lightly is not installed" in result and "open_clip is not" not in result


def test_a_failing_job_does_not_end_the_rest(monkeypatch, capsys):
    jobs = {"first": (lambda rounds: 1 / 0, 1), "second": (lambda rounds: "a table", 1)}
    monkeypatch.setattr(command, "JOBS", jobs)
    with pytest.raises(SystemExit, match="failed: first"):
        command.main([])
    assert "a table" in capsys.readouterr().out


def test_rows_without_a_gradient_say_so():
    weight = torch.ones(3, requires_grad=True)

    def too_large():
        raise torch.OutOfMemoryError

    methods = {
        "double": lambda: (2 * weight).sum().backward(),
        "full": too_large,
        "right": lambda: weight.sum().backward(),
        "floor": lambda: None,
    }
    options = {"reference": ["full", "right"], "ungraded": ["floor"], "rounds": 2}
    rows = harness.compare(methods, [weight], **options)
    assert [row.error for row in rows] == [1, None, 0, None]
    assert "| full | does not fit |  |  |  |" in harness.table(rows)
    assert [point[0] for point in page.points(harness.table(rows))] == ["double", "right"]


def test_writing_replaces_one_table_and_draws_the_plot(tmp_path):
    copy, before = tmp_path / "page.md", page.PAGE.read_text(encoding="utf-8")
    copy.write_text(before, encoding="utf-8")
    table = harness.table([harness.Row("gradcache", [2.0], 1.0, 2**20, 0.0)])
    page.write("resnet", table, copy)
    after = copy.read_text(encoding="utf-8")
    assert list(page.points(page.block("resnet", after)[1])) == [("gradcache", 1, 2, 0)]
    others = partial(re.sub, r"(?s)<!-- resnet -->.*?<!-- end -->", "")
    assert others(after) == others(before)
    assert copy.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_docstrings_are_split_at_their_summary_line():
    source = b'''
raise SystemExit
def paired():
    """Add two numbers.

    Either may be
    negative.
    """
def lone():
    """Only a summary here."""
def wrapped():
    """A summary that
    runs on.

    And then the rest.
    """
'''
    assert list(docstrings._pairs_in(source)) == [("Add two numbers.", "Either may be negative.")]


def test_docstring_pairs_are_distinct_and_in_a_fixed_order(monkeypatch):
    paths = list(docstrings._sources())[:30]
    monkeypatch.setattr(docstrings, "_sources", lambda: paths * 2)
    pairs = docstrings.docstring_pairs()
    assert all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True))
    assert docstrings.docstring_pairs(20) == pairs[:20]
    with pytest.raises(ValueError, match=f"has {len(pairs)} docstring pairs"):
        docstrings.docstring_pairs(len(pairs) + 1)
