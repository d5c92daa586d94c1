"""Rows from a file or the Hub, and to a file, one at a time, so that no file is ever held in memory."""

import codecs
import csv
import gzip
import io
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

from ..files import stage_files
from .delimited import Layout, read_csv_rows, read_sheet_rows
from .rows import MAX_ROW_CHARACTERS, DatasetSource, MemoryFile, NamedClass, Row, build_row, is_blank

_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".csv", ".tsv", *_JSON, ".txt", ".xlsx", ".parquet")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def read_rows(dataset: DatasetSource, source: str, split: str, subset: str | None, layout: Layout) -> Iterator[Row]:
    """Without the empty rows. `subset` is a Hub dataset's config, or a workbook's sheet."""
    is_empty = True
    try:
        if isinstance(dataset, MemoryFile):
            rows = _read_text_file(source, dataset, dataset.suffix, layout)
        elif isinstance(dataset, str | os.PathLike):
            rows = _read_all_rows(source, split, subset, layout)
        else:
            rows = _read_memory_rows(source, dataset, split)
        for row in rows:
            if not all(map(is_blank, row.values.values())):
                is_empty = False
                yield row
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"{source} is damaged, or is not what its name says: {error}") from None
    if is_empty:
        raise ValueError(f"{source} has no rows.")


def _read_memory_rows(source: str, dataset: DatasetSource, split: str) -> Iterator[Row]:
    import datasets
    import pandas

    if isinstance(dataset, datasets.Dataset | datasets.DatasetDict):
        selected = dataset[split] if isinstance(dataset, datasets.DatasetDict) else dataset
        return _read_dataset_rows(source, lambda: [selected.with_format(None)])
    if isinstance(dataset, pandas.DataFrame):
        frame = dataset.astype(object).where(dataset.notna(), None).rename(columns=str)
        records = frame.to_dict("records")
        dataset = [{key: x.tolist() if hasattr(x, "tolist") else x for key, x in row.items()} for row in records]
    if not isinstance(dataset, Sequence):  # an iterator could be read only once
        raise TypeError(
            f"A dataset is a path, a Hub id, a Dataset, a DataFrame or a list of dicts, not a {type(dataset).__name__}."
        )
    return _build_json_rows((f"{source}, row {number},", item) for number, item in enumerate(dataset, 1))


def _read_all_rows(source: str, split: str, subset: str | None, layout: Layout) -> Iterator[Row]:
    path = Path(source).expanduser()
    if path.is_dir() and len(files := [file for file in path.glob(f"{split}*") if _get_suffix(file) in _SUFFIXES]) == 1:
        source = str(files[0])
        path = files[0]
    suffix = _get_suffix(path)
    if suffix in _SUFFIXES and not path.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    if not path.is_file():
        return _read_dataset_rows(
            source, lambda: [_load_dataset(str(path) if path.exists() else source, split, subset)]
        )
    if suffix not in _SUFFIXES:
        raise ValueError(f"{source} is not one of {', '.join(_SUFFIXES)}, plain or with .gz.")
    if suffix == ".parquet":
        return _read_dataset_rows(source, lambda: _read_parquet_batches(path))
    if suffix == ".xlsx":
        return _read_workbook_rows(source, path, subset, layout)
    return _read_text_file(source, path, suffix, layout)


def _read_text_file(source: str, path: Path | MemoryFile, suffix: str, layout: Layout) -> Iterator[Row]:
    with _open_text(path) as file:
        start = file.read(4096)
    if "\0" in start:
        raise ValueError(f"{source} holds NUL characters, so it is probably not UTF-8 text. Save it as UTF-8.")
    if suffix == ".txt":
        return _read_text_rows(source, path)
    if suffix in _JSON:
        return _build_json_rows(
            _read_json_array(source, path) if start.lstrip().startswith("[") else _read_json_lines(source, path)
        )
    return read_csv_rows(source, lambda: _open_text(path), layout)


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_binary(path: Path | MemoryFile) -> gzip.GzipFile | io.BufferedReader | io.BytesIO:
    if isinstance(path, MemoryFile):
        return io.BytesIO(path.content)
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _open_text(path: Path | MemoryFile) -> TextIO:
    return io.TextIOWrapper(_open_binary(path), encoding="utf-8-sig", newline="")


