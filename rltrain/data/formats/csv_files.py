"""Tables as text, with any usual separator."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from rltrain.config.encoding import open_text
from rltrain.data.columns import ColumnKeys
from rltrain.data.formats import tables
from rltrain.data.formats.blocks import MAX_ROW_SIZE, RowBlock, RowError, lines

_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 2**17
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+([.\s]\d{3})*,\d+\s*")


def read(path: Path, keys: ColumnKeys, split: str) -> Iterator[RowBlock]:
    csv.field_size_limit(MAX_ROW_SIZE)
    with open_text(path) as file:
        rest = lines(file)
        top = list(islice(rest, tables.HEADER_WITHIN))
        separators = "\t" * (path.suffix.lower() == ".tsv") + _SEPARATORS
        found = [(header, each) for each in separators if (header := tables.find_header(_top(top, each), keys))]
        if not found:
            if any(map(str.strip, rest)):
                raise RowError(tables.HEADER_WITHIN, "there is no header so far. Move the table to the top")
            return
        header, separator = max(found, key=lambda pair: _rank(pair[0]))
        # Only where the header has such spaces: otherwise they may be a prompt's indentation.
        is_spaced = f"{separator} " in "".join(top[header.number - 1 : header.number])
        rows = islice(_records(chain(top, rest), separator, is_spaced), header.number, None)
        yield from tables.blocks(path.name, header, _without_decimal_commas(rows, header) if separator == ";" else rows)


def _rank(header: tables.Header) -> tuple[bool, bool, int, int]:
    """The earlier wins: under a wrong separator, a table inside a quoted prompt has a header too."""
    return header.prompt is not None, header.width > 1, -header.number, header.width


def _top(top: list[str], separator: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):
        for cells in csv.reader((line[:_LONGEST_HEADER] for line in top), delimiter=separator, skipinitialspace=True):
            rows.append(cells)
    return rows


def _records(text: Iterable[str], separator: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    number, reader = 0, csv.reader(text, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise RowError(number + 1, f"a cell is over the limit of {MAX_ROW_SIZE:,} characters") from None
        cause = 'a cell begins with " and does not end with one. Put the whole cell in quotes, and double those inside'
        raise RowError(number + 1, cause) from None


def _without_decimal_commas(
    rows: Iterable[tuple[int, list[str]]], header: tables.Header
) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets write semicolons where the comma is the decimal mark, and a reward would read 1,250 as 1250."""
    place = header.answer if header.is_graded else None
    for number, cells in rows:
        if place is not None and place < len(cells) and _DECIMAL_COMMA.fullmatch(cells[place]):
            cause = f'the comma in the answer "{cells[place]:.40}" may be a decimal mark'
            raise RowError(number, f"{cause}. Write numbers as in 1250.5, or save the sheet as .xlsx")
        yield number, cells
