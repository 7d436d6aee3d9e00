"""An episode inside its worker process: its environment, its tools and its rollout function. Loads no torch."""

import copy
import inspect
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from rlgym import Task, TextEnv, ToolError, names
from rlgym.text import tools
from rlgym.text.env import Message
from rlgym.text.tools.calls import ToolCall, choose_format
from rltrain.errors import printable
from rltrain.rewards.function import read_score
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rollout.episode_spec import EpisodePlan, RolloutFunction, tool_sources
from rltrain.rollout.remote_policy import Ask, Policy, Tools
from rltrain.rollout.toolbox import Toolbox, show_error, show_result, with_row_tools
from rltrain.types import Failure
from rltrain.user_code.env_instances import EnvInstances, Instance, seed_generators
from rltrain.user_code.errors import locate, user_code_errors, user_frames
from rltrain.user_code.failures import is_tool_outage


class RunUserCode(Protocol):
    """Runs a piece of the user's code under the deadline of the driver's present request."""

    def __call__(self, work: Callable[[], Any], is_async: bool = False, on_main: bool = False) -> Awaitable[Any]: ...


class EpisodeSetup(NamedTuple):
    """What the driver needs to know about an episode that has been made."""

    schemas: list[dict[str, Any]]
    """Of the tools that can be run."""
    opened: list[int]
    """Which sources of tools have an `open`."""
    closed: dict[int, str]
    """Which have a `close`, and their names."""
    shares_state: bool


class UserCode:
    """What all of a worker's episodes have in common. Making it raises `InputError` for code that does not load."""

    def __init__(self, plan: EpisodePlan) -> None:
        with user_code_errors("env.id"):
            self.envs = {key: EnvInstances(spec) for key, spec in plan.envs.items()}
        with user_code_errors("agent.tools"):
            self.makers = [tools.find(name, args) for name, args in plan.tools]
        with user_code_errors("agent.call_format"):
            self.call_format = choose_format(plan.call_format, None)
        with user_code_errors("rollout.function"):
            self.function = RolloutFunction(names.load(plan.function), plan.args) if plan.function else None
        self._reported: set[str] = set()

    def report_tool_error(self, error: Exception) -> None:
        """Once for each place in the user's code. The policy is shown no frames, and a bug would pass for its fault."""
        if not isinstance(error, ToolError) and (frames := user_frames(error)) and frames not in self._reported:
            self._reported.add(frames)
            print(printable(f"A tool raised, and the policy was told so: {locate(error)}"), file=sys.stderr)


@dataclass
class EpisodeState:
    """One episode's environment and tools. The driver calls the public methods by name."""

    code: UserCode
    key: str | None = None
    task: Task | None = None
    instance: Instance | None = None
    toolbox: Toolbox | None = None

    @property
    def _env(self) -> TextEnv:
        assert self.instance
        return self.instance.env

    async def make(self, run: RunUserCode, key: str | None, task: Task, seed: int) -> EpisodeSetup:
        def build() -> Toolbox:
            self.instance = self.code.envs[key].make(task, seed) if key in self.code.envs else None
            env = self.instance.env if self.instance else None
            return Toolbox(tool_sources(env, task, self.code.makers, self.code.function))

        self.key, self.task = key, task
        # One at a time, so that a cache that the first episode fills is filled only once.
        self.toolbox = toolbox = await run(build, on_main=True)
        sources = list(enumerate(toolbox.sources))
        opened = [place for place, source in sources if hasattr(source, "open")]
        closed = {place: type(source).__name__ for place, source in sources if hasattr(source, "close")}
        return EpisodeSetup(toolbox.schemas, opened, closed, bool(self.instance and self.instance.shares_state))

    async def open_or_close(self, run: RunUserCode, place: int, method: str) -> None:
        assert self.toolbox
        work = getattr(self.toolbox.sources[place], method)
        await run(work, inspect.iscoroutinefunction(work))

    async def parse(self, run: RunUserCode, written: str) -> tuple[str, list[ToolCall]]:
        content, calls = await run(partial(self.code.call_format.parse, written))
        return content, list(calls)

    async def call_tool(self, run: RunUserCode, call: ToolCall) -> tuple[Message, bool]:
        """What to show, and whether that is an error."""
        assert self.toolbox
        try:
            return show_result(await run(*self.toolbox.bind(call))), False
        except Exception as error:
            if is_tool_outage(error):
                raise  # The policy must not learn from it.
            self.code.report_tool_error(error)
            return show_error(error), True

    async def reply(self, run: RunUserCode, messages: list[Message]) -> Message | None:
        assert self.task
        reply = await run(partial(self._env.reply, messages, self.task), inspect.iscoroutinefunction(self._env.reply))
        if reply is None:
            return None
        return {"role": "user", **(reply if isinstance(reply, dict) else {"content": str(reply)})}

    async def score(self, run: RunUserCode, response: str, transcript: list[Message], seed: int) -> RewardOutcome:
        def score() -> Any:
            assert self.task
            seed_generators(seed)
            return self._env.score(response, replace(self.task, transcript=transcript))

        # Graders such as math-verify set alarms, which only the main thread may.
        return RewardOutcome(*read_score(await run(score, inspect.iscoroutinefunction(self._env.score), on_main=True)))

    async def was_disturbed(self, run: RunUserCode) -> bool:
        assert self.key and self.instance
        return bool(await run(partial(self.code.envs[self.key].was_disturbed, self.instance), on_main=True))

    async def call_function(
        self, run: RunUserCode, ask: Ask, messages: list[Message], seed: int, base_url: str | None
    ) -> str | RewardOutcome | None:
        """What the rollout function returned: a response to score, or a reward."""
        function, task = self.code.function, self.task
        assert function and task and self.toolbox
        row, schemas = copy.deepcopy((task.row, with_row_tools(self.toolbox.schemas, task.tools)))
        offered = {"policy": Policy(ask), "tools": Tools(ask, schemas), "base_url": base_url, "messages": messages}
        offered |= {"prompt": messages[-1]["content"], "answer": task.answer, "row": row, "seed": seed}
        result = await run(function.bind(row | offered), function.is_async)
        if result is None or isinstance(result, str):
            return None if result is None else str(result)
        try:
            return RewardOutcome(*read_score(result), final=True)
        except ValueError as error:
            return RewardOutcome(failure=Failure.ERROR, detail=f"rollout.function: {error}")
