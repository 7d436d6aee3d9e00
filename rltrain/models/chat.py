"""Messages to token ids, and sampled ids to text."""

import logging
import os
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall, choose_format
from rltrain.config.schema.data import ChatConfig
from rltrain.errors import InputError, describe
from rltrain.extensions import blame
from rltrain.models.chat_clock import at_time
from rltrain.trajectory import Images

if TYPE_CHECKING:
    from rltrain.models.vision import Vision

log = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]

_ASKED: Message = {"role": "user", "content": "Well?"}
_ANSWERED: Message = {"role": "assistant", "content": "So."}
_TRIAL_TOOL = {"name": "trial_tool", "description": "Tries.", "parameters": {"type": "object", "properties": {}}}


class Rendered(NamedTuple):
    text: str
    """With every placeholder of its images."""
    images: Images


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        config: ChatConfig,
        stop_ids: frozenset[int],
        vision: "Vision | None" = None,
        call_format: str = "auto",
    ) -> None:
        self.tokenizer, self.stop_ids, self._config, self._vision = tokenizer, stop_ids, config, vision
        self.reserved_ids = vision.reserved_ids if vision else frozenset()
        self._now = datetime.fromisoformat(config.date) if config.date else datetime.now()
        if config.template:
            tokenizer.chat_template = _read_template(config.template)
        if not tokenizer.chat_template:
            log.info("The tokenizer has no chat template, so a prompt is its messages' text, joined by blank lines.")
        template = str(tokenizer.chat_template or "")
        for name in config.template_args:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InputError(f"chat.template_args.{name} has no effect: the model's chat template never reads it.")
        with blame("agent.call_format"):
            self.calls = choose_format(call_format, template)
        self._format_is_guessed = call_format == "auto"
        self._first_turns = lru_cache(64)(self._encode)  # A group's episodes share theirs.

    def encode(self, messages: list[Message], tools: Schemas = ()) -> list[int]:
        return self.tokenize(self.render(messages, tools).text)

    def render(self, messages: list[Message], tools: Schemas = ()) -> Rendered:
        """Up to where the policy's next answer begins."""
        system = self._config.system_prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        has_system = messages[0]["content"] == system
        images = tuple(image for message in messages for image in message.get("images", ()))
        if images and not self._vision:
            raise ValueError("it has images, which this model cannot see")
        has_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if has_tools and not self._knows_tools:
            messages, tools = self._spelt_out(messages, tools), ()
        text = self._apply(messages, tools)
        if system and has_system and system.strip() not in text:
            raise ValueError("the chat template leaves chat.system_prompt out")
        if tools and tools[0]["function"]["name"] not in text:
            raise ValueError("the chat template leaves the tools out")
        return Rendered(self._vision.expand(text, images) if self._vision else text, images)

    def _apply(self, messages: list[Message], tools: Schemas = ()) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        text: str = self.tokenizer.apply_chat_template(
            [_in_parts(message) for message in messages] if self._vision else messages,
            chat_template=at_time(self.tokenizer.get_chat_template(None, list(tools) or None), self._now),
            tokenize=False,
            add_generation_prompt=True,
            **({"tools": list(tools)} if tools else {}) | self._config.template_args,
        )
        return text

    def _shows(self, messages: list[Message], tools: Schemas, *texts: str) -> bool:
        try:
            rendered = self._apply(messages, tools)
        except Exception:  # A template may raise anything.
            return False
        return all(text in rendered for text in texts)

    @cached_property
    def _knows_tools(self) -> bool:
        """Answers come back as they were written, without `tool_calls`. Some templates then drop or refuse results."""
        results = [{"role": "tool", "name": "f", "tool_call_id": f"c0000000{n}", "content": f"result{n}"} for n in "12"]
        messages = [_ASKED, _ANSWERED, results[0], _ANSWERED, results[1]]
        tools = [{"type": "function", "function": _TRIAL_TOOL}]
        if not self._shows(messages, tools, "trial_tool", "result1", "result2"):
            log.info("The chat template does not show tools and their results, so the policy gets them as plain text.")
            return False
        if self._format_is_guessed and self._writes_calls_otherwise():
            log.warning(
                "The chat template has a syntax of its own for calls, so the policy is told to write them as JSON. "
                "To keep that syntax, set agent.call_format to a parser for it."
            )
            return False
        return True

    def _writes_calls_otherwise(self) -> bool:
        call = ToolCall("trial_call", {"x": "y"})
        made = {"id": "c00000001", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        messages = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [made]}]
        return self._shows(messages, (), call.name) and not self._shows(messages, (), self.calls.write(call))

    @cached_property
    def _knows_system(self) -> bool:
        messages = [{"role": "system", "content": "trial_rule"}, _ASKED, _ANSWERED, _ASKED]
        return self._shows(messages, (), "trial_rule")

    def _spelt_out(self, messages: list[Message], tools: Schemas) -> list[Message]:
        """For a template that cannot show tools: they, their calls and their results become ordinary text."""
        plain: list[Message] = []
        for before, message in zip([{"role": None}, *messages], messages, strict=False):
            if calls := [call["function"] for call in message.get("tool_calls") or ()]:
                written = (self.calls.write(ToolCall(call["name"], call["arguments"])) for call in calls)
                text = "\n".join(filter(None, [message.get("content"), *written]))
                plain.append({"role": "assistant", "content": text})
            elif message["role"] == "tool":
                # Some templates insist that user and assistant alternate.
                earlier = plain.pop() if before["role"] == "tool" else {}
                text = "\n".join(filter(None, [earlier.get("content"), self.calls.wrap(_marked(message))]))
                images = [*earlier.get("images", ()), *message.get("images", ())]
                plain.append({"role": "user", "content": text, "images": images})
            else:
                plain.append(message)
        if tools and (listing := self.calls.describe(list(tools))):
            if self._knows_system:
                own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
                plain.insert(0, {"role": "system", "content": own + listing})
            else:
                first = next((place for place, message in enumerate(plain) if message["role"] == "user"), 0)
                plain[first] = {**plain[first], "content": f"{listing}\n\n{plain[first]['content']}"}
        return plain

    def tokenize(self, text: str) -> list[int]:
        # A template writes its own start token, and the tokenizer must not add a second.
        if not (ids := self._first_turns(text, not self.tokenizer.chat_template)):
            raise ValueError("it has no tokens")
        return list(ids)

    def tokenize_rest(self, text: str, ended: bool) -> list[int]:
        """What follows an answer. If that `ended` with an end token, it stands for the one that the template writes."""
        ids = self._encode(text, False)
        end = next((place for place, token in enumerate(ids[:3]) if token in self.stop_ids), None)
        return ids[end + 1 :] if ended and end is not None and not self.decode(ids[:end]).strip() else ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def written(self, token_ids: list[int]) -> str:
        """An answer with its special tokens, but for the one that ended it."""
        return self.decode(token_ids[:-1] if token_ids[-1] in self.stop_ids else token_ids)

    def decode(self, token_ids: list[int]) -> str:
        """Everything, special tokens included."""
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def response_text(self, token_ids: list[int], stop_strings: Sequence[str]) -> str:
        """What a reward sees: no end token or other special token, and nothing past a stop string."""
        if token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        text = str(self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        return text[: min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)]


def _marked(message: Message) -> str:
    """Its text, with a mark for each image."""
    text: str = message.get("content") or ""
    return text if "<image>" in text else "<image>" * len(message.get("images", ())) + text


def _in_parts(message: Message) -> Message:
    """The form that the template of a model that sees expects."""
    first, *rest = _marked(message).split("<image>") if message.get("images") else [message.get("content") or ""]
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return {**message, "content": [part for part in parts if part.get("text") != ""] or parts}


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: cannot read {given} as UTF-8 text. {describe(error)}") from None
    if "{{" not in given and "{%" not in given:
        raise InputError(f"chat.template: {given!r:.80} is neither a file nor a Jinja template.")
    return given
