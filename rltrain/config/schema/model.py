"""The settings of the policy's weights."""

from importlib.util import find_spec
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from rltrain.config.adapter import base_quantization, merge_advice
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.section import Section, Text, Texts
from rltrain.errors import InputError

Recomputation = Literal["selective"] | bool
"""A value of `model.gradient_checkpointing`."""


class LoraConfig(Section):
    """The LoRA adapter that trains in place of the model's own weights."""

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

    def rules(self) -> Rules:
        if not (self.init or self.use_tokenizer):
            yield "model.lora.use_tokenizer has no effect: the run starts from no adapter."
        if not self.rank:
            yield NoEffect("model.lora", condition="without model.lora.rank")

    def continue_adapter(self, rank: int, alpha: float) -> None:
        """Takes the rank and alpha of the adapter `init`, and refuses settings that contradict it."""
        if not self.rank and "rank" in self.model_fields_set:
            raise InputError(
                f"model.lora.rank=0 trains all weights, but {self.init} is an adapter. "
                f"{merge_advice(str(self.init))} Or set model.lora.rank=null to continue it."
            )
        for name, value in [("rank", rank), ("alpha", alpha)]:
            if (given := getattr(self, name)) and given != value:
                raise InputError(
                    f"model.lora.{name} is {given:g}, but that of {self.init} is {value:g}. Leave it unset."
                )
            setattr(self, name, value)
        if self.target_modules:
            raise InputError(f"model.lora.target_modules has no effect: {self.init} decides the layers.")


class ModelConfig(Section):
    """The policy's model, and how it computes."""

    path: Text | None = None
    """A Hugging Face model's name or folder, or a LoRA adapter's folder. Required."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. Trained weights always have an fp32 master. `auto`: bfloat16 on a GPU that has it."""
    quantization: Literal["nf4", "none"] | None = None
    """`nf4` keeps the frozen base in 4 bits under LoRA (QLoRA). Unset: as for the adapter that it continues, if any."""
    flash_attn: Literal["auto"] | bool = "auto"
    """Whether every model trains with flash-attn, whatever `NVTE_*` variables say. `auto`: wherever it can be had."""
    forward: Literal["auto", "tuned", "plain"] = "auto"
    """Packed attention. `auto`: on, if the model passes its check. `tuned`: on, or the run is refused. `plain`: off."""
    gradient_checkpointing: Literal["selective"] | bool | None = None
    """Recompute each layer in the backward pass, to save memory. `selective`: all but attention. Unset: as needed."""
    freeze_embeddings: bool = False
    """Leave the token embedding and the output head untrained, as LoRA does by default."""
    trust_remote_code: bool = False
    """Allow a model that ships its own Python code to run it."""
    lora: LoraConfig = LoraConfig()

    def rules(self, has_env: bool) -> Rules:
        if not self.path and has_env:
            yield (
                "model.path is not set. Name a language model. For a game or a robot, set kind=control, or give env.id "
                "a library's prefix, as in gymnasium:CartPole-v1."
            )
        if not self.path:
            yield "model.path is not set. Name a model, or add preset=quickstart."
        if self.flash_attn is True and self.forward == "plain":
            yield "model.flash_attn=true rules out model.forward=plain: only packed attention uses it."
        yield from self.lora.rules()

    def quantization_rules(self, backend: str | None, engine: str) -> Rules:
        """`backend` is None in a run that only samples."""
        if self.quantization != "nf4":
            return
        if not find_spec("bitsandbytes"):
            yield "model.quantization=nf4 needs the bitsandbytes extra: `uv sync --extra bitsandbytes`."
        if backend and not self.lora.rank:
            yield "model.quantization=nf4 needs model.lora.rank: weights in 4 bits cannot be trained."
        if self.path and base_quantization(self.path):
            yield (
                f"{self.path} is an adapter merged into a base in nf4. Quantising it again would round away what the "
                "adapter learnt. Start from the adapter, or leave model.quantization unset."
            )
        instead = f" {merge_advice(self.lora.init)}" if self.lora.init else ""
        if backend == "megatron":
            yield f"A base in nf4 needs trainer.backend=fsdp: Megatron's layers have no 4-bit form.{instead}"
        if engine == "vllm":
            yield f"A base in nf4 needs rollout.engine=torch: vLLM cannot load one.{instead}"

    def device_rules(self, on_gpu: bool) -> Rules:
        if self.flash_attn is True and not on_gpu:
            yield "model.flash_attn=true, but this run cannot use flash-attn: it needs a CUDA GPU."

    def dtype_setting(self, on_policy: bool, with_vllm: bool) -> str:
        """`dtype`, or float32 where sampler and trainer must agree closely. vLLM's GPU kernels for LoRA lack that."""
        exact = on_policy and not (self.lora.rank and with_vllm)
        return "float32" if exact and self.dtype == "auto" else self.dtype
