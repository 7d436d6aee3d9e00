"""Plays one episode to its end: by the built-in loop of calls and replies, or by the user's rollout function."""

import asyncio
import copy
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rltrain.config.schema.episodes import AgentConfig
from rltrain.data.prompts import Prompt
from rltrain.extensions import locate
from rltrain.rollout.endpoint import Endpoint
from rltrain.rollout.failures import is_excused
from rltrain.rollout.policy import LimitError, Policy
from rltrain.rollout.runner import Runner
from rltrain.rollout.script import Script
from rltrain.rollout.toolbox import Toolbox
from rltrain.trajectory import StopReason


@dataclass
class Ending:
    result: Any = None
    """What the rollout function returned."""
    error: str | None = None
    excused: bool = False
    timed_out: bool = False
    counts: dict[str, float] = field(default_factory=dict)


class Agent:
    def __init__(self, script: Script, config: AgentConfig) -> None:
        self.script, self.config = script, config
        self._runner = Runner(config.tool_concurrency)
        self._endpoint = Endpoint() if script.function and script.function.takes("base_url") else None

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.close()
        self._runner.close()

    async def play(self, policy: Policy, prompt: Prompt, seed: int) -> Ending:
        """Raises only for a fault of the engine. Any other costs this episode alone."""
        ending, tools, deadline = Ending(), None, asyncio.timeout(self.config.timeout_s)
        try:
            tools = Toolbox(self.script.tool_sources(prompt.env, prompt.task), self._runner, self.config)
            async with deadline:
                await tools.open()
                if self.script.function:
                    ending.result = await self._call_function(policy, prompt, tools, seed)
                else:
                    await self._converse(policy, prompt, tools)
        except Exception as error:
            if deadline.expired():
                policy.cut, ending.timed_out = StopReason.TIME, True
            # A client has its own error for a limit.
            elif policy.last is None or not (_is_limit(error) or (policy.cut and self._endpoint)):
                ending.error, ending.excused = locate(error), is_excused(error)
        finally:
            policy.close()
            if tools:
                await tools.close()
        if policy.fault:
            raise policy.fault
        if tools and tools.schemas:
            ending.counts = {"tools/calls": tools.calls, "tools/errors": tools.errors}
        return ending

    async def _converse(self, policy: Policy, prompt: Prompt, tools: Toolbox) -> None:
        messages = list(prompt.messages)
        while True:
            reply = await policy.chat(messages, tools.schemas)
            messages.append(reply.message)
            if reply.stop_reason.cut_off:
                return
            if reply.calls and not policy.has_turns_left():  # Nobody would read the results.
                policy.cut = StopReason.TURNS
                return
            if reply.calls:
                messages += [await tools.call(call) | {"tool_call_id": name} for name, call in reply.calls.items()]
            elif prompt.env and self.script.replies(prompt.env):
                said = await self._runner.call(partial(self.script.envs[prompt.env].reply, [*messages], prompt.task))
                if said is None:
                    return
                messages.append({"role": "user", **(said if isinstance(said, dict) else {"content": str(said)})})
            else:
                return

    async def _call_function(self, policy: Policy, prompt: Prompt, tools: Toolbox, seed: int) -> Any:
        assert self.script.function
        # Copies, since a group's episodes share the prompt, and an agent appends to its messages.
        messages, row = copy.deepcopy((prompt.messages, prompt.task.row))
        offered = {"policy": policy, "tools": tools, "messages": messages, "prompt": messages[-1]["content"]}
        offered |= {"answer": prompt.task.answer, "row": row, "seed": seed}
        with ExitStack() as stack:
            if self._endpoint:
                offered["base_url"] = stack.enter_context(self._endpoint.serving(policy))
            return await self._runner.call(self.script.function.bind(row | offered))


def _is_limit(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_limit, error.exceptions))
    return error is not None and (isinstance(error, LimitError) or _is_limit(error.__cause__))
