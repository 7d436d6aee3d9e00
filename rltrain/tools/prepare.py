"""Writes a data set as parquet files in verl's layout, which both rltrain and verl train from. Loads no torch."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from rlgym.scoring.numbers import as_text
from rlgym.text.env import Message
from rlgym.text.geo3k import Geo3k
from rlgym.text.gsm8k import Gsm8k, reference_number
from rltrain.data.prompts import render_prompts
from rltrain.data.rows import DataRow, read_rows
from rltrain.data.tasks import to_tasks
from rltrain.errors import InputError, describe
from rltrain.runs.atomic import staged
from rltrain.tools.arguments import Parser


class _DataSet(NamedTuple):
    hub_name: str
    subset: str | None
    columns: Callable[[Sequence[DataRow]], list[dict[str, Any]]]
    """What each row gives to the file."""
    credit: str


def main(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain prepare gsm8k|geo3k [--to DIR] [--from SOURCE]")
    parser.add_argument("name", choices=_DATA_SETS)
    parser.add_argument("--to", metavar="DIR", help="default: data/NAME")
    parser.add_argument("--from", dest="source", help="a Hub name, or a folder with train and test files")
    given = parser.parse_args(arguments)
    if "" in (given.to, given.source):
        parser.error(f"{'--to' if given.to == '' else '--from'} is empty")
    data_set, folder = _DATA_SETS[given.name], Path(given.to or f"data/{given.name}").expanduser()
    source = given.source or data_set.hub_name
    tables = {folder / f"{split}.parquet": _table(data_set, source, split) for split in ("train", "test")}
    try:
        missing = [path for path, table in tables.items() if not _is_there(path, table)]
        with ExitStack() as stack:  # Neither file gets its name until both are written.
            for path in missing:
                pyarrow.parquet.write_table(tables[path], stack.enter_context(staged(path)))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {describe(error)}. Choose another folder with --to.") from None

    for path, table in tables.items():
        print(f"{path}: {table.num_rows:,} rows{'' if path in missing else ', already there'}")
    print(data_set.credit)
    print(f"Train with: {_settings(given.name, folder)}")


def _read(source: str, split: str, subset: str | None) -> Sequence[DataRow]:
    path = Path(source).expanduser()
    if path.is_file():
        raise InputError(f"--from {source} is one file. Name a folder that has a train file and a test file.")
    if path.is_dir():
        return read_rows(str(path), split, None)
    try:
        return read_rows(source, split, subset)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. --from takes a folder with train and test files.") from None


def _table(data_set: _DataSet, source: str, split: str) -> pyarrow.Table:
    records = [
        {"data_source": data_set.hub_name, **own, "extra_info": {"split": split, "index": index, **own["extra_info"]}}
        for index, own in enumerate(data_set.columns(_read(source, split, data_set.subset)))
    ]
    return pyarrow.Table.from_pylist(records)


def _gsm8k(rows: Sequence[DataRow]) -> list[dict[str, Any]]:
    _check_columns(rows, "question", 'end in "#### <number>"')
    return [
        _columns(item.messages, _ground_truth(as_text(item.task.answer)), item.task.row["question"], item.task.answer)
        for item in render_prompts(rows, to_tasks(rows, "question", "answer"), Gsm8k(), env_scores=True)
    ]


def _geo3k(rows: Sequence[DataRow]) -> list[dict[str, Any]]:
    _check_columns(rows, "problem", "hold the right answer")
    records = []
    for item in render_prompts(rows, to_tasks(rows, "problem", "answer", "images"), Geo3k(), env_scores=True):
        images = [{"bytes": image} for message in item.messages for image in message.get("images", ())]
        if not images:
            raise InputError(f'{item.place}: column "images" should hold the problem\'s diagram, and is empty.')
        own = _columns(item.messages, as_text(item.task.answer), item.task.row["problem"], item.task.answer)
        records.append(own | {"images": images})
    return records


def _check_columns(rows: Sequence[DataRow], key: str, an_answer_should: str) -> None:
    for row in rows:
        question, answer = row.values.get(key), row.values.get("answer")
        if not (isinstance(question, str) and question.strip()):
            raise InputError(f'{row.place}: column "{key}" should hold the problem\'s text, not {question!r:.80}.')
        if not (isinstance(answer, str | int | float) and answer == answer and str(answer).strip()):  # NaN != NaN
            raise InputError(f'{row.place}: column "answer" should {an_answer_should}, not {answer!r:.80}.')


def _columns(messages: Sequence[Message], ground_truth: str, question: str, answer: object) -> dict[str, Any]:
    return {
        # With the environment's instruction, as verl adds none. The environment does not add it a second time.
        "prompt": [{"role": message["role"], "content": message["content"]} for message in messages],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": {"answer": as_text(answer), "question": question},
    }


def _ground_truth(solution: str) -> str:
    """verl compares it as text, so it has no separators, currency or trailing zeros."""
    number = reference_number(solution).value
    decimal = Decimal(number.numerator) / number.denominator
    return format(decimal, "f") if decimal == number else str(number)


def _is_there(path: Path, table: pyarrow.Table) -> bool:
    """Whether `path` already holds `table`. Refuses other content, and files that would be read as the same split."""
    for other in sorted(path.parent.glob(f"{path.stem}*")):
        if other != path and other.is_file() and re.fullmatch(rf"{path.stem}([-_]\d.*)?", other.stem):
            raise InputError(f"{other} would be mistaken for part of {path.name}. Choose another folder with --to.")
    if not path.exists():
        return False
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if file.read().to_pylist() == table.to_pylist():
                return True
    except (OSError, pyarrow.ArrowException):
        pass
    raise InputError(f"{path} is already there, with other content. Remove it, or choose another folder with --to.")


def _settings(data_set: str, folder: Path) -> str:
    """Quoted for YAML, then for a shell, where the folder's name needs it."""
    name = folder.as_posix()
    if not re.fullmatch(r"[\w.-]*/[\w./-]*", name):
        name = json.dumps(name, ensure_ascii=False)
    return shlex.join([f"data.train={name}", f"eval.datasets=[{{name: {data_set}, path: {name}}}]"])


_DATA_SETS = {
    "gsm8k": _DataSet(
        "openai/gsm8k", "main", _gsm8k, "GSM8K is by Cobbe et al., 2021 (arXiv:2110.14168), under the MIT licence."
    ),
    "geo3k": _DataSet("hiyouga/geometry3k", None, _geo3k, "Geometry3K is by Lu et al., 2021 (arXiv:2105.04165)."),
}
