"""The driver's side of one episode's policy: samples replies within its limits, and records those that arrive."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall
from rltrain.data.order import derive_seed
from rltrain.engines.protocol import Engine
from rltrain.models.chat import Chat
from rltrain.rollout.context import Context, TurnInput
from rltrain.rollout.remote_policy import LimitError, Reply
from rltrain.types import Completion, Request, Sampling, StopReason


@dataclass(frozen=True)
class Limits:
    """How far one episode may go."""

    turns: int = 1
    tokens: int | None = None
    """Of any one context, with its response."""


@dataclass(frozen=True)
class DraftReply:
    """A reply that has been sampled. It is part of the episode once it is accepted."""

    reply: Reply
    messages: list[Message]
    turn: TurnInput
    completion: Completion


class EpisodePolicy:
    """One episode's access to the engine, and its record of turns. Make it, and use it, on the loop that samples."""

    def __init__(self, engine: Engine, chat: Chat, sampling: Sampling, limits: Limits, group: int, seed: int) -> None:
        self._engine, self._chat, self._sampling, self._limits = engine, chat, sampling, limits
        self._group, self._seed = group, seed
        self._asking: set[asyncio.Task[Any]] = set()
        self._written: dict[tuple[Any, ...], str] = {}
        self._completions: dict[int, Completion] = {}
        self._turns, self._requests, self._over = 0, 0, False
        self.loop = asyncio.get_running_loop()
        self.context = Context(chat)
        self.parse: Callable[[str], Awaitable[tuple[str, list[ToolCall]]]] | None = None
        """Reads a reply's calls in place of the chat's own format, where that is the user's code."""
        self.responded_at = 0.0
        self.last: Reply | None = None
        self.transcript: list[Message] = []
        """The last conversation, with its reply."""
        self.cut: StopReason | None = None
        """The limit that was hit."""
        self.fault: Exception | None = None
        """The engine's, which must end the run even if the agent swallows it."""

    def again(self) -> "EpisodePolicy":
        """For another attempt at the episode. A request that repeats one of this attempt's gets the same reply."""
        policy = EpisodePolicy(self._engine, self._chat, self._sampling, self._limits, self._group, self._seed)
        policy._completions = self._completions
        return policy

    @property
    def stop_reason(self) -> StopReason:
        return self.cut or (self.last.stop_reason if self.last else StopReason.STOP)

    @property
    def is_busy(self) -> bool:
        return bool(self._asking)

    def has_turns_left(self, count: int = 1) -> bool:
        return self._turns + count <= self._limits.turns

    def require_turns(self, count: int) -> None:
        if self._over:
            raise LimitError("The episode is over.")
        if not self.has_turns_left(count):
            self.cut = StopReason.TURNS
            raise LimitError(f"The episode would pass agent.max_turns={self._limits.turns}.")

    def close(self) -> None:
        self._over = True
        for task in self._asking:
            task.cancel()

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        return self.accept(await self.sample(messages, tools, max_tokens, stop))

    async def sample(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], max_tokens: int | None, stop: Sequence[str]
    ) -> DraftReply:
        """Takes a turn, which `discard` gives back. Raises `LimitError` past a limit."""
        self.require_turns(1)
        messages = [dict(message) for message in messages]
        turn = self.context.prepare(self._as_written(messages), tools)
        room = min(self._sampling.max_new_tokens, max_tokens or self._sampling.max_new_tokens)
        if self._limits.tokens is not None and (room := min(room, self._limits.tokens - len(turn.token_ids))) < 1:
            self.cut = StopReason.LENGTH
            raise LimitError(f"The context has {len(turn.token_ids)} tokens; agent.max_tokens={self._limits.tokens}.")
        stops = (*self._sampling.stop_strings, *([stop] if isinstance(stop, str) else stop))
        sampling = replace(self._sampling, max_new_tokens=room, stop_strings=(*stops, *self._chat.stop_strings))
        number, task = self._requests, asyncio.current_task()
        assert task
        self._requests, self._turns = number + 1, self._turns + 1
        self._asking.add(task)
        try:
            seed = derive_seed(self._seed, number)
            request = Request(turn.token_ids, sampling, self._group, seed, images=turn.rendered.images)
            completion = await self._generate(request)
            reply = await self._read(completion, turn, number, stops, bool(tools))
            return DraftReply(reply, messages, turn, completion)
        except BaseException:
            self._turns -= 1
            raise
        finally:
            self._asking.discard(task)
            self.responded_at = monotonic()

    def accept(self, draft: DraftReply) -> Reply:
        """The agent has received it, so it is trained on."""
        reply = self.last = draft.reply
        written = self.context.record(draft.turn, draft.completion)
        self._written[_identity(len(draft.messages), reply.message)] = written
        self.transcript = [*draft.messages, dict(reply.message)]
        return reply

    def discard(self, draft: DraftReply) -> None:
        self._turns -= 1

    async def _generate(self, request: Request) -> Completion:
        key = hash((request.seed, tuple(request.token_ids), request.sampling, request.images))
        if key not in self._completions:
            try:
                self._completions[key] = await self._engine.generate(request)
            except Exception as error:
                self.fault = error
                raise
        return self._completions[key]

    async def _read(
        self, completion: Completion, turn: TurnInput, number: int, stops: tuple[str, ...], has_tools: bool
    ) -> Reply:
        assert completion.stop_reason
        text = self._chat.response_text(completion.token_ids, stops, turn.token_ids)
        content, found = text, list[ToolCall]()
        if has_tools:
            written = self._chat.opening(turn.token_ids) + self._chat.written(completion.token_ids)
            content, found = await self.parse(written) if self.parse else self._chat.calls.parse(written)
        message, calls = message_of(text, content, found, number)
        return Reply(text, message, calls, completion.stop_reason, len(turn.token_ids), len(completion.token_ids))

    def _as_written(self, messages: list[Message]) -> list[Message]:
        """A template would write the policy's calls in its own spacing, which would split the segment at each one."""
        known = [self._written.get(_identity(place, message)) for place, message in enumerate(messages)]
        return [m if w is None else {"role": "assistant", "content": w} for m, w in zip(messages, known, strict=True)]


def message_of(text: str, content: str, found: list[ToolCall], number: int) -> tuple[Message, dict[str, ToolCall]]:
    """The message of an episode's reply `number`, and its calls by id. `content` is the text outside them."""
    # Nine letters and digits, as Mistral's template demands.
    calls = {f"c{number:04}{index:04}": call for index, call in enumerate(found)}
    message: Message = {"role": "assistant", "content": text}
    if well_formed := [_tool_call(name, call) for name, call in calls.items() if not call.problem]:
        message |= {"content": content, "tool_calls": well_formed}
    return message, calls


def _tool_call(name: str, call: ToolCall) -> dict[str, Any]:
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _identity(place: int, message: Message) -> tuple[Any, ...]:
    calls = [(c.get("id"), c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return place, message["role"], (message.get("content") or "").strip(), json.dumps(calls, default=str)
