"""JSON with a row on each line, or with one list of rows."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow
from pydantic_core import from_json

from rltrain.config.encoding import open_text
from rltrain.data.columns import ColumnKeys, kinds_of_rows, spelling
from rltrain.data.formats.blocks import BLOCK_SIZE, RowBlock, RowError, batched, lines
from rltrain.errors import InputError

MAX_DEPTH = 64
MAX_DOCUMENT_BYTES = 2**30
"""One list is parsed whole, into several times its size."""
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def read(path: Path, keys: ColumnKeys, split: str) -> Iterator[RowBlock]:
    with open_text(path) as file:
        by_line = _has_a_row_on_each_line(file, path.suffix.lower() != ".json")
        file.seek(0)
        if by_line:
            rows = ((number, line) for number, line in enumerate(lines(file), 1) if not line.isspace())
        else:
            listed = enumerate(_document(path, file, keys), 1)
            rows = ((number, json.dumps(_checked(number, row))) for number, row in listed)
        for numbers, texts in batched(rows, len):
            yield _JsonBlock(numbers, pyarrow.record_batch({"json": pyarrow.array(texts, pyarrow.large_string())}))


def _has_a_row_on_each_line(file: TextIO, is_named_so: bool) -> bool:
    """Either form is found under either name: the datasets library writes lines to a .json file."""
    first, _, rest = file.read(16 * BLOCK_SIZE).strip().partition("\n")
    return not first.startswith("[") and (is_named_so or (first.rstrip().endswith("}") and rest.lstrip()[:1] == "{"))


def _document(path: Path, file: TextIO, keys: ColumnKeys) -> list[Any]:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path} is one JSON value of more than {MAX_DOCUMENT_BYTES:,} bytes. Save it as JSONL or parquet."
        )
    try:
        values = _decode(file.read().rstrip() or "[]")
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot read {path}: line {error.lineno} is {_invalid(error)}.") from None
    if isinstance(values, dict) and not any(spelling(key, values) for key in keys.prompts):
        lists = [inner for inner in values.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
        values = lists[0] if len(lists) == 1 else values
    return values if isinstance(values, list) else [values]


def _invalid(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"not valid JSON ({error.msg}, column {error.colno}), near {near!r}"


class _JsonBlock(RowBlock):
    """One column, of each row's JSON text. Columns of their values would give all rows the same keys and types."""

    is_padded = False

    def values(self, index: int) -> Any:
        number, text = self.numbers[index], self.batch.column(0)[index].as_py()
        try:
            # Where one file was appended to another, a byte-order mark is in the middle.
            return _checked(number, _decode(text.lstrip("\ufeff").rstrip()))
        except json.JSONDecodeError as error:
            raise RowError(number, _invalid(error)) from None
        except RecursionError:
            raise RowError(number, _TOO_DEEP) from None
        except ValueError:
            raise RowError(number, "a number has too many digits. Put quotes around it") from None

    def kinds(self, columns: Sequence[str]) -> list[str]:
        rows = []
        for index, text in enumerate(self.batch.column(0).to_pylist()):
            try:
                rows.append(from_json(text))  # Five times as fast as `values`, which has the last word.
            except ValueError:
                rows.append(self.values(index))
            if not isinstance(rows[-1], dict):
                raise RowError(self.numbers[index], 'expected named columns, such as {"prompt": ...}')
        return kinds_of_rows(rows, columns)


@dataclass(frozen=True)
class _Repeated:
    """Stands for an object that gives a key two values, until its row is known."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Repeated:
    values = dict(pairs)
    if len(values) == len(pairs):
        return values
    return next((_Repeated(key) for key, value in pairs if repr(value) != repr(values[key])), values)


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _checked(number: int, row: Any) -> Any:
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, _Repeated):
                raise RowError(number, f'"{value.key:.80}" is given twice. Keep one')
            below += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if not (level := below):
            return row
    raise RowError(number, _TOO_DEEP)
