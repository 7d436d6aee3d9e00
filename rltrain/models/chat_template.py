"""Applies a chat template, and finds out what it implies by giving it trial conversations."""

import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from rlgym.text.env import Message
from rltrain.data.messages import MARK
from rltrain.models.chat_clock import at_time

Schemas = Sequence[dict[str, Any]]

SYSTEM: Message = {"role": "system", "content": "trial_rule"}
QUESTION: Message = {"role": "user", "content": "trial_question"}
RESPONSE: Message = {"role": "assistant", "content": "trial_answer"}
TOOL_RESULT: Message = {"role": "tool", "name": "trial_call", "tool_call_id": "c00000001", "content": "trial_result"}
_FOLLOW_UP: Message = {"role": "user", "content": "trial_follow_up"}
_REASONED: Message = {**RESPONSE, "reasoning_content": "trial_reasoning", "thinking": "trial_reasoning"}

REASONING_TAG = re.compile(r"</?(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/?THINK\]")


class Template:
    """A tokenizer's chat template. Without one, a conversation is its messages' text, joined by blank lines."""

    def __init__(self, tokenizer: Any, args: Mapping[str, Any], now: datetime, takes_parts: bool = False) -> None:
        """`takes_parts` is for a vision-language model, whose template expects each content as a list."""
        self._tokenizer, self._args, self._now, self._takes_parts = tokenizer, args, now, takes_parts
        self.source = str(tokenizer.chat_template or "")
        # Some tokenizers add white space or single letters, which mark nothing.
        added = {i: t for i, t in tokenizer.added_tokens_decoder.items() if t.special or len(t.content.strip()) > 1}
        self.added: dict[str, int] = {token.content: i for i, token in added.items() if token.content.strip()}
        """The ids of the tokens that the tokenizer finds by their spelling, wherever that is in a text."""
        self.special = {token.content for token in added.values() if token.special} & self.added.keys()
        self._any_added = re.compile("|".join(map(re.escape, sorted(self.added, key=len, reverse=True))) or "(?!)")
        self._left_out: dict[tuple[str, ...], str | None] = {}

    def with_args(self, args: Mapping[str, Any]) -> "Template":
        """With more variables. Those that it never reads are left out: transformers would take some for its own."""
        template = copy(self)
        template._args = {**self._args, **{name: args[name] for name in args if name in _variables(self.source)}}
        return template

    def apply(self, messages: Sequence[Message], tools: Schemas = (), prompts: bool = True) -> str:
        """`prompts` adds the beginning of the model's next turn."""
        if not self.source:
            return "\n\n".join(message["content"] for message in messages)
        text: str = self._tokenizer.apply_chat_template(
            list(map(_in_parts, messages) if self._takes_parts else messages),
            chat_template=at_time(self._tokenizer.get_chat_template(None, list(tools) or None), self._now),
            tokenize=False,
            add_generation_prompt=prompts,
            **{**({"tools": list(tools)} if tools else {}), **self._args},
        )
        return text

    def trial(self, messages: Sequence[Message], tools: Schemas = (), prompts: bool = True) -> str:
        """Empty if the template refuses the conversation."""
        try:
            return self.apply(messages, tools, prompts)
        except Exception:  # A template may raise anything.
            return ""

    def role_left_out(self, messages: Sequence[Message], tools: Schemas) -> str | None:
        """Of a message whose text the template skips without an error, as many do for a role that they do not know."""
        roles = tuple(message["role"] for message in messages)
        if roles not in self._left_out:
            marked = [{**m, "content": f"trial_{place}_", "images": ()} for place, m in enumerate(messages)]
            text = self.trial(marked, tools)
            # Some drop what the model wrote beside a call.
            skipped = (m["role"] for m in marked if m["role"] != "assistant" and m["content"] not in text)
            self._left_out[roles] = next(skipped, None) if text else None
        return self._left_out[roles]

    @cached_property
    def adds_nothing(self) -> bool:
        """Whether a prompt is just its text, after any start token."""
        prompt = self.trial([QUESTION]).removeprefix(self._tokenizer.bos_token or "")
        return prompt.strip() == str(QUESTION["content"])

    def tokens_in(self, text: str) -> list[str]:
        """Of the added ones."""
        return self._any_added.findall(text)

    @cached_property
    def end_tokens(self) -> set[str]:
        """Those that end the model's turn: the last turn, one that the user answers, and one that calls a tool."""
        last, followed = self._after_response
        # gpt-oss's template closes an earlier turn with the token that the model writes after its reasoning.
        firsts = {self.first_token(last), self.first_token(followed), self._end_of_call()}
        ends = firsts - {"", *self._after_reasoning}
        return ends or set([token for token in self.tokens_in(last + followed) if token in self.special][:1])

    @cached_property
    def end_text(self) -> str:
        """What ends the model's turn where no token does, such as "\\nUser:". Empty if that has no word in it."""
        last, followed = self._after_response
        texts = () if self.end_tokens else (shared_start(last, followed).strip(), followed.rstrip())
        return next((text for text in texts if any(map(str.isalpha, text))), "")

    @cached_property
    def _after_response(self) -> tuple[str, str]:
        """What follows the model's text: at the end of a conversation, and up to the user's next words."""
        last, followed = self.trial([QUESTION, RESPONSE], prompts=False), self.trial([QUESTION, RESPONSE, _FOLLOW_UP])
        return _between(last, RESPONSE), _between(followed, RESPONSE, _FOLLOW_UP)

    def after_last_turn(self, has_calls: bool) -> str:
        """What the next turn adds behind the model's. It holds the end, where the template writes none before."""
        last, followed = self._after_response
        return (has_calls and self._end_of_call()) or followed.removeprefix(last)

    @cached_property
    def end_of_reasoning(self) -> str:
        """What it writes between the model's reasoning and its answer. Empty if it shows no reasoning."""
        text = self.trial([QUESTION, _REASONED], prompts=False).partition("trial_reasoning")[2]
        return text.partition(RESPONSE["content"])[0]

    @cached_property
    def repeats_reasoning_tags(self) -> bool:
        """Whether it reads reasoning from a key alone, and writes empty tags before a content that has its own."""
        inline = {**RESPONSE, "content": f"<think>trial_reasoning</think>{RESPONSE['content']}"}
        is_repeated = _between(self.trial([QUESTION, inline], prompts=False), QUESTION).count("</think>") > 1
        return is_repeated and bool(self.end_of_reasoning)

    def first_token(self, text: str) -> str:
        """Of the added tokens that `text` begins with. A special one goes before a tag that only closes the content."""
        tokens = []
        while found := self._any_added.match(text := text.lstrip()):
            tokens.append(found[0])
            text = text[found.end() :]
        if tokens and tokens[0].startswith("</"):
            return next((token for token in tokens if token in self.special), tokens[0])
        return tokens[0] if tokens else ""

    def _end_of_call(self) -> str:
        one, two = (self.trial([QUESTION, self.calling(count)], prompts=False) for count in (1, 2))
        if "trial_call" not in one:
            return ""
        if not self._after_response[0].strip():  # GLM's turns have no end but the beginning of the next.
            with_result = self.trial([QUESTION, self.calling(1), TOOL_RESULT])
            return self.first_token(with_result.removeprefix(one)) if with_result.startswith(one) else ""
        last = next((token for token in self.special if one.rstrip().endswith(token)), "")
        # A token that closes each call leaves the turn open for another.
        return last if last and two.count(last) <= one.count(last) and not self._prompts_always else ""

    @property
    def _prompts_always(self) -> bool:
        return self.trial([QUESTION, RESPONSE], prompts=False) == self.trial([QUESTION, RESPONSE])

    @cached_property
    def _after_reasoning(self) -> list[str]:
        return self.tokens_in(self.end_of_reasoning)

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that begin and end turns. Some tokenizers, such as DeepSeek's, do not call them special."""
        turns = [QUESTION, RESPONSE, _FOLLOW_UP]
        text = self.trial([SYSTEM, *turns]) + self.trial(turns) + self.trial(turns[:2], prompts=False)
        return {token for token in self.tokens_in(text) if not REASONING_TAG.fullmatch(token)}

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Most templates want a call's arguments as an object. Some early ones fail on anything but JSON text."""
        as_object, as_text = (
            self.trial([QUESTION, _calling(1, arguments), TOOL_RESULT]) for arguments in ({"x": "y"}, "{}")
        )
        return "trial_call" in as_text and not as_object

    def calling(self, count: int) -> Message:
        """A trial message with that many calls of `trial_call(x="y")`."""
        return _calling(count, '{"x": "y"}' if self.takes_arguments_as_text else {"x": "y"})

    def has_written(self, text: str) -> bool:
        """Whether `text` is a conversation that has been through the template, and not a text that quotes a part."""
        text = text.strip()
        if not text.startswith(self._beginnings):
            return False
        closing, header = self._after_question
        return bool(header and header in "".join(text.split())) or bool(closing and text.endswith(closing))

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        """Of a conversation, with or without its start token and its system message."""
        start, ruled = self._tokenizer.bos_token or "", self.trial([SYSTEM, QUESTION])
        heads = [ruled.partition(SYSTEM["content"])[0], self.trial([QUESTION]).partition(QUESTION["content"])[0]]
        heads = [head.strip().removeprefix(start).strip() for head in [*heads, _between(ruled, SYSTEM, QUESTION)]]
        return tuple(filter(None, [start, *(self.first_token(head) or head for head in heads)]))

    @cached_property
    def _after_question(self) -> tuple[str, str]:
        """The end of the user's turn; and that with the beginning of the model's, less all white space."""
        prompt = _between(self.trial([QUESTION]), QUESTION)
        earlier = _between(self.trial([QUESTION, RESPONSE, _FOLLOW_UP]), QUESTION, RESPONSE) or prompt
        closing = _between(self.trial([QUESTION], prompts=False), QUESTION)
        return closing.strip(), "".join(shared_start(earlier, prompt).split())


@lru_cache(maxsize=16)
def _variables(source: str) -> set[str]:
    return set(re.findall(r"\w+", source)) - {"messages", "tools", "add_generation_prompt"}


def shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _between(text: str, first: Message, second: Message | None = None) -> str:
    after = text.partition(first["content"])[2]
    return after.partition(second["content"])[0] if second else after


def _calling(count: int, arguments: Any) -> Message:
    function = {"name": "trial_call", "arguments": arguments}
    calls = [{"id": f"c0000000{number + 1}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def with_marks(message: Message) -> str:
    """Its text, with a mark for each image."""
    text: str = message.get("content") or ""
    return text if MARK in text else MARK * len(message.get("images", ())) + text


def _in_parts(message: Message) -> Message:
    first, *rest = with_marks(message).split(MARK) if message.get("images") else [message.get("content") or ""]
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return {**message, "content": [part for part in parts if part.get("text") != ""] or parts}
