"""This module reads users' tabular files: CSV, JSON, JSON Lines and Parquet.

A caller names the columns that it needs, and gets their values with a way to name any row in an
error. Nothing is converted: a CSV cell is always text, so `NA` and `007` stay what they are.

The standard library's parsers define what a file means. A large and perfectly regular file is
read by Arrow instead (`regular_tables`), and the tests check that the two agree.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.files.text import MAX_BYTES, as_utf8, read_bytes

Layout = tuple[str, ...]

ARROW_FROM_BYTES = 2**20
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_HEAD_BYTES = 2**20
_CODE_FENCE = re.compile(rb"\s*(```[\w-]*)[ \t]*[\r\n]")
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Table:
    """`columns` holds the layout's columns, and the optional ones that the file has."""

    path: Path
    layout: Layout
    columns: dict[str, Sequence[Any]]
    place: Callable[[int], str]
    names: Sequence[str]
    """These are all of the file's columns, as it spells them."""

    def __len__(self) -> int:
        return len(self.columns[self.layout[0]])

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields each row. A missing JSON key gives None, and a missing CSV cell gives ""."""
        for values in zip(*self.columns.values(), strict=True):
            yield dict(zip(self.columns, values, strict=True))

    def error(self, index: int, cause: str, remedy: str) -> BadInputError:
        """Builds an error that names the file and the row at `index`."""
        return BadInputError(f"{self.path}, {self.place(index)}: {cause}", remedy)


def read_table(
    path: Path,
    layouts: Sequence[Layout],
    optional: Layout = (),
    max_bytes: int = MAX_BYTES,
    *,
    lists_as: str | None = None,
) -> Table:
    """Reads the first of `layouts` whose columns the file has. A file with no rows is refused.

    Names are lower case with underscores, and match `Model A` or `modelA` too. A JSON record that
    is a bare list is the cell of the column `lists_as`.
    """
    data = read_bytes(path, max_bytes)
    if data.startswith(b"version https://git-lfs."):
        raise BadInputError(f"{path} is a Git LFS pointer, not the data.", "Run git lfs pull.")
    if data.startswith(b"PAR1\x15") or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        table = _read_parquet(path, data, layouts, optional, max_bytes)
    else:
        data, suffix = _without_code_fence(as_utf8(path, data)), path.suffix.lower()
        opens_as_json = re.match(rb"\s*[\[{]", data) and suffix not in (".csv", ".tsv")
        is_json = opens_as_json or suffix in (".json", ".jsonl", ".ndjson")
        read = partial(_read_json, lists_as=lists_as) if is_json else _read_csv
        table = read(path, data, layouts, optional)
    if not len(table):
        raise BadInputError(f"{path} has no rows.", "Check that it was exported in full.")
    return table


def _without_code_fence(data: bytes) -> bytes:
    if (fence := _CODE_FENCE.match(data)) and (body := data.rstrip()).endswith(b"```"):
        return data[: fence.start(1)] + body[fence.end(1) : -3]
    return data


@lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _first_layout(names: Sequence[str], layouts: Sequence[Layout]) -> Layout | None:
    present = {_fold(name) for name in names}
    return next((each for each in layouts if all(_fold(n) in present for n in each)), None)


def _missing_columns(path: Path, names: Sequence[str], layouts: Sequence[Layout]) -> BadInputError:
    found = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    wanted = "; or ".join(", ".join(layout) for layout in layouts)
    return BadInputError(
        f"{path} lacks the columns that are needed. It has: {found}.", f"Name them: {wanted}."
    )


def _positions(path: Path, header: Sequence[str], wanted: Layout) -> dict[str, int]:
    positions = {}
    for name in wanted:
        found = [i for i, cell in enumerate(header) if _fold(cell) == _fold(name)]
        if len(found) > 1:
            raise BadInputError(f"{path} has {len(found)} columns named {name}.", "Keep one.")
        if found:
            positions[name] = found[0]
    return positions


def _read_parquet(
    path: Path, data: bytes, layouts: Sequence[Layout], optional: Layout, max_bytes: int
) -> Table:
    from tiltyard_chassis.files.parquet import ParquetFile

    file = ParquetFile(path, data)
    if not (layout := _first_layout(file.names, layouts)):
        raise _missing_columns(path, file.names, layouts)
    positions = _positions(path, file.names, (*layout, *optional))
    columns = file.read({name: file.names[at] for name, at in positions.items()}, max_bytes)
    return Table(path, layout, columns, lambda index: f"row {index + 1}", file.names)


def _read_csv(path: Path, data: bytes, layouts: Sequence[Layout], optional: Layout) -> Table:
    # The limit is the whole process's, and its default is less than one long conversation.
    csv.field_size_limit(2**31 - 1)
    line, start, separator, header, layout = _find_header(path, data, layouts)
    positions = _positions(path, header, (*layout, *optional))

    if len(data) >= ARROW_FROM_BYTES:
        from tiltyard_chassis.files.regular_tables import read_regular_csv

        if regular := read_regular_csv(data, start, separator, header, positions):
            return Table(path, layout, regular, lambda index: f"row {line + 1 + index}", header)

    columns: dict[str, list[str]] = {name: [] for name in positions}
    places = []
    for row, at, cells in _csv_rows(path, data[start:].decode(), separator, line):
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise BadInputError(
                f"{path}, {_row_name(row, at)}: {len(cells)} cells under {len(header)} columns.",
                f"Put a value that holds {separator!r} in double quotes.",
            )
        cells += [""] * (len(header) - len(cells))
        for name, position in positions.items():
            columns[name].append(cells[position])
        places.append((row, at))
    return Table(path, layout, dict(columns), lambda index: _row_name(*places[index]), header)


def _row_name(row: int, line: int) -> str:
    """Gives the spreadsheet's row number, and the editor's line number if that differs."""
    return f"row {row}" if row == line else f"row {row} (line {line})"


def _find_header(
    path: Path, data: bytes, layouts: Sequence[Layout]
) -> tuple[int, int, str, list[str], Layout]:
    """Returns the header's line number, its end offset, its separator, its cells and its layout."""
    start, widest = 0, list[str]()
    lines = data[:_HEAD_BYTES].splitlines(keepends=True)
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        start += len(line)
        text = line.decode(errors="replace")
        splits = {
            s: next(csv.reader([text], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS
        }
        for separator, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if layout := _first_layout(cells, layouts):
                return number, start, separator, cells, layout
            widest = max(widest, cells, key=len)
    raise _missing_columns(path, widest, layouts)


def _csv_rows(
    path: Path, text: str, separator: str, above: int
) -> Iterator[tuple[int, int, list[str]]]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row = line = above + 1
    try:
        for cells in reader:
            yield row, line, cells
            row, line = row + 1, above + reader.line_num + 1
    except csv.Error:
        raise BadInputError(
            f"{path}, {_row_name(row, line)}: a quoted value does not end where its cell does.",
            'Close the quotes, and write a quote inside a quoted value as "".',
        ) from None


def _read_json(
    path: Path, data: bytes, layouts: Sequence[Layout], optional: Layout, lists_as: str | None
) -> Table:
    if len(data) >= ARROW_FROM_BYTES and (table := _regular_lines(path, data, layouts, optional)):
        return table
    values, lines = _json_values(path, data.decode())
    records = _records_in(values[0], layouts) if len(values) == 1 else values

    def place(index: int) -> str:
        return f"line {lines[index]}" if len(values) > 1 else f"record {index + 1}"

    lone_column = "text" if ("text",) in layouts else None
    keys: dict[str, Any] = {}
    for index, record in enumerate(records):
        if lone_column and isinstance(record, str):
            record = records[index] = {lone_column: record}
        if lists_as and isinstance(record, list):
            record = records[index] = {lists_as: record}
        if not isinstance(record, dict):
            raise BadInputError(
                f"{path}, {place(index)}: this is not a JSON object.",
                f"Write each record as an object with the keys {', '.join(layouts[0])}.",
            )
        keys.update(record)
    layout = _first_layout(list(keys), layouts) if records else layouts[0]
    if layout is None:
        raise _missing_columns(path, list(keys), layouts)

    columns: dict[str, Sequence[Any]] = {}
    for name in (*layout, *optional):
        spellings = [key for key in keys if _fold(key) == _fold(name)]
        if not spellings and name not in layout:
            continue
        column = columns[name] = [None] * len(records)
        for key in spellings:
            for index, record in enumerate(records):
                if (value := record.get(key)) is None:
                    continue
                if column[index] not in (None, value):
                    raise BadInputError(
                        f"{path}, {place(index)}: {name} is given twice.", "Keep one."
                    )
                column[index] = value
    return Table(path, layout, columns, place, list(keys))


def _regular_lines(
    path: Path, data: bytes, layouts: Sequence[Layout], optional: Layout
) -> Table | None:
    from tiltyard_chassis.files.regular_tables import read_regular_json_lines

    try:
        first = json.loads(data[:_HEAD_BYTES].partition(b"\n")[0])
    except (ValueError, RecursionError):
        return None
    if not isinstance(first, dict) or not (layout := _first_layout(list(first), layouts)):
        return None
    spelling = {_fold(key): key for key in first}
    keys = {n: spelling[_fold(n)] for n in (*layout, *optional) if _fold(n) in spelling}
    absent = [name for name in dict.fromkeys(optional) if name not in keys]
    if len(spelling) < len(first) or not (columns := read_regular_json_lines(data, keys, absent)):
        return None
    return Table(path, layout, columns, lambda index: f"line {index + 1}", list(first))


def _json_values(path: Path, text: str) -> tuple[list[Any], list[int]]:
    """Parses concatenated JSON values, and returns them with the line where each starts."""
    if "\n" not in text:
        text = text.replace("\r", "\n")
    decode = json.JSONDecoder().raw_decode
    values, lines = [], []
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            raise BadInputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).",
                "Look there for a comment, an extra comma, a single quote, or a cut-off end.",
            ) from None
        except (ValueError, RecursionError):
            raise BadInputError(
                f"{path}, line {line}: a value is nested too deeply, or a number is too long.",
                "Remove that record.",
            ) from None
        values.append(value)
        lines.append(line)
    return values, lines


def _records_in(document: Any, layouts: Sequence[Layout]) -> list[Any]:
    """Finds the records in a file that is a single JSON value."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _first_layout(list(document), layouts) is None:
        lists = [value for value in document.values() if isinstance(value, list)]
        return lists[0] if len(lists) == 1 else [document]
    # pandas writes {column: {row number: value}} unless it is told otherwise.
    if all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in document.values()):
        rows = dict.fromkeys(row for column in document.values() for row in column)
        return [{name: column.get(row) for name, column in document.items()} for row in rows]
    return [document]
