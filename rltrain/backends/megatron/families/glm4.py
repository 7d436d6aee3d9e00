"""GLM-4-0414 and GLM-Z1."""

from rltrain.backends.megatron.family import ATTENTION, NORMS, Family

FAMILY = Family(
    layer={
        **NORMS,
        **ATTENTION,
        "attention_output_norm": "post_self_attn_layernorm",
        "mlp.linear_fc1": "mlp.gate_up_proj",
        "mlp.linear_fc2": "mlp.down_proj",
        "mlp_output_norm": "post_mlp_layernorm",
    },
    settings=lambda hf: {"add_qkv_bias": hf.attention_bias, "rotary_interleaved": True},
)
