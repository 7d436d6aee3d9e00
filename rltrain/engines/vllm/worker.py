"""The calls that rltrain adds to each of vLLM's workers."""

import pickle
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCaptureSource
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.nccl import unpinned_nccl_env

from rltrain.engines.vllm.sampler import TruncatingSampler
from rltrain.engines.vllm.updates import AdapterUpdate, FullUpdate, LoadPlan, UpdateReport
from rltrain.weight_sync.checksums import checksum
from rltrain.weight_sync.shared_memory import device_uid

# vLLM 0.35 sets this off on every rank, and the user can do nothing about it.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


class WorkerExtension:
    """The methods that load weights on one rank. vLLM adds this class to its worker's bases, so `self` is that."""

    device: torch.device
    vllm_config: Any
    model_runner: Any

    def rltrain_start(self) -> str:
        self._rltrain_parts: LoadPlan = {}
        self.model_runner.sampler = TruncatingSampler(self.model_runner.sampler)
        return device_uid(self.device)

    def rltrain_routed_layers(self) -> list[int]:
        """vLLM's record of experts also has a place for each dense layer, which it leaves at 0."""
        modules = self.model_runner.get_model().modules()
        return sorted({m.layer_id for m in modules if isinstance(m, MoERunner | RoutedExpertsCaptureSource)})

    def rltrain_begin(self, lora_rank: int, lora_alpha: float) -> None:
        self._rltrain_received: dict[str, int] = {}
        with set_current_vllm_config(self.vllm_config):
            self._rltrain_update = (
                AdapterUpdate(
                    self.model_runner.lora_manager, lora_rank, lora_alpha, self.vllm_config.model_config.dtype
                )
                if lora_rank
                else FullUpdate(self.model_runner, self.device, self._rltrain_parts)
            )

    def rltrain_receive(self, bucket: bytes) -> None:
        on_gpu = self.device.type == "cuda"
        # Batch invariance changes NCCL's settings here. A communicator with a trainer that lacks them would hang.
        with unpinned_nccl_env() if on_gpu else nullcontext():
            tensors = pickle.loads(bucket).open(get_tensor_model_parallel_rank(), self.device)
        self._rltrain_received |= {name: checksum(tensor) for name, tensor in tensors}
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self._rltrain_update.load(tensors, self._rltrain_received)
        if on_gpu:
            torch.cuda.synchronize(self.device)

    def rltrain_commit(self, checksums: dict[str, int], serial: int) -> UpdateReport:
        wrong = [name for name, expected in checksums.items() if self._rltrain_received.get(name) != expected]
        report = UpdateReport(wrong=wrong, unused=[], adapter=False, refusal=None)
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self._rltrain_update.finish(report, serial)
        del self._rltrain_update
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # The key-value cache wakes into this memory, from outside PyTorch's allocator.
        return report
