"""Loads a Hugging Face model: first what is cheap, so that input can be checked against it, and then the weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig

from rltrain.config.adapter import model_at
from rltrain.errors import InputError
from rltrain.models.adapters import embedding_rows, read_tensors
from rltrain.models.architecture import drops_towers, model_class, named_for_multimodal
from rltrain.models.bitsandbytes_import import import_bitsandbytes
from rltrain.models.downloads import fetch_optional_files, loading, quiet_transformers
from rltrain.models.llama4 import scale_queries_by_position
from rltrain.models.mimo import register_mimo
from rltrain.models.network import Network
from rltrain.models.nf4 import conversion, weights
from rltrain.models.quantization import (
    asking_to_dequantize,
    check_quantization,
    finish_dequantizing,
    stored_quantization,
)
from rltrain.models.routing import experts_per_token
from rltrain.models.tokenizer import load_tokenizer, load_vision, read_generation_config, tokenizer_folder
from rltrain.models.vision import VisionProcessor
from rltrain.models.vision_encoder import VisionEncoder

if TYPE_CHECKING:
    from rltrain.config.schema.model import LoraConfig, ModelConfig

register_mimo()


@dataclass(frozen=True)
class ModelInfo:
    """What a model's config and tokenizer tell, before its weights are loaded."""

    path: str
    """Of the whole model: for an adapter, its base."""
    tokenizer: Any
    stop_ids: frozenset[int]
    vocabulary: int
    width: int
    """The size of a hidden state."""
    context_length: int | None
    rescales_after: int | None
    """With LongRoPE, the length past which every position of a batch is encoded differently."""
    has_experts: bool
    has_towers: bool
    """Whether it is multimodal, even if it cannot be shown images here."""
    vision: VisionProcessor | None = None
    quantization: str | None = None
    """The method by which its files are quantised."""
    generation_config: dict[str, Any] = field(default_factory=dict)


def inspect_model(path: str, trust_remote_code: bool, lora: LoraConfig | None = None) -> ModelInfo:
    """`path` is a model or an adapter. With `lora`, it is the base of any adapter that this names."""
    if not (lora and lora.init):
        from rltrain.config.schema.model import ModelConfig  # Training and sampling alone need no pydantic.

        named = model_at(ModelConfig(), path)
        path, lora = str(named.path), named.lora
    adapter = tokenizer_folder(lora)
    with loading(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        fetch_optional_files(path)
    if config.is_encoder_decoder:
        raise InputError(f"{path} is an encoder-decoder model. rltrain trains causal language models.")
    check_quantization(path, quantization := stored_quantization(config))
    vision, text = load_vision(path, config, trust_remote_code, adapter), config.get_text_config()
    tokenizer = vision.processor.tokenizer if vision else load_tokenizer(path, trust_remote_code, adapter)
    in_config = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = read_generation_config(path, adapter) or in_config
    # Chat models often name their end-of-turn token in only one of these.
    ends = [tokenizer.eos_token_id, generation.get("eos_token_id"), in_config["eos_token_id"]]
    ends += vision.reserved_ids if vision else ()
    rope = getattr(text, "rope_parameters", None) or {}
    return ModelInfo(
        path=path,
        tokenizer=tokenizer,
        stop_ids=frozenset(i for end in ends for i in (end if isinstance(end, list) else [end]) if i is not None),
        vocabulary=(embedding_rows(lora.init) if lora.init else None) or text.vocab_size,
        width=getattr(text, "hidden_size", None) or text.d_model,
        context_length=getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None),
        rescales_after=rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None,
        has_experts=experts_per_token(text) > 0,
        has_towers=text is not config,
        vision=vision,
        quantization=quantization.get("quant_method"),
        generation_config=generation,
    )


