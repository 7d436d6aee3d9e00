"""Qwen2 and Qwen2.5."""

from rltrain.backends.megatron.family import ATTENTION, MLP, NORMS, Family

FAMILY = Family(layer={**NORMS, **ATTENTION, **MLP}, settings=lambda hf: {"add_qkv_bias": True})
