"""Brings a prompt's messages into one form: a text with `<image>` marks, and the images that they stand for."""

import re
from collections.abc import Sequence
from typing import Any

from rlgym.text.env import Message
from rltrain.data.cells import read_cell
from rltrain.data.images import listed
from rltrain.data.tool_use import standard_message

MARK = "<image>"
_TEXT_PARTS, _IMAGE_PARTS = ("text", "input_text"), ("image", "image_url", "input_image")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|tool_calls)["']\s*:""")


def as_chat(value: Any) -> list[Message] | None:
    """None for what is neither a text nor messages. Raises ValueError for a call that is not one."""
    if isinstance(value, str):
        written = read_cell(value)
        # Messages that are cut off or mistyped must not be trained as text.
        value = written if _is_chat(written) or _WRITTEN_CHAT.match(value) else [{"role": "user", "content": value}]
    elif isinstance(value, list):  # The datasets library keeps messages that differ in their keys as JSON text.
        value = [read_cell(item) if isinstance(item, str) else item for item in value]
    if not _is_chat(value):
        return None
    # Only a file that gives every message the keys of all the others has `tool_calls` in one of the user.
    is_padded = any("tool_calls" in message for message in value if message["role"] != "assistant")
    return [standard_message(message, is_padded) for message in value]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    has_calls = bool(value.get("tool_calls") or value.get("function_call"))
    return has_calls if value.get("content") is None else _is_content(value["content"])


def _is_content(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(part, dict) for part in value))


def with_images(chat: Sequence[Message], column: list[Any] | None) -> list[Message]:
    """Each message's `images` gets what its marks stand for, as the data has it. Raises ValueError with the cause.

    `column` fills the marks that have no image in their message. Where the data has no such column, and the prompt
    no image, a mark is only text.
    """
    texts, slots = map(list, zip(*map(_flattened, chat), strict=True))
    asked = sum(slot is None for own in slots for slot in own)
    if column and not asked:
        first = next((index for index, message in enumerate(chat) if message["role"] == "user"), 0)
        texts[first], slots[first] = MARK * len(column) + texts[first], [*column, *slots[first]]
    elif column is None and not any(map(_shows_image, chat)):
        slots = [[] for _ in chat]
    elif asked != len(column or ()):
        raise ValueError(
            f"the prompt has {_counted(asked, f'{MARK} mark')} to fill, but the row has "
            f"{_counted(len(column or ()), 'image')}. Give each image one mark"
        )
    remaining, messages = iter(column or ()), []
    for message, text, own in zip(chat, texts, slots, strict=True):
        messages.append({name: item for name, item in message.items() if name != "images"} | {"content": text})
        if own:
            messages[-1]["images"] = [next(remaining) if slot is None else slot for slot in own]
    return messages


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _shows_image(message: Message) -> bool:
    parts = [] if isinstance(message["content"], str) else message["content"]
    return bool(listed(message.get("images"))) or any(part.get("type") in _IMAGE_PARTS for part in parts)


def _flattened(message: Message) -> tuple[str, list[Any]]:
    """The text, and for each of its marks the image that the message itself holds, or None."""
    content, text = message["content"], ""
    slots: list[Any] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part.get("type") in _IMAGE_PARTS:
            held = listed({"image": None, **part}) or [None]
            text, slots = text + MARK, slots + held
        elif part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str):
            text, slots = text + part["text"], slots + [None] * part["text"].count(MARK)
        else:
            raise ValueError(f"a message's part should be a text or an image, not {part!r:.80}")
    if not (own := listed(message.get("images"))):
        return text, slots
    if not (asked := sum(slot is None for slot in slots)):
        return MARK * len(own) + text, own + slots
    if asked != len(own):
        raise ValueError(f"a message has {_counted(asked, f'{MARK} mark')} and {_counted(len(own), 'image')}")
    return text, [own.pop(0) if slot is None else slot for slot in slots]
