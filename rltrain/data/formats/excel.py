"""Excel workbooks. Cells become text, as in a CSV file."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from rlgym.scoring.numbers import as_text
from rltrain.data.columns import ColumnKeys, spelling
from rltrain.data.formats import tables
from rltrain.data.formats.blocks import RowBlock, RowError
from rltrain.data.source import is_default_split
from rltrain.errors import InputError, describe

MAX_UNPACKED_BYTES = 2**30
MAX_PACKING = 200
"""Real sheets unpack to 5 to 30 times their size."""
_SMALL_BYTES = 2**24
_LAST_ROW = 2**20


def read(path: Path, keys: ColumnKeys, split: str) -> Iterator[RowBlock]:
    import openpyxl

    try:
        _check_size(path)
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions.
            path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book,
        ):
            if chosen := _choose_sheet(path, book.worksheets, keys, split):
                sheet, header = chosen
                yield from tables.blocks(path.name, header, _rows(sheet, header))
    except (InputError, RowError):
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own.
        raise InputError(
            f"Cannot read {path} as an Excel workbook: {describe(error)}. Save it again as .xlsx, without a password."
        ) from None


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:  # It never unpacks more than an entry declares.
        unpacked = sum(entry.file_size for entry in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, max(_SMALL_BYTES, MAX_PACKING * path.stat().st_size))
    if unpacked > limit:
        raise InputError(f"{path} unpacks to {unpacked:,} bytes, over its limit of {limit:,}. Save it as CSV.")


def _choose_sheet(path: Path, sheets: list[Any], keys: ColumnKeys, split: str) -> tuple[Any, tables.Header] | None:
    """The one that is named for the split, or else the only one with prompts."""
    found = {}
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs record too few rows.
        top = [list(map(_text, cells)) for cells in islice(sheet.iter_rows(), tables.HEADER_WITHIN)]
        if sheet.sheet_state == "visible" and (header := tables.find_header(top, keys)):
            found[sheet.title] = sheet, header
    if name := spelling(split, found):
        return found[name]
    likely = [name for name, (_, header) in found.items() if header.prompt is not None] or list(found)[:1]
    if len(likely) > 1 or (found and not is_default_split(split)):
        raise InputError(f"{path} has the sheets {', '.join(found)}. Set `split` to the one to use.")
    return found[likely[0]] if likely else None


def _rows(sheet: Any, header: tables.Header) -> Iterator[tuple[int, list[str]]]:
    rows = sheet.iter_rows(min_row=header.number + 1, max_col=len(header.cells))
    for number, cells in enumerate(rows, header.number + 1):
        if number > _LAST_ROW:
            raise RowError(number, "it is past the last row that a sheet can have")
        answer = None if header.answer is None else cells[header.answer]
        if answer is not None and (kind := _converted_to(answer)):
            cause = f'Excel has made a {kind} of the answer, so what was typed is lost (it holds "{_text(answer)}")'
            raise RowError(number, f"{cause}. Format the column as Text, and type it again")
        yield number, list(map(_text, cells))


def _converted_to(cell: Any) -> str | None:
    """As becomes of 1/2, 3:4 and 1 1/3."""
    if cell.value is None or isinstance(cell.value, str):
        return None
    return "date or time" if cell.is_date else "decimal" if "?/" in cell.number_format else None


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "")  # The first half of a Windows line break.
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
    form = re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if "%" in form:
        return f"{_digits(value * 100)}%"
    return _digits(value).zfill(len(form) if set(form) == {"0"} else 0)


def _digits(number: float) -> str:
    """Excel shows 15, which hides the error in 0.1 + 0.2."""
    return str(number) if isinstance(number, int) else as_text(float(f"{number:.15g}")).removesuffix(".0")
