"""The settings of sampling."""

from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rltrain.config.objects import Arguments, Code
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.section import Name, Section, Text, Texts
from rltrain.truncation import Truncation

VLLM_TEMPERATURES = (0.01, 2)
"""Beside 0. vLLM 0.35 refuses a higher one, and silently raises a lower one."""
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1), AfterValidator(lambda count: max(count, 0))]
"""vLLM and verl write -1 for all."""


class EngineGroupConfig(Section):
    """Inference engines that share one model and one set of arguments."""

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
    """The inference engines, and the responses that they sample in each step."""

    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What samples. `auto`: vLLM on a GPU where it is installed, unless the base is in nf4. Else torch."""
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
    """Responses sampled for each prompt."""
    max_new_tokens: PositiveInt = 512
    """The longest response; with several turns, of each."""
    function: Code | None = None
    """`file.py:name` of a function that runs each episode, in place of the built-in loop."""
    args: Arguments = {}
    """Extra keyword arguments for that function."""
    filter: Code | None = None
    """Which groups to train on: `varied` (their rewards differ) or `file.py:name`. Others are replaced."""
    max_oversampling: Annotated[float, Field(ge=1)] = 4.0
    """With a filter, a step samples at most this many times `prompts_per_step`, then trains on what it has."""
    temperature: PositiveFloat = 1.0
    """Applies to the sampler and to the trainer's log-probs alike."""
    top_k: TopK = 0
    """Draw from so many of the likeliest tokens, and [train on the same set](sampling.md#top-k-and-top-p). 0: all."""
    top_p: TopP = 1.0
    """Of those, draw from the fewest that have this probability together."""
    stop: Texts = []
    """Strings that end a response, beside the model's end tokens. The response includes the string."""
    cache_tokens: PositiveInt | None = None
    """Each engine's key-value cache, in tokens. Unset: up to 2 GiB on a CPU; on a GPU, as much as helps and fits."""
    max_staleness: NonNegativeInt = 0
    """How many steps old a sample may be. Above 0, the next batches are sampled while this one trains."""
    save: bool = False
    """Write each step's trajectories to `rollouts/step_N.parquet`."""
    only: bool = False
    """Sample, score and save, and do not train."""
    load: Text | None = None
    """A saved `rollouts` folder to train from, in place of sampling."""

    @property
    def frozen_groups(self) -> set[str]:
        return {group.name for group in self.engine_groups if group.frozen}

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.top_k, self.top_p)

    def is_fp8(self, group: EngineGroupConfig) -> bool:
        return self.fp8 if group.fp8 is None else group.fp8

    def rules(self, used_groups: Collection[str]) -> Rules:
        """`used_groups` are the engine groups that other sections name."""
        groups = self.engine_groups
        if self.on_policy and self.max_staleness:
            yield "rollout.on_policy rules out rollout.max_staleness."
        if self.on_policy and (self.fp8 or any(group.fp8 and not group.frozen for group in groups)):
            yield "rollout.on_policy rules out rollout.fp8."
        if self.top_k == 1 and not (self.only or self.load):
            yield "rollout.top_k=1 leaves the policy no choice, and so no gradient. Raise it, or set 0 for all tokens."
        if self.only and self.load:
            yield "rollout.only samples and rollout.load does not. Choose one."
        if len({group.name for group in groups}) < len(groups):
            yield "rollout.engine_groups: two groups have the same name."
        if groups and all(group.frozen for group in groups):
            yield "rollout.engine_groups: every group is frozen, so none would sample from the policy."
        if unused := self.frozen_groups.difference(used_groups):
            yield (
                f'rollout.engine_groups: nothing uses the frozen group "{min(unused)}". '
                "Name it as an evaluation set's engine_group, or as distill.engine_group."
            )
        if self.engine == "vllm" and not find_spec("vllm"):
            yield "rollout.engine=vllm needs the vllm extra, on Linux: `uv sync --extra vllm`."
        if not self.function:
            yield NoEffect("rollout.args", condition="without rollout.function")
        if not self.filter:
            yield NoEffect("rollout.max_oversampling", condition="without rollout.filter")
        if groups:
            yield NoEffect("rollout.replicas", "rollout.tp", condition="beside rollout.engine_groups")

    def batch_rules(self) -> Rules:
        if self.filter == "varied" and self.group_size < 2 and not self.load:
            yield ("rollout.filter=varied would keep nothing: a group of one cannot vary. Raise rollout.group_size.")

    def folder_rules(self, run_dir: Path) -> Rules:
        if self.load and Path(self.load).resolve().is_relative_to(run_dir.resolve()):
            yield "rollout.load is inside run.dir, where this run would write over it. Choose another run.dir."

    def engine_rules(
        self, groups: Collection[EngineGroupConfig], *, with_vllm: bool, on_gpu: bool, shares_tensors: bool
    ) -> Rules:
        """For the engines that would start. With `shares_tensors`, the one engine runs on the trainer's own model."""
        needing_vllm = {
            "rollout.tp": any(group.tp > 1 for group in groups),
            "rollout.fp8": any(map(self.is_fp8, groups)),
            "rollout.vllm": any(group.vllm or self.vllm for group in groups),
        }
        for key, is_set in needing_vllm.items():
            if is_set and not with_vllm:
                yield f"{key} has no effect on the torch engine. Set rollout.engine=vllm."
        if needing_vllm["rollout.fp8"] and not on_gpu:
            yield "rollout.fp8 needs a GPU with compute capability 8.9 or later."
        if with_vllm and groups:
            yield from vllm_temperature_rules("rollout.temperature", self.temperature)
        if self.transport != "auto" and shares_tensors:
            yield "rollout.transport has no effect: this run samples from the trainer's own tensors."

    def warnings(self) -> Iterator[str]:
        if any("\\n" in stop for stop in self.stop):
            yield """rollout.stop holds a backslash and an n. For a line break, write 'rollout.stop=["\\n"]'."""


def vllm_temperature_rules(key: str, temperature: float | None) -> Rules:
    lowest, highest = VLLM_TEMPERATURES
    if temperature and not lowest <= temperature <= highest:
        yield f"{key}: vLLM samples at {lowest} to {highest}, not {temperature:g}."
