"""The policy as one episode sees it: messages in, a reply out, within the episode's limits."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall
from rltrain.data.order import derive_seed
from rltrain.engines.protocol import Engine, Request, Sampling
from rltrain.models.chat import Chat
from rltrain.rollout.context import Context
from rltrain.trajectory import StopReason


class LimitError(Exception):
    """The episode may not ask the policy again."""


@dataclass(frozen=True)
class Limits:
    turns: int = 1
    tokens: int | None = None
    """Of any one context, with its answer."""


@dataclass(frozen=True)
class Reply:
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
    """Make it on the loop that samples. `chat` may then be called from any loop, several times at once."""

    def __init__(self, engine: Engine, chat: Chat, sampling: Sampling, limits: Limits, group: int, seed: int) -> None:
        self._engine, self._chat, self._sampling, self._limits = engine, chat, sampling, limits
        self._group, self._seed = group, seed
        self._asking: set[asyncio.Task[Any]] = set()
        self._written: dict[tuple[Any, ...], str] = {}
        self._turns, self._over = 0, False
        self.loop = asyncio.get_running_loop()
        self.context = Context(chat)
        self.last: Reply | None = None
        self.transcript: list[Message] = []
        """The last conversation, with its reply."""
        self.cut: StopReason | None = None
        """The limit that was hit."""
        self.fault: Exception | None = None
        """The engine's, which must end the run even if the agent swallows it."""

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Samples the next assistant message, which will be trained on. Raises `LimitError` past a limit."""
        if self._over:
            raise LimitError("The episode is over.")
        work = self._ask([dict(message) for message in messages], tools, max_tokens, stop)
        if asyncio.get_running_loop() is self.loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def has_turns_left(self) -> bool:
        return self._turns < self._limits.turns

    def close(self) -> None:
        self._over = True
        for task in self._asking:
            task.cancel()

    async def _ask(
        self, messages: list[Message], tools: Sequence[dict[str, Any]], max_tokens: int | None, stop: Sequence[str]
    ) -> Reply:
        if self._over:
            raise LimitError("The episode is over.")
        if not self.has_turns_left():
            self.cut = StopReason.TURNS
            raise LimitError(f"The episode has used its agent.max_turns={self._limits.turns}.")
        turn = self.context.prepare(self._as_written(messages), tools)
        room = min(self._sampling.max_new_tokens, max_tokens or self._sampling.max_new_tokens)
        if self._limits.tokens is not None and (room := min(room, self._limits.tokens - len(turn.token_ids))) < 1:
            self.cut = StopReason.LENGTH
            raise LimitError(f"The context has {len(turn.token_ids)} tokens; agent.max_tokens={self._limits.tokens}.")
        stops = (*self._sampling.stop_strings, *([stop] if isinstance(stop, str) else stop))
        sampling = replace(self._sampling, max_new_tokens=room, stop_strings=(*stops, *self._chat.stop_strings))
        number, self._turns = self._turns, self._turns + 1
        seed, task = derive_seed(self._seed, number), asyncio.current_task()
        assert task
        self._asking.add(task)
        try:
            request = Request(turn.token_ids, sampling, self._group, seed, images=turn.rendered.images)
            completion = await self._engine.generate(request)
        except Exception as error:
            self.fault = error
            raise
        finally:
            self._asking.discard(task)
        assert completion.stop_reason
        self.context.record(turn, completion)

        written = self._chat.written(completion.token_ids)
        text = self._chat.response_text(completion.token_ids, stops, turn.token_ids)
        content, found = self._chat.calls.parse(self._chat.opening(turn.token_ids) + written) if tools else (text, [])
        # Nine letters and digits, as Mistral's template demands.
        calls = {f"c{number:04}{index:04}": call for index, call in enumerate(found)}
        message: Message = {"role": "assistant", "content": text}
        if well_formed := [_tool_call(name, call) for name, call in calls.items() if not call.problem]:
            message |= {"content": content, "tool_calls": well_formed}
        self._written[_identity(len(messages), message)] = written
        self.transcript = [*messages, dict(message)]
        self.last = Reply(text, message, calls, completion.stop_reason, len(turn.token_ids), len(completion.token_ids))
        return self.last

    def _as_written(self, messages: list[Message]) -> list[Message]:
        """A template would write the policy's calls in its own spacing, which would split the segment at each one."""
        known = [self._written.get(_identity(place, message)) for place, message in enumerate(messages)]
        return [m if w is None else {"role": "assistant", "content": w} for m, w in zip(messages, known, strict=True)]


def _tool_call(name: str, call: ToolCall) -> dict[str, Any]:
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _identity(place: int, message: Message) -> tuple[Any, ...]:
    calls = [(c.get("id"), c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return place, message["role"], (message.get("content") or "").strip(), json.dumps(calls, default=str)
