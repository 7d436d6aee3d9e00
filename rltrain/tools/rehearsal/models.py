"""Makes a model with random weights from another's config and tokenizer."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from rltrain.backends.megatron.families import families
from rltrain.errors import InputError, describe
from rltrain.models.architecture import model_class
from rltrain.models.configs import read_config
from rltrain.models.downloads import quiet_transformers
from rltrain.models.loading import inspect_model
from rltrain.models.vision import is_vision_language

_LAYERS, _HEADS = 4, 4
"""Enough for two interleaved stages on each of two workers, and for any way to halve the heads twice."""
_LIMITS = {
    "hidden_size": 32,
    "head_dim": 8,
    "intermediate_size": 64,
    "n_inner": 64,
    "ffn_dim": 64,
    "hidden_dim": 64,
    "pooler_hidden_size": 32,
    "word_embed_proj_dim": 32,
    "rotary_dim": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "sliding_window": 32,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0,
    "num_nextn_predict_layers": 1,
}
_TOWER_LIMITS = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 2),
    **dict.fromkeys(("num_heads", "num_attention_heads"), 2),
    **dict.fromkeys(("hidden_size", "out_hidden_size", "intermediate_size"), _LIMITS["hidden_size"]),
}
_MOST_PARAMETERS = 50_000_000


def make_model(
    outline: str,
    folder: Path,
    tiny: bool,
    seed: int = 0,
    mean_answer_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> str:
    """`outline` needs no weights. Without `mean_answer_tokens`, the end token is no likelier than any other."""
    info = inspect_model(outline, trust_remote_code)
    ends = info.stop_ids - (info.vision.reserved_ids if info.vision else frozenset())
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            config = read_config(outline, trust_remote_code)
            if tiny:
                config = _shrunk(config, tokens=max(len(info.tokenizer), *(end + 1 for end in info.stop_ids), 0))
            model = _build(model_class(config), config, trust_remote_code, tiny)
            for parameter in model.parameters():
                if parameter.ndim == 1:  # Norms of 1 and biases of 0 would hide a mix-up between them.
                    parameter.add_(torch.randn_like(parameter) / 10)
            if mean_answer_tokens and ends:
                _make_answers_end(model, min(ends), 1 / mean_answer_tokens)
            model.generation_config.eos_token_id = sorted(ends) or None
            model.to(torch.float32 if tiny else torch.bfloat16).save_pretrained(folder)
            (info.vision.processor if info.vision else info.tokenizer).save_pretrained(folder)
            add_draft_layers(folder, config)
    except Exception as error:
        raise InputError(f"Cannot make a small model like {outline}. {describe(error)}") from None
    return str(folder)


def make_reward_model(outline: str, folder: Path, seed: int) -> None:
    """A tiny sequence classifier."""
    tokenizer, config = inspect_model(outline, False).tokenizer, read_config(outline, False)
    if config.architectures and not any(name.endswith("ForSequenceClassification") for name in config.architectures):
        raise InputError(f"{outline} is a {config.architectures[0]}, not a trained sequence classifier.")
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = _build(AutoModelForSequenceClassification, _shrunk(config, len(tokenizer)), False, tiny=True)
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    except Exception as error:
        raise InputError(f"Cannot make a small model like {outline}. {describe(error)}") from None


def _build(auto: Any, config: Any, trust_remote_code: bool, tiny: bool) -> Any:
    if tiny:
        with torch.device("meta"):
            count = _build(auto, config, trust_remote_code, tiny=False).num_parameters()
        if count > _MOST_PARAMETERS:
            raise ValueError(f"it would still have {count:,} parameters")
    return auto.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code).eval()


def _shrunk(whole: Any, tokens: int) -> Any:
    """Every switch stays as it is, so the layers are of the same kinds."""
    text = _shrunk_text(whole.get_text_config(), tokens)
    if not is_vision_language(whole):
        return text
    fields = {name: value for name, value in whole.to_dict().items() if name != "quantization_config"}
    tower = _limited(fields["vision_config"], _TOWER_LIMITS) | {"initializer_range": 0.1}
    if taps := tower.get("deepstack_visual_indexes"):
        tower["deepstack_visual_indexes"] = list(range(min(len(taps), tower["depth"])))
    return type(whole).from_dict(fields | {"text_config": text.to_dict(), "vision_config": tower})


def _shrunk_text(config: Any, tokens: int) -> Any:
    fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
    sizes = {**_LIMITS, "num_hidden_layers": _LAYERS, "num_attention_heads": _HEADS}
    if tokens < config.vocab_size / 2:  # A stand-in's tokenizer. Otherwise the padding stays too.
        sizes["vocab_size"] = sizes["vocab_size_per_layer_input"] = math.ceil(tokens / 64) * 64
    grouped = fields.get("num_key_value_heads") != fields.get("num_attention_heads")
    sizes["num_key_value_heads"] = _HEADS // 2 if grouped else _HEADS
    sizes = {config.attribute_map.get(name, name): limit for name, limit in sizes.items()}
    fields = _limited(_fewer_layers(fields, config.num_hidden_layers), sizes)
    rope = fields.get("rope_parameters") or {}
    for name in ("short_factor", "long_factor"):  # LongRoPE has one for each frequency.
        if name in rope:
            rope[name] = rope[name][: int(_LIMITS["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2]
    if "mrope_section" in rope:  # It deals the frequencies out to time, rows and columns.
        rope["mrope_section"] = [_LIMITS["head_dim"] // 2 - 2, 1, 1]
    if "qk_rope_head_dim" in fields:  # Latent attention derives these from its own sizes.
        fields = {name: value for name, value in fields.items() if name not in ("head_dim", "qk_head_dim")}
    return type(config).from_dict(fields | {"initializer_range": 0.1})


def _fewer_layers(fields: dict[str, Any], depth: int) -> dict[str, Any]:
    """Cuts what has an entry for each layer, and keeps a layer of each kind."""
    if depth <= _LAYERS:
        return fields
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
    kept = ([kinds.index(kind) for kind in dict.fromkeys(kinds)] * _LAYERS)[:_LAYERS]
    cut: dict[str, Any] = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    if own := {int(layer): value for layer, value in (fields.get("per_layer_config") or {}).items()}:
        cut["per_layer_config"] = {new: own[old] for new, old in enumerate(kept) if old in own}
    return fields | cut


def _limited(value: Any, sizes: dict[str, int], name: object = None) -> Any:
    if isinstance(value, dict):
        return {key: _limited(item, sizes, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_limited(item, sizes, name) for item in value]
    return min(value, sizes[name]) if isinstance(value, int) and name in sizes else value


def _make_answers_end(model: Any, end: int, chance: float) -> None:
    """Varies the responses' lengths. The head has no bias, so the embeddings get a common part that acts as one."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    embedding.add_(torch.randn(embedding.shape[1]) * 2 * embedding.std())
    sample, inputs = torch.randint(len(embedding), (4, 32)), []
    with head.register_forward_pre_hook(lambda module, args: inputs.append(args[0])):
        for _ in range(4):
            now = model(sample).logits.log_softmax(-1)[..., end].mean()
            common = inputs.pop().flatten(0, -2).mean(0)
            head.weight[end] += (math.log(chance) - now) * common / common.square().sum()


def add_draft_layers(folder: Path, config: Any) -> None:
    """Multi-token prediction layers, which transformers does not build: each is shaped like the last decoder layer."""
    family, count = families().get(config.model_type), getattr(config, "num_nextn_predict_layers", 0)
    if not (family and family.mtp and count):
        return
    file, width = folder / "model.safetensors", config.hidden_size
    tensors, last = load_file(file), f"model.layers.{config.num_hidden_layers - 1}."
    like = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    dtype = tensors[last + "input_layernorm.weight"].dtype
    for kind, name in family.mtp.names.items():
        like[f"{name}.weight"] = torch.ones((width, 2 * width) if kind == "eh_proj" else width, dtype=dtype)
    for index in range(count):
        layer = {name: torch.randn_like(tensor) / 10 + tensor * (tensor.ndim == 1) for name, tensor in like.items()}
        layer |= {name: tensors[original].clone() for name, original in family.mtp.copies.items()}
        tensors |= {f"{family.mtp.prefix(config, index)}.{name}": tensor for name, tensor in layer.items()}
    save_file(tensors, file, {"format": "pt"})
