"""MiMo-7B."""

from dataclasses import replace

from rltrain.backends.megatron.families import qwen2
from rltrain.backends.megatron.family import Mtp

FAMILY = replace(
    qwen2.FAMILY,
    mtp=Mtp(
        prefix=lambda hf, index: f"model.mtp_layers.{index}",
        names={
            "enorm": "token_layernorm",
            "hnorm": "hidden_layernorm",
            "eh_proj": "input_proj",
            "final_layernorm": "final_layernorm",
        },
        hidden_first=True,
    ),
)
