"""Messages to token ids, and sampled ids to text."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlgym.text.env import Message
from rltrain.config.schema import ChatConfig
from rltrain.errors import InputError, describe

log = logging.getLogger(__name__)


class Chat:
    def __init__(self, tokenizer: Any, config: ChatConfig, stop_ids: frozenset[int]) -> None:
        self.tokenizer, self.stop_ids, self._config = tokenizer, stop_ids, config
        if config.template:
            tokenizer.chat_template = _read_template(config.template)
        if not tokenizer.chat_template:
            log.info("The tokenizer has no chat template, so a prompt is its messages' text, joined by blank lines.")
        for name in config.template_args:
            if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template or "")):
                raise InputError(f"chat.template_args.{name} has no effect: the model's chat template never reads it.")

    def encode(self, messages: list[Message]) -> list[int]:
        if self._config.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._config.system_prompt}, *messages]
        if self.tokenizer.chat_template:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._config.template_args
            )
        else:
            text = "\n\n".join(message["content"] for message in messages)
        if messages[0]["content"] == self._config.system_prompt and messages[0]["content"].strip() not in text:
            raise ValueError("the chat template leaves chat.system_prompt out")
        # A template writes its own start token, and the tokenizer must not add a second.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template, verbose=False)
        if not ids:
            raise ValueError("it has no tokens")
        return ids

    def decode(self, token_ids: list[int]) -> str:
        """Everything, special tokens included."""
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def response_text(self, token_ids: list[int], stop_strings: Sequence[str]) -> str:
        """What a reward sees: no end token or other special token, and nothing past a stop string."""
        if token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        text = str(self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        return text[: min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)]


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: cannot read {given} as UTF-8 text. {describe(error)}") from None
    if "{{" not in given and "{%" not in given:
        raise InputError(f"chat.template: {given!r:.80} is neither a file nor a Jinja template.")
    return given
