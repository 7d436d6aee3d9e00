"""Prompts: a task's messages as its environment renders them, and then their token ids."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlgym import Task, TextEnv
from rlgym.text.env import Message
from rltrain.data.source import DataRow
from rltrain.errors import InputError, describe
from rltrain.user_code.errors import user_frames

log = logging.getLogger(__name__)

MAX_PROMPT_CHARACTERS = 2**23
"""About two million tokens. A tokenizer would spend minutes and gigabytes on far more."""


@dataclass(frozen=True)
class Prompt:
    """A task as its environment renders it: the messages and tools that the policy is shown."""

    place: str
    task: Task
    messages: list[Message]
    env: str | None = None
    """The key of its environment."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of those that it offers."""


@dataclass(frozen=True)
class TokenizedPrompt:
    """A `Prompt` with the token ids that the chat template gives it."""

    row: int
    """The index among all rows, those left out included."""
    task: Task
    token_ids: NDArray[np.int32]
    messages: list[Message]
    env: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas that it shows."""


def render_prompts(
    rows: Sequence[DataRow], tasks: Sequence[Task], env: TextEnv | None, env_scores: bool
) -> list[Prompt]:
    rendered = []
    for row, task in zip(rows, tasks, strict=True):
        try:
            if env and env_scores:
                env.check(task)
            rendered.append(Prompt(row.place, task, env.prompt(task) if env else task.messages))
        except Exception as error:
            cause = str(error) if isinstance(error, ValueError) else describe(error)
            hint = " No column of answers was found: set data.answer_key." if task.answer is None else ""
            raise InputError(f"{row.place}: {cause.rstrip('.')}{user_frames(error)}.{hint}") from None
    return rendered


def tokenize_prompt(row: int, item: Prompt, encode: Callable[..., list[int]]) -> TokenizedPrompt:
    try:
        if (size := sum(len(message.get("content") or "") for message in item.messages)) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"its {size:,} characters are over the limit of {MAX_PROMPT_CHARACTERS:,}")
        ids = np.array(encode(item.messages, item.tools), dtype=np.int32)
    except Exception as error:
        raise InputError(f"{item.place}: the prompt cannot be rendered: {describe(error)}") from None
    return TokenizedPrompt(row, item.task, ids, item.messages, item.env, item.tools)


def tokenize(
    name: str, rendered: Sequence[Prompt], encode: Callable[..., list[int]], limit: int | None
) -> list[TokenizedPrompt]:
    """Leaves out, and reports, the rows whose rendered prompt is over `limit`."""
    prompts = [tokenize_prompt(row, item, encode) for row, item in enumerate(rendered)]
    kept = [prompt for prompt in prompts if limit is None or len(prompt.token_ids) <= limit]
    if not kept:
        shortest = min(len(prompt.token_ids) for prompt in prompts)
        raise InputError(f"{name}: every prompt is over data.max_prompt_tokens={limit}. The shortest has {shortest}.")
    if len(kept) < len(prompts):
        log.warning(
            f"{name}: left out {len(prompts) - len(kept)} of {len(prompts)} rows over data.max_prompt_tokens={limit}."
        )
    return kept


def fingerprint(prompts: Sequence[TokenizedPrompt]) -> str:
    """Changes when a prompt, an image, a reference answer or their order does."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(prompt.token_ids.astype("<i4").tobytes())
        digest.update(json.dumps(prompt.task.answer, default=str).encode())
        for message in prompt.messages:
            digest.update(b"".join(message.get("images", ())))
    return digest.hexdigest()[:16]
