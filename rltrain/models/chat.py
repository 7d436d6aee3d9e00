"""Turns messages into token ids by the model's chat template, and sampled ids into text."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlgym.text.env import Message
from rlgym.text.tools.calls import choose_format
from rltrain.config.schema.data import ChatConfig
from rltrain.data.messages import MARK
from rltrain.data.tool_use import standard_message, standard_schema
from rltrain.errors import InputError, describe
from rltrain.models.chat_template import QUESTION, REASONING_TAG, Schemas, Template, shared_start
from rltrain.models.chat_text import Escaper, unescape
from rltrain.models.chat_tools import NativeToolDisplay, ToolDisplay
from rltrain.types import Images
from rltrain.user_code.errors import user_code_errors

if TYPE_CHECKING:
    from rltrain.models.vision import VisionProcessor


log = logging.getLogger(__name__)

_OPENED_REASONING = re.compile(rf"(?![<\[]/)(?:{REASONING_TAG.pattern}|<\|channel>thought)\s*\Z")
_LONGEST_OPENING = 24
"""In tokens, where each is one character."""


class Rendered(NamedTuple):
    """A conversation as the chat template wrote it."""

    text: str
    """With every placeholder of its images, and escaped: only `Chat` can encode it."""
    images: Images


class Chat:
    """One model's tokenizer and chat template."""

    def __init__(
        self,
        tokenizer: Any,
        config: ChatConfig,
        stop_ids: frozenset[int],
        vision: "VisionProcessor | None" = None,
        call_format: str = "auto",
    ) -> None:
        """`stop_ids` are those that the model's configs name. The template's own are added."""
        self.tokenizer, self.config, self._vision = tokenizer, config, vision
        self.reserved_ids = vision.reserved_ids if vision else frozenset()
        if config.template:
            tokenizer.chat_template = _read_template(config.template)
        if not tokenizer.chat_template:
            log.info("The tokenizer has no chat template, so a prompt is its messages' text, joined by blank lines.")
        now = datetime.fromisoformat(config.date) if config.date else datetime.now()
        self.template = template = Template(tokenizer, config.template_args, now, takes_parts=bool(vision))
        for name in config.template_args:
            if not re.search(rf"\b{re.escape(name)}\b", template.source):
                raise InputError(f"chat.template_args.{name} has no effect: the model's chat template never reads it.")
        with user_code_errors("agent.call_format"):
            self.calls = choose_format(call_format, template.source)
        self.stop_ids = stop_ids | {template.added[token] for token in template.end_tokens}
        self.stop_strings = (template.end_text,) if template.end_text else ()
        """What ends a turn, where the template ends it with no token."""
        self.escaper = Escaper(tokenizer, template, self.calls.wrap(""))
        self._tools = ToolDisplay(template, self.calls, format_is_guessed=call_format == "auto")
        self._usual_opening = opened_reasoning(template.trial([QUESTION]))
        self._first_turns = lru_cache(64)(self.escaper.encode)  # A group's episodes share theirs.

    def with_own_calls(self) -> "Chat":
        """For conversations that are given whole. No call is parsed, so they keep the template's own syntax."""
        chat = copy(self)
        chat._tools = NativeToolDisplay(self.template, self.calls, format_is_guessed=False)
        return chat

    def with_template_args(self, args: Mapping[str, Any]) -> "Chat":
        """A row's own variables, which go before `chat.template_args`."""
        chat = copy(self)
        chat.template = self.template.with_args(self.escaper.escape(dict(args)))
        return chat

    def encode(self, messages: list[Message], tools: Schemas = ()) -> list[int]:
        """A row's prompt."""
        self.check_templated(messages)
        return self.tokenize(self.render(messages, tools).text)

    def check_templated(self, messages: list[Message]) -> None:
        """Refuses a prompt that is templated already, unless `chat.templated` says what is meant."""
        asked = [message.get("content") or "" for message in messages if message["role"] == "user"]
        is_templated = len(asked) == 1 and self._is_templated(asked[0])
        if is_templated and self.config.templated is None and not self.template.adds_nothing:
            raise ValueError(
                "it has been through a chat template already. Set chat.templated=true to take it as it is, or "
                "chat.templated=false if it is a text that quotes a conversation"
            )

    def _is_templated(self, text: str) -> bool:
        if self.template.adds_nothing:
            first = self.template.first_token(text)
            is_start = first == self.tokenizer.bos_token or self.template.added.get(first) not in self.stop_ids
            return first in self.template.special and is_start and not REASONING_TAG.fullmatch(first)
        return self.template.has_written(text.replace(MARK, ""))

    def takes_as_it_is(self, messages: list[Message]) -> bool:
        """Whether the user's first message stands for all that the template would write up to the first response."""
        text = next((message.get("content") or "" for message in messages if message["role"] == "user"), "")
        if self.config.templated is None:
            return self.template.adds_nothing and self._is_templated(text)
        return self.config.templated and (self.escaper.finds_token(text) or self._is_templated(text))

    def render(
        self, messages: list[Message], tools: Schemas = (), sampled: Mapping[str, str] | None = None
    ) -> Rendered:
        """Up to where the policy's next response begins. `sampled` has `escape_sampled` of its earlier ones."""
        messages, tools, images = self._standard(messages, tools)
        system = self.config.system_prompt
        escaped = [self._escape(message, sampled or {}) for message in messages]
        if self.takes_as_it_is(messages):
            if tools or messages[0]["role"] != "user" or messages[0].get("images"):
                raise ValueError(
                    "chat.templated takes it as it is, which leaves no place for a system prompt, tools or images. "
                    "Give it as messages"
                )
            text = self._continued(messages[0]["content"], escaped[1:])
        else:
            escaped, shown = self._tools.adapt(escaped, self.escaper.escape(tools))
            text = self.template.apply(escaped, shown)
            # A user's own template may leave a message out on purpose.
            if not self.config.template and (role := self.template.role_left_out(escaped, shown)) is not None:
                raise ValueError(
                    f'the chat template leaves out its message with the role "{unescape(role):.40}". Give that another '
                    "role, or join it to a message that the template shows"
                )
            if system and messages[0]["content"] == system and system.strip() not in unescape(text):
                raise ValueError("the chat template leaves chat.system_prompt out")
            if shown and shown[0]["function"]["name"] not in text:
                raise ValueError("the chat template leaves the tools out")
        return Rendered(self._vision.expand(text, images) if self._vision else text, images)

    def render_finished(self, messages: list[Message], tools: Schemas) -> str:
        """A conversation that ends with a response. Some templates then write its earlier turns otherwise."""
        messages, tools, images = self._standard(messages, tools)
        escaped = list(map(self.escaper.escape_message, messages))
        text = self.template.apply(*self._tools.adapt(escaped, self.escaper.escape(tools)), prompts=False)
        return self._vision.expand(text, images) if self._vision else text

    def _standard(self, messages: list[Message], tools: Schemas) -> tuple[list[Message], Schemas, Images]:
        messages = list(map(standard_message, messages))
        if self.config.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.config.system_prompt}, *messages]
        images = tuple(image for message in messages for image in message.get("images", ()))
        if images and not self._vision:
            raise ValueError("it has images, which this model cannot see")
        return messages, list(map(standard_schema, tools)), images

    def _escape(self, message: Message, sampled: Mapping[str, str]) -> Message:
        escaped = self.escaper.escape_message(message)
        if message["role"] == "assistant" and isinstance(text := message["content"], str) and text in sampled:
            escaped["content"] = sampled[text]
        return escaped

    def _continued(self, prompt: str, later: list[Message]) -> str:
        """A prompt that is templated already, with one start token, and with what the template makes of later turns."""
        alone, start = self.template.apply([QUESTION]), self.tokenizer.bos_token
        if start and alone.startswith(start) and not prompt.lstrip().startswith(start):
            prompt = start + prompt
        if not later:
            return prompt
        whole = self.template.apply(*self._tools.adapt([QUESTION, *later], ()))
        # The template may drop the reasoning that the prompt opened.
        opened = self._usual_opening if not whole.startswith(alone) else ""
        if opened and (own := opened_reasoning(prompt)):
            prompt = prompt.removesuffix(own)
        return prompt + whole[len(shared_start(alone.removesuffix(opened), whole)) :]

    def escape_sampled(self, written: str, token_ids: list[int]) -> str:
        """A response as `render` is to give it to the template, so that its control tokens stay those it sampled."""
        return self.escaper.escape_sampled(written, token_ids)

    def tokenize(self, text: str) -> list[int]:
        # A template writes its own start token, and the tokenizer must not add a second.
        has_start = self.template.source or (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        if not (ids := self._first_turns(text, not has_start)):
            raise ValueError("it has no tokens")
        return list(ids)

    def tokenize_rest(self, text: str, ended: bool) -> list[int]:
        """What follows a response. If that `ended` with an end token, it stands for the one the template writes."""
        ids = self.escaper.encode(text, False)
        end = next((place for place, token in enumerate(ids[:3]) if token in self.stop_ids), None)
        return ids[end + 1 :] if ended and end is not None and not self.decode(ids[:end]).strip() else ids

    def decode(self, token_ids: list[int]) -> str:
        """Everything, special tokens included."""
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def written(self, token_ids: list[int]) -> str:
        """A response with its special tokens, but without what ended it."""
        return self._split_at_end(token_ids)[0]

    def end_text_of(self, token_ids: list[int]) -> str:
        """The template's stop string and all that follows it, if the response has one."""
        return self._split_at_end(token_ids)[1] if self.stop_strings else ""

    def _split_at_end(self, token_ids: list[int]) -> tuple[str, str]:
        text = self.decode(token_ids[:-1] if token_ids[-1] in self.stop_ids else token_ids)
        end = min((text.index(stop) for stop in self.stop_strings if stop in text), default=len(text))
        return text[:end], text[end:]

    def opening(self, prompt_ids: Sequence[int] | None = None) -> str:
        """The tag by which a prompt has begun the policy's reasoning, if any. Without ids: as the template's do."""
        return (
            self._usual_opening
            if prompt_ids is None
            else opened_reasoning(self.decode([*prompt_ids[-_LONGEST_OPENING:]]))
        )

    def response_text(
        self, token_ids: list[int], stop_strings: Sequence[str], prompt_ids: Sequence[int] | None = None
    ) -> str:
        """What a reward sees: the whole turn, from its `opening`, without its end or anything past a stop string."""
        text = self.written(token_ids)
        end = min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)
        return self.opening(prompt_ids) + text[:end]


def opened_reasoning(prompt: str) -> str:
    """The tag that a prompt ends in, if that begins the model's reasoning."""
    found = _OPENED_REASONING.search(prompt)
    return found[0] if found else ""


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: cannot read {given} as UTF-8 text. {describe(error)}") from None
    if "{{" not in given and "{%" not in given:
        raise InputError(f"chat.template: {given!r:.80} is neither a file nor a Jinja template.")
    return given
