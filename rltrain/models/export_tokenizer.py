"""Writes what goes beside exported weights: the tokenizer, the processor and the generation config."""

import json
import shutil
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from rltrain.models.chat import Chat
from rltrain.models.downloads import quiet_transformers
from rltrain.models.files import find_file
from rltrain.models.loading import ModelInfo
from rltrain.models.tokenizer import PROCESSOR_FILES


def save_tokenizer(model: ModelInfo, chat: Chat, folder: Path, image_settings: Mapping[str, Any]) -> None:
    """With the run's chat template, and every token at which the run ended a turn."""
    with quiet_transformers():
        if model.vision:
            processor = copy(model.vision.processor)
            original = processor.image_processor
            processor.image_processor = type(original).from_dict(original.to_dict() | dict(image_settings))
            processor.chat_template = chat.tokenizer.chat_template
            processor.save_pretrained(folder)
        chat.tokenizer.save_pretrained(folder)
    for name in PROCESSOR_FILES if model.has_towers and not model.vision else ():
        if file := find_file(model.path, name):
            shutil.copyfile(file, folder / name)

    generation = {key: value for key, value in model.generation_config.items() if value is not None}
    generation.pop("_from_model_config", None)  # transformers would then prefer the end token in config.json.
    own = generation.get("eos_token_id", [])
    # Where nothing names a pad token, transformers pads with the first of these.
    ends = list(dict.fromkeys([*(own if isinstance(own, list) else [own]), *sorted(chat.stop_ids - chat.reserved_ids)]))
    if ends:
        generation["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(generation, indent=2) + "\n")
