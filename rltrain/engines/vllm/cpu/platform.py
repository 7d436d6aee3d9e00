"""Tells vLLM what this platform is, which classes it uses, and which settings it cannot honour."""

import logging
import os
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

from rltrain.engines.vllm.cpu import ops

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM 0.35 sends CPU tensors to Triton's GPU kernels if a GPU is present or CUDA_VISIBLE_DEVICES is empty, unless its
# version says "cpu". It asks that once, just after it has loaded this module, and then warns that Triton is off.
vllm.platforms.vllm_version_matches_substr = lambda substr: substr == "cpu"
logging.getLogger("vllm.triton_utils.importing").setLevel(logging.ERROR)
# vLLM imports these GPU kernels wherever they are installed, which takes a second.
sys.modules.setdefault("b12x", None)  # type: ignore[arg-type]

_GATED_DELTA_RULE = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}


class TorchCpuPlatform(CpuPlatform):
    """A vLLM platform whose kernels are plain torch, so that the GPU wheel runs on a CPU."""

    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        for name, op in ops.KERNELS.items():
            setattr(torch.ops._C, name, op)

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects each new architecture in a fresh interpreter, only to keep CUDA out of this one.
        registry._run_in_subprocess = lambda fn: fn()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if compilation.mode is None:
            compilation.mode = CompilationMode.NONE
        if not compilation.custom_ops:
            compilation.custom_ops = ["none"]
        vllm_config.scheduler_config.async_scheduling = False  # As on vLLM's own CPU platform: no device to overlap.
        vllm_config.kernel_config.enable_jit_warmup = False
        _allow_routed_experts()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Replaces the parent's, which demands Triton, preloads libraries and spawns a process for every worker."""
        model, parallel = vllm_config.model_config, vllm_config.parallel_config
        is_recurrent = model and (model.is_hybrid or model.is_attention_free)
        refused = {
            "compilation": vllm_config.compilation_config.mode,
            "quantization": model and model.quantization,
            "this model's recurrent layers": is_recurrent and model.hf_text_config.model_type not in _GATED_DELTA_RULE,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "expert parallelism": parallel.enable_expert_parallel,
            "several machines": parallel.nnodes > 1,
        }
        if asked := [name for name, value in refused.items() if value]:
            raise ValueError(f"vLLM on a CPU does not support {' or '.join(asked)}.")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.TorchCpuWorker"
        spin_briefly()
        # Engines and trainers share the cores. Binding would also overwrite OMP_NUM_THREADS.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16  # With the parent's 128, a short prompt never hits the cache.
        if vllm_config.model_config.is_hybrid:  # A block must be large enough for a layer's state.
            cls._align_hybrid_block_size(vllm_config, cls._find_non_ssm_backends(vllm_config)[0])

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.lora.TorchLora"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from rltrain.engines.vllm.cpu.attention import TorchAttentionBackend as Backend

        wanted = attn_selector_config._asdict()
        reasons = Backend.validate_configuration(device_capability=DeviceCapability(0, 0), **wanted)
        if selected_backend and selected_backend.name != Backend.get_name():
            reasons.append(f"backend {selected_backend.name} not supported")
        if reasons:
            raise ValueError(f"vLLM on a CPU cannot run this attention: {', '.join(reasons)}.")
        return ".".join(Backend.full_cls_name())


def spin_briefly() -> None:
    """vLLM 0.35's processes poll their queues for a second after each message, on the cores that would compute."""
    import_module("vllm.distributed.device_communicators.shm_broadcast").SpinCondition.__init__.__defaults__ = (0.001,)


@cache
def _allow_routed_experts() -> None:
    """vLLM 0.35 refuses them for its CPU runner, and has no hook for one that returns them, as `worker`'s does."""
    config: Any = import_module("vllm.config").VllmConfig  # It cannot be imported before the platform is.
    unsupported = config._get_standalone_cpu_model_runner_unsupported_features
    config._get_standalone_cpu_model_runner_unsupported_features = lambda self: [
        feature for feature in unsupported(self) if not feature.startswith("routed-expert")
    ]
