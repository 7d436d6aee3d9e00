"""The settings of environments and tools."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from rltrain.config.section import Name, Section, Text, as_list


class PartConfig(Section):
    """An environment or a tool. A bare id stands for one without arguments."""

    id: Text
    """A built-in id, or `file.py:name`."""
    args: dict[str, Any] = {}
    """Keyword arguments for its class."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_id(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) else given


class EnvConfig(Section):
    id: Text | None = None
    """A built-in id such as `gsm8k`, a registered one, or `file.py:Class`. Optional beside `reward.function`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the environment's class."""
    named: dict[Name, PartConfig] = {}
    """More environments, as `{name: {id, args}}`, for the column `data.env_key` to choose from."""


class AgentConfig(Section):
    tools: Annotated[list[PartConfig], BeforeValidator(as_list)] = []
    """Tools beside the environment's own: `calculator`, `search`, `sql`, `python` or `file.py:name`."""
    call_format: Text = "auto"
    """How the policy writes a call: `qwen`, `llama`, or `file.py:name` of a parser. `auto`: as its template does."""
    max_turns: PositiveInt = 8
    """How often the policy may answer in one episode."""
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
