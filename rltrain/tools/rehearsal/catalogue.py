"""What stands in for the public models that `examples/` names, where the Hub is out of reach."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rltrain.errors import InputError


def _shape(kind: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int], **rest: Any) -> dict[str, Any]:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **rest,
    }


_QWEN3: dict[str, Any] = {"head_dim": 128, "max_position_embeddings": 40960}
_LONG_QWEN3: dict[str, Any] = {"head_dim": 128, "max_position_embeddings": 262144, "rope_theta": 5e6}
MODELS = {
    "Qwen/Qwen2.5-0.5B-Instruct": _shape("qwen2", 24, 896, 4864, (14, 2), tie_word_embeddings=True),
    "Qwen/Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, (16, 8), **_QWEN3, tie_word_embeddings=True),
    "Qwen/Qwen3-4B": _shape("qwen3", 36, 2560, 9728, (32, 8), **_QWEN3, tie_word_embeddings=True),
    "Qwen/Qwen3-4B-Instruct-2507": _shape("qwen3", 36, 2560, 9728, (32, 8), **_LONG_QWEN3, tie_word_embeddings=True),
    "Qwen/Qwen3-30B-A3B": _shape("qwen3_moe", 48, 2048, 6144, (32, 4), **_QWEN3)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "zai-org/GLM-4-9B-0414": _shape("glm4", 40, 4096, 13696, (32, 2), head_dim=128, vocab_size=151552)
    | {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "attention_bias": True},
    "moonshotai/Moonlight-16B-A3B-Instruct": _shape("deepseek_v3", 27, 2048, 11264, (16, 16), vocab_size=163840)
    | {"max_position_embeddings": 8192, "rope_theta": 5e4, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 0}
    | {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446},
    "XiaomiMiMo/MiMo-7B-RL": _shape("mimo", 36, 4096, 11008, (32, 8), head_dim=128, vocab_size=151680)
    | {"rope_theta": 6.4e5, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1},
}
"""The fields of each one's config that decide its architecture and size."""
_MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
LISTED: dict[str, dict[str, Any]] = MODELS | {
    "Qwen/Qwen3-VL-4B-Instruct": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": MODELS["Qwen/Qwen3-4B-Instruct-2507"] | {"model_type": "qwen3_vl_text", "rope_scaling": _MROPE},
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
        | {"patch_size": 16, "out_hidden_size": 2560, "deepstack_visual_indexes": [5, 11, 17]},
    },
    "Skywork/Skywork-Reward-V2-Qwen3-0.6B": MODELS["Qwen/Qwen3-0.6B"]
    | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1},
}
"""With those that are not causal models of text."""

_START, _END = "<|im_start|>", "<|im_end|>"
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}{% set result = message.role == 'tool' %}"
    "<|im_start|>{{ 'user\n<tool_response>\n' if result else message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '\n</tool_response>' if result }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_THINKING = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


def write_outline(name: str, folder: Path) -> str:
    """The model's config and processor, a tokenizer with a token for each byte, and no weights."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = LISTED[name]
    own = _VISION_TOKENS if "vision_config" in config else {}
    tokens = [_START, _END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *own.values()]
    of_bytes = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    of_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    of_bytes.decoder = decoders.ByteLevel()
    of_bytes.add_special_tokens([_START, _END, *own.values()])
    template = _TEMPLATE + _THINKING * (config["model_type"].startswith("qwen3") and "Instruct" not in name)
    special = {"eos_token": _END, "pad_token": _END, "unk_token": None}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=of_bytes, chat_template=template, **special)
    (_processor(name, tokenizer) if own else tokenizer).save_pretrained(folder)
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokens.index(_END)}
    config = config | ({"text_config": config["text_config"] | ids} if own else ids)
    config |= {key: tokens.index(token) for key, token in own.items()}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return str(folder)


def _processor(name: str, tokenizer: Any) -> Any:
    """Qwen3-VL's."""
    import transformers

    if not find_spec("torchvision"):
        raise InputError(f"{name} needs torchvision. Install the vision extra with `uv sync --extra vision`.")
    kinds: Any = transformers
    shape = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = kinds.Qwen2VLImageProcessor(**shape, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
    return kinds.Qwen3VLProcessor(images, tokenizer, kinds.Qwen3VLVideoProcessor(**shape), tokenizer.chat_template)
