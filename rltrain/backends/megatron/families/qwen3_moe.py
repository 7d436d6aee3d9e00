"""Qwen3's mixtures of experts."""

from rltrain.backends.megatron.family import ATTENTION, EXPERTS, MLP, NORMS, QK_NORMS, Family

FAMILY = Family(
    layer={**NORMS, **ATTENTION, **QK_NORMS, **MLP, **EXPERTS},
    settings=lambda hf: {
        "qk_layernorm": True,
        "num_moe_experts": hf.num_experts,
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_pre_softmax": not hf.norm_topk_prob,
        "moe_layer_freq": [
            int(layer not in hf.mlp_only_layers and (layer + 1) % hf.decoder_sparse_step == 0)
            for layer in range(hf.num_hidden_layers)
        ],
    },
    unsupported=lambda hf: {
        "one expert per token, with norm_topk_prob": hf.num_experts_per_tok == 1 and hf.norm_topk_prob
    },
)
