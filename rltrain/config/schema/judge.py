"""The settings of a language model that marks responses."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from rltrain.config.section import Section, Text


class JudgeConfig(Section):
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
