"""From a `ServerSpec` to vLLM's environment and configuration. Importing this loads no vLLM."""

import dataclasses
import enum
import json
import logging
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, get_args

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from rltrain.config.adapter import read_options
from rltrain.config.schema.model import LoraConfig
from rltrain.engines.server import ServerSpec
from rltrain.engines.vllm import CPU_SWITCH
from rltrain.errors import InputError, describe, suggest
from rltrain.models.adapters import adapted_layers, saved_embeddings
from rltrain.models.vision import is_vision_language

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_CPU_CACHE_BYTES = 2**31
_CPU_SEQUENCES = 256
_MOST_LORA_RANK = 512
# The largest default block. vLLM keeps one block empty, and rounds a sequence up to whole ones.
_BLOCK_TOKENS = 128
_REFUSED = {
    "Set model.path instead.": (
        "model model_weights model_class_overrides hf_config_path hf_overrides *revision tokenizer tokenizer_mode "
        "config_format load_format runner convert"
    ),
    "Set model.dtype instead.": "dtype",
    "Set model.trust_remote_code instead.": "trust_remote_code",
    "Set model.lora instead.": "*lora*",
    "Set seed instead.": "seed",
    "Set rollout.max_new_tokens or data.max_prompt_tokens instead.": "max_model_len",
    "Set rollout.cache_tokens instead.": "kv_cache_memory_bytes num_gpu_blocks_override",
    "Set rollout.routing_replay instead.": "enable_return_routed_experts aux_output_config",
    "Set rollout.fp8 instead.": "quantization*",
    "Set rollout.tp or rollout.replicas instead.": (
        "*_parallel_size data_parallel_* distributed_executor_backend nnodes node_rank master_* device_ids ray_* "
        "*elastic_ep* *eplb* *fault_tolerance*"
    ),
    "It changes the log-probs; rollout.temperature and rollout.stop decide how to sample.": (
        "*logprobs* *generation_config logits_processors masked_token_ids watermark_config disable_sliding_window"
    ),
    "It would keep weights or a cache that an update does not reach.": (
        "spec* *offload_* kv_offloading_* kv_transfer_config ec_transfer_config"
    ),
    "rltrain manages that itself.": (
        "_* worker_*cls weight_transfer_config *sleep_* enable_prefix_caching max_num_queued_* checkpoint_prepare_* "
        "return_sampling_mask"
    ),
}
_ABOUT_IMAGES = (
    "limit_mm_per_prompt language_model_only mm_encoder_only mm_processor_kwargs mm_processor_device "
    "mm_device_do_normalize media_io_kwargs video_pruning_rate video_pruning_method"
)

# Importing vLLM 0.35 sets this off wherever there is no GPU.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in record.getMessage())


def environment(spec: ServerSpec) -> dict[str, str]:
    """Must be in force before vLLM is imported."""
    on_gpu = spec.device == "cuda"
    invariant = spec.on_policy and on_gpu and torch.cuda.get_device_capability() >= (9, 0)
    variables = {
        CPU_SWITCH: str(int(not on_gpu)),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_BATCH_INVARIANT": str(int(invariant)),
        # vLLM 0.35 cannot write in place into a model that it quantises or wraps for LoRA.
        "VLLM_RELOAD_MODE": "layerwise" if spec.fp8 or spec.model.lora.rank else "direct",
    }
    if spec.on_policy:
        variables["VLLM_FLOAT32_MATMUL_PRECISION"] = "highest"
    if on_gpu and spec.dtype == "float32":
        variables["TRITON_F32_DEFAULT"] = "ieee"  # Its Triton kernels would multiply in TF32.
    if not on_gpu:
        variables["VLLM_MLA_DISABLE"] = "1"  # Latent attention then runs as the ordinary kind, which needs no kernel.
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    defaults["TQDM_DISABLE"] = "1"
    return variables | {name: os.environ.get(name, value) for name, value in defaults.items()}


