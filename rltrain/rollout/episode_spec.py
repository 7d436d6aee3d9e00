"""What a run's episodes follow: its environments, its tools and the user's rollout function. Loads no torch."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlgym import Task, TextEnv
from rlgym.arguments import copy_args
from rlgym.text.tools.tool import tools_of
from rltrain.errors import InputError
from rltrain.rollout.toolbox import with_row_tools
from rltrain.user_code.env_instances import EnvSpec
from rltrain.user_code.function import Parameters, is_async

if TYPE_CHECKING:  # Building the schema would be a third of an episode worker's start.
    from rltrain.config.schema.episodes import AgentConfig
    from rltrain.config.schema.reward import RewardConfig

_OFFERED = ("policy", "base_url", "tools", "messages", "prompt", "answer", "row", "seed")


class RolloutFunction:
    """The user's `rollout.function`. Its arguments go by name: those above, the row's columns, and `rollout.args`."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self._function, self.args, self.is_async = function, dict(args), is_async(function)
        self._parameters = Parameters(function)

    def takes(self, name: str) -> bool:
        return name in self._parameters.named

    def check(self, columns: Collection[str]) -> None:
        known = [*_OFFERED, *sorted(set(columns) - set(_OFFERED)), *self.args]
        self._parameters.check_args("rollout.args", self.args)
        self._parameters.check_supplied("rollout.function", known)
        if not (self.takes("policy") or self.takes("base_url")):
            raise InputError('rollout.function should take "policy" or "base_url", or it cannot ask the policy.')
        if (self.takes("policy") or self.takes("tools")) and not self.is_async:
            raise InputError('rollout.function should be async to use "policy" or "tools". A plain one takes base_url.')

    def bind(self, offered: Mapping[str, Any]) -> Callable[[], Any]:
        asked = {name: value for name, value in offered.items() if self.takes(name)}
        return self._parameters.bind(self._function, asked | copy_args(self.args))


@dataclass(frozen=True)
class EpisodePlan:
    """What an episode worker loads."""

    envs: dict[str, EnvSpec]
    tools: list[tuple[str, dict[str, Any]]]
    call_format: str
    function: str | None
    args: dict[str, Any]
    workers: int


def tool_sources(
    env: TextEnv | None, task: Task, makers: Sequence[Callable[[], Any]], function: RolloutFunction | None
) -> list[Any]:
    if function and not function.takes("tools"):
        return []
    return [*(env.tools(task) if env else ()), *(make() for make in makers)]


@dataclass(frozen=True)
class EpisodeSpec:
    """A run's environments, tools and rollout function, and which of them an episode needs.

    The driver checks rows and renders prompts with these objects. No episode runs on them.
    """

    envs: Mapping[str, TextEnv]
    """By the key that a prompt names."""
    specs: Mapping[str, EnvSpec]
    scores: Callable[[str], bool]
    """Whether an environment's score is part of the reward."""
    agent: "AgentConfig"
    reward: "RewardConfig"
    tools: Sequence[Callable[[], Any]]
    """Each makes a tool for one episode."""
    function: RolloutFunction | None
    function_name: str | None
    mixed: bool = False
    """Whether the prompts have several environments between them, so that each one's reward is logged apart."""
    _tools_are_async: dict[str | None, bool] = field(default_factory=dict)
    """For each environment on whose rows `schemas` has found a tool to run."""

    def schemas(self, env: str | None, task: Task) -> list[dict[str, Any]]:
        """Of the tools that the prompt shows."""
        found = tools_of(tool_sources(self.envs[env] if env else None, task, self.tools, self.function)).values()
        if found:
            has_async = any(is_async(tool.function) for tool in found)
            self._tools_are_async[env] = self._tools_are_async.get(env, False) or has_async
        is_shown = not self.function or self.function.takes("tools")
        return with_row_tools([tool.schema for tool in found], task.tools) if is_shown else []

    def runs_tools(self, env: str | None) -> bool:
        return env in self._tools_are_async

    def replies(self, env: str | None) -> bool:
        return env is not None and type(self.envs[env]).reply is not TextEnv.reply

    @property
    def has_own_parser(self) -> bool:
        return ":" in self.agent.call_format

    def needs_worker(self, env: str | None, task: Task) -> bool:
        return bool(self.function or self.tools or self._takes_part(env) or (task.tools and self.has_own_parser))

    def scores_in_episode(self, env: str | None) -> bool:
        """A built-in `score` reads nothing that an episode leaves behind, so any of the reward's workers can run it."""
        return env is not None and self._takes_part(env) and self.scores(env) and _is_users(self.envs[env].score)

    def has_built_in_score(self, env: str | None) -> bool:
        return env is not None and self.scores(env) and not _is_users(self.envs[env].score)

    def may_keep_prompts_state(self, env: str) -> bool:
        """Whether the user's own `prompt` could leave something in the environment that an episode then reads."""
        is_read = self._takes_part(env) or (self.scores(env) and _is_users(self.envs[env].score))
        return is_read and _is_users(self.envs[env].prompt)

    def _takes_part(self, env: str | None) -> bool:
        """Whether an episode calls the environment before it is scored."""
        if env is None or (self.function and not self.function.takes("tools")):
            return False
        tools = self.envs[env].tools
        has_tools = _is_users(tools) or (type(self.envs[env]).tools is not TextEnv.tools and self.runs_tools(env))
        return has_tools or (self.replies(env) and not self.function)

    def plan(self) -> EpisodePlan | None:
        """None if no episode needs a worker."""
        envs = {key: spec for key, spec in self.specs.items() if self._takes_part(key)}
        if not (envs or self.function or self.tools or self.has_own_parser):
            return None
        tools = [(tool.id, tool.args) for tool in self.agent.tools]
        # Plain scores run one at a time in a process. Async code may rely on sharing one event loop.
        workers = self.reward.workers if any(map(self.scores_in_episode, envs)) and not self._has_async(envs) else 1
        args = self.function.args if self.function else {}
        return EpisodePlan(envs, tools, self.agent.call_format, self.function_name, args, workers)

    def _has_async(self, envs: Collection[str]) -> bool:
        methods = [method for key in envs for method in (self.envs[key].reply, self.envs[key].score)]
        has_async_tools = any(self._tools_are_async.values())
        return has_async_tools or bool(self.function) or any(map(inspect.iscoroutinefunction, methods))


def _is_users(method: Callable[..., Any]) -> bool:
    return not getattr(method, "__module__", "").startswith("rlgym.")
