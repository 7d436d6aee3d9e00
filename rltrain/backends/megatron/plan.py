"""How a Hugging Face model becomes a Megatron one under a layout, or why it cannot. Reads only the model's config."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from rltrain.backends.megatron.arguments import check_arguments
from rltrain.backends.megatron.families import families
from rltrain.backends.megatron.family import Family
from rltrain.backends.megatron.kernels import choose_kernels
from rltrain.config.adapter import merge_advice, model_at
from rltrain.config.schema import Config
from rltrain.config.schema.trainer import TrainerConfig
from rltrain.errors import InputError
from rltrain.models.adapters import saved_embeddings
from rltrain.models.downloads import loading
from rltrain.models.loading import skeleton


@dataclass(frozen=True)
class Plan:
    """A Hugging Face model's config, translated into Megatron's for one parallel layout."""

    path: str
    hf: Any
    """transformers' config."""
    family: Family
    settings: dict[str, Any]
    """The fields of Megatron's config that the model and the layout decide."""
    frequencies: Tensor
    """Of the rotary embedding."""
    padding_id: int | None
    """The row of the embedding that, in transformers, gets no gradient from being looked up."""

    @classmethod
    def of(cls, path: str, trainer: TrainerConfig, role: str) -> "Plan":
        with loading(path):
            stored = PreTrainedConfig.get_config_dict(path)[0]
            kind = stored.get("model_type")
            if stored.get("vision_config") is not None:
                raise InputError(
                    f"trainer.backend=megatron takes no vision-language models, and the {role}, {path}, is one "
                    f"({kind}). Use trainer.backend=fsdp."
                )
            if kind not in (known := families()):
                raise InputError(
                    f"trainer.backend=megatron does not know {kind} models, such as {path}. It knows "
                    f"{', '.join(known)}. Use trainer.backend=fsdp, or add the family as docs/megatron.md describes."
                )
            hf, family = AutoConfig.from_pretrained(path, trust_remote_code=False), known[kind]
        # transformers' own frequencies serve for every kind of scaling that does not depend on the sequence's length.
        model = skeleton(hf).model.model
        rotary = type(model.rotary_emb)(hf)
        settings = _architecture(hf) | family.settings(hf)
        scaled_in_part = rotary.attention_scaling != 1 and (
            settings.get("multi_latent_attention") or 2 * len(rotary.inv_freq) < settings["kv_channels"]
        )
        for variant, found in (_unsupported(hf, bool(scaled_in_part)) | family.unsupported(hf)).items():
            if found:
                raise InputError(f"trainer.backend=megatron cannot train {path}, which has {variant}.")
        settings["softmax_scale"] = model.layers[0].self_attn.scaling * rotary.attention_scaling**2
        if role == "policy" and trainer.megatron.train_mtp:
            if family.mtp is None or not getattr(hf, "num_nextn_predict_layers", None):
                raise InputError(f"trainer.megatron.train_mtp: {path} has no multi-token prediction layers.")
            settings |= {"mtp_num_layers": hf.num_nextn_predict_layers, "mtp_detach_heads": True}
        if role == "teacher" and sum(trainer.megatron.stage_layers) != settings["num_layers"]:
            # That division is of the policy's layers.
            trainer = trainer.model_copy(update={"megatron": trainer.megatron.model_copy(update={"stage_layers": []})})
        _check_layout(settings, trainer, role)
        settings |= _layout(settings, trainer)
        return cls(path, hf, family, settings, rotary.inv_freq.clone(), model.embed_tokens.padding_idx)

    @property
    def has_experts(self) -> bool:
        return "num_moe_experts" in self.settings


def _architecture(hf: Any) -> dict[str, Any]:
    """Llama's."""
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
    }


def _unsupported(hf: Any, scaled_in_part: bool) -> dict[str, bool]:
    slides = "sliding_attention" in (getattr(hf, "layer_types", None) or ["sliding_attention"])
    rope = hf.rope_parameters["rope_type"]
    return {
        "quantised weights. Start from a bfloat16 copy": bool(getattr(hf, "quantization_config", None)),
        f"hidden_act={hf.hidden_act}": hf.hidden_act not in ("silu", "swish"),
        "sliding-window attention": slides and bool(getattr(hf, "sliding_window", None)),
        f"rope_type={rope}": rope in ("dynamic", "longrope"),
        "an attention factor on part of each head": scaled_in_part,
    }


