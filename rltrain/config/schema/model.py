"""The settings of the policy's weights."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from rltrain.config.section import Section, Text, Texts


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """0 trains all weights."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    target_modules: Texts = []
    """Names of the layers to adapt, such as `[q_proj, v_proj]`. Empty: every linear layer but the output head."""
    init: Text | None = None
    """A PEFT adapter's folder to start from. It decides the rank, alpha and layers."""
    use_tokenizer: bool = True
    """Whether the tokenizer, chat template and end tokens that were saved with that adapter replace the base's."""


class ModelConfig(Section):
    path: Text | None = None
    """A Hugging Face model's name or folder, or a LoRA adapter's folder. Required."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. Trained weights always have an fp32 master. `auto`: bfloat16 on a GPU that has it."""
    flash_attn: Literal["auto"] | bool = "auto"
    """Whether every model trains with flash-attn, whatever `NVTE_*` variables say. `auto`: wherever it can be had."""
    forward: Literal["auto", "tuned", "plain"] = "auto"
    """`auto` takes the tuned path if the model passes its check, else the plain one. `tuned` insists."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    freeze_embeddings: bool = False
    """Leave the token embedding and the output head untrained, as LoRA does by default."""
    trust_remote_code: bool = False
    """Allow a model that ships its own Python code to run it."""
    lora: LoraConfig = LoraConfig()
