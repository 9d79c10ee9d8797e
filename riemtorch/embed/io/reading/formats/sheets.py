"""Workbooks and DataFrames, which are written as CSV so that they are read as any table is."""

import csv
import dataclasses
import io
import shlex
import warnings
import zipfile
from collections.abc import Iterable
from itertools import chain
from typing import Any

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.collecting import node_name
from riemtorch.embed.io.reading.formats.libraries import extra, parsing, refuse_entities
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.table.scanning import read_table
from riemtorch.embed.io.reading.text import Text

_OPTIONS = ("columns", "parent_first", "relation", "decimal", "nulls")


def read_xlsx(text: Text, options: ReadingOptions) -> Reading:
    options.allow("a workbook", *_OPTIONS, "header", "skip_rows", "comments", "sheet")
    openpyxl = extra("openpyxl", text.name)
    with parsing(text.name, "xlsx"), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(text.bytes()) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.check_expansion(text.size, size, text.name)
            limits.check(size, limits.MOST_PARSED_BYTES, "bytes once unpacked", text.name)
            for member in archive.infolist():
                with archive.open(member) as file:
                    refuse_entities(file, text.name)
        sheets = openpyxl.load_workbook(text.bytes(), read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state a wrong size
        filled = [sheet for sheet in sheets if any(map(any, sheet.iter_rows(max_row=1000, values_only=True)))]
        chosen = [sheet for sheet in sheets if sheet.title == options.sheet] if options.sheet else filled
        if len(chosen) != 1:
            flags = " or ".join(f"--sheet {shlex.quote(sheet.title)}" for sheet in filled)
            raise InputError(
                f"{text.name}: choose a sheet (sheet=) with {flags}"
                if flags
                else f"{text.name} holds no edges"
            )
        reading = _from_rows(text.name, chosen[0].values, limits.MOST_SHEET_ROWS, options)
    reading.form[0] = f"sheet {chosen[0].title!r}"
    return reading


def from_frame(frame: Any, options: ReadingOptions) -> Reading:
    options.allow("a DataFrame", *_OPTIONS)
    limits.check(len(frame), limits.MOST_EDGES, "rows", "the DataFrame")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    options = dataclasses.replace(options, header=True, comments=False, labelled=True)
    return _from_rows("the DataFrame", chain([frame.columns], rows), limits.MOST_EDGES + 1, options)


def _from_rows(name: str, rows: Iterable[Iterable[Any]], most: int, options: ReadingOptions) -> Reading:
    table = io.TextIOWrapper(io.BytesIO(), "utf-8", errors="backslashreplace", newline="")
    writer, size = csv.writer(table, delimiter="\t"), 0
    for number, row in enumerate(rows, start=1):
        limits.check(number, most, "rows", name)
        cells = [node_name(value).replace("\r", "").replace("\n", " ") for value in row]
        size += writer.writerow(cells)
        limits.check(size, limits.MOST_PARSED_BYTES, "characters", name)
    text = Text(name, table.detach())
    options = dataclasses.replace(options, delimiter="\t", quotes=True, from_sheet=True)
    return read_table(name, lambda: text.lines(options.skip_rows), options)
