"""This worker's place among the others, which all of a run's models share."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from rltrain.config.schema.trainer import TrainerConfig


class ParallelDims:
    """Megatron's process groups for tensor, pipeline, context, expert and data parallelism."""

    def __init__(self, trainer: TrainerConfig, timeout_s: float) -> None:
        self.trainer, parallel, own = trainer, trainer.parallel, trainer.megatron
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            virtual_pipeline_model_parallel_size=own.virtual_stages if own.virtual_stages > 1 else None,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=own.expert_tp,
            create_gloo_process_groups=False,
            distributed_timeout_minutes=int(timeout_s // 60) + 1,
        )
        model_parallel_cuda_manual_seed(0)  # Nothing is random, but its layers insist on the generators.
        self.groups: Any = ProcessGroupCollection.use_mpu_process_groups()
        groups = self.groups
        self.reports = groups.pp.rank() == parallel.pp - 1 and groups.tp.rank() == groups.cp.rank() == 0
        """Whether this is the worker that counts the results of its micro-batches."""
        self._resident: Callable[[], None] | None = None

    def take_device(self, leave: Callable[[], None]) -> None:
        """With `offload`, the model that was used last leaves it."""
        if self.trainer.megatron.offload and self._resident is not None and self._resident != leave:
            self._resident()
        self._resident = leave
