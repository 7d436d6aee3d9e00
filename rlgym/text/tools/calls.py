"""How a policy writes its tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlgym import names


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as the policy wrote it."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why the call cannot be run, if it is malformed. It becomes the observation."""


@dataclass(frozen=True)
class CallFormat:
    """A syntax for tool calls: how to read them, describe them and write them."""

    parse: Callable[[str], tuple[str, list[ToolCall]]]
    """From a response, with its special tokens but for the end token, to the text outside calls, and the calls."""
    describe: Callable[[list[dict[str, Any]]], str]
    """From schemas to text for the system prompt, where the chat template knows nothing of tools."""
    write: Callable[[ToolCall], str]
    wrap: Callable[[str], str]
    """From a result to the text of a user message, for such a template."""


_PYTHON_TAG = "<|python_tag|>"
_QWEN_SHAPE = '<tool_call>\n{"name": "tool", "arguments": {"argument": "value"}}\n</tool_call>'
_LLAMA_SHAPE = '{"name": "tool", "parameters": {"argument": "value"}}'
# The second kind of thought has no opening tag, which some templates put in the prompt.
_THOUGHT = r"<think>.*?(?:</think>|\Z)|\A(?:(?!<think>).)*?</think>"
_QWEN_PART = re.compile(rf"{_THOUGHT}|<tool_call>(?P<call>.*?)(?:</tool_call>|\Z)", re.DOTALL)
_LLAMA_PART = re.compile(rf"(?:{_THOUGHT})\s*|(?P<tag>{re.escape(_PYTHON_TAG)})|\A\s*", re.DOTALL)
_LLAMA_GAP = re.compile(rf"(?:[\s;]|{re.escape(_PYTHON_TAG)})*")
_LLAMA_KEYS = (re.compile(r'"name"\s*:'), re.compile(r'"(?:parameters|arguments)"\s*:'))


def _malformed(reason: object, shape: str) -> ToolCall:
    if isinstance(reason, json.JSONDecodeError):
        reason = f"it is not valid JSON ({reason})"
    elif isinstance(reason, RecursionError):
        reason = "it is nested too deeply"
    return ToolCall("", {}, f"The call was not run: {reason}. Write it as {' '.join(shape.split())}")


def _to_call(value: Any, *keys: str) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it has no "name"')
    arguments = next((value[key] for key in keys if key in value), None)
    if not isinstance(arguments, dict):
        raise ValueError(f'its "{keys[0]}" should be an object')
    try:
        # Python reads NaN and half a surrogate pair, which an HTTP client or a tokenizer would later choke on.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or an escape that is no character") from None
    return ToolCall(value["name"], arguments)


def _parse_qwen(text: str) -> tuple[str, list[ToolCall]]:
    calls = []

    def take(part: re.Match[str]) -> str:
        if part["call"] is None:
            return part[0]
        try:
            calls.append(_to_call(json.loads(part["call"].strip()), "arguments"))
        except (ValueError, RecursionError) as error:
            calls.append(_malformed(error, _QWEN_SHAPE))
        return ""

    outside = _QWEN_PART.sub(take, text)
    return (outside.strip() if calls else text), calls


def _parse_llama(text: str) -> tuple[str, list[ToolCall]]:
    """Calls follow the tag, or are the whole response. Without the tag, JSON that lacks a call's keys is plain text."""
    for part in _LLAMA_PART.finditer(text):
        rest = text[part.end() :]
        if part["tag"] or (rest.startswith("{") and all(key.search(rest) for key in _LLAMA_KEYS)):
            return text[: part.start() if part["tag"] else part.end()].strip(), _llama_calls(rest)
    return text, []


def _llama_calls(text: str) -> list[ToolCall]:
    calls: list[ToolCall] = []
    text = text.lstrip()
    try:
        while text or not calls:
            value, end = json.JSONDecoder().raw_decode(text)
            calls.append(_to_call(value, "parameters", "arguments"))
            text = _LLAMA_GAP.sub("", text[end:], count=1)
    except (ValueError, RecursionError) as error:
        calls.append(_malformed(error, _LLAMA_SHAPE))
    return calls


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _listing(schemas: list[dict[str, Any]]) -> str:
    return "\n".join(["You have these tools:", "<tools>", *map(_json, schemas), "</tools>"])


QWEN = CallFormat(
    parse=_parse_qwen,
    describe=lambda schemas: f"{_listing(schemas)}\n\nTo use one, write this and wait for its result:\n{_QWEN_SHAPE}",
    write=lambda call: f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>",
    wrap=lambda result: f"<tool_response>\n{result}\n</tool_response>",
)
LLAMA = CallFormat(
    parse=_parse_llama,
    describe=lambda schemas: f"{_listing(schemas)}\n\nTo use one, reply with this and nothing else:\n{_LLAMA_SHAPE}",
    write=lambda call: _json({"name": call.name, "parameters": call.arguments}),
    wrap=lambda result: f"Result:\n{result}",
)


def choose_format(name: str, template: str | None) -> CallFormat:
    """`auto`, `qwen`, `llama`, or the `file.py:name` of a CallFormat or of a function from text to a list of calls."""
    if name == "auto":
        is_llama = template and "<tool_call>" not in template and (_PYTHON_TAG in template or "ipython" in template)
        return LLAMA if is_llama else QWEN
    if name in ("qwen", "llama"):
        return QWEN if name == "qwen" else LLAMA
    if ":" not in name:
        raise names.UnknownNameError(f'no call format is called "{name}". Use auto, qwen, llama or file.py:name.')
    found = names.load(name)
    if isinstance(found, CallFormat):
        return found
    if not callable(found):
        raise TypeError(f"{name} should be a CallFormat or a function, not a {type(found).__name__}.")

    def parse(text: str) -> tuple[str, list[ToolCall]]:
        try:
            calls = list(found(text) or ())
        except Exception as error:
            return text, [ToolCall("", {}, f"The call was not run: {error}")]
        if not all(isinstance(call, ToolCall) for call in calls):
            raise TypeError(f"{name} should return a list of ToolCall, not {calls!r:.80}.")
        return text, calls

    # Only the user knows how such calls look: the prompt has to say it, and they stay in the response's text.
    return replace(QWEN, parse=parse, describe=_listing, write=lambda call: "")
