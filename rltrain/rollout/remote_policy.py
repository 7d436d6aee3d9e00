"""The policy and the tools as a rollout function sees them, from its worker process. Loads no torch."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall
from rltrain.types import StopReason

Ask = Callable[[str, tuple[Any, ...]], Awaitable[Any]]
"""Has the driver do something for the episode."""


class LimitError(Exception):
    """The episode may not ask the policy again."""


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    text: str
    """The policy's whole turn: from any reasoning tag that the prompt opened, without its end token."""
    message: Message
    """To add to the conversation. Well-formed calls are under `tool_calls`, and no longer in `content`."""
    calls: dict[str, ToolCall]
    """By id, the malformed ones too."""
    stop_reason: StopReason
    prompt_tokens: int
    sampled_tokens: int


class Policy:
    """The model in training, for a rollout function. `chat` may be called from any event loop, and concurrently."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Samples the next assistant message. What this returns is trained on. Raises `LimitError` past a limit."""
        reply: Reply = await self._ask("chat", ([dict(message) for message in messages], [*tools], max_tokens, stop))
        return reply


class Tools:
    """An episode's tools, for a rollout function."""

    def __init__(self, ask: Ask, schemas: list[dict[str, Any]]) -> None:
        self._ask, self.schemas = ask, schemas

    async def call(self, call: ToolCall) -> Message:
        """The tool message for the call. A fault of the call or of the tool is such a message too."""
        message: Message = await self._ask("tool", (call,))
        return message
