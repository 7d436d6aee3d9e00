"""Finds the conversation, or the pair of them, in a row of TRL's, OpenAI's, ShareGPT's or Alpaca's layout."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rlgym.text.env import Message
from rltrain.data.cells import read_cell
from rltrain.data.columns import ANSWERS, IMAGES, PROMPTS, TOOLS, ColumnKeys
from rltrain.data.conversations import Conversation, Document, read_messages, trained_places, with_call_ids
from rltrain.data.images import encode, is_address, is_image, listed
from rltrain.data.messages import MARK, with_images
from rltrain.data.row_values import column_names, is_blank, is_filled, lookup, present, replaced
from rltrain.data.source import DataRow
from rltrain.data.tool_use import Schema, schemas_in
from rltrain.errors import InputError, suggest

_CONVERSATIONS = ("messages", "conversations", "conversation", "input.messages")
_PROMPTS = (*PROMPTS, "instruction", "query", "input")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_TOOLS = (*TOOLS, "input.tools", "functions")
EQUAL = "its chosen and rejected responses are equal"

Side = Conversation | Document


@dataclass(frozen=True)
class ExampleKeys(ColumnKeys):
    """The names that the settings give to the columns of SFT's and DPO's rows. `answer` is the completion's."""

    image: str | None = None
    is_graded: ClassVar[bool] = False

    @property
    def prompts(self) -> tuple[str, ...]:
        """The first is also the column of a row from Python that is a bare list of messages."""
        return (self.prompt,) if self.prompt else ("messages", *_PROMPTS, *_CONVERSATIONS, "chosen", "text")

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer,) if self.answer else (*_COMPLETIONS, "rejected")