def check_arguments(given: Mapping[str, Any]) -> None:
    """Names and types. vLLM checks values, and its nested sections, as it builds its configuration."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    hints: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    for key, value in given.items():
        if key not in hints:
            raise InputError(f"rollout.vllm.{key} is not one of vLLM's engine arguments.{suggest(key, hints)}")
        for reason, patterns in _REFUSED.items():
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                raise InputError(f"rollout.vllm.{key} cannot be set. {reason}")
        kinds = (hints[key], *get_args(hints[key]))
        if any(dataclasses.is_dataclass(kind) for kind in kinds):
            if not isinstance(value, dict):
                raise InputError(f"rollout.vllm.{key}: expected a mapping, not {value!r}.")
        elif not any(isinstance(kind, enum.EnumType) for kind in kinds):
            adapter = TypeAdapter(hints[key], config=ConfigDict(arbitrary_types_allowed=True))
            try:
                adapter.validate_json(json.dumps(value, default=str), strict=True)
            except ValidationError as error:
                raise InputError(f"rollout.vllm.{key}: {error.errors()[0]['msg']}, not {value!r}.") from None


def check_updates(lora: LoraConfig, has_experts: bool, stored_as: str | None = None) -> None:
    """Refuses what vLLM cannot be sent on any device. `stored_as` is the quantisation of a trained model's files."""
    if stored_as and not lora.rank:
        raise InputError(
            f"model.path: vLLM cannot update weights stored as {stored_as}. Set rollout.engine=torch, which "
            "dequantises them, or use the model that they were quantised from."
        )
    if lora.init and (feature := _beyond_vllm(lora.init, has_experts)):
        raise InputError(f"{lora.init} has {feature}, which vLLM is not sent. Set rollout.engine=torch.")
    if lora.rank > _MOST_LORA_RANK:
        raise InputError(
            f"model.lora.rank: vLLM takes at most {_MOST_LORA_RANK}. Lower it, or set rollout.engine=torch."
        )
    if lora.rank and has_experts and {"all-linear", "gate", "experts"} & {*(_targets(lora) or ["all-linear"])}:
        raise InputError(
            "model.lora.target_modules: adapters on experts and routers need rollout.engine=torch. "
            "For vLLM, name other layers, such as [q_proj, k_proj, v_proj, o_proj]."
        )


def _beyond_vllm(adapter: str, has_experts: bool) -> str | None:
    options, layers = read_options(adapter), set(adapted_layers(adapter))
    features = {
        "embeddings, or adapters on them": saved_embeddings(adapter) or layers & {"embed_tokens", "lm_head"},
        "adapters on experts or routers": has_experts and layers & {"gate", "router", "experts"},
        "a rank or an alpha for each layer": options.get("rank_pattern") or options.get("alpha_pattern"),
    }
    return next((name for name, used in features.items() if used), None)


def _targets(lora: LoraConfig) -> list[str]:
    return adapted_layers(lora.init) if lora.init else [name.rpartition(".")[2] for name in lora.target_modules]


