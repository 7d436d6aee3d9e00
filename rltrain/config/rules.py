"""What a rule about settings is, and how it is enforced. The rules themselves are methods of their sections.

A section's `rules` takes what it must know of other sections, or of the machine or the data. It yields a message for
each combination that cannot work, and a `NoEffect` for settings that nothing would read.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from rltrain.config.keys import flatten, is_planned_off, within
from rltrain.config.section import Section
from rltrain.errors import InputError


class NoEffect:
    """Settings, or whole sections, that nothing reads under `condition`. They must stay at their defaults."""

    def __init__(self, *keys: str, condition: str) -> None:
        self.keys, self.condition = keys, condition


Rules = Iterator[str | NoEffect]


class RootConfig(Section):
    """The base of `Config` and `ControlConfig`: all the settings of a run."""

    def enforce(self, rules: Iterable[str | NoEffect]) -> None:
        """Raises `InputError` for the first conflict or, if there is none, for the first setting without effect."""
        unread: list[NoEffect] = []
        for rule in rules:
            if isinstance(rule, str):
                raise InputError(rule)
            unread.append(rule)
        changed = [key for key, value in self.changed_settings().items() if not is_planned_off(key, value)]
        for rule in unread:
            for key in changed:
                if within(key, *rule.keys):
                    raise InputError(f"{key} has no effect {rule.condition}.")

    def changed_settings(self) -> dict[str, Any]:
        """The values that differ from their defaults, by dotted key."""
        defaults, values = self._defaults(), flatten(self.model_dump())
        return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}

    def _defaults(self) -> dict[str, Any]:
        return flatten(type(self)().model_dump())
