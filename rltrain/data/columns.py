"""The names under which data keeps its prompts, reference answers and environments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

PROMPTS = ("prompt", "messages", "question", "problem")
ANSWERS = ("reward_model.ground_truth", "reward_spec.ground_truth", "answer", "ground_truth", "label", "solution")
OPTIONAL_ANSWERS = ("reward_model.ground_truth", "reward_spec.ground_truth", "label", "solution")
"""Those of verl, SkyRL, slime and TRL, which all let a row go without."""
TOOLS = ("tools", "extra_info.tools")
IMAGES = ("images", "image")


@dataclass(frozen=True)
class ColumnKeys:
    """The names that the settings give to the columns of prompts, reference answers and environments."""

    prompt: str | None = None
    answer: str | None = None
    env: str | None = None
    is_graded: ClassVar[bool] = True
    """Whether a reward compares the answers, so that white space around one and a comma in a number matter."""

    @property
    def prompts(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else PROMPTS

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer,) if self.answer else ANSWERS

    @property
    def kinds(self) -> tuple[str, ...]:
        """Rows that differ in one of these may need another environment or reward."""
        return (*([self.env] if self.env else []), "env_class", "data_source")


def spelling(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name or, failing one, the only one that differs in case or outer spaces alone."""
    alike = [column for column in columns if str(column).strip().casefold() == name.strip().casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def kinds_of_rows(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[str]:
    """A text for each row, which differs where those columns do."""
    spelt = {names: [spelling(column, names) or column for column in columns] for names in set(map(tuple, rows))}
    return [str([*map(row.get, spelt[tuple(row)])]) for row in rows]
