"""The convolution and gated delta rule of vLLM's Qwen3.5 and Qwen3-Next, in plain torch."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name

from rltrain.models.downloads import quiet_transformers
from rltrain.models.linear_attention.layer import DeltaRuleInputs
from rltrain.models.linear_attention.recurrence import START, TreeRecurrence, resumed


def gated_delta_core(qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    """Takes each request of a step on from its state in vLLM's cache, and leaves its new state there."""
    context: Any = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step = context.attn_metadata[layer.prefix]
    count, requests = step.num_actual_tokens, step.num_decodes + step.num_prefills
    bounds = step.non_spec_query_start_loc[: requests + 1].numpy()
    slots = step.non_spec_state_indices_tensor[:requests].long()
    has_state = [True] * requests if step.has_initial_state is None else step.has_initial_state.tolist()
    parents = np.arange(count) - 1
    parents[bounds[:-1]] = [resumed(request) if has_state[request] else START for request in range(requests)]

    conv, matrix = layer.kv_cache[0], layer.kv_cache[1].mT
    if is_conv_state_dim_first():
        conv = conv.mT
    initial = {layer: (conv[slots], matrix[slots].float())}
    recurrence = TreeRecurrence(parents, qkv.device, initial, keep=(bounds[1:] - 1).tolist())
    log_decay = -layer.A_log.float().exp() * softplus(a[:count].float() + layer.dt_bias)
    heads = layer.num_k_heads // layer.tp_size, layer.head_k_dim
    inputs = DeltaRuleInputs(qkv[:count], layer.conv1d.weight[:, 0], log_decay, b[:count].sigmoid(), *heads)
    with quiet_transformers():  # It would recommend kernels for a GPU.
        output[:count] = recurrence.mix(layer, inputs)
    for store, state in zip((conv, matrix), recurrence.final[layer], strict=True):
        store[slots] = state.to(store.dtype)
