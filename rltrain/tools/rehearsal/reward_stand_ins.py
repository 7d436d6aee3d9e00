"""What takes the place of a reward's costly terms: its models and its judges. Loads torch only for a model."""

from pathlib import Path

from rltrain.errors import InputError
from rltrain.tools.rehearsal.recipe import RehearsalRecipe
from rltrain.tools.rehearsal.stand_ins import outline_for


def stand_in_for_rewards(recipe: RehearsalRecipe, folder: Path, offline: bool) -> None:
    for term in recipe.config.reward.terms:
        key = term.key
        if term.judge:
            recipe.leave_out(f"{key}.judge: {term.judge.base_url} was not contacted, and every mark was 0")
            term.judge, term.function = None, f"{__name__}:no_mark"
        elif term.model:
            from rltrain.tools.rehearsal.models import make_reward_model

            outline, tiny = outline_for(recipe, term.model, folder, offline), folder / f"reward-{term.name}"
            try:
                make_reward_model(outline or term.model, tiny, recipe.config.seed)
            except InputError as error:
                raise InputError(f"{key}.model: {error}") from None
            recipe.leave_out(f"The scores of {term.model}: a tiny random copy gave them, on the CPU")
            recipe.names[str(tiny)] = f"the tiny copy of {term.model}"
            term.model, term.device = str(tiny), "cpu"


def no_mark(response: str) -> float:
    return 0.0
