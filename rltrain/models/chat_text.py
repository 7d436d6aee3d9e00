"""Keeps text from becoming control tokens. Only a template or the policy's own sampling may make one.

A tokenizer finds a token such as `<|im_end|>` by its spelling, wherever that is. So before a template gets a text, each
such spelling in it is escaped by a break after its first character, which the tokenizer drops once it has found the
template's own tokens.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from rlgym.text.env import Message
from rltrain.data.messages import MARK
from rltrain.models.chat_template import REASONING_TAG, Template

_BREAK = str(10**30 + secrets.randbelow(10**30))
"""Digits, which pass through any filter of a template unchanged. They are drawn, so that no text holds them."""


def unescape(text: str) -> str:
    return text.replace(_BREAK, "")


class Escaper:
    """Escapes messages for one template, and encodes what that makes of them."""

    def __init__(self, tokenizer: Any, template: Template, result_wrapper: str = "") -> None:
        """`result_wrapper` is what a tool's result is put in, where the template has nothing for that."""
        self._tokenizer, self._added = tokenizer, template.added
        self._control = template.special | template.turn_tokens | template.end_tokens
        # Tags such as <tool_call> are for instructions to speak of, but a result must not close its own.
        self._in_results = self._control | set(template.tokens_in(template.source + result_wrapper))
        self._in_text = _starts(self._control)
        self._by_role = {
            "tool": _starts(self._in_results),
            "assistant": _starts([token for token in self._control if not REASONING_TAG.fullmatch(token)]),
        }
        self._spelling = re.compile("|".join(map(re.escape, sorted(self._control, key=len, reverse=True))) or "(?!)")

    def finds_token(self, text: str) -> bool:
        return bool(self._in_text.search(text))

    def escape(self, value: Any) -> Any:
        """A text, or every text in a list or a dict."""
        return _escaped(value, self._in_text)

    def escape_message(self, message: Message) -> Message:
        starts = self._by_role.get(message["role"], self._in_text)
        escaped: Message = _escaped(message, starts)
        if message.get("images"):  # To SmolVLM, an image's mark is such a spelling too.
            escaped["content"] = MARK.join(_escaped(message["content"].split(MARK), starts))
        return escaped

    def escape_sampled(self, text: str, token_ids: list[int]) -> str:
        """`text` is what the ids say. Only what the policy spelt out in other tokens is escaped."""
        if not self._spelling.search(text):
            return text
        are_tokens = self._are_tokens(token_ids)
        return self._spelling.sub(lambda found: found[0] if next(are_tokens, False) else self.escape(found[0]), text)

    def _are_tokens(self, token_ids: list[int]) -> Iterator[bool]:
        """For each spelling in their text, whether it was sampled as one token."""
        for is_token, run in groupby(token_ids, self._control_ids.__contains__):
            ids = list(run)
            yield from [is_token] * len(ids if is_token else self._spelling.findall(self._tokenizer.decode(ids)))

    @cached_property
    def _control_ids(self) -> set[int]:
        return {self._added[token] for token in self._control}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where nothing is escaped, the tokenizer's own ids."""
        first, *rest = text.split(_BREAK)
        apart: list[int] = self._tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False)
        for piece in rest:
            apart += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        if not (rest and self._tokenizer.is_fast):
            return apart
        whole: list[int] = self._dropping_breaks.encode(text, add_special_tokens=add_special_tokens).ids
        # A Unigram model has the control tokens in its own vocabulary, and finds them again in a whole word.
        control = self._control_ids - {self._tokenizer.unk_token_id}
        return whole if sum(i in control for i in whole) == sum(i in control for i in apart) else apart

    @cached_property
    def _dropping_breaks(self) -> Any:
        """A copy of the tokenizer, by which an escaped spelling merges with the text around it as any word does."""
        backend = self._tokenizer.backend_tokenizer
        spec = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        drop = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [drop, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._in_results
        return backend.from_str(json.dumps(spec))


def _starts(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, also where two overlap."""
    ordered = sorted(token for token in tokens if len(token) > 1)
    choices = (
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in alike)})"
        for first, alike in groupby(ordered, lambda token: token[0])
    )
    return re.compile("|".join(choices) or "(?!)")


def _escaped(value: Any, starts: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return starts.sub(rf"\g<0>{_BREAK}", value)
    if isinstance(value, dict):
        return {_escaped(key, starts): _escaped(item, starts) for key, item in value.items()}
    return [_escaped(item, starts) for item in value] if isinstance(value, list) else value
