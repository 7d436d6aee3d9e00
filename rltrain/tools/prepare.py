"""Writes a data set as parquet files in verl's layout, which both rltrain and verl train from. Loads no torch."""

import os
import re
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
from rltrain.data.rows import read_rows
from rltrain.data.source import DataRow
from rltrain.data.tasks import to_tasks
from rltrain.errors import InputError, describe
from rltrain.runs.atomic import staged


class DatasetRecipe(NamedTuple):
    """Where a data set comes from, and how its rows are converted."""

    hub_name: str
    subset: str | None
    columns: Callable[[Sequence[DataRow]], list[dict[str, Any]]]
    """What each row gives to the file."""
    credit: str


class PreparedFile(NamedTuple):
    """The file of one split."""

    path: Path
    rows: int
    is_new: bool


def prepare(name: str, to: str | Path | None = None, source: str | Path | None = None) -> list[PreparedFile]:
    """Writes a train and a test file to the folder `to`. `source` is a Hub name, or a folder that has both splits."""
    if name not in DATASETS:
        raise InputError(f'"{name}" cannot be prepared. Choose {" or ".join(DATASETS)}.')
    dataset, folder = DATASETS[name], Path(os.path.expanduser(to or f"data/{name}"))
    source = str(source or dataset.hub_name)
    tables = {folder / f"{split}.parquet": _table(dataset, source, split) for split in ("train", "test")}
    try:
        missing = [path for path, table in tables.items() if not _is_there(path, table)]
        with ExitStack() as stack:  # Neither file gets its name until both are written.
            for path in missing:
                pyarrow.parquet.write_table(tables[path], stack.enter_context(staged(path)))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {describe(error)}. Choose another folder with --to.") from None
    return [PreparedFile(path, table.num_rows, path in missing) for path, table in tables.items()]


def _read(source: str, split: str, subset: str | None) -> Sequence[DataRow]:
    path = Path(os.path.expanduser(source))
    if path.is_file():
        raise InputError(f"--from {source} is one file. Name a folder that has a train file and a test file.")
    if path.is_dir():
        return read_rows(str(path), split, None)
    try:
        return read_rows(source, split, subset)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. --from takes a folder with train and test files.") from None


def _table(dataset: DatasetRecipe, source: str, split: str) -> pyarrow.Table:
    records = [
        {"data_source": dataset.hub_name, **own, "extra_info": {"split": split, "index": index, **own["extra_info"]}}
        for index, own in enumerate(dataset.columns(_read(source, split, dataset.subset)))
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


DATASETS = {
    "gsm8k": DatasetRecipe(
        "openai/gsm8k", "main", _gsm8k, "GSM8K is by Cobbe et al., 2021 (arXiv:2110.14168), under the MIT licence."
    ),
    "geo3k": DatasetRecipe("hiyouga/geometry3k", None, _geo3k, "Geometry3K is by Lu et al., 2021 (arXiv:2105.04165)."),
}
