"""Puts a checkpoint's tensors back into their model, on the CPU. Both backends store them under transformers' names."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.megatron.families import families
from rltrain.backends.megatron.files import ModelFiles
from rltrain.backends.tensor_files import Piece, PieceReader, frozen_checksum, open_shards
from rltrain.config.adapter import INITIAL_ADAPTER, read_options
from rltrain.config.schema.data import ChatConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError
from rltrain.models.adapters import check_base
from rltrain.models.chat import Chat
from rltrain.models.experts import apart
from rltrain.models.export import auto_class_of, load_untrained, write_trained
from rltrain.models.export_tokenizer import save_tokenizer
from rltrain.models.image_processor import IMAGE_SETTINGS, image_settings
from rltrain.models.loading import ModelInfo, inspect_model
from rltrain.runs.model_card import history, write_card
from rltrain.tools.saved import SavedModel


def export_language(saved: SavedModel, model: ModelConfig, chat: ChatConfig, folder: Path, merge: bool) -> None:
    model, initial = model.model_copy(deep=True), Path(saved.name, "policy", INITIAL_ADAPTER)
    assert model.path
    if saved.form == "adapter":
        read_options(saved.name)
        model.lora.init = saved.name
    elif initial.is_dir():
        model.lora.init, model.lora.use_tokenizer = str(initial), saved.setting("model.lora.use_tokenizer") is not False
    try:
        info = inspect_model(model.path, model.trust_remote_code, model.lora)
    except InputError as error:
        moved = "" if Path(model.path).is_dir() else f" If the base of {saved.name} has moved, set model.path."
        raise InputError(f"{error}{moved}") from None
    own_chat = Chat(info.tokenizer, chat, info.stop_ids, info.vision)
    if saved.form == "adapter":
        check_base(saved.name, model.path)
        write_trained(load_untrained(model.path, model, merge), model.path, model, (), folder, merge)
    else:
        _write_checkpoint(saved, model, folder, whole=merge or not model.lora.rank)
    save_tokenizer(info, own_chat, folder, _image_settings(saved, info))
    if saved.form == "adapter":
        stages = history.of_adapter(saved.name, model.path)
    else:
        stages = history.of_checkpoint(Path(saved.name), model.path)
    write_card(folder, stages, auto_class_of(model.path, model.trust_remote_code, folder))


def _image_settings(saved: SavedModel, info: ModelInfo) -> dict[str, Any]:
    if not info.vision or saved.form == "adapter":  # An adapter's processor has its own.
        return {}
    if (recorded := Path(saved.name).parent.parent / IMAGE_SETTINGS).is_file():
        return dict(json.loads(recorded.read_bytes()))
    return image_settings(info.vision, (), saved.setting("data.max_image_side"))


def _write_checkpoint(saved: SavedModel, model: ModelConfig, folder: Path, whole: bool) -> None:
    assert model.path
    policy = Path(saved.name, "policy")
    stored = PieceReader(policy, "weights").shapes
    if saved.setting("model.lora.init") and not model.lora.init:  # It has no copy of that adapter.
        model.lora.target_modules = sorted({name.rpartition(".lora_")[0] for name in stored})
    network = load_untrained(model.path, model, whole)
    parameters = dict(network.model.named_parameters())
    on_megatron = saved.setting("trainer.backend") == "megatron"
    drafts, copies = _mtp_layers(model.path, network.model.config) if on_megatron and whole else ({}, {})

    shapes = {name: tuple(tensor.shape) for name, tensor in (parameters | drafts).items() if name in stored}
    frozen = frozen_checksum(tensor for name, tensor in parameters.items() if name not in stored)
    weights, _ = open_shards(policy, shapes, frozen)

    def read(name: str) -> Tensor:
        weights.read(name, whole := Piece(torch.empty(shapes[name])))
        return whole.tensor

    for name in drafts:
        if (source := copies.get(name, name)) in stored:
            drafts[name] = read(source)
    extra = {key: part.clone() for name, tensor in drafts.items() for key, part in apart(name, tensor).items()}
    trained = ((name, read(name)) for name in shapes if name in parameters)
    write_trained(network, model.path, model, trained, folder, whole, extra)


def _mtp_layers(path: str, config: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A Megatron run keeps the multi-token prediction layers, which transformers does not load, and may train them.

    Returns their tensors, and the originals of those that they repeat from the model.
    """
    family = families().get(config.model_type)
    if not (family and (prefixes := tuple(family.mtp_prefixes(config)))):
        return {}, {}
    files = ModelFiles(path)
    tensors = {name: files.rows(name) for name in sorted(files.stored) if name.startswith(prefixes)}
    return tensors, family.mtp_copies(config)