def _check_layout(model: dict[str, Any], trainer: TrainerConfig, role: str) -> None:
    parallel, own, experts = trainer.parallel, trainer.megatron, model.get("num_moe_experts", 0)
    heads, groups, tp = model["num_attention_heads"], model["num_query_groups"], "trainer.parallel.tp"
    divisions = [
        (tp, parallel.tp, "attention heads", heads),
        (tp, parallel.tp, "key-value heads", 0 if parallel.tp % groups == 0 else groups),
        (tp, parallel.tp, "query, key and value features", (heads + 2 * groups) * model["kv_channels"]),
        (tp, parallel.tp, "MLP features", model["ffn_hidden_size"]),
        (tp, parallel.tp, "shared experts' features", model.get("moe_shared_expert_intermediate_size", 0)),
        ("trainer.parallel.ep", parallel.ep, "experts", experts),
        ("trainer.megatron.expert_tp", own.expert_tp, "features of an expert", model.get("moe_ffn_hidden_size", 0)),
    ]
    for key, size, what, count in divisions:
        if count % size:
            raise InputError(f"{key}={size} should divide the {role}'s {count} {what}.")
        if size > 1 and key != tp and not experts and role == "policy":
            raise InputError(f"{key} has no effect: the policy has no experts.")
    if experts and not own.sequence_parallel:
        raise InputError(f"trainer.megatron.sequence_parallel=false: the {role} has experts, and they need it.")
    layers, stages = model["num_layers"], parallel.pp * own.virtual_stages
    if layers < stages:
        raise InputError(f"trainer.parallel.pp: the {role} has {layers} layers, too few for {stages} stages.")
    if own.stage_layers and sum(own.stage_layers) != layers:
        raise InputError(f"trainer.megatron.stage_layers should add up to the {role}'s {layers} layers.")


def _layout(model: dict[str, Any], trainer: TrainerConfig) -> dict[str, Any]:
    parallel, own = trainer.parallel, trainer.megatron
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.tp > 1 and own.sequence_parallel,
        "context_parallel_size": parallel.cp,
        "pipeline_model_parallel_size": parallel.pp,
    }
    if "num_moe_experts" in model:
        settings |= {"expert_model_parallel_size": parallel.ep, "expert_tensor_parallel_size": own.expert_tp}
    if parallel.pp > 1:
        count = parallel.pp * own.virtual_stages
        # The last stage, which also has the head, is the last to get a layer more.
        sizes = own.stage_layers or [len(range(stage, model["num_layers"], count)) for stage in range(count)]
        stages = [["decoder"] * size for size in sizes]
        stages[0].insert(0, "embedding")
        stages[-1] += [*["mtp"] * model.get("mtp_num_layers", 0), "loss"]
        # In one batch of transfers, two interleaved workers would take each other's activations for gradients.
        overlaps = own.virtual_stages > 1
        settings |= {"pipeline_model_parallel_layout": stages, "overlap_p2p_comm": overlaps}
        settings |= {"batch_p2p_comm": not overlaps, "variable_seq_lengths": True}
    return settings


def check_run(config: Config, on_gpus: bool) -> None:
    """Refuses in the driver, before anything starts, all that does not depend on a worker's GPU or on Megatron."""
    models = {"policy": config.model}
    if config.critic.path:
        models["critic"] = model_at(config.model, config.critic.path)
    if config.distill.teacher:
        models["teacher"] = model_at(config.model, config.distill.teacher)
    policy, *_ = [Plan.of(str(model.path), config.trainer, role) for role, model in models.items()]
    for model in models.values():
        config.enforce(model.quantization_rules("megatron", "torch"))
        if (adapter := model.lora.init) and saved_embeddings(adapter):
            advice = merge_advice(adapter)
            raise InputError(f"{adapter} holds embeddings, which only trainer.backend=fsdp loads. {advice}")
    check_arguments(config, policy.settings, on_gpus)
    if not on_gpus:
        choose_kernels(config.model.flash_attn, config.trainer.megatron, torch.device("cpu"), torch.bfloat16)
