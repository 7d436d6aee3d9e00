"""vLLM's worker, without the NUMA binding, preloaded libraries and warm-up runs of its own CPU worker."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # Stubs out CUDA's streams and events, so it comes first.

import gc
import os
from copy import copy
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm import _cpu_ops
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from rltrain.engines.vllm.cpu.linear_attention import gated_delta_core
from rltrain.engines.vllm.cpu.platform import spin_briefly
from rltrain.models.cpu.allocator import keep_freed_memory
from rltrain.models.decoding.cpu_kernels import linear


class TorchCpuWorker(Worker):
    """vLLM's GPU worker, made to run on a CPU."""

    def init_device(self) -> None:
        if self.cache_config.kv_cache_memory_bytes is None:
            raise ValueError("vLLM on a CPU cannot size its cache from GPU memory. Set kv_cache_memory_bytes.")
        # vLLM collects garbage several times as it starts. Each pass would walk, and so copy, the whole forked heap.
        gc.freeze()
        keep_freed_memory()
        _keep_weights_plain()
        _replace_kernels()
        spin_briefly()
        # vLLM wraps parts of its sampler in torch.compile even in eager mode, and tracing them takes seconds.
        torch.compiler.set_stance("force_eager")
        # gloo otherwise listens on whatever the host's name resolves to, even in a group of one.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.device = torch.device("cpu")
        self.parallel_config.disable_custom_all_reduce = True
        config = self.vllm_config
        init_worker_distributed_environment(config, self.rank, self.distributed_init_method, self.local_rank, "gloo")
        set_random_seed(self.model_config.seed)
        runner: Any = RecordingRunner if config.aux_output_config.enabled else StandaloneCPUModelRunner
        self.model_runner = runner(config, self.device)

    def determine_available_memory(self) -> int:
        return cast(int, self.cache_config.kv_cache_memory_bytes)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def sleep(self, level: int = 1) -> None:
        """There is no GPU memory to give up: weights and cache stay where they are."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Sleep took nothing away."""


class RecordingRunner(StandaloneCPUModelRunner):
    """vLLM's CPU runner, with the calls by which its GPU runner returns the experts that tokens went to."""

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self._connector = get_aux_output_connector(self.model, self.vllm_config)
        self._connector.initialize_output_storage(self.kv_cache_config)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        self._connector.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample(self, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        _, sampled, rejected = result = super().sample(hidden_states, input_batch, grammar_output)
        if pending := self._connector.prepare_output(input_batch):
            pending.enqueue_cpu_copy(sampled.numpy(), rejected.numpy())
        self._experts = pending.process_output() if pending else None
        return result

    def sample_tokens(self, grammar_output: Any) -> Any:
        if output := super().sample_tokens(grammar_output):
            output.aux_output_connector_output = self._experts
        return output


def _keep_weights_plain() -> None:
    """vLLM 0.35 pads and repacks weights for its C++ kernels, and has no hook for a platform that lacks them."""
    layers.check_cpu_sgl_kernel = lambda n, k, dtype: False
    layers.cpu_unquantized_gemm = _linear
    vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)
    experts: Any = CPUUnquantizedExperts
    experts.process_weights_after_loading = lambda self, layer: None
    experts._supports_grouped_gemm = classmethod(lambda cls, moe_config: (True, None))


def _replace_kernels() -> None:
    """vLLM 0.35 has linear attention only in C++, and with LoRA asks for Triton's experts even if none is adapted."""
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    vars(torch.ops.vllm)["cpu_gdn_attention_core"] = gated_delta_core
    methods: Any = unquantized_fused_moe_method
    select = methods.select_unquantized_moe_backend

    def select_without_lora(moe_config: Any) -> Any:
        plain = copy(moe_config)
        plain.is_lora_enabled = False
        return select(plain)

    methods.select_unquantized_moe_backend = select_without_lora


def _linear(layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, weight.data, None if bias is None else bias.data)
