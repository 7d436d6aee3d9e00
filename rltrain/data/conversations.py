"""What SFT and DPO train on, before it is tokenised, and the forms in which a cell holds its messages."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rlgym.text.env import Message
from rltrain.data.cells import read_cell
from rltrain.data.messages import as_chat
from rltrain.data.tool_use import Schema, standard_message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
"""With ShareGPT's names, and those that LLaMA-Factory adds."""
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|tool_calls|from)["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    """Messages, of which some are the responses to train."""

    messages: list[Message]
    trained: tuple[int, ...]
    """The places of those."""
    tools: list[Schema] = field(default_factory=list)
    template_args: dict[str, Any] = field(default_factory=dict)

    @property
    def response(self) -> str:
        """The text of the last."""
        return str(self.messages[self.trained[-1]]["content"])

    @property
    def is_empty(self) -> bool:
        """Whether it would teach nothing but to stop at once."""
        responses = (self.messages[place] for place in self.trained)
        return not any(message["content"].strip() or message.get("tool_calls") for message in responses)


@dataclass(frozen=True)
class Document:
    """A text that no chat template is applied to."""

    text: str
    given: int = 0
    """How many of its first characters are a prompt, and are not trained."""

    @property
    def response(self) -> str:
        return self.text[self.given :]

    @property
    def is_empty(self) -> bool:
        return not self.response.strip()


def read_messages(cell: Any, role: str, is_padded: bool) -> list[Message]:
    """From OpenAI's form or ShareGPT's, or from text, which is one message of that `role`. Raises ValueError.

    `is_padded` is as `DataRow.padded`.
    """
    if isinstance(cell, int | float):
        return [{"role": role, "content": json.dumps(cell)}]
    value = read_cell(cell) if isinstance(cell, str) else cell
    items = list(value) if isinstance(value, list | tuple) else [value]
    if isinstance(cell, str) and not any(map(_is_known_message, items)):
        if value is None and _WRITTEN_MESSAGES.match(cell):
            raise ValueError("its messages are cut off, or are not valid JSON")
        return [{"role": role, "content": cell}]
    # The datasets library keeps messages that differ in their keys as JSON text.
    parsed = [read_cell(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) and isinstance(_speaker(item), str) for item in parsed):
        raise ValueError(f'it has neither text nor messages with a "role" or a "from": {cell!r:.80}')
    messages = list(map(_in_openai_form, parsed))
    if is_padded and parsed == cell and all(message["role"] == "assistant" for message in messages):
        messages = [standard_message(message, True) for message in messages]  # No other message shows the padding.
    if (chat := as_chat(messages) if messages else []) is None:
        raise ValueError(f"a message's content is neither text nor parts: {cell!r:.80}")
    return chat


def _speaker(message: Message) -> Any:
    return message.get("role") or message.get("from")


def _is_known_message(item: Any) -> bool:
    """Other JSON in a cell is text, such as a response that is to be JSON."""
    if not (isinstance(item, dict) and str(_speaker(item)).lower() in _ROLES):
        return False
    return bool(item.keys() & {"content", "value", "tool_calls", "function_call"})


def _in_openai_form(given: Message) -> Message:
    speaker = _speaker(given)
    role, content = _ROLES.get(speaker.lower(), speaker), given.get("content")
    content = given.get("value") if content is None else content
    message = {key: item for key, item in given.items() if key not in ("from", "value")} | {"role": role}
    if speaker.lower() == "function_call":
        calls = read_cell(content) if isinstance(content, str) else content
        if not calls:
            raise ValueError(f"a function_call is not a call in JSON: {content!r:.80}")
        return message | {"content": "", "tool_calls": calls}
    if isinstance(content, int | float) or (role == "tool" and _is_data(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return message | {"content": "" if content is None else content}


def _is_data(result: Any) -> bool:
    """Whether a tool's result is the value itself, and not a message's text or parts."""
    if isinstance(result, list):
        return not all(isinstance(part, dict) and "type" in part for part in result)
    return isinstance(result, dict)


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Templates match a result to its call by an id. Where the data has none, results follow the calls' order."""
    linked: list[Message] = []
    waiting: list[str] = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            # Nine letters and digits, as Mistral's template demands.
            calls = [{"id": f"c{place:04}{index:04}", **call} for index, call in enumerate(calls)]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0), **message}
        linked.append(message)
    return linked


def trained_places(messages: list[Message], start: int) -> tuple[int, ...]:
    """Of the assistant's messages from `start` on, but for those of weight 0. Raises ValueError if there is none.

    A greeting that opens the conversation follows no prompt, so it is only context.
    """
    places = [place for place in range(max(1, start), len(messages)) if messages[place]["role"] == "assistant"]
    if not places:
        raise ValueError("it has no assistant turn to train")
    weights = [messages[place].get("weight", 1) for place in places]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise ValueError(f"a message's weight is neither 0 nor 1: {odd[0]!r:.40}")
    if not any(weights):
        raise ValueError("all its assistant turns have weight 0")
    return tuple(place for place, weight in zip(places, weights, strict=True) if weight)
