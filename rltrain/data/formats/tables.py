"""What CSV and Excel files share: finding the header, and naming the cells below it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow

from rltrain.data.columns import ColumnKeys, spelling
from rltrain.data.formats.blocks import RowBlock, RowError, batched

log = logging.getLogger(__name__)

HEADER_WITHIN = 50
_FORMULA_ERRORS = frozenset({"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!", "#ERROR!"})


@dataclass(frozen=True)
class Header:
    """The row of a table that names its columns."""

    number: int
    """Rows are numbered as a spreadsheet shows them."""
    cells: list[str]
    has_title: bool
    prompt: int | None
    answer: int | None
    """The places of those columns."""
    is_graded: bool
    """As `ColumnKeys.is_graded`."""

    @property
    def names(self) -> list[str]:
        return list(map(_name, self.cells))

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(top: Sequence[list[str]], keys: ColumnKeys) -> Header | None:
    """The first row that best names the wanted columns.

    A cell of data may say "question" too. So unless a row names both, what is above it must be narrower, or end in a
    blank row.
    """
    found: list[Header] = []
    widest_above = 0
    for number, cells in enumerate(top, 1):
        names = list(map(_name, cells))
        prompt, answer = _place(keys.prompts, names), _place(keys.answers, names)
        header = Header(number, cells, bool(found), prompt, answer, keys.is_graded)
        if header.width > widest_above or None not in (header.prompt, header.answer):
            found.append(header)
        widest_above = max(header.width, widest_above) if header.width else 0
    return max(found, key=lambda one: (one.prompt is not None, one.answer is not None, one.width > 1), default=None)


def _name(cell: str) -> str:
    return cell.replace("\ufeff", "").strip()


def _place(wanted: Sequence[str], names: list[str]) -> int | None:
    return next((names.index(name) for key in wanted if (name := spelling(key, names))), None)


def blocks(file_name: str, header: Header, rows: Iterable[tuple[int, list[str]]]) -> Iterator[RowBlock]:
    """`rows` are those below the header."""
    if repeated := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise RowError(header.number, f'there are two columns called "{repeated[0]:.80}". Rename one')
    if header.has_title:
        log.info(f"{file_name}: the header is row {header.number}. What is above it is left out.")
    for numbers, named in batched(_named(header, rows), lambda row: sum(map(len, row.values()))):
        yield _TextBlock(numbers, pyarrow.RecordBatch.from_pylist(named))


class _TextBlock(RowBlock):
    is_padded = False


def _named(header: Header, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, dict[str, str]]]:
    names, answer = header.names, header.answer
    widths = len(names), max(place for place, name in enumerate(names, 1) if name)
    read = [place for place in (header.prompt, answer) if place is not None]
    last = None
    for number, cells in rows:
        if not any(map(str.strip, cells)) or cells == header.cells:  # Joined files repeat their header.
            continue
        if len(cells) not in widths:
            advice = "Put quotes around a cell that holds the separator"
            advice = advice if len(cells) > len(names) else "Complete the row, or remove it"
            raise RowError(number, f"{len(cells)} cell{'s' * (len(cells) > 1)} under {len(names)} headings. {advice}")
        for place in read:
            if cells[place] in _FORMULA_ERRORS:
                raise RowError(number, f'column "{names[place]}" holds the error {cells[place]}. Mend its formula')
        if answer is not None and header.is_graded:
            cells[answer] = cells[answer].strip()
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        last = number, cells
        yield number, row
    if last and header.prompt is not None and last[1][header.prompt].strip(": ").lower() in ("total", "grand total"):
        raise RowError(last[0], "the last row holds totals, and no prompt. Remove it")
