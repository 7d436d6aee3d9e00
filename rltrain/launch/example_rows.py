"""Reads the rows of SFT or DPO as far as that needs no tokenizer. Loads no torch, so bad data is refused quickly."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import NamedTuple

from rlgym import names
from rltrain.config.schema.data import ChatConfig, DataConfig
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.data.columns import ANSWERS
from rltrain.data.large import indices_to_check
from rltrain.data.layouts import ExampleKeys, RowLayout, Side
from rltrain.data.order import LARGE
from rltrain.data.rows import read_object, read_rows
from rltrain.data.source import DataRow, RowSource, is_default_split
from rltrain.errors import InputError
from rltrain.launch.saved_rollouts import SampledSegment, SavedRollouts, rollout_files_at, sampled_segments

_NAMED_ROWS, _NAMED_CAUSES = 5, 10
_ROWS_TRIED = 100


class BadRow(NamedTuple):
    """A row that cannot be trained."""

    number: int
    """Its index among all rows."""
    place: str
    cause: str
    """With any detail after a colon. What is before that is the same for all rows with this fault."""

    def __str__(self) -> str:
        return f"{self.place}: {self.cause.rstrip('.')}."


@dataclass(frozen=True)
class ReadRow:
    """A row with the conversation or the pair that it holds or, if it is a saved rollout, with its tokens."""

    number: int
    place: str
    sides: tuple[Side, ...] = ()
    sampled: Sequence[SampledSegment] = ()
    columns: Sequence[str] = ()
    other_columns: Sequence[str] = ()


class ExampleRows:
    """The rows of the training data or of a held-out set, numbered as one."""

    def __init__(self, data: DataConfig, dataset: EvalSetConfig | None, paired: bool) -> None:
        self.name, self.paired, self.is_held_out = dataset.name if dataset else "data.train", paired, bool(dataset)
        self.paths = dataset.path if dataset else data.train
        self._keys, self._max_image_side = _keys(data, dataset), data.max_image_side
        self.sources = _open(data, dataset, paired)
        self._limit = dataset.limit if dataset else None

    def __len__(self) -> int:
        total = sum(map(len, self.sources))
        return min(total, self._limit or total)

    @property
    def is_large(self) -> bool:
        return len(self) > LARGE

    def to_check(self) -> Sequence[int]:
        """All rows or, of large data, a sample."""
        if not self.is_large:
            return range(len(self))
        starts = accumulate(map(len, self.sources), initial=0)
        chosen = (start + i for start, own in zip(starts, indices_to_check(self.sources), strict=False) for i in own)
        return [index for index in chosen if index < len(self)]

    def read(self, index: int, encoded: dict[object, bytes]) -> ReadRow | BadRow:
        """`encoded` lets the rows that are about one image share it."""
        source, row = self._row(index)
        try:
            if isinstance(source, SavedRollouts):
                return ReadRow(index, row.place, sampled=sampled_segments(row.values))
            layout = RowLayout(row, self._keys, self._max_image_side, encoded)
            sides = layout.sides(self.paired)
            if sides[0].is_empty:
                raise ValueError(f"its {'chosen ' * self.paired}response is empty")
        except ValueError as error:
            return BadRow(index, row.place, str(error))
        read = {*layout.columns, *(column.partition(".")[0] for column in layout.columns)}
        others = [str(column) for column in row.values if column not in read]
        return ReadRow(index, row.place, sides, columns=layout.columns, other_columns=others)

    def _row(self, index: int) -> tuple[RowSource, DataRow]:
        for source in self.sources:
            if index < len(source):
                return source, source[index]
            index -= len(source)
        raise IndexError(index)


def read_examples(data: DataConfig, dataset: EvalSetConfig | None = None, *, paired: bool) -> ExampleRows:
    """`data.train`, or that held-out set. Refuses one in which no row has a layout that can be read."""
    rows, bad = ExampleRows(data, dataset, paired), []
    for index in rows.to_check():
        if isinstance(row := rows.read(index, {}), ReadRow):
            return rows
        bad.append(row)
    raise none_usable(rows.name, bad)


def has_responses(data: DataConfig, dataset: EvalSetConfig, *, paired: bool, train: ExampleRows | None = None) -> bool:
    """Whether a set that a reward scores also has responses to take a loss on.

    A column of reference answers counts only if `data.completion_key` names it, or the training rows' responses come
    from one of that name too.
    """
    if not (dataset.path and (first := _first_read(ExampleRows(data, dataset, paired)))):
        return False
    if data.completion_key:
        return True
    trained = _first_read(train) if train else None
    only_here = {*map(str.lower, first.columns)} - {*map(str.lower, trained.columns if trained else ())}
    return only_here.isdisjoint(ANSWERS)


def _first_read(rows: ExampleRows) -> ReadRow | None:
    read = (rows.read(index, {}) for index in rows.to_check()[:_ROWS_TRIED])
    return next((row for row in read if isinstance(row, ReadRow)), None)


def prompt_rows(data: DataConfig, dataset: EvalSetConfig, chat: ChatConfig) -> list[list[DataRow]]:
    """For sampling, the rows of each of the set's sources without their last response, where they have one."""
    keys, answer_key = _keys(data, dataset), dataset.answer_key or data.answer_key
    encoded: dict[object, bytes] = {}

    def as_prompt(row: DataRow) -> DataRow:
        with suppress(ValueError):
            return RowLayout(row, keys, data.max_image_side, encoded).as_prompt(answer_key, chat.template_args)
        return row

    return [list(map(as_prompt, rows[: dataset.limit])) for rows in _open(data, dataset, paired=False)]


