"""What a text environment is."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""`role` and a text `content`. `images` may list image files as bytes: each goes where the text says `<image>`."""
Score = float | dict[str, Any] | None
"""A number; a dict with `score` and other numbers to log; or None, to leave the response unscored."""


class ToolError(Exception):
    """A call of a tool went wrong in a way that the policy can mend. The text is the observation."""


class OutageError(Exception):
    """Something failed that the response had no part in. The episode is left out of training, and counted."""


@dataclass(frozen=True)
class Task:
    """One problem."""

    messages: list[Message]
    """The prompt, as `{role, content}` dicts. A plain prompt is one user message."""
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    """Every column of the data's row."""
    transcript: list[Message] = field(default_factory=list)
    """Once an episode is over: all its messages, with the prompt, tool calls and their results."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas in the row's own column of tools, in OpenAI's form. The prompt shows them."""


class TextEnv(ABC):
    """An environment for a language model: renders a prompt and scores a response. Only `score` is required."""

    @abstractmethod
    def score(self, response: str, task: Task) -> Score: ...

    def prompt(self, task: Task) -> list[Message]:
        """The messages that the policy sees."""
        return task.messages

    def tools(self, task: Task) -> Sequence[Any]:
        """Typed functions, or objects whose public methods are such. Called for each episode, and once for each row.

        An object's `open` and `close`, if it has them, are called around the episode. Costly work belongs there.
        """
        return ()

    def reply(self, transcript: list[Message], task: Task) -> str | Message | Awaitable[str | Message | None] | None:
        """What the user replies to a response that calls no tool. None ends the episode. It may be async."""
        return None

    def check(self, task: Task) -> None:  # noqa: B027
        """Raises ValueError for a task that cannot be scored. Called on every row before a model loads."""

    def tasks(self, split: str) -> Iterable[dict[str, Any]] | None:
        """The environment's own data rows for "train" or "test", if it has any. The same ones on every call."""
        return None


def with_instruction(messages: list[Message], instruction: str, unless: Iterable[str]) -> list[Message]:
    """Appends `instruction` to the last user message, unless the prompt already holds one of the given strings."""
    if any(mark in message["content"] for mark in unless for message in messages):
        return messages
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=len(messages) - 1)
    return [{**m, "content": f"{m['content']}\n\n{instruction}"} if i == last else m for i, m in enumerate(messages)]
