"""The dense Qwen3 models."""

from rltrain.backends.megatron.family import ATTENTION, MLP, NORMS, QK_NORMS, Family

FAMILY = Family(layer={**NORMS, **ATTENTION, **QK_NORMS, **MLP}, settings=lambda hf: {"qk_layernorm": True})