class RowLayout:
    """Reads one row, by its own columns alone. It raises ValueError with a cause, and any detail after a colon."""

    def __init__(
        self, row: DataRow, keys: ExampleKeys, max_image_side: int | None, encoded: dict[object, bytes]
    ) -> None:
        """`encoded` lets the rows that are about one image share it."""
        self._row, self._keys, self._max_image_side, self._encoded = row, keys, max_image_side, encoded
        self.columns: list[str] = []
        """Those that have been read."""
        request = _unpacked(row.values.get("input"))
        if isinstance(request, dict) and "messages" in request and self._pair_columns():  # OpenAI's, in a table's cell.
            self._row = row._replace(values={**row.values, "input": request})

    def sides(self, paired: bool) -> tuple[Side, ...]:
        return self.pair() if paired else (self.conversation(),)

    def conversation(self) -> Side:
        """What SFT trains. Of a pair, that is the chosen side."""
        completion = self._named("completion", self._keys.answer) or self._first(_COMPLETIONS)
        is_meant = bool(self._keys.answer) or self._filled(["completion"]) is not None
        key = self._prompt_column(prefers_conversation=not is_meant)
        prompt = self._prompt(key) if key else []
        if prompt and prompt[-1]["role"] == "assistant" and not is_meant:
            return self._finished(prompt, 0)
        if prompt and completion:
            return self._finished(prompt + self._completion(completion), len(prompt))
        if self._pair_columns():
            return self.pair()[0]
        if key and not _names_a_prompt(key) and (len(prompt) > 1 or key.strip().lower() in _CONVERSATIONS):
            return self._finished(prompt, 0)
        if key:
            raise ValueError(self._missing("response", "completion"))
        self._refuse_blank_prompt()
        if completion or not (text := self._first(["text"])):
            raise ValueError(self._missing("prompt or conversation", "prompt"))
        if not isinstance(value := self._value(text), str):
            return self._finished(self._messages(text, "user"), 0)
        self._refuse_images()
        return Document(value)

    def pair(self) -> tuple[Side, Side]:
        """What DPO compares: the chosen side, and the rejected one."""
        if not (columns := self._pair_columns()):
            raise ValueError(f'it has no "chosen" and "rejected": its columns are {column_names(self._row)}')
        key = self._prompt_column(prefers_conversation=False)
        chosen, rejected = (self._messages(column, "assistant") for column in columns)
        if chosen == rejected:
            raise ValueError(EQUAL)
        if key and chosen[0]["role"] == "assistant":
            prompt = self._prompt(key)
        elif all(len(side) == 1 and isinstance(side[0]["content"], str) for side in (chosen, rejected)):
            return self._pair_of_texts(chosen[0]["content"], rejected[0]["content"])
        else:
            pairs = enumerate(zip(chosen, rejected, strict=False))
            shared = next((place for place, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if not (prompt and all(side and side[0]["role"] == "assistant" for side in (chosen, rejected))):
            raise ValueError("chosen and rejected are not two responses to one prompt")
        return self._finished(prompt + chosen, len(prompt)), self._finished(prompt + rejected, len(prompt))

    def as_prompt(self, answer_key: str | None, template_args: Mapping[str, Any]) -> DataRow:
        """The row up to its last response, which is the reference answer unless it has one."""
        has_answer = bool(answer_key or self._first(ANSWERS))
        answered = self._answered(has_answer)
        side = answered or self._unanswered()
        if unmet := [name for name, value in side.template_args.items() if template_args.get(name) != value]:
            raise InputError(
                f"{self._row.place}: its chat_template_kwargs set {unmet[0]!s:.40}, and sampling reads only "
                "chat.template_args. Set the same value there, or remove the column."
            )
        messages = side.messages[: side.trained[-1]]
        is_text = messages == [{"role": "user", "content": messages[0]["content"]}]
        prompt_key = self._named("prompt", self._keys.prompt) or self._first(["prompt"]) or "prompt"
        values = {**self._row.values, prompt_key: messages[0]["content"] if is_text else messages}
        if (images := self._image_column()) and any(message.get("images") for message in messages):
            values = replaced(values, images, None)  # The messages hold them now.
        if side.tools:
            values[self._first(["tools"]) or "tools"] = side.tools
        if answered and not has_answer:
            values["answer"] = side.response
        return self._row._replace(values=values, padded=False)

    def _answered(self, has_answer: bool) -> Conversation | None:
        """None unless the row has a response to take out. A reference answer is to its last question."""
        with suppress(ValueError):
            side = self.conversation()
            if isinstance(side, Conversation) and (side.messages[-1]["role"] == "assistant" or not has_answer):
                return side
        return None

    def _unanswered(self) -> Conversation:
        """The whole prompt, as training would read it, before an empty response."""
        key = self._prompt_column(prefers_conversation=False)
        if not key or (prompt := self._prompt(key))[-1]["role"] == "assistant":
            raise ValueError("it has no prompt that waits for a response")
        return self._finished([*prompt, {"role": "assistant", "content": ""}], len(prompt))

    def _first(self, names: Sequence[str]) -> str | None:
        return next(iter(present(self._row, "data.prompt_key or data.completion_key", names)), None)

    def _filled(self, names: Sequence[str]) -> str | None:
        keys = present(self._row, "data.prompt_key or data.completion_key", names)
        return next((key for key in keys if is_filled(self._row, key)), None)

    def _named(self, setting: str, name: str | None) -> str | None:
        if name and not (key := self._first([name])):
            hint = suggest(name, map(str, self._row.values))
            raise ValueError(f'data.{setting}_key is "{name}": the columns are {column_names(self._row)}.{hint}')
        return key if name else None

    def _missing(self, what: str, setting: str) -> str:
        advice = f'Call one "{setting}", or set data.{setting}_key'
        return f"it has no {what}: its columns are {column_names(self._row)}. {advice}"

    def _value(self, key: str) -> Any:
        if is_blank(value := lookup(self._row.values, key)) or (isinstance(value, list) and not value):
            raise ValueError(f'its column "{key}" is empty')
        self.columns += [key] * (key not in self.columns)
        return value

    def _messages(self, key: str, role: str) -> list[Message]:
        if not (messages := read_messages(self._value(key), role, self._row.padded)):
            raise ValueError(f'its column "{key}" is empty')
        return messages

    def _prompt_column(self, prefers_conversation: bool) -> str | None:
        """Many data sets repeat a conversation's first message in a column `prompt`."""
        names = (*_CONVERSATIONS, *_PROMPTS) if prefers_conversation else ("prompt", *_CONVERSATIONS, *_PROMPTS)
        return self._named("prompt", self._keys.prompt) or self._filled(names)

    def _refuse_blank_prompt(self) -> None:
        if blank := self._first([*_CONVERSATIONS, *_PROMPTS]):
            raise ValueError(f'its column "{blank}" is empty')

    def _refuse_images(self) -> None:
        if self._images([]):
            raise ValueError("it is plain text, which has no place for its image. Give it a prompt")

    def _pair_columns(self) -> list[str]:
        return next((keys for names in _PAIRS if len(keys := present(self._row, "the columns", names)) == 2), [])

    def _prompt(self, key: str) -> list[Message]:
        messages = self._messages(key, "user")
        if key.strip().lower() != "instruction" or not isinstance(messages[-1]["content"], str):
            return messages
        if more := self._filled(["input", "context"]):
            messages[-1]["content"] += f"\n{self._value(more)}"
        history = _unpacked(lookup(self._row.values, earlier)) if (earlier := self._filled(["history"])) else []
        if not (isinstance(history, list) and all(_is_exchange(turn) for turn in history)):
            raise ValueError(f"its history is not a list of [prompt, response]: {history!r:.80}")
        self.columns += [earlier] if earlier else []
        roles = ("user", "assistant")
        return [{"role": roles[side], "content": turn[side]} for turn in history for side in (0, 1)] + messages

    def _completion(self, key: str) -> list[Message]:
        label = self._first(["label"])
        if key.lower() == "completion" and label and str(self._row.values[label]).strip().lower() == "false":
            raise ValueError("its label is false, which marks a response to avoid")
        return self._messages(key, "assistant")

    def _pair_of_texts(self, chosen: str, rejected: str) -> tuple[Document, Document]:
        """Each holds the prompt too, as in Anthropic's HH data."""
        self._refuse_blank_prompt()
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        others = (value for key, value in self._row.values.items() if key not in self.columns)
        # Two responses may begin alike by chance, beside a prompt in a column that has no usual name.
        if not shared.strip() or any(isinstance(value, str) and " " in value.strip() for value in others):
            raise ValueError(self._missing("prompt", "prompt"))
        self._refuse_images()
        given = max(shared.rfind(" "), shared.rfind("\n") + 1) or len(shared)
        return Document(chosen, given), Document(rejected, given)

    def _finished(self, messages: list[Message], start: int) -> Conversation:
        """With the row's other columns. The responses to train are those from `start` on."""
        conversation = Conversation(messages, trained_places(messages, start), self._tools(), self._template_args())
        if (system := self._filled(["system"])) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": str(self._value(system))}, *messages]
            conversation = replace(conversation, trained=tuple(place + 1 for place in conversation.trained))
        messages = with_images(with_call_ids(messages), self._images(messages))
        for message in messages:
            message.pop("weight", None)
            if message.get("images"):
                message["images"] = list(map(self._encode, message["images"]))
        if any(messages[place].get("images") for place in conversation.trained):
            raise ValueError("a response holds an image, which a model cannot write")
        return replace(conversation, messages=messages)

    def _tools(self) -> list[Schema]:
        for key in present(self._row, "the column of tools", _TOOLS):
            try:
                if is_filled(self._row, key) and (
                    schemas := schemas_in(lookup(self._row.values, key), self._row.padded)
                ):
                    self._value(key)
                    return schemas
            except ValueError as error:
                raise ValueError(f'its column "{key}" cannot be read: {error}') from None
        return []

    def _template_args(self) -> dict[str, Any]:
        if not (key := self._filled(["chat_template_kwargs"])):
            return {}
        if not isinstance(args := _unpacked(self._value(key)), dict):
            raise ValueError(f'its column "{key}" is not an object: {args!r:.80}')
        return {name: value for name, value in args.items() if value is not None}

    def _image_column(self) -> str | None:
        return self._named("image", self._keys.image) or self._filled(IMAGES) or self._first(IMAGES)

    def _images(self, messages: list[Message]) -> list[Any] | None:
        """None if there is no such column. A usual name is not enough: such a column may name containers."""
        if not (key := self._image_column()):
            return None
        images = listed(lookup(self._row.values, key))
        looks_so = any(is_image(image) or is_address(image) for image in images)
        if images and not (self._keys.image or looks_so or any(MARK in str(m["content"]) for m in messages)):
            return None
        self.columns += [key] * (key not in self.columns)
        return images

    def _encode(self, image: Any) -> bytes:
        key = (self._row.folder, image) if isinstance(image, str | bytes) else object()
        if key not in self._encoded:
            try:
                self._encoded[key] = encode(image, self._row.folder, self._max_image_side)
            except ValueError as error:
                raise ValueError(f"an image cannot be read: {error}") from None
        return self._encoded[key]


def _names_a_prompt(key: str) -> bool:
    """Any assistant's turns in such a column are context, such as worked examples."""
    return key.strip().lower() in {*_PROMPTS} - {*_CONVERSATIONS}


def _unpacked(cell: Any) -> Any:
    parsed = read_cell(cell) if isinstance(cell, str) else None
    return cell if parsed is None else parsed


def _is_exchange(turn: Any) -> bool:
    return isinstance(turn, list | tuple) and len(turn) == 2 and all(isinstance(text, str) for text in turn)
