"""The settings of the training processes, and of where they run."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
)

from rltrain.config.section import Section, Text


class ParallelConfig(Section):
    tp: PositiveInt = 1
    """Tensor parallelism: workers that divide each layer. Needs Megatron, as do `pp` and `ep`."""
    pp: PositiveInt = 1
    """Pipeline parallelism: workers that each hold some of the layers."""
    cp: PositiveInt = 1
    """Context parallelism: workers that divide each sequence."""
    ep: PositiveInt = 1
    """Expert parallelism: workers that each hold some of a layer's experts."""


class FsdpConfig(Section):
    shard_size: PositiveInt | None = None
    """Workers that hold one copy of the model between them, such as one node's. Unset: all."""
    reshard: bool = True
    """Free each layer's gathered weights after use. `false` gathers once per update: faster, if the model fits."""
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in host memory, and bring each layer to the GPU as it is needed."""


class MegatronConfig(Section):
    sequence_parallel: bool = True
    """With `tp`, also divide the tokens between the matrix products. Models with experts need it."""
    virtual_stages: PositiveInt = 1
    """Stages on each pipeline worker. More than 1 interleaves them, which leaves the workers idle for less time."""
    stage_layers: list[PositiveInt] = []
    """How many layers each stage has, in the model's order. Empty: as even as can be."""
    expert_tp: PositiveInt = 1
    """Workers that divide each expert. `tp` does not."""
    offload: bool = False
    """Keep only one of the policy, the critic and the reference on the GPU at a time."""
    cpu_adam: bool = False
    """Keep the fp32 weights and AdamW's moments in host memory, and update them there."""
    train_mtp: bool = False
    """Also train the model's multi-token prediction layers. That does not change how the policy trains."""
    fp8: bool = False
    """Compute the layers' matrix products in FP8. Needs TransformerEngine and compute capability 8.9."""
    deepep: bool = False
    """Send tokens to their experts with DeepEP. Needs `ep`, the deep_ep package and compute capability 9.0."""
    args: dict[str, Any] = {}
    """Megatron's own settings for speed and memory, such as `{recompute_granularity: selective}`."""


class TrainerConfig(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """What trains. `megatron` needs the extra of that name, and a model of a family that it knows."""
    workers: PositiveInt = 1
    """Training processes, each with a device."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto`: a CUDA GPU where there is one."""
    steps: PositiveInt | None = None
    """The run's length; the data repeats as needed. Unset: `data.epochs` decides."""
    micro_batch_tokens: PositiveInt | None = None
    """A worker's tokens per forward pass. It changes memory, not the gradient. Unset: 512 on a CPU, 8192 on a GPU."""
    parallel: ParallelConfig = ParallelConfig()
    fsdp: FsdpConfig = FsdpConfig()
    megatron: MegatronConfig = MegatronConfig()


class ClusterConfig(Section):
    address: Text | None = None
    """A Ray cluster to join, as `host:port` or `auto`. Unset: `RAY_ADDRESS`, else a private one if one is needed."""
    share_devices: Literal["auto"] | bool = "auto"
    """Whether trainer and engines take turns on the same devices. `auto`: unless `rollout.max_staleness` is set."""
    timeout_s: Annotated[float, Field(gt=0, le=604800)] = 1800.0
    """The longest wait for a worker's call, for an engine's start, or for a busy engine's next answer."""
    max_restarts: NonNegativeInt = 3
    """How often each engine may be restarted before the run stops."""
