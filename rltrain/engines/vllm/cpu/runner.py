"""vLLM's standalone CPU runner, with the calls by which its GPU runner returns the experts that tokens went to."""

from typing import Any

from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


class RecordingRunner(StandaloneCPUModelRunner):
    """vLLM's CPU model runner, with the record of experts that routing replay needs."""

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
