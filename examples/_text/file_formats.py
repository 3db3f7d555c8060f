"""From the bytes of a CSV, TSV or JSON Lines file to records that know their line."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import charset_normalizer

# Latin-1 stands for all one-byte encodings, whose files would otherwise pass for UTF-16.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "latin_1"]
NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}
DELIMITERS = ",\t;|"
RULE = re.compile(r"[\s:]*---[-\s:]*")  # Under the header of a Markdown table.
HEADER_WITHIN = 50  # Lines.
QUOTING = 'Put such a text in double quotes, and write each " inside it as "".'


class PairsError(Exception):
    """The pairs cannot be used. The message gives the cause and the remedy."""


class FileRow(NamedTuple):
    line: int
    names: tuple[str, ...]
    values: list[Any]


def decode(content: bytes, encoding: str | None) -> str:
    """The text, with plain newlines. One-byte encodings all look alike, so none is guessed."""
    for start, kind in NOT_TEXT.items():
        if content.startswith(start):
            raise PairsError(f"This is {kind}. Unpack it, or save it as CSV in UTF-8.")
    encoding = _encoding(content, encoding)
    try:
        text = _plain(content.decode(encoding))
    except LookupError:
        raise PairsError(f"There is no encoding {encoding!r}. Try --encoding cp1252.") from None
    except UnicodeDecodeError as error:
        line = _plain(content[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise PairsError(
            f"Line {line}: byte 0x{content[error.start]:02x} is not {encoding}. Save the file as "
            "UTF-8, or name its encoding: --encoding cp1252 for Windows in Western languages."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PairsError(f"Line {line} holds a zero byte. Save the file as text in UTF-8.")
    # Text copied from Markdown keeps its fence. Blank lines in its place keep the line numbers.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _encoding(content: bytes, named: str | None) -> str:
    """A byte-order mark outranks the encoding that the user has named."""
    readings = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=32,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    )
    # The library ranks readings by how much they look like prose, which a table need not be.
    best = max(readings, key=lambda reading: _separators(str(reading)))
    is_known = best.bom or (named is None and best.encoding != "latin_1")
    return best.encoding.replace("_", "-") if is_known else named or "utf-8"


def _separators(text: str) -> int:
    return 0 if "\0" in text else sum(map(text.count, '\r\n"'))


def _plain(text: str) -> str:
    # Files that were joined have a mark in the middle, and DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def json_records(text: str) -> Iterator[FileRow]:
    """Objects one after another or in one array, on any number of lines each."""
    # Objects arrive as tuples of items, so that a repeated key is not lost. Numbers are text.
    decoder = json.JSONDecoder(
        object_pairs_hook=tuple,
        parse_int=str,
        parse_float=str,
        parse_constant=lambda _: None,
        strict=False,
    )
    gap = re.compile(r"(?:[\s,]|(?:#|//).*)*")
    position, counted, line = 0, 0, 1
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        text = text.replace("[", " ", 1).rstrip()[:-1]
    while (skipped := gap.match(text, position)) and (start := skipped.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        if text[start] != "{":
            raise PairsError(
                f"Line {line} is not a JSON object, or opens an array that is not closed. "
                'Write each pair as {"query": "...", "positive": "..."}.'
            )
        try:
            items, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise PairsError(
                f"Line {line} starts an object that is not valid JSON ({error}). Mend or remove it."
            ) from None
        yield FileRow(line, tuple(key for key, _ in items), [value for _, value in items])


def table_records(text: str, is_header: Callable[[list[str]], bool]) -> list[FileRow] | None:
    """The rows below the header, or None without one. The header shows the delimiter."""
    lines = list(io.StringIO(text))
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for index, line in enumerate(lines[:HEADER_WITHIN]):
            for delimiter in (declared[1] if declared else "") + DELIMITERS:
                if is_header(cells := _cells(line, delimiter)):
                    _check_title(lines[:index], delimiter, len(_trimmed(cells)))
                    return _below(cells, _rows(lines, index + 1, delimiter, len(cells)), delimiter)
    finally:
        csv.field_size_limit(limit)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _check_title(lines: list[str], delimiter: str, width: int) -> None:
    """Sorting a sheet can move its header down, and the rows above it are then no title."""
    if lines and not lines[-1].startswith("#"):
        cells = _cells(lines[-1], delimiter)
        if len(cells) == width and sum(bool(cell.strip()) for cell in cells) >= max(2, width - 1):
            raise PairsError(
                f"Line {len(lines)} looks like a row, but is above the header. Move the header "
                "to the top, or put a blank line between a title and the header."
            )


def _rows(lines: list[str], first: int, delimiter: str, width: int) -> list[tuple[int, list[str]]]:
    # Many programs write TSV with no quoting, and then a quote is a character like any other.
    may_be_raw = delimiter == "\t" and '"' not in lines[first - 1]
    may_be_raw &= all(line.count("\t") == width - 1 for line in lines[first:] if line.strip())
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], first + 1
    try:
        for cells in reader:
            if may_be_raw and any("\n" in cell and "\t" in cell for cell in cells):
                raise PairsError(
                    f"Line {line} opens a quote that runs over what look like other rows. {QUOTING}"
                )
            rows.append((line, cells))
            line = first + reader.line_num + 1
    except csv.Error as error:
        if may_be_raw and not any('""' in raw for raw in lines[first:]):
            return [
                (number, raw.split("\t")) for number, raw in enumerate(lines[first:], first + 1)
            ]
        raise PairsError(
            f"Line {line} has a quote that is not closed, or text after one ({error}). {QUOTING}"
        ) from None
    return rows


def _below(header: list[str], rows: list[tuple[int, list[str]]], delimiter: str) -> list[FileRow]:
    names = tuple(_trimmed(header))
    # Files that were joined repeat their header.
    repeat = [name.lower() for name in names]
    rows = [(n, row) for n, row in rows if [c.lower() for c in _trimmed(row)] not in ([], repeat)]
    rows = [(n, row) for n, row in rows if not RULE.fullmatch("".join(row))]
    # Empty cells at the end are harmless if all rows have them. In one row they mean a shift.
    widths = {len(cells) for _, cells in rows}
    width = min(widths) if len(widths) == 1 and min(widths) >= len(names) else len(header)
    for line, cells in rows:
        if len(cells) != width or len(_trimmed(cells)) > len(names):
            found = len(cells) if len(cells) != width else len(_trimmed(cells))
            raise PairsError(
                f"Line {line} has {found} cell(s), and the header names {len(names)}. Remove it if "
                f"it is a note, or look for a {delimiter!r} or a line break in a text. {QUOTING}"
            )
    return [FileRow(line, names, cells[: len(names)]) for line, cells in rows]


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
