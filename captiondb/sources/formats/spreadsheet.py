"""Spreadsheets of Excel and LibreOffice. A sheet is read as the CSV file that it would save as."""

import csv
import io
from dataclasses import replace
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import cause_of, reading
from captiondb.runtime.environment import require
from captiondb.runtime.messages import logger
from captiondb.sources import splits
from captiondb.sources.base import ALL
from captiondb.sources.formats.delimited import Delimited
from captiondb.sources.spec import InputFiles, InputFormat, Table

_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def _sheets(inputs: InputFiles) -> dict[str, list[str]]:
    """The lines of each sheet that has any."""
    path = inputs.paths[0]
    try:
        calamine = require("python_calamine", "excel")
    except CaptionDBError as error:
        raise CaptionDBError(f"{path} is a spreadsheet. Save it as CSV. Or else: {error}") from None
    try:
        with reading(path), path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except calamine.CalamineError as error:
        raise CaptionDBError(
            f"{path} cannot be read as a spreadsheet: {cause_of(error)}. Save it again, as CSV."
        ) from None
    return {name: _lines(sheet) for name, sheet in sheets.items() if sheet.height}


def _lines(sheet: Any) -> list[str]:
    text = io.StringIO(newline=None)
    rows = (map(_cell, row) for row in sheet.to_python(skip_empty_area=False))
    csv.writer(text, delimiter="\t", quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue().split("\n")


def _cell(value: Any) -> Any:
    """A spreadsheet has no integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _open(inputs: InputFiles) -> list[Table]:
    sheets, split = _sheets(inputs), inputs.options.split
    tables, refusals = {}, []
    for name, own in splits.choose_files(
        inputs.name, splits.splits_of(sheets, split), split
    ).items():
        try:
            sheet = Delimited(replace(inputs, split=own or inputs.split), sheets[name].copy)
            tables[name] = sheet.table("spreadsheet")
        except CaptionDBError as error:
            refusals.append(error)
    if not tables:
        raise (
            refusals[0] if refusals else CaptionDBError(f"{inputs.name} is empty. Check the file.")
        )
    named = {table.split for table in tables.values()} - {None}
    if len(tables) > max(len(named), 1) and split != ALL:
        raise CaptionDBError(
            f"{inputs.name} has several sheets that may hold the captions (found: "
            f"{', '.join(tables)}). Name one with --split, or join them with --split {ALL}."
        )
    if others := [name for name in sheets if name not in tables]:
        logger.info("Sheets of {} not read: {}.", inputs.name, ", ".join(others))
    return list(tables.values())


FORMAT = InputFormat(("spreadsheet",), _open, _SUFFIXES, comes_last=True)
