"""The benchmarks compare like with like: each rival is right or wrong as the page says."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from transformers import BertConfig, BertModel

from examples import _docstrings
from tests.benchmarks import harness, page, rivals, text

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


@pytest.fixture(scope="module")
def retrieval():
    """MiniLM's tokenizer and pooling around a tiny BERT."""
    model = text.load_model()
    config = BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model[0].model = BertModel(config).to(harness.DEVICE)
    words = ["open", "a", "file", "and", "return", "its", "lines", "as", "one", "list"]
    pairs = [(" ".join(words[n % 4 : n + 1]), " ".join(words[n:] * 2)) for n in (3, 9, 1, 6, 4)]
    return model.double().eval(), text.tokenize(model, pairs)


@pytest.mark.parametrize(
    "method",
    [
        partial(text.packed_step, tokens=40),
        partial(text.packed_rival, rivals.two_pass, tokens=40),
        partial(rivals.sentence_transformers, mini_batch_size=3),
        partial(rivals.sentence_transformers, mini_batch_num_tokens=40),
    ],
    ids=["gradcache", "packed rival", "by rows", "by tokens"],
)
def test_text_methods_give_the_full_gradient(retrieval, method):
    model, columns = retrieval

    def full():
        info_nce(*(text.embed(model, column) for column in columns)).backward()

    assert error(model, lambda: method(model, columns), full) < 1e-10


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
    assert list(_docstrings._pairs_in(source)) == [("Add two numbers.", "Either may be negative.")]


def test_docstring_pairs_are_distinct_and_in_a_fixed_order(monkeypatch):
    paths = list(_docstrings._sources())[:30]
    monkeypatch.setattr(_docstrings, "_sources", lambda: paths * 2)
    pairs = _docstrings.docstring_pairs()
    assert all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True))
    assert _docstrings.docstring_pairs(20) == pairs[:20]
    with pytest.raises(ValueError, match=f"has {len(pairs)} docstring pairs"):
        _docstrings.docstring_pairs(len(pairs) + 1)
