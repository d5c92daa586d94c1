"""CSV, TSV and spreadsheet rows: where the header is, and what a quotation mark means."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

from .rows import MAX_ROW_CHARACTERS, Row, build_row, is_blank, normalize_column_name

_HEADER_WITHIN = 30
_NO_SEPARATOR = "\x1f"


@dataclass
class Layout:
    is_header: Callable[[list[str]], bool]  # whether these column names describe a task
    header_row: int | None  # counted from 1
    quoting: str | None
    is_quoted: bool | None = None  # kept from the first pass, since finding out can take a pass of its own


def read_csv_rows(source: str, open_file: Callable[[], TextIO], layout: Layout) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        with open_file() as file:
            start = file.read(100_000)
        separator, skip, header = _find_separator(source, start, layout)
        # A space that starts a cell is text, unless the header shows that this file pads its separators.
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": any(c[:1] == " " for c in header[1:])}
        if layout.is_quoted is None:
            given = layout.quoting
            layout.is_quoted = given == "standard" if given else _is_quoted(source, open_file, dialect, skip)
        with open_file() as file:
            reader = csv.reader(
                file, **dialect, strict=True, quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE
            )
            numbered = ((f"{source}, line {reader.line_num},", cells) for cells in islice(reader, skip, None))
            advice = f" Put quotes around text with {separator!r}."
            yield from _build_rows(numbered, advice, rejects_joins=separator == "\t" and not layout.quoting)
    except csv.Error as error:
        raise ValueError(
            f"{source} is not valid CSV: {error}. Look for a stray quotation mark. If its quotation marks are all "
            "plain text, pass `quoting='none'`."
        ) from None


def read_sheet_rows(source: str, grid: Iterable[Sequence[object]], layout: Layout) -> Iterator[Row]:
    rows = ([_format_cell(cell) for cell in cells] for cells in grid)
    top = list(islice(rows, layout.header_row or _HEADER_WITHIN))
    skip = _find_header_index(top, layout)
    _check_titles(source, top, skip or 0, layout)
    numbered = ((f"{source}, row {number},", cells) for number, cells in enumerate(chain(top, rows), 1))
    return _build_rows(islice(numbered, skip or 0, None), "", rejects_joins=False)


def _format_cell(cell: object) -> str:
    return "" if cell is None else str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _build_rows(rows: Iterator[tuple[str, list[str]]], advice: str, rejects_joins: bool) -> Iterator[Row]:
    _, header = next(rows, ("", []))
    is_one_column = _count_cells(header) == 1
    for location, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(f"{location} has more cells than the header.{advice}")
        if rejects_joins and any("\t" in cell and "\n" in cell for cell in cells):
            raise ValueError(
                f"{location} ends a quotation that spans rows. Pass `quoting='none'` or `quoting='standard'`."
            )
        if is_one_column or [cell.removeprefix("\ufeff") for cell in cells] != header:  # joined files repeat it
            yield build_row(location, zip(header, (cell.replace("\r\n", "\n") for cell in cells), strict=False))


def _count_cells(cells: Sequence[str]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _find_header_index(top: list[list[str]], layout: Layout) -> int | None:
    if layout.header_row:
        return layout.header_row - 1
    matches = (
        index for index, cells in enumerate(top) if layout.is_header([normalize_column_name(cell) for cell in cells])
    )
    return next(matches, None)


def _find_separator(source: str, start: str, layout: Layout) -> tuple[str, int, list[str]]:
    """The separator and the row that give known columns. Failing that, the widest first row, to name in the error."""
    candidates = []
    for separator in _NO_SEPARATOR + ",;\t|":
        reader = csv.reader(io.StringIO(start, newline=""), delimiter=separator, skipinitialspace=True)
        top = list(islice(reader, layout.header_row or _HEADER_WITHIN))
        index = _find_header_index(top, layout)
        if (index or 0) < len(top):
            candidates.append(((index is not None, -(index or 0), len(top[index or 0])), separator, top))
    if not candidates:
        return ",", 0, []
    (_, negated_index, _), separator, top = max(candidates, key=lambda candidate: candidate[0])
    _check_titles(source, top, -negated_index, layout)
    as_typed = csv.reader(io.StringIO(start, newline=""), delimiter=separator)
    return separator, -negated_index, next(islice(as_typed, -negated_index, None), [])


def _check_titles(source: str, top: list[list[str]], index: int, layout: Layout) -> None:
    """A title is narrower than the table, or set off by an empty row. Otherwise this "header" may be a row of data."""
    above = top[index - 1] if index and not layout.header_row else []
    if above and _count_cells(above) >= _count_cells(top[index]) and not above[0].startswith(("#", "sep=")):
        raise ValueError(
            f"{source} may have its header in row {index + 1}, {top[index]}, or that may be a row of data below "
            f"{str(top[0])[:200]}. Pass `header_row=`, and name the columns with flags such as `text_column=`."
        )


def _is_quoted(source: str, open_file: Callable[[], TextIO], dialect: dict[str, Any], skip: int) -> bool:
    """Many TSV files use no quoting, and a text that starts with a quotation mark would then swallow the next rows."""
    with open_file() as file:
        widths = (
            len(cells) for cells in islice(csv.reader(file, **dialect, quoting=csv.QUOTE_NONE), skip, None) if cells
        )
        width = next(widths, 0)
        if any(other != width for other in widths):  # so its lines are not its rows
            return True
    is_tsv = dialect["delimiter"] == "\t" or source.lower().removesuffix(".gz").endswith(".tsv")
    with open_file() as file:
        reader = csv.reader(file, **dialect, strict=True)
        try:
            joined = next((reader.line_num for count, _ in enumerate(reader, 1) if reader.line_num > count), None)
        except csv.Error:
            return not is_tsv
    if joined and is_tsv != (width > 1) and (is_tsv or width > 1):
        raise ValueError(
            f"{source}, line {joined}, ends a text of several lines, or else has a quotation mark that is plain text. "
            "Pass `quoting='standard'` or `quoting='none'`."
        )
    return not (joined and is_tsv)
