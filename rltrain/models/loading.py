"""Loads a Hugging Face model: first what is cheap, so that input can be checked against it, and then the weights."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rltrain.config.adapter import ADAPTER_CONFIG
from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError, describe
from rltrain.models.downloads import explain_failure, fetch_optional_files
from rltrain.models.mimo import register_mimo
from rltrain.models.network import Network
from rltrain.models.sight import Sight
from rltrain.models.vision import Vision, sees

register_mimo()


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: Any
    stop_ids: frozenset[int]
    vocabulary: int
    width: int
    """The size of a hidden state."""
    context_length: int | None
    rescales_after: int | None
    """With LongRoPE, the length past which every position of a batch is encoded differently."""
    has_experts: bool
    vision: Vision | None = None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars and warnings, which speak of calls that the user did not make."""
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading(path: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = describe(error)
        if isinstance(error, SafetensorError):
            cause = f"A file of its weights is cut short or damaged: download or copy it again. {cause}"
        if not Path(path).is_dir():
            cause = f"It is not a folder here, so it was taken for a Hub name. {explain_failure(error) or cause}"
        raise InputError(f"Cannot load the model {path}. {cause}") from None


def inspect_model(path: str, trust_remote_code: bool) -> ModelInfo:
    if (Path(path) / ADAPTER_CONFIG).is_file():
        raise InputError(f"{path} is a LoRA adapter, not a whole model. Merge it into its base model first.")
    with loading(path):
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        fetch_optional_files(path)
        vision = Vision(path, config, trust_remote_code) if sees(config) else None
        if vision:
            tokenizer = vision.processor.tokenizer
            tokenizer.chat_template = vision.processor.chat_template or tokenizer.chat_template
        else:
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        if config.is_encoder_decoder:
            raise InputError(f"{path} is an encoder-decoder model. rltrain trains causal language models.")
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{path} has no tokenizer files. Save the tokenizer beside the model.")
        text = config.get_text_config()
        # Chat models often name their end-of-turn token in only one of these.
        ends = [tokenizer.eos_token_id, getattr(text, "eos_token_id", None), *(vision.reserved_ids if vision else ())]
        with suppress(OSError):
            ends.append(GenerationConfig.from_pretrained(path).eos_token_id)
    rope = getattr(text, "rope_parameters", None) or {}
    return ModelInfo(
        tokenizer=tokenizer,
        stop_ids=frozenset(i for end in ends for i in (end if isinstance(end, list) else [end]) if i is not None),
        vocabulary=text.vocab_size,
        width=getattr(text, "hidden_size", None) or text.d_model,
        context_length=getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None),
        rescales_after=rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None,
        has_experts=bool(getattr(text, "num_experts_per_tok", 0)),
        vision=vision,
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


def load_network(path: str, config: ModelConfig, device: torch.device, dtype: torch.dtype | None) -> Network:
    """In evaluation mode for good: with dropout, the trainer would score another policy than the one that sampled.

    Without a `dtype` the file's is kept, and the weights stay mapped from it: a node's workers then share one copy.
    """
    trust = config.trust_remote_code
    with loading(path):
        outline = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        vision = Vision(path, outline, trust) if sees(outline) else None
        loaded = model_class(outline).from_pretrained(
            path, dtype=dtype or "auto", trust_remote_code=trust, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{path} lacks {len(missing)} of a causal model's tensors, such as {missing[0]}.")
    return Network(model.to(device).eval(), sight=Sight(model, vision) if vision else None)


def model_class(config: Any) -> Any:
    """The Auto class that builds a model with this transformers config."""
    return AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM


def skeleton(config: Any) -> Network:
    """The model's modules, names and shapes, with weights that take no memory. LoRA layers added to it are real."""
    with torch.device("meta"), quiet_transformers():
        model = model_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
    # Not left on the meta device, where PEFT would move its new layers and so lose their values.
    model._apply(lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
    model.tie_weights()
    return Network(model)


def checkpoint_layers(network: Network) -> None:
    """transformers' own switch acts only in training mode, which would also turn dropout on."""
    layers = [module for module in network.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"model.gradient_checkpointing: {type(network.model).__name__} does not support it.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
