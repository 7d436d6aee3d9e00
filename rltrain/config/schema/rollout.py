"""The settings of sampling."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from rltrain.config.section import Name, Section, Text, Texts


class EngineGroupConfig(Section):
    name: Name
    """Its engines are `<name>/0`, `<name>/1` and so on."""
    replicas: PositiveInt = 1
    """How many engines."""
    tp: PositiveInt = 1
    """Devices for each engine."""
    model: Text | None = None
    """Unset: the untrained policy. In a group that is not frozen, another copy of it, such as a quantised one."""
    frozen: bool = False
    """Never receives weights, and serves only the evaluation sets that name it, or as `distill.engine_group`."""
    fp8: bool | None = None
    """Unset: `rollout.fp8`."""
    vllm: dict[str, Any] = {}
    """Engine arguments, on top of `rollout.vllm`."""


class RolloutConfig(Section):
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What samples. `auto`: vLLM on a GPU where it is installed, else torch."""
    replicas: PositiveInt | None = None
    """How many engines. Unset: enough to fill the GPUs that they share with the trainer, else 1."""
    tp: PositiveInt = 1
    """Devices for each engine, by tensor parallelism. Needs vLLM."""
    engine_groups: list[EngineGroupConfig] = []
    """Engines that differ from each other, in place of `replicas` and `tp`."""
    fp8: bool = False
    """Sample from weights quantised to FP8. Needs vLLM and a GPU that has it."""
    vllm: dict[str, Any] = {}
    """vLLM's own engine arguments, such as `{gpu_memory_utilization: 0.7}`."""
    transport: Literal["auto", "cpu"] = "auto"
    """How weights reach engines. `auto`: shared memory, else NCCL. `cpu`: through host memory and gloo."""
    on_policy: bool = False
    """Make sampler and trainer agree, and stop at the first step where they do not."""
    routing_replay: bool = False
    """For a mixture of experts: record the experts that the sampler chose, and have the policy train with the same."""
    prompts_per_step: PositiveInt = 32
    """Prompts in each step's batch."""
    group_size: PositiveInt = 8
    """Answers sampled for each prompt."""
    max_new_tokens: PositiveInt = 512
    """The longest answer; with several turns, of each."""
    function: Text | None = None
    """`file.py:name` of a function that plays each episode, in place of the built-in loop."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for that function."""
    filter: Text | None = None
    """Which groups to train on: `varied` (their rewards differ) or `file.py:name`. Others are replaced."""
    max_oversampling: Annotated[float, Field(ge=1)] = 4.0
    """With a filter, a step samples at most this many times `prompts_per_step`, then trains on what it has."""
    temperature: PositiveFloat = 1.0
    """Applies to the sampler and to the trainer's log-probs alike."""
    stop: Texts = []
    """Strings that end an answer, beside the model's end tokens. The answer includes the string."""
    cache_tokens: PositiveInt | None = None
    """Each engine's key-value cache, in tokens. Unset: up to 2 GiB on a CPU; on a GPU, a quarter, or vLLM's choice."""
    max_staleness: NonNegativeInt = 0
    """How many steps old a sample may be. Above 0, the next batches are sampled while this one trains."""
    save: bool = False
    """Write each step's trajectories to `rollouts/step_N.parquet`."""
    only: bool = False
    """Sample, score and save, and do not train."""
    load: Text | None = None
    """A saved `rollouts` folder to train from, in place of sampling."""
