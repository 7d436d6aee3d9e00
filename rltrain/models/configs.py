"""Reads a model's config without running more of its own code than is needed."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from rltrain.config.adapter import base_of, local_adapter
from rltrain.models.downloads import loading


def read_config(path: str, trust_remote_code: bool) -> Any:
    """transformers' own kind of config where it has one: a model may ship code for its tokenizer's sake alone."""
    path = base_of(local_adapter(path))
    with loading(path):
        if PreTrainedConfig.get_config_dict(path)[0].get("model_type") not in CONFIG_MAPPING:
            return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    vars(config).pop("auto_map", None)
    return config
