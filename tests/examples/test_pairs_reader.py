"""Files of pairs as people save them give the clean file's pairs, or name the line and cause."""

import csv
import gzip
import io
import json
import random
import unicodedata

import pytest
from _text.pair_files import Columns, Pair, PairsError, read_pairs

HEADER = ["query", "positive", "negative"]
ROWS = [
    ["Où est le café?", "Near the station, on the left", "No idea"],
    ["2+2; really?", 'He said "four"', ""],
    ["How to stop", "Press stop.\nThen wait", "Größe | unknown"],
]
PAIRS = [
    Pair("Où est le café?", "Near the station, on the left", ("No idea",)),
    Pair("2+2; really?", 'He said "four"'),
    Pair("How to stop", "Press stop. Then wait", ("Größe | unknown",)),
]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(item) + "\n" for item in OBJECTS)


def table(header=HEADER, rows=ROWS, **options):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, *options):
        path = tmp_path / "pairs.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pairs(path, *options)

    return read


SAME = {
    "clean": table(),
    **{name: table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{f"unmarked {name}": table().encode(name) for name in ("utf-16-le", "utf-16-be")},
    **{f"delimiter {sign!r}": table(delimiter=sign) for sign in "\t;|"},
    "sep line": "sep=^\n" + table(delimiter="^"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "CRLF": table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "decomposed accents": unicodedata.normalize("NFD", table()),
    "title": 'My "pairs\nExported today,,\n\n' + table(),
    "blank rows": table(rows=[[], ROWS[0], ["", " ", ""], *ROWS[1:], []]),
    "spelling": table([" Query ", "POSITIVE\xa0", "Hard Negative 1"]),
    "other names": table(["question", "answer", "neg"]),
    "index and order": table(["", *HEADER[::-1]], [[7, *row[::-1]] for row in ROWS]),
    "trailing delimiters": table(rows=[[*row, ""] for row in ROWS]),
    "joined files": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "R's missing value": table(rows=[[cell or "NA" for cell in row] for row in ROWS]),
    "pandas' lists": table(rows=[[q, p, [n] if n else []] for q, p, n in ROWS]),
    "Python's missing value": table(rows=[[cell or "None" for cell in row] for row in ROWS]),
    "lists and bare texts": table(rows=[[*ROWS[0][:2], [ROWS[0][2], None]], *ROWS[1:]]),
    "Markdown's rule": table(rows=[["---", ":---", "---:"], *ROWS], delimiter="|"),
    "colours": table().replace("No idea", "\x1b[32mNo idea\x1b[0m"),
    "fence": f"```csv\n{table()}```\n",
    "JSON Lines": LINES,
    "JSON Lines from PowerShell": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "JSON array": json.dumps(OBJECTS, indent=2),
    "JSON null": LINES.replace(': ""', ": null"),
}


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_files_pairs(read, name):
    assert read(SAME[name]) == PAIRS


REFUSED = {
    "Line 2: byte 0xf9 is not utf-8.*--encoding cp1252": table().encode("cp1252"),
    "Line 6 has 4 cell": table() + "Well, why,because,\n",
    "Line 6 has 1 cell": table() + "3 rows\n",
    "Line 6 has a quote that is not closed": table() + 'a,"b,c\nd,e,f\n',
    "Line 2 opens a quote that runs over": 'query\tpositive\na\t"b\nc\t12"\n',
    "Line 6: 'positive' is empty": table() + "a,#NAME?,c\n",
    "Line 1 looks like a row": "a,b\nquery,positive\nx,y\n",
    "Line 3: its 'label' is 0": "query,passage,label\na,b,1\na,c,0\n",
    "Line 2: its 'labels' is Irrelevant": "query,passage,labels\na,b,Irrelevant\n",
    "Line 1: it holds equally long lists": '{"query": ["a", "b"], "positive": ["c", "d"]}',
    "Line 2 holds a zero byte": "query,positive\na\0,b\n",
    "no header.*Line 1 is 'a,b'.*--query-column": "a,b\nc,d\n",
    "could be the positive": "query,answer,passage\na,b,c\n",
    "Line 1: each of .* could be the query": '{"query": "a", "query": "b", "positive": "c"}',
    "Line 4 starts an object that is not valid": LINES + '{"query": "a", "pos',
    "Line 4 is not a JSON object": LINES + '["a", "b"]',
    "Line 4: there is no positive": LINES + '{"query": "a"}',
    "Line 1: 'pos' must be a text": '{"query": "a", "pos": [{"text": "b"}]}',
    "Line 1: 'query' holds half": r'{"query": "\ud83d", "pos": "b"}',
    "gzip": gzip.compress(LINES.encode()),
    "Excel": b"PK\x03\x04...",
    "no pairs": table(rows=[]),
    "is empty": "\ufeff\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_names_the_line_and_the_cause(read, message):
    with pytest.raises(PairsError, match=f"pairs.txt: .*{message}"):
        read(REFUSED[message])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PairsError, match=r"Cannot read .*absent\.csv"):
        read_pairs(tmp_path / "absent.csv")


def test_named_encoding(read):
    assert read(table().encode("cp1252"), None, "cp1252") == PAIRS
    assert read(table().encode("utf-8-sig"), None, "cp1252") == PAIRS
    with pytest.raises(PairsError, match="no encoding 'ansi1'"):
        read(table(), None, "ansi1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["∑∫≈→ {}<>$%", "ÃƒÂ©", "東京", "ગુજરાતી", "# coding: utf-16-le"])
@pytest.mark.parametrize("title", ["", "標題\n\n"])
def test_texts_that_do_not_look_like_prose(read, encoding, text, title):
    for end in ("", "\n"):  # UTF-16 needs an even number of bytes.
        content = f"{title}query,positive\n{text},{text}{end}".encode(encoding)
        assert read(content) == [Pair(text, text)]


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_one_byte_encoding_is_not_taken_for_utf_16(read, end):
    with pytest.raises(PairsError, match="--encoding cp1252"):
        read((table() + end).encode("cp1252"))


def test_named_columns(read):
    content = table(["Frage", "Gute Antwort", "Falsch"])
    assert read(content, Columns("frage", "gute_antwort", ("FALSCH",))) == PAIRS
    with pytest.raises(PairsError, match="no column 'wrong'"):
        read(content, Columns("frage", "gute_antwort", ("wrong",)))
    with pytest.raises(PairsError, match="two roles"):
        read(content, Columns("frage", "frage"))


def test_lists_numbers_and_several_negative_columns(read):
    expected = [Pair("1.50", "a", ("c", "d")), Pair("1.50", "b", ("c", "d"))]
    assert read('{"query": 1.50, "pos": ["a", "b"], "neg": ["c", "d"]}') == expected
    assert read("query,pos,negative_1,negative_2\n1.50,a,c,d\n1.50,b,c,d") == expected
    assert read("query,pos,negatives\n1.50,['a' 'b'],['c' 'd']") == expected  # As NumPy prints.


def test_tsv_without_quoting(read):
    content = 'query\tpositive\n"Jaws" cast\ta 12" record\n'
    assert read(content) == [Pair('"Jaws" cast', 'a 12" record')]


def test_very_long_field(read):
    limit, text = csv.field_size_limit(), "word, " * 50_000 + "end"
    assert read(table(rows=[["a", text, ""]])) == [Pair("a", text)]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_texts_survive_pythons_writer(read, delimiter):
    rng = random.Random(0)
    for _ in range(50):
        texts = ["".join(rng.choices("ab ,;|\"'\n\\{é\u2028", k=8)) + "x" for _ in range(9)]
        rows = [texts[:3], texts[3:6], texts[6:]]
        plain = [[" ".join(text.split()) for text in row] for row in rows]
        pairs = [Pair(query, positive, (negative,)) for query, positive, negative in plain]
        assert read(table(rows=rows, delimiter=delimiter)) == pairs
