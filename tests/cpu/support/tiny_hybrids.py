"""Tiny models with linear attention: Qwen3.5, its mixture of experts, and Qwen3-Next. It needs only transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
_TEXT = {
    "vocab_size": 32,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}


def make_config(family, **changes):
    """Qwen3.5's is multimodal, as in its published checkpoints."""
    text = _TEXT | ({} if family == "qwen3_5" else _EXPERTS) | changes
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    if family == "qwen3_next":
        return AutoConfig.for_model(family, rope_parameters=rope, **text)
    rope |= {"mrope_section": [text["head_dim"] * part // 16 for part in (2, 1, 1)], "mrope_interleaved": True}
    tower = _TOWER | {"patch_size": 4, "out_hidden_size": text["hidden_size"]}
    return AutoConfig.for_model(family, text_config=text | {"rope_parameters": rope}, vision_config=tower)


@torch.no_grad()
def save_weights(folder, family, **changes):
    """Without a tokenizer."""
    torch.manual_seed(0)
    kind = AutoModelForCausalLM if family == "qwen3_next" else AutoModelForImageTextToText
    model = kind.from_config(make_config(family, **changes))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A new model forgets its state within a token, which would hide a wrong one.
            parameter.uniform_(-5, -1)
        elif name.endswith("conv1d.weight"):
            parameter.normal_(0, 0.5)
        elif parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return str(folder)
