"""Puts a checkpoint's tensors back into their model, on the CPU. Both backends store them under transformers' names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.megatron.family import families
from rltrain.backends.megatron.files import ModelFiles
from rltrain.backends.tensor_files import Piece, PieceReader, frozen_checksum, open_shards
from rltrain.commands.saved import Saved
from rltrain.config.schema.data import ChatConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError
from rltrain.models.chat import Chat
from rltrain.models.experts import apart
from rltrain.models.export import load_untrained, write_trained
from rltrain.models.loading import inspect_model


def export_language(saved: Saved, model: ModelConfig, chat: ChatConfig, folder: Path, merge: bool) -> None:
    assert model.path
    try:
        base = inspect_model(model.path, model.trust_remote_code)
    except InputError as error:
        raise InputError(f"{error} If the base of {saved.name} has moved, set model.path.") from None
    tokenizer, whole = Chat(base.tokenizer, chat, base.stop_ids).tokenizer, merge or not model.lora.rank
    if saved.form == "adapter":
        write_trained(load_untrained(model.path, model, whole), (), folder, whole)
    else:
        _write_checkpoint(saved, model.model_copy(deep=True), folder, whole)
    tokenizer.save_pretrained(folder)


def _write_checkpoint(saved: Saved, model: ModelConfig, folder: Path, whole: bool) -> None:
    assert model.path
    policy = Path(saved.name, "policy")
    stored = PieceReader(policy, "weights").shapes
    if saved.setting("model.lora.init"):
        model.lora.target_modules = sorted({name.rpartition(".lora_")[0] for name in stored})
    network = load_untrained(model.path, model, whole)
    parameters = dict(network.model.named_parameters())
    on_megatron = saved.setting("trainer.backend") == "megatron"
    drafts = _mtp_layers(model.path, network.model.config) if on_megatron and whole else {}

    shapes = {name: tuple(tensor.shape) for name, tensor in (parameters | drafts).items() if name in stored}
    frozen = frozen_checksum(tensor for name, tensor in parameters.items() if name not in stored)
    weights, _ = open_shards(policy, shapes, frozen)

    def read(name: str) -> Tensor:
        weights.read(name, whole := Piece(torch.empty(shapes[name])))
        return whole.tensor

    copies = _mtp_copies(network.model.config)
    for name in drafts:
        if (source := copies.get(name, name)) in stored:
            drafts[name] = read(source)
    extra = {key: part.clone() for name, tensor in drafts.items() for key, part in apart(name, tensor).items()}
    write_trained(network, ((name, read(name)) for name in shapes if name in parameters), folder, whole, extra)


def _mtp_prefixes(config: Any) -> list[str]:
    family = families().get(config.model_type)
    if not (family and family.mtp):
        return []
    return [f"{family.mtp.prefix(config, index)}." for index in range(getattr(config, "num_nextn_predict_layers", 0))]


def _mtp_layers(path: str, config: Any) -> dict[str, Tensor]:
    """A Megatron run keeps the multi-token prediction layers, which transformers does not load, and may train them."""
    if not (prefixes := tuple(_mtp_prefixes(config))):
        return {}
    files = ModelFiles(path)
    return {name: files.rows(name) for name in sorted(files.stored) if name.startswith(prefixes)}


def _mtp_copies(config: Any) -> dict[str, str]:
    """The tensors that those layers repeat from the model, and their originals."""
    return {
        prefix + copy: original
        for prefix in _mtp_prefixes(config)
        for copy, original in getattr(families()[config.model_type].mtp, "copies", {}).items()
    }