def choose_device(setting: str) -> torch.device:
    if setting == "cuda" and not torch.cuda.is_available():
        raise InputError("trainer.device=cuda, but PyTorch sees no CUDA GPU.")
    return torch.device("cuda" if setting != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting == "auto":
        # Most CPUs, and GPUs before Ampere, only emulate bfloat16, many times slower than float32.
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[setting]


def load_network(
    path: str,
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype | None,
    quantize: conversion.Quantize | None = None,
) -> Network:
    """In evaluation mode for good: with dropout, the trainer would score another policy than the one that sampled.

    Without a `dtype` the file's is kept, and the weights stay mapped from it: a node's workers then share one copy.
    A base in NF4 is made by `quantize`, which by default computes on `device`.
    """
    trust, lora = config.trust_remote_code, config.lora
    with loading(path):
        outline = AutoConfig.from_pretrained(path, trust_remote_code=trust)
    vision = load_vision(path, outline, trust, tokenizer_folder(lora))
    with_towers = bool(lora.init and drops_towers(outline) and named_for_multimodal(read_tensors(lora.init)))
    if config.quantization == "nf4":
        quantize = quantize or partial(weights.quantize, device=device)
        model, missing = _load_in_nf4(path, outline, trust, dtype, with_towers, quantize)
    else:
        model, missing = load_model(path, outline, trust, dtype, with_towers)
    if missing:
        raise InputError(f"{path} lacks {len(missing)} of a causal model's tensors, such as {missing[0]}.")
    scale_queries_by_position(model)
    return Network(model.to(device).eval(), vision_encoder=VisionEncoder(model, vision) if vision else None)


def load_model(
    path: str, config: Any, trust_remote_code: bool, dtype: torch.dtype | None, multimodal: bool
) -> tuple[Any, list[str]]:
    """The dequantised model for transformers' `config`, and the names of the tensors that its files lack."""
    with loading(path):
        model, report = _from_pretrained(path, config, trust_remote_code, dtype, multimodal)
        finish_dequantizing(path, model, report["unexpected_keys"])
    return model, sorted(report["missing_keys"])


def _load_in_nf4(
    path: str,
    config: Any,
    trust_remote_code: bool,
    dtype: torch.dtype | None,
    multimodal: bool,
    quantize: conversion.Quantize,
) -> tuple[Any, list[str]]:
    """As `load_model`. The files' own values are quantised, so the base is the same whatever it computes in."""
    stored = stored_quantization(config)
    with loading(path):
        with conversion.quantizing_experts(quantize, stored) as taken:
            model, report = _from_pretrained(path, config, trust_remote_code, None, multimodal)
        if missing := sorted(report["missing_keys"]):
            return model, missing
        if conversion.is_stored_in_nf4(stored):
            taken |= conversion.take_stored_weights(model)
        finish_dequantizing(path, model, report["unexpected_keys"])
        conversion.quantize_rest(model, stored, taken, quantize)
        if not taken:
            raise InputError(f"model.quantization has no effect: {path} has no linear layers to quantise.")
        conversion.put_weights(model, taken, dtype)
    return model, []


def _from_pretrained(
    path: str, config: Any, trust_remote_code: bool, dtype: torch.dtype | None, multimodal: bool
) -> tuple[Any, dict[str, Any]]:
    """The model in host memory, and transformers' report."""
    check_quantization(path, quantization := stored_quantization(config))
    given = {"config": asking_to_dequantize(config)} if quantization else {}
    if quantization.get("quant_method") == "bitsandbytes":
        import_bitsandbytes()
        given["device_map"] = "cpu"  # transformers would take a GPU.
    loaded: tuple[Any, dict[str, Any]] = model_class(config, multimodal).from_pretrained(
        path, dtype=dtype or "auto", trust_remote_code=trust_remote_code, output_loading_info=True, **given
    )
    return loaded


def skeleton(config: Any) -> Network:
    """The model's modules, names and shapes, with weights that take no memory. LoRA layers added to it are real."""
    with torch.device("meta"), quiet_transformers():
        model = model_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
    # Not left on the meta device, where PEFT would move its new layers and so lose their values.
    model._apply(lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
    model.tie_weights()
    return Network(model)
