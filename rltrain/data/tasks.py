"""Finds the prompt, the images, the tools and the reference answer in each row."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from rlgym import Task
from rlgym.text.env import Message
from rltrain.data.columns import ANSWERS, IMAGES, OPTIONAL_ANSWERS, PROMPTS, TOOLS, spelling
from rltrain.data.images import encode, is_address, is_embedded, is_image, listed
from rltrain.data.messages import MARK, as_chat, with_images
from rltrain.data.row_values import ABSENT, alike, column_names, is_blank, is_filled, lookup, present, replaced
from rltrain.data.source import DataRow
from rltrain.data.tool_use import Schema, schemas_in
from rltrain.errors import InputError, suggest

log = logging.getLogger(__name__)


_VERL_SOURCES = {
    "openai/gsm8k": "gsm8k",
    "lighteval/MATH": "math",
    "DigitalLearningGmbH/MATH-lighteval": "math",
    "HuggingFaceH4/MATH-500": "math",
    "math": "math",
    "math_dapo": "math",
    "math_dapo_reasoning": "math",
    "hiyouga/geometry3k": "geo3k",
}
# SkyRL's others have tags and tools of their own, which their prompts ask for.
_SKYRL_CLASSES = {"gsm8k": "gsm8k", "aime": "math"}


@dataclass(frozen=True)
class TaskReader:
    """Makes tasks of a source's rows. Each is read by its own columns, and the others only show what it lacks."""

    prompt_key: str | None
    answer_key: str | None
    image_key: str | None
    needed_answer: str | None
    """A column of reference answers that some row has, and that none may go without."""
    image_columns: frozenset[str] = frozenset()
    """The columns in which some row has an image."""
    alternatives: frozenset[tuple[str, str]] = frozenset()
    """Pairs of columns of which rows fill one or the other, as in a table that joins two sources."""

    @staticmethod
    def of(
        rows: Sequence[DataRow], prompt_key: str | None, answer_key: str | None, image_key: str | None
    ) -> "TaskReader":
        """Refuses a setting that names no column. Rows need not have answers, unless `answer_key` is set."""
        for setting, key in [("prompt", prompt_key), ("answer", answer_key), ("image", image_key)]:
            if key and not any(present(row, f"data.{setting}_key", [key]) for row in rows):
                columns, hint = column_names(rows[0]), suggest(key, rows[0].values)
                raise InputError(
                    f'{rows[0].place}: data.{setting}_key is "{key}", but the columns are {columns}.{hint}'
                )
        prompts = _alternatives(rows, "data.prompt_key", () if prompt_key else PROMPTS)
        alternatives = prompts | _alternatives(rows, "data.answer_key", () if answer_key else ANSWERS)
        layout = TaskReader(prompt_key, answer_key, image_key, answer_key, alternatives=alternatives)
        if not any(map(layout._prompt_column, rows)):
            raise InputError(
                f"{rows[0].place}: no prompt among the columns {column_names(rows[0])}. Set data.prompt_key."
            )
        answers = list(map(layout._answer_column, rows))
        _warn_of_several(rows, answers)
        needed = answer_key or next((key for key in answers if key and key.lower() not in OPTIONAL_ANSWERS), None)
        if not needed and (key := next(filter(None, answers), None)):
            blank = [row for row, own in zip(rows, answers, strict=True) if is_blank(lookup(row.values, own or key))]
            if blank:
                log.warning(f'{blank[0].place}: column "{key}" is empty, as in {len(blank)} of {len(rows)} rows.')
        if not (image_columns := frozenset(filter(None, map(layout._image_column, rows)))):
            _warn_of_addresses(rows)
        return replace(layout, needed_answer=needed, image_columns=image_columns)

    def task(self, row: DataRow, max_image_side: int | None, encoded: dict[object, bytes]) -> Task:
        """`encoded` lets the rows that ask about one image share it."""
        prompt_key, image_key = self._prompt_column(row) or self.prompt_key or PROMPTS[0], self._image_column(row)
        column = _images_in(row, image_key) if image_key else []
        messages, values = _messages(row, prompt_key, column if column or self.image_columns else None), row.values
        if given := [image for message in messages for image in message.get("images", ())]:
            if image_key and any(map(is_embedded, column)):
                values = replaced(values, image_key, None)
            if len(given) > len(column):
                texts = [{name: item for name, item in message.items() if name != "images"} for message in messages]
                values = replaced(values, prompt_key, texts)
            _encode_images(row, messages, max_image_side, encoded)
        return Task(messages, self._answer(row), values, tools=_tools(row))

    def _prompt_column(self, row: DataRow) -> str | None:
        return self._column(row, "data.prompt_key", [self.prompt_key] if self.prompt_key else PROMPTS)

    def _answer_column(self, row: DataRow) -> str | None:
        return self._column(row, "data.answer_key", [self.answer_key] if self.answer_key else ANSWERS)

    def _column(self, row: DataRow, setting: str, names: Sequence[str]) -> str | None:
        """The first of these that the row has. A blank one gives way only to its alternative."""
        if not (keys := present(row, setting, names)):
            return None
        allowed = [keys[0], *(key for key in keys if (keys[0], key) in self.alternatives)]
        return next((key for key in allowed if is_filled(row, key)), keys[0])

    def _image_column(self, row: DataRow) -> str | None:
        """A usual name is not enough: such a column may name containers."""
        if self.image_key:
            return self._column(row, "data.image_key", [self.image_key])
        for key in _image_keys(row):
            images = _images_in(row, key)
            # Beside real images, an address or an odd name is refused, rather than left out.
            if images and (key in self.image_columns or any(map(is_image, images)) or self._has_mark(row)):
                return key
        return None

    def _has_mark(self, row: DataRow) -> bool:
        return MARK in str(lookup(row.values, self._prompt_column(row) or ""))

    def _answer(self, row: DataRow) -> Any:
        if (key := self._answer_column(row) or self.needed_answer) is None:
            return None
        if self.needed_answer or key.lower() not in OPTIONAL_ANSWERS:
            return _cell(row, key, "data.answer_key")
        value = lookup(row.values, key)
        return None if is_blank(value) and not isinstance(value, str) else value