def engine_config(spec: ServerSpec) -> "VllmConfig":
    """Reads no weights. Raises `InputError` for whatever vLLM cannot do."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    check_arguments(spec.arguments)
    settings = _settings(spec)
    try:
        model = AsyncEngineArgs(**settings).create_model_config()
    except Exception as error:
        raise InputError(f"vLLM cannot run {spec.model.path}. Set rollout.engine=torch. {_reason(error)}") from None
    check_updates(spec.model.lora, model.is_moe)
    if spec.model.lora.rank and (spec.device, spec.dtype) == ("cuda", "float32"):
        raise InputError(
            "vLLM's GPU kernels for LoRA have no float32. Set model.dtype=bfloat16 or rollout.engine=torch."
        )
    if spec.model.lora.rank:
        settings |= _lora_settings(spec.model.lora, model)
    if is_vision_language(model.hf_config):
        settings |= _image_settings(spec.arguments)
    if model.hf_text_config.model_type == "deepseek_v3":
        # transformers always routes so, and leaves these out of a config that it makes. vLLM's defaults are V2's.
        router = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        settings["hf_overrides"] = settings.get("hf_overrides", {}) | router
    if scaling := _query_scaling(model):
        settings["hf_overrides"] = settings.get("hf_overrides", {}) | scaling
    if _state_bytes(model):
        settings["mamba_ssm_cache_dtype"] = "float32"  # As in the trainer. vLLM would round Qwen3-Next's at each token.
    settings["kv_cache_memory_bytes"] = _cache_bytes(spec, model)
    # Without this, vLLM would run at most 128 requests at once on any GPU.
    usage = UsageContext.LLM_CLASS if spec.device == "cuda" else None
    try:
        return AsyncEngineArgs(**{**settings, **spec.arguments}).create_engine_config(usage)
    except Exception as error:
        named = ", ".join([f"rollout.tp={spec.tp}", *(f"rollout.vllm.{key}" for key in spec.arguments)])
        raise InputError(f"vLLM refuses its settings ({named}). {_reason(error)}") from None


def _settings(spec: ServerSpec) -> dict[str, Any]:
    from vllm.platforms import current_platform

    settings: dict[str, Any] = {
        "model": spec.model.path,
        "trust_remote_code": spec.model.trust_remote_code,
        # Some repositories also hold Mistral's own format, which vLLM prefers and the trainer does not read.
        "config_format": "hf",
        "load_format": "hf",
        "tokenizer_mode": "hf",
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "tensor_parallel_size": spec.tp,
        "distributed_executor_backend": "mp" if spec.tp > 1 else "uni",
        "worker_extension_cls": "rltrain.engines.vllm.worker.WorkerExtension",
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "enable_prefix_caching": True,
        "mm_device_do_normalize": False,  # The processor rescales pixels, as it does for the trainer.
        "enable_return_routed_experts": spec.routing_replay,
        "return_sampling_mask": spec.sampling_masks,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if spec.device == "cpu":
        settings["enforce_eager"] = True
    else:
        settings["gpu_memory_utilization"] = gpu_share(spec.shares_device)
        settings["enable_sleep_mode"] = spec.shares_device
    if spec.fp8:
        if spec.device == "cpu" or not current_platform.supports_fp8():
            raise InputError("rollout.fp8 needs a GPU with compute capability 8.9 or later.")
        if spec.dtype != "bfloat16":
            raise InputError("rollout.fp8 needs model.dtype=bfloat16.")
        settings["quantization"] = "fp8_per_tensor"
    if spec.on_policy:
        settings["hf_overrides"] = {"head_dtype": "float32"}
    return settings


def gpu_share(shares_device: bool) -> float:
    """vLLM would take all of the GPU. An update needs room for a bucket, and a resting trainer keeps some too."""
    return 0.7 if shares_device else 0.85


def _query_scaling(model: "ModelConfig") -> dict[str, Any]:
    """Ministral 3 scales far positions' queries. vLLM 0.35 reads that only as Mistral's own format names it."""
    text = model.hf_text_config
    if text.model_type != "ministral3":
        return {}
    beta, start = (text.rope_parameters[key] for key in ("llama_4_scaling_beta", "original_max_position_embeddings"))
    scaling = {"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": start}}
    return scaling if text is model.hf_config else {"text_config": scaling}


def _image_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in _ABOUT_IMAGES.split():
        if key in given:
            raise InputError(f"rollout.vllm.{key} cannot be set. vLLM must see images exactly as the trainer does.")
    return {"limit_mm_per_prompt": {"video": 0}}  # vLLM would keep memory for the largest video.


def _lora_settings(lora: LoraConfig, model: "ModelConfig") -> dict[str, Any]:
    from vllm.config.lora import MaxLoRARanks

    ranks = get_args(MaxLoRARanks)
    if not model._model_info.supports_lora:
        raise InputError(f"vLLM has no LoRA for {model.architecture}. Set rollout.engine=torch, or model.lora.rank=0.")
    settings: dict[str, Any] = {"enable_lora": True, "max_lora_rank": min(r for r in ranks if r >= lora.rank)}
    if model.is_moe:
        # Unless it is told which layers to wrap, vLLM wraps the experts too.
        settings["lora_target_modules"] = _targets(lora)
    return settings


def _cache_bytes(spec: ServerSpec, model: "ModelConfig") -> int | None:
    """For each rank. None leaves it to vLLM, which fills its share of the GPU."""
    heads = 1 if model.use_mla else 2 * max(1, model.get_total_num_kv_heads() // spec.tp)
    width = heads * model.get_head_size() * getattr(torch, spec.dtype).itemsize
    per_token: int = model.get_total_num_hidden_layers() * (width or model.get_hidden_size())
    tokens = spec.cache_tokens
    if tokens is None:
        if spec.device == "cuda":
            return None
        tokens = max(spec.max_length, min(_CPU_SEQUENCES * spec.max_length, _CPU_CACHE_BYTES // spec.tp // per_token))
    if tokens < spec.max_length:
        raise InputError(f"rollout.cache_tokens={tokens} is less than a prompt and its response, {spec.max_length}.")
    block = (spec.arguments.get("block_size") or _BLOCK_TOKENS) * per_token
    if state := _state_bytes(model):
        # A block then holds a state. A request needs three of them, however short it is, and one stays empty.
        block = 2 * (block + state * model.get_total_num_hidden_layers() // spec.tp)
    return tokens * per_token + 2 * block


def _state_bytes(model: "ModelConfig") -> int:
    """At most what a layer of linear attention keeps for a request. 0 for a model without one."""
    text = model.hf_text_config
    if not (model.is_hybrid and hasattr(text, "linear_key_head_dim")):
        return 0
    values = text.linear_num_value_heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    numbers: int = values * text.linear_key_head_dim + channels * (text.linear_conv_kernel_dim - 1)
    return 4 * numbers


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return describe(error)
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ").partition(" Supported architectures")[0]
    return ": ".join([*map(str, first["loc"][:1]), message[:300]])
