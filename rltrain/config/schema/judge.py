"""The settings of a language model that marks responses."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt

from rltrain.config import secrets
from rltrain.config.rules import Rules
from rltrain.config.section import Section, Text


class JudgeConfig(Section):
    """A language model behind an API that marks responses (LLM as a judge)."""

    base_url: Text
    """An OpenAI-compatible address, such as `http://127.0.0.1:8000/v1`."""
    model: Text
    """The model to ask for there."""
    prompt: Text | None = None
    """The question, or a file that holds it, with `{prompt}`, `{response}` and `{answer}`. Unset: is it correct?"""
    scale: PositiveFloat = 10.0
    """The judge's highest mark, which counts as 1."""
    api_key_env: Text | None = None
    """The environment variable that holds the key. Unset: none is sent, except `OPENAI_API_KEY` to OpenAI itself."""
    concurrency: PositiveInt = 32
    """The most requests in flight."""
    args: dict[str, Any] = {}
    """More fields for each request, such as `{max_tokens: 256}`."""

    def rules(self, key: str) -> Rules:
        try:
            url = urlsplit(self.base_url)
            usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and not url.fragment
        except ValueError:
            usable = False
        if not usable or not self.base_url.isprintable():
            yield f"{key}.base_url should be an address such as http://127.0.0.1:8000/v1."
        elif url.username or url.password:
            yield f"{key}.base_url holds a password, which would be saved with the run. Use api_key_env."
        elif secrets.has_key_in_query(self.base_url) or _has_key_in_path(url.path):
            yield f"{key}.base_url holds a key, which would be saved with the run. Use api_key_env."
        if self.api_key_env and not _names_a_variable(self.api_key_env):
            yield f"{key}.api_key_env should name an environment variable that holds the key, and not be the key."
        for name in ("model", "messages", "stream", "n"):
            if name in self.args:
                yield f"{key}.args.{name} cannot be set: each request asks {key}.model for one whole reply."


def _has_key_in_path(path: str) -> bool:
    return any(secrets.is_secret("", part) for part in path.split("/"))


def _names_a_variable(text: str) -> bool:
    """It need not be set, since a command that only reads a run asks no judge."""
    looks_like_a_key = secrets.is_secret("key", text) and not (text.isupper() and "_" in text)
    return text in os.environ or (bool(re.fullmatch(r"[A-Za-z_]\w*", text)) and not looks_like_a_key)