def to_tasks(
    rows: Sequence[DataRow],
    prompt_key: str | None,
    answer_key: str | None,
    image_key: str | None = None,
    max_image_side: int | None = None,
) -> list[Task]:
    """Of one source's rows."""
    layout = TaskReader.of(rows, prompt_key, answer_key, image_key)
    encoded: dict[object, bytes] = {}
    return [layout.task(row, max_image_side, encoded) for row in rows]


def name_in(row: DataRow, column: str) -> str:
    """What a column of names says, or nothing."""
    return str(row.values.get(spelling(column, row.values) or column) or "").strip()


def env_of_source(row: DataRow) -> str | None:
    """The environment that SkyRL's column `env_class` stands for or, without that, verl's `data_source`."""
    if env_class := name_in(row, "env_class"):
        return _SKYRL_CLASSES.get(env_class)
    source = name_in(row, "data_source")
    return "math" if source.startswith("aime") else _VERL_SOURCES.get(source)


def _alternatives(rows: Sequence[DataRow], setting: str, names: Sequence[str]) -> frozenset[tuple[str, str]]:
    """Columns that one row fills both of mean different things, such as an answer and a topic's label."""
    filled = {tuple(key for key in present(row, setting, names) if is_filled(row, key)) for row in rows}
    together = {pair for keys in filled for pair in permutations(keys, 2)}
    return frozenset(permutations({keys[0] for keys in filled if keys}, 2)) - together


def _warn_of_several(rows: Sequence[DataRow], answers: Sequence[str | None]) -> None:
    first = next(filter(None, answers), "")
    for row, key in zip(rows, answers, strict=True):
        if key and not spelling(first, [key]):
            log.warning(f'{row.place}: its answer is read from "{key}", and that of an earlier row from "{first}".')
            return


def _cell(row: DataRow, key: str, setting: str) -> Any:
    if is_blank(value := lookup(row.values, key)):
        raise InputError(f'{row.place}: column "{key}" is empty. Fill it in, or set {setting}.')
    return value


def _messages(row: DataRow, key: str, images: list[Any] | None) -> list[Message]:
    value = _cell(row, key, "data.prompt_key")
    try:
        if (chat := as_chat(value)) is None:
            raise ValueError(
                f'column "{key}" should be text, or a list of messages with a "role" and a text "content", '
                f"not {value!r:.80}"
            )
        if chat[-1]["role"] == "assistant":
            raise ValueError(f'column "{key}" ends with an assistant message. Remove it: the policy writes it')
        return with_images(chat, images)
    except ValueError as error:
        raise InputError(f"{row.place}: {error}.") from None


def _tools(row: DataRow) -> list[Schema]:
    for name in TOOLS:
        key = spelling(name, alike(name, tuple(row.values))) or name
        try:
            if not is_blank(cell := lookup(row.values, key)) and (schemas := schemas_in(cell, row.padded)):
                return schemas
        except ValueError as error:
            raise InputError(f'{row.place}: column "{key}": {error}.') from None
    return []


def _images_in(row: DataRow, key: str) -> list[Any]:
    return [] if (cell := lookup(row.values, key)) is ABSENT else listed(cell)


def _image_keys(row: DataRow) -> list[str]:
    return [name for usual in IMAGES for name in row.values if str(name).lower() == usual]


def _warn_of_addresses(rows: Sequence[DataRow]) -> None:
    for row in rows:
        for key in _image_keys(row):
            if any(map(is_address, _images_in(row, key))):
                log.warning(
                    f'{row.place}: column "{key}" holds addresses, which are never fetched. The model sees no image.'
                )
                return


def _encode_images(row: DataRow, messages: list[Message], max_side: int | None, encoded: dict[object, bytes]) -> None:
    """In place."""
    places = [(message["images"], index) for message in messages for index in range(len(message.get("images", ())))]
    for number, (images, index) in enumerate(places, 1):
        value = images[index]
        key = (row.folder, value) if isinstance(value, str | bytes) else object()
        if key not in encoded:
            try:
                encoded[key] = encode(value, row.folder, max_side)
            except ValueError as error:
                raise InputError(f"{row.place}: cannot read image {number}: {str(error).rstrip('.')}.") from None
        images[index] = encoded[key]
