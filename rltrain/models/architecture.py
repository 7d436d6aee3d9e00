"""Which of transformers' classes builds a model.

For some multimodal models, such as Qwen3.5 and Llama 4, the causal class is the language model alone. A run trains
that, and what it writes has the whole architecture again. Others, such as Mistral 3, have no causal class, and are
loaded whole, as Gemma 3 is.
"""

import re
from collections.abc import Iterable
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from rltrain.models.vision import is_vision_language

TOWERS = re.compile(r"model\.(?!language_model\b).*")
"""In a model that has a `model.language_model`, the names of what reads images or sound."""


def model_class(config: Any, multimodal: bool = False) -> Any:
    """The Auto class for this transformers config. `multimodal` asks for the towers where they would be left out."""
    with_towers = is_vision_language(config) or _lacks_causal_class(config) or (multimodal and drops_towers(config))
    return AutoModelForImageTextToText if with_towers else AutoModelForCausalLM


def _lacks_causal_class(config: Any) -> bool:
    """Whether only a multimodal class builds this config's causal language model."""
    kind, own_code = type(config), "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING and not own_code


def drops_towers(config: Any) -> bool:
    """Whether the causal class builds only the language model of this config."""
    # By its type's name, since vLLM has config classes of its own.
    kind = CONFIG_MAPPING[config.model_type] if config.model_type in CONFIG_MAPPING else type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    return causal.config_class is kind.sub_configs.get("text_config")


def named_for_multimodal(names: Iterable[str]) -> bool:
    """Whether these tensors come from a model in which the language model is one part."""
    return any("language_model" in name.split(".") for name in names)


def put_language_model(language: Any, multimodal: Any) -> None:
    """Gives the multimodal model the causal one's tensors, in place of its own, and its dtype."""
    if (rows := len(language.get_input_embeddings().weight)) != len(multimodal.get_input_embeddings().weight):
        multimodal.resize_token_embeddings(rows, mean_resizing=False)
    multimodal.get_decoder().load_state_dict(language.get_decoder().state_dict(), assign=True)
    head, tied = multimodal.get_output_embeddings(), is_tied(language)
    head.load_state_dict(language.get_output_embeddings().state_dict(), assign=True)
    if tied:
        head.weight = multimodal.get_input_embeddings().weight
    multimodal.config.tie_word_embeddings = multimodal.config.get_text_config().tie_word_embeddings = tied
    multimodal.to(language.dtype)
    for name in multimodal.config.sub_configs:  # The causal class reads its dtype from one of these.
        if part := getattr(multimodal.config, name, None):
            part.dtype = language.dtype


def is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def kept_in_fp32(model: Any) -> set[str]:
    """The names of the parameters that transformers never rounds to bfloat16, such as DeepSeek's routers."""
    marks = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    names = (name for name, _ in model.named_parameters() if ".lora_" not in name)
    return {name for name in names if any(mark in name.replace(".base_layer", "") for mark in marks)}
