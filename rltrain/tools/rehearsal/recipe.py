"""A config that is being changed for a rehearsal, and the record of what each change gives up."""

from dataclasses import dataclass, field
from typing import Any

from rltrain.config.schema import Config


@dataclass
class RehearsalRecipe:
    """A copy of the user's config, which the rehearsal shrinks step by step."""

    config: Config
    gaps: list[str] = field(default_factory=list)
    """What the rehearsal does not exercise."""
    names: dict[str, str] = field(default_factory=dict)
    """What each temporary folder stands for."""

    @classmethod
    def of(cls, config: Config) -> "RehearsalRecipe":
        return cls(config.model_copy(deep=True))

    def leave_out(self, what: str) -> None:
        if what not in self.gaps:
            self.gaps.append(what)

    def in_the_users_words(self, message: str) -> str:
        for folder, name in reversed(self.names.items()):
            message = message.replace(folder, name)
        return message

    @property
    def model_paths(self) -> list[tuple[Any, str]]:
        """Each section that names a model, and its field that does. Reward models are apart."""
        config = self.config
        places: list[tuple[Any, str]] = [(config.model, "path"), (config.critic, "path"), (config.distill, "teacher")]
        places += [(group, "model") for group in config.rollout.engine_groups]
        return [(section, name) for section, name in places if getattr(section, name)]
