"""Replaces the catalogue's Hub names in a config. A user's own model or data is never replaced."""

import os
from pathlib import Path

from rltrain.config.schema import Config
from rltrain.config.schema.data import DataConfig
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.data.rows import read_rows
from rltrain.errors import InputError
from rltrain.tools.rehearsal.catalogue import LISTED, write_outline
from rltrain.tools.rehearsal.problems import DATA, PublicData
from rltrain.tools.rehearsal.recipe import RehearsalRecipe

_SPLITS = ("train", "test")


def stand_in_for_data(recipe: RehearsalRecipe, folder: Path, offline: bool) -> None:
    """`offline` does not try the Hub."""
    for name, data in DATA.items():
        for section, sources in reading(recipe.config, data):
            if offline or not _loads(data, section.split):
                sources[0], section.subset = data.write_stand_in(folder / name), None
                why = "" if offline else ", which did not load"
                recipe.leave_out(f"{data.hub_name}{why}: generated problems with the same columns stood in")


def reading(config: Config, data: PublicData) -> list[tuple[DataConfig | EvalSetConfig, list[str]]]:
    """Each section that names it, with its list of sources. Not one with a mistake, which a stand-in would hide."""
    sections: list[tuple[DataConfig | EvalSetConfig, list[str]]] = [(config.data, config.data.train)]
    sections += [(dataset, dataset.path) for dataset in config.eval.datasets]
    named = [data.hub_name], data.subset
    return [(s, paths) for s, paths in sections if (paths, s.subset) == named and s.split in _SPLITS]


def _loads(data: PublicData, split: str) -> bool:
    try:
        return bool(read_rows(data.hub_name, split, data.subset))
    except InputError:
        return False


def stand_in_for_models(recipe: RehearsalRecipe, folder: Path, offline: bool) -> None:
    """With folders that have the real shape, and no weights."""
    config = recipe.config
    for section, key in recipe.model_paths:
        if outline := outline_for(recipe, getattr(section, key), folder, offline):
            setattr(section, key, outline)
            if config.data.max_prompt_tokens:
                recipe.leave_out("data.max_prompt_tokens: it would have counted bytes")
            config.data.max_prompt_tokens = None


def outline_for(recipe: RehearsalRecipe, name: str, folder: Path, offline: bool) -> str | None:
    """None where the model's own files serve."""
    if name not in LISTED or (not offline and _downloads(name)):
        return None
    outline, why = write_outline(name, folder / os.path.basename(name)), "" if offline else ", which did not download"
    recipe.names[outline] = name
    recipe.leave_out(
        f"The tokenizer and chat template of {name}{why}: its shape is from rltrain's own list, "
        "and a byte stood in for a token"
    )
    return outline


def _downloads(name: str) -> bool:
    from huggingface_hub import hf_hub_download

    try:
        return bool(hf_hub_download(name, "config.json"))
    except Exception:
        return False