def none_usable(name: str, bad: Sequence[BadRow]) -> InputError:
    return InputError(f"{name} has no row that can be used.\n{by_cause(bad)}")


def by_cause(bad: Sequence[BadRow]) -> str:
    """A line for each cause, the commonest first, with its count and its first rows."""
    groups: dict[str, list[BadRow]] = {}
    for row in bad:
        groups.setdefault(row.cause.partition(": ")[0], []).append(row)
    ordered, lines = sorted(groups.values(), key=len, reverse=True), []
    for first, *rest in ordered[:_NAMED_CAUSES]:
        named = ", ".join(row.place for row in rest[: _NAMED_ROWS - 1])
        unnamed = len(rest) - (_NAMED_ROWS - 1)
        also = f" Also {named}{f', and {unnamed:,} more' * (unnamed > 0)}." if rest else ""
        lines.append(f"{1 + len(rest):,} rows, such as {first}{also}" if rest else str(first))
    if others := list(chain.from_iterable(ordered[_NAMED_CAUSES:])):
        lines.append(f"{len(others):,} for other causes, such as {', '.join(r.place for r in islice(others, 3))}.")
    return "\n".join(lines)


def _keys(data: DataConfig, dataset: EvalSetConfig | None) -> ExampleKeys:
    return ExampleKeys((dataset or data).prompt_key or data.prompt_key, data.completion_key, image=data.image_key)


def _open(data: DataConfig, dataset: EvalSetConfig | None, paired: bool) -> list[RowSource]:
    section, sources = (dataset, dataset.path) if dataset else (data, data.train)
    setting, keys = f"eval.datasets: {dataset.name}" if dataset else "data.train", _keys(data, dataset)
    if not sources:
        raise InputError(f"{setting} names no data. Give it a file of {'pairs' if paired else 'conversations'}.")

    def open_one(place: int, source: str) -> RowSource:
        if isinstance(source, names.NamedObject):
            name = f"{setting}[{place}]" if sources[1:] else setting
            return read_object(source.value, name, section.split, section.subset, keys)
        if not (files := rollout_files_at(source)):
            return read_rows(source, section.split, section.subset, keys)
        if paired or dataset:
            raise InputError(f"{setting}: {source} holds a run's rollouts, which only data.train of kind=sft can be.")
        if section.subset or not is_default_split(section.split):
            raise InputError(f"data.split and data.subset do not apply to the rollouts in {source}.")
        return SavedRollouts(source, files, data.min_reward)

    opened = [open_one(place, source) for place, source in enumerate(sources)]
    if data.min_reward is not None and not (dataset or any(isinstance(rows, SavedRollouts) for rows in opened)):
        raise InputError("data.min_reward has no effect: data.train names no run's rollouts.")
    return opened
