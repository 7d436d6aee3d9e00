"""Xiaomi's MiMo-7B, which transformers lacks: Qwen2, and multi-token prediction layers that the policy does not use."""

from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM


class MiMoConfig(Qwen2Config):
    """Qwen2's config, under MiMo's model type."""

    model_type = "mimo"


class MiMoForCausalLM(Qwen2ForCausalLM):
    """Qwen2, which skips MiMo's multi-token prediction layers as it loads."""

    config: MiMoConfig
    config_class = MiMoConfig
    _keys_to_ignore_on_load_unexpected = [r"model\.mtp_layers\..*"]  # noqa: RUF012


def register_mimo() -> None:
    """Then it loads without running the code that its checkpoints come with."""
    AutoConfig.register("mimo", MiMoConfig, exist_ok=True)
    AutoModelForCausalLM.register(MiMoConfig, MiMoForCausalLM, exist_ok=True)
