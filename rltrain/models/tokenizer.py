"""A model's tokenizer, processor and generation config. Those saved with an adapter replace its base's."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoTokenizer
from transformers.utils import GENERATION_CONFIG_NAME

from rltrain.errors import InputError
from rltrain.models.downloads import loading
from rltrain.models.files import find_file
from rltrain.models.vision import VisionProcessor, is_vision_language

if TYPE_CHECKING:
    from rltrain.config.schema.model import LoraConfig

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json")


def tokenizer_folder(lora: LoraConfig | None) -> Path | None:
    """That of the adapter whose files go before the base's."""
    return Path(os.path.expanduser(lora.init)) if lora and lora.init and lora.use_tokenizer else None


def load_vision(path: str, config: Any, trust_remote_code: bool, adapter: Path | None) -> VisionProcessor | None:
    """`config` is transformers', of the model at `path`."""
    if not is_vision_language(config):
        return None
    source = str(adapter) if adapter and _has(adapter, PROCESSOR_FILES) and _has(adapter, _VOCABULARIES) else path
    with loading(source):
        vision = VisionProcessor(source, config, trust_remote_code)
        processor = vision.processor
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if adapter and source == path:
        processor.tokenizer = _of_adapter(adapter, processor.tokenizer, trust_remote_code)
    return vision


def load_tokenizer(path: str, trust_remote_code: bool, adapter: Path | None) -> Any:
    with loading(path):
        # A base need not have a tokenizer, if its adapter brings one.
        brought = adapter and _has(adapter, _VOCABULARIES)
        tokenizer: Any = None if brought else _read_tokenizer(path, trust_remote_code)
    tokenizer = _of_adapter(adapter, tokenizer, trust_remote_code) if adapter else tokenizer
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{path} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def _read_tokenizer(path: str, trust_remote_code: bool) -> Any:
    tekken = find_file(path, "tekken.json")
    if tekken and not find_file(path, "tokenizer.json"):  # As Mistral Small 3.2. This also makes it a chat template.
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        template = find_file(path, "chat_template.jinja")
        return convert_tekken_tokenizer(str(tekken), template.read_text(encoding="utf-8") if template else None)
    # Given Mistral's own file, transformers would use mistral-common, which has no chat template. That file's way of
    # splitting text is the right one, and the tokenizer.json of Mistral Small 3.1 has another.
    options = {"mistral_format": False, "fix_mistral_regex": True} if tekken else {}
    tokenizer: Any = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code, **options)
    if not tokenizer.chat_template and (of_processor := find_file(path, "chat_template.json")):
        tokenizer.chat_template = json.loads(of_processor.read_bytes())["chat_template"]
    return tokenizer


def _of_adapter(adapter: Path, of_base: Any, trust_remote_code: bool) -> Any:
    with loading(str(adapter)):
        if _has(adapter, _VOCABULARIES):
            return _read_tokenizer(str(adapter), trust_remote_code)
        options, template = adapter / "tokenizer_config.json", adapter / "chat_template.jinja"
        stored = json.loads(options.read_bytes()) if options.is_file() else {}
        if template.is_file():
            stored["chat_template"] = template.read_text(encoding="utf-8")
        of_base.chat_template = stored.get("chat_template") or of_base.chat_template
        if end := stored.get("eos_token"):
            end = end["content"] if isinstance(end, dict) else end
            if end not in of_base.get_vocab():
                raise InputError(f"{adapter} has no tokenizer.json, and its base's has no {end}. Save the tokenizer.")
            of_base.eos_token = end
        return of_base


def read_generation_config(path: str, adapter: Path | None) -> dict[str, Any]:
    """As in the file, which may hold settings that transformers reads but would refuse to write."""
    file = (adapter and find_file(str(adapter), GENERATION_CONFIG_NAME)) or find_file(path, GENERATION_CONFIG_NAME)
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged: {error}") from None


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