def _read_lines(source: str, path: Path | MemoryFile) -> Iterator[tuple[str, str]]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{source}, line {number}, is longer than {MAX_ROW_CHARACTERS:,} characters.")
            if (text := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
                yield f"{source}, line {number},", text


def _read_text_rows(source: str, path: Path | MemoryFile) -> Iterator[Row]:
    return (build_row(location, [("text", line)]) for location, line in _read_lines(source, path))


def _build_json_rows(items: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    for location, item in items:
        if not isinstance(item, dict):
            raise ValueError(f"{location} is not a JSON object.")
        yield build_row(location, item.items())


def _read_json_lines(source: str, path: Path | MemoryFile) -> Iterator[tuple[str, Any]]:
    for location, line in _read_lines(source, path):
        try:
            yield location, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{location} is not valid JSON: {error.msg} at character {error.pos + 1}.") from None
        except RecursionError:
            raise ValueError(f"{location} is nested too deeply.") from None


def _read_json_array(source: str, path: Path | MemoryFile) -> Iterator[tuple[str, Any]]:
    import ijson

    with _open_binary(path) as file:
        file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        number = 0
        try:
            for number, item in enumerate(ijson.items(file, "item", use_float=True), 1):
                yield f"{source}, item {number},", item
        except ijson.JSONError as error:
            raise ValueError(f"{source} is not valid JSON after item {number}: {str(error).splitlines()[0]}") from None


def _read_workbook_rows(source: str, path: Path, sheet_name: str | None, layout: Layout) -> Iterator[Row]:
    import openpyxl

    with _open_binary(path) as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size, which would cut the sheet short
        filled = {sheet.title: sheet for sheet in workbook.worksheets if any(map(any, sheet.values))}
        chosen = [sheet for name, sheet in filled.items() if sheet_name in (None, name)]
        if filled and len(chosen) != 1:
            raise ValueError(f"{source} has the sheets {list(filled)}. Name one with `dataset_config=`.")
        for sheet in chosen:
            yield from read_sheet_rows(source, sheet.values, layout)


def _load_dataset(source: str, split: str, subset: str | None) -> Any:
    import datasets

    if not any(Path(source, name).exists() for name in ("state.json", "dataset_dict.json")):
        return datasets.load_dataset(source, subset, split=split)
    saved = datasets.load_from_disk(source)
    return saved[split] if isinstance(saved, datasets.DatasetDict) else saved


def _read_parquet_batches(path: Path) -> Iterator[Any]:
    import datasets
    import pyarrow.parquet

    with _open_binary(path) as file:
        for batch in pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(2048):
            yield datasets.Dataset(pyarrow.Table.from_batches([batch]), fingerprint="part")


def _read_dataset_rows(source: str, parts: Callable[[], Iterable[Any]]) -> Iterator[Row]:
    import datasets

    number = 0
    try:
        for part in parts():
            kinds = {key: getattr(kind, "feature", kind) for key, kind in part.features.items()}
            classes = {key: kind.names for key, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
            for values in part:
                number += 1
                named = {key: _map_class_index(values[key], names) for key, names in classes.items()}
                yield build_row(
                    f"{source}, row {number},", ({k: _remove_nulls(v) for k, v in values.items()} | named).items()
                )
    except (ValueError, OSError, RuntimeError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(
            f"{source} could not be read as Parquet, a dataset directory or a Hub dataset: {error}"
        ) from None


def _map_class_index(index: Any, names: list[str]) -> Any:
    if isinstance(index, list):
        return [_map_class_index(each, names) for each in index]
    if index is None or index < 0:
        return index
    label = NamedClass(names[index])
    label.names = names
    return label


def _remove_nulls(value: object) -> Any:
    """Arrow gives each object the keys of all others in its column, with null for a value."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def check_output_file(path: Path) -> None:
    if path.suffix.lower() not in (*_DELIMITERS, ".jsonl", ".json"):
        raise ValueError(f"{path} must end in .csv, .tsv, .jsonl or .json.")
    if path.exists():
        raise FileExistsError(f"{path} exists. Choose another `output_file=`.")


def write_rows(path: Path, columns: Iterable[str], rows: Iterable[dict[str, Any]]) -> None:
    """The file is written atomically. A table has `columns`, and then any others of its rows."""
    with stage_files(path.parent) as staging, (staging / path.name).open("w", encoding="utf-8", newline="") as file:
        if delimiter := _DELIMITERS.get(path.suffix.lower()):
            _write_table(file, delimiter, dict.fromkeys(columns), rows)
        elif path.suffix.lower() == ".jsonl":
            file.writelines(_format_json(row) + "\n" for row in rows)
        else:
            file.write("[")
            file.writelines(("\n" if index == 0 else ",\n") + _format_json(row) for index, row in enumerate(rows))
            file.write("\n]\n")


def _write_table(file: TextIO, delimiter: str, columns: dict[str, None], rows: Iterable[dict[str, Any]]) -> None:
    """The rows wait on disk, since the header is known only after the last one."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as buffer:
        for row in rows:
            columns |= dict.fromkeys(row)
            print(json.dumps(row, default=str), file=buffer)
        buffer.seek(0)
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_escape_cell, columns))
        writer.writerows([_escape_cell(row.get(column)) for column in columns] for row in map(json.loads, buffer))


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _escape_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. After an apostrophe it stays text."""
    if isinstance(value, list | dict):
        return _format_json(value)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
