"""One episode's tools: opens them, turns whatever a call does into an observation, and tears them down."""

import asyncio
import json
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlgym.text.env import Message
from rlgym.text.sandbox import SandboxError
from rlgym.text.tools.calls import ToolCall
from rlgym.text.tools.tool import ToolError, tools_of
from rltrain.config.schema.episodes import AgentConfig
from rltrain.errors import describe
from rltrain.extensions import locate
from rltrain.rollout.runner import OverdueError, Runner

log = logging.getLogger(__name__)


class Toolbox:
    def __init__(self, sources: Sequence[Any], runner: Runner, config: AgentConfig) -> None:
        self._sources, self._runner, self._config = sources, runner, config
        self._tools = tools_of(sources)
        self._opened: list[Any] = []
        self.schemas = [tool.schema for tool in self._tools.values()]
        self.calls = self.errors = 0

    async def open(self) -> None:
        for source in self._sources:
            self._opened.append(source)  # One that fails halfway may hold something too.
            if hasattr(source, "open"):
                await self._runner.call(source.open, self._config.tool_timeout_s, capped=True)

    async def close(self) -> None:
        """Finishes even if the episode is cancelled meanwhile."""
        if not self._opened:
            return
        closing = asyncio.create_task(self._close())
        try:
            await asyncio.shield(closing)
        finally:
            await closing

    async def _close(self) -> None:
        while self._opened:
            if hasattr(source := self._opened.pop(), "close"):
                try:
                    await self._runner.call(source.close, self._config.tool_timeout_s)
                except Exception as error:
                    log.warning(f"The tool {type(source).__name__} could not be closed: {locate(error)}")

    async def call(self, call: ToolCall) -> Message:
        """The message that answers the call. A fault of the call or of the tool is such a message too."""
        self.calls += 1
        try:
            shown = _as_message(await self._run(call))
        except SandboxError:
            raise  # The machine's fault, which the policy must not learn from.
        except Exception as error:
            self.errors += 1
            cause = str(error) if isinstance(error, ToolError | OverdueError) else describe(error)
            shown = {"content": f"Error: {cause}"}
        # A file's name may hold half a surrogate pair, which no tokenizer takes.
        text = shown["content"].encode(errors="replace").decode()
        return {"role": "tool", "name": call.name, **shown, "content": _cut(text, self._config.max_observation_chars)}

    async def _run(self, call: ToolCall) -> Any:
        if call.problem:
            raise ToolError(call.problem)
        if call.name not in self._tools:
            raise ToolError(f'there is no tool "{call.name}". The tools are: {", ".join(self._tools)}.')
        tool = self._tools[call.name]
        work = partial(tool.function, **tool.arguments(call.arguments))
        return await self._runner.call(work, self._config.tool_timeout_s, capped=True)


def _as_message(result: Any) -> Message:
    if isinstance(result, dict) and "content" in result and result.keys() == {"content", "images"}:
        return {"content": str(result["content"]), "images": list(result["images"])}
    return {"content": result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)}


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit - limit // 2]}\n[{len(text) - limit} characters left out]\n{text[len(text) - limit // 2 :]}"
