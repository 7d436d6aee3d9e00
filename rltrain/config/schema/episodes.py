"""The settings of environments and tools."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from rltrain.config.objects import Arguments, Code, is_object
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.section import Name, Section, Text, as_list


class PartConfig(Section):
    """An environment or a tool. A bare id stands for one without arguments."""

    id: Code
    """A built-in id, or `file.py:name`."""
    args: Arguments = {}
    """Keyword arguments for its class."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_id(cls, given: Any) -> Any:
        is_bare = isinstance(given, str) or (is_object(given) and not isinstance(given, cls))
        return {"id": given} if is_bare else given


class EnvConfig(Section):
    """The environments that render prompts and score responses."""

    id: Code | None = None
    """A built-in id such as `gsm8k`, a registered one, or `file.py:Class`. Optional beside `reward.function`."""
    args: Arguments = {}
    """Keyword arguments for the environment's class."""
    named: dict[Name, PartConfig] = {}
    """More environments, as `{name: {id, args}}`, for the column `data.env_key` to choose from."""

    def rules(self, env_key: str | None) -> Rules:
        if self.id in self.named:
            yield f"env.named: {self.id} is also env.id. Choose another name."
        if not self.id:
            yield NoEffect("env.args", condition="without env.id")
        if not env_key:
            yield NoEffect("env.named", condition="without data.env_key")


class AgentConfig(Section):
    """The tools and the limits of an episode with several turns."""

    tools: Annotated[list[PartConfig], BeforeValidator(as_list)] = []
    """Tools beside the environment's own: `calculator`, `search`, `sql`, `python` or `file.py:name`."""
    call_format: Code = "auto"
    """How the policy writes a call: `qwen`, `llama`, or `file.py:name` of a parser. `auto`: as its template does."""
    max_turns: PositiveInt = 8
    """The most responses that the policy gives in one episode."""
    max_tokens: PositiveInt | None = None
    """The longest context, with prompt and observations. Unset: room for every turn, within the model's limit."""
    timeout_s: PositiveFloat | None = None
    """An episode is cut off after this long, waits for the engine included."""
    tool_timeout_s: PositiveFloat = 60.0
    """A call that takes longer is killed with the processes that it started, and the policy is told so."""
    idle_timeout_s: PositiveFloat | None = None
    """How long a reply, or a rollout function between two requests, may take. Unset: ten times `tool_timeout_s`."""
    tool_concurrency: PositiveInt = 256
    """The most tool calls that run at once, over all episodes."""
    max_observation_chars: PositiveInt = 4000
    """A longer result loses its middle."""
    policy_names: Annotated[list[Text], BeforeValidator(as_list)] = []
    """More models that an agent's requests may name for the policy, beside the first that each episode names."""

    @property
    def idle_limit_s(self) -> float:
        return self.idle_timeout_s or 10 * self.tool_timeout_s

    def episode_rules(
        self, function_takes: Callable[[str], bool] | None, *, has_turns: bool, runs_tools: bool, offers_tools: bool
    ) -> Rules:
        """`function_takes` tells whether `rollout.function`, if there is one, has an argument of a given name."""
        if function_takes and not function_takes("tools"):
            yield NoEffect("agent.tools", condition='unless rollout.function takes the argument "tools"')
        if not (function_takes and function_takes("base_url")):
            yield NoEffect("agent.policy_names", condition='unless rollout.function takes the argument "base_url"')
        if not runs_tools:
            keys = ["agent.tool_concurrency", "agent.max_observation_chars"]
            keys += [] if has_turns else ["agent.tool_timeout_s"]  # It also sets agent.idle_timeout_s.
            keys += [] if function_takes or offers_tools else ["agent.call_format"]
            yield NoEffect(*keys, condition="without tools")
        if not has_turns:
            keys = ["agent.max_turns", "agent.max_tokens", "agent.idle_timeout_s"]
            yield NoEffect(*keys, condition="where every episode has one turn")
