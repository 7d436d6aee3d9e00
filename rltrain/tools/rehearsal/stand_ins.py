"""Stand-ins in a config: for the catalogue's Hub names, and for a reward's models and judges.

A user's own policy or data is never replaced. This loads torch only for a reward model.
"""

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
            if config.data.max_tokens:
                recipe.leave_out("data.max_tokens: it would have counted bytes")
            config.data.max_prompt_tokens = config.data.max_tokens = None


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


def stand_in_for_rewards(recipe: RehearsalRecipe, folder: Path, offline: bool) -> None:
    for term in recipe.config.reward.terms:
        if term.judge:
            recipe.leave_out(f"{term.key}.judge: {term.judge.base_url} was not contacted, and every mark was 0")
            term.judge, term.function = None, f"{__name__}:no_mark"
        elif term.model:
            from rltrain.tools.rehearsal.models import make_reward_model

            outline, tiny = outline_for(recipe, term.model, folder, offline), folder / f"reward-{term.name}"
            try:
                make_reward_model(outline or term.model, tiny, recipe.config.seed)
            except InputError as error:
                raise InputError(f"{term.key}.model: {error}") from None
            recipe.leave_out(f"The scores of {term.model}: a tiny random copy gave them, on the CPU")
            recipe.names[str(tiny)] = f"the tiny copy of {term.model}"
            term.model, term.device = str(tiny), "cpu"


def no_mark(response: str) -> float:
    return 0.0
