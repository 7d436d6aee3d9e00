"""The settings of the training processes, and of where they run."""

from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from rltrain.config.rules import NoEffect, Rules
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.config.section import Section, Text


class ParallelConfig(Section):
    """How a model is divided among the training workers."""

    tp: PositiveInt = 1
    """Tensor parallelism: workers that divide each layer. Needs Megatron, as do `pp` and `ep`."""
    pp: PositiveInt = 1
    """Pipeline parallelism: workers that each hold some of the layers."""
    cp: PositiveInt = 1
    """Context parallelism: workers that divide each sequence."""
    ep: PositiveInt = 1
    """Expert parallelism: workers that each hold some of a layer's experts."""


class FsdpConfig(Section):
    """The FSDP backend."""

    shard_size: PositiveInt | None = None
    """Workers that hold one copy of the model between them, such as one node's. Unset: all."""
    reshard: bool = True
    """Free each layer's gathered weights after use. `false` gathers once per update: faster, if the model fits."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and the optimizer in host memory, and fetch each layer in turn. Unset: as needed."""


class MegatronConfig(Section):
    """The Megatron backend."""

    sequence_parallel: bool = True
    """With `tp`, also divide the tokens between the matrix products. Models with experts need it."""
    virtual_stages: PositiveInt = 1
    """Stages on each pipeline worker. More than 1 interleaves them, which leaves the workers idle for less time."""
    stage_layers: list[PositiveInt] = []
    """How many layers each stage has, in the model's order. Empty: as even as can be."""
    expert_tp: PositiveInt = 1
    """Workers that divide each expert. `tp` does not."""
    offload: bool | None = None
    """Keep only one of the policy, the critic and the reference on the GPU at a time. Unset: as needed."""
    cpu_adam: bool | None = None
    """Keep the fp32 weights and AdamW's moments in host memory, and update them there. Unset: as needed."""
    train_mtp: bool = False
    """Also train the model's multi-token prediction layers. That does not change how the policy trains."""
    fp8: bool = False
    """Compute the layers' matrix products in FP8. Needs TransformerEngine and compute capability 8.9."""
    deepep: bool = False
    """Send tokens to their experts with DeepEP. Needs `ep`, the deep_ep package and compute capability 9.0."""
    args: dict[str, Any] = {}
    """Megatron's own settings for speed and memory, such as `{recompute_granularity: selective}`."""

    def rules(self, parallel: ParallelConfig, workers: int) -> Rules:
        copy_sizes = {
            "tp x cp x pp": parallel.tp * parallel.cp * parallel.pp,
            "ep x pp x megatron.expert_tp": parallel.ep * parallel.pp * self.expert_tp,
        }
        for product, size in copy_sizes.items():
            if workers % size:
                yield f"trainer.parallel: {product} is {size}, which should divide trainer.workers={workers}."
        stages = parallel.pp * self.virtual_stages
        if parallel.pp > 1 and len(self.stage_layers) not in (0, stages):
            yield f"trainer.megatron.stage_layers should have {stages} entries: trainer.parallel.pp x virtual_stages."
        needs = {"sequence_parallel": "tp", "virtual_stages": "pp", "stage_layers": "pp", "deepep": "ep"}
        for name, kind in needs.items():
            if getattr(parallel, kind) == 1:
                yield NoEffect(f"trainer.megatron.{name}", condition=f"without trainer.parallel.{kind}")


class TrainerConfig(Section):
    """The training backend, its workers and the run's length."""

    backend: Literal["fsdp", "megatron"] = "fsdp"
    """What trains. `megatron` needs the extra of that name, and a model of a family that it knows."""
    workers: PositiveInt = 1
    """Training processes, each with a device."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto`: a CUDA GPU where there is one."""
    steps: PositiveInt | None = None
    """The run's length; the data repeats as needed. Unset: `data.epochs` decides."""
    batch_size: PositiveInt | None = None
    """Rows in each step of [SFT](sft.md) or DPO, over all workers. RL has `rollout.prompts_per_step`."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in a worker's pass, besides a group's prompt. It changes no gradient. Unset: as many as fit."""
    parallel: ParallelConfig = ParallelConfig()
    fsdp: FsdpConfig = FsdpConfig()
    megatron: MegatronConfig = MegatronConfig()

    def rules(self, rollout: RolloutConfig, *, has_lora: bool) -> Rules:
        if self.backend == "megatron":
            if not rollout.only and not find_spec("megatron"):
                yield (
                    "trainer.backend=megatron needs the megatron extra, on Linux with Python 3.12: "
                    "`uv sync --extra megatron`."
                )
            yield NoEffect("trainer.fsdp", "model.forward", condition="with trainer.backend=megatron")
            yield from self.megatron.rules(self.parallel, self.workers)
            if self.megatron.train_mtp and has_lora:
                yield "trainer.megatron.train_mtp rules out LoRA: an adapter has no place for those layers."
        else:
            for kind in ("tp", "pp", "ep"):
                if (size := getattr(self.parallel, kind)) > 1:
                    yield f"trainer.parallel.{kind}={size} needs trainer.backend=megatron."
            yield NoEffect("trainer.megatron", condition="without trainer.backend=megatron")
        for key, size in {"parallel.cp": self.parallel.cp, "fsdp.shard_size": self.fsdp.shard_size or 1}.items():
            if self.workers % size:
                yield f"trainer.{key}={size} should divide trainer.workers, which is {self.workers}."
        if rollout.on_policy and self.megatron.fp8:
            yield "rollout.on_policy rules out trainer.megatron.fp8."
        if self.workers == 1:
            yield NoEffect("trainer.fsdp.shard_size", "trainer.fsdp.reshard", condition="with one worker")


class ClusterConfig(Section):
    """The Ray cluster, and how its processes share devices and are waited for."""

    address: Text | None = None
    """A Ray cluster to join, as `host:port` or `auto`. Unset: `RAY_ADDRESS`, else a private one if one is needed."""
    share_devices: Literal["auto"] | bool = "auto"
    """Whether trainer and engines take turns on the same devices. `auto`: unless `rollout.max_staleness` is set."""
    timeout_s: Annotated[float, Field(gt=0, le=604800)] = 1800.0
    """The longest wait for a worker's call, for an engine's start, or for a busy engine's next reply."""
    max_restarts: NonNegativeInt = 3
    """How often each engine may be restarted before the run stops."""

    def rules(self, max_staleness: int) -> Rules:
        if max_staleness and self.share_devices is True:
            yield (
                "cluster.share_devices=true makes trainer and engines take turns, which rules out "
                "rollout.max_staleness."
            )
