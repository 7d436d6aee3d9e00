"""One of verl's command lines, and what became of each key in it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import yaml

from rltrain.compat.verl.hydra import parse_value
from rltrain.config.keys import flatten
from rltrain.errors import InputError

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "model", "rollout"))

_FLAGS = {"--config-name": "-cn", "--config-path": "-cp", "--cfg": "-c"}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Command:
    """A verl command line under translation. Each key ends up translated, not needed or refused."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.settings: dict[str, Any] = {}
        """Ours, by dotted key."""
        self.overrides: list[str] = []
        """Our own `key=value` settings among verl's, which win."""
        self.notices: list[str] = []
        self.known: set[str] = set()
        """The keys that were looked for."""
        self.typed: dict[str, str] = {}
        self._given: dict[str, Any] = {}
        self._translated: dict[str, str] = {}
        self._not_needed: dict[str, str] = {}
        self._refused: dict[str, str] = {}
        rest = (argument.strip() for argument in arguments if argument.strip())
        for argument in rest:
            key, equals, text = argument.partition("=")
            if flag := next((long for long, short in _FLAGS.items() if key in (long, short)), None):
                key, equals, text = flag, "=", text if equals else next(rest, "")
            self._add(key.lstrip("+"), equals, text)
        self.only_prints = self.choose("--cfg", {None: False, "job": True}, None, "prints these settings and stops")

    def _add(self, key: str, equals: str, text: str) -> None:
        if key.startswith("~"):
            self._refused[key] = "a key cannot be deleted. Give it a value."
        elif not (equals and key):
            self._refused[key or text] = "verl's settings are written key=value."
        else:
            self.typed[key] = text
            try:
                self._given |= flatten({key: parse_value(text)})
            except ValueError as error:
                self._refused[key] = f"{error}."

    def peek(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """Its value, of `kind` or of the default's type. Null counts as left out."""
        self.known.add(key)
        value, kind = self._given.get(key), kind or type(default)
        if value is None or value == "":
            return default
        if kind is list and not isinstance(value, list):
            value = [value]
        elif kind in (float, str) and type(value) in (int, float):
            value = kind(value)
        if kind in _KINDS and type(value) is not kind:
            self.refuse(key, f"it should be {_KINDS[kind]}.")
            return default
        return value

    def take(self, key: str, default: Any, into: str, kind: type | None = None) -> Any:
        """As `peek`, for a key that counts as translated. `into` says to what."""
        if key in self._given:
            self._translated[key] = into
        return self.peek(key, default, kind)

    def copy(self, key: str, default: Any, setting: str, kind: type | None = None) -> Any:
        """For a key that means just what one of our settings does."""
        if (value := self.take(key, default, setting, kind)) is not None:
            self.settings[setting] = value
        return value

    def choose(self, key: str, options: Mapping[Any, Any], default: Any, into: str, advice: str = "") -> Any:
        value = self.take(key, default, into, str)
        if value not in options:
            self.refuse(key, f"use {', '.join(filter(None, options))}. {advice}".strip())
        return options.get(value, options[default])

    def take_all(self, prefix: str, into: str) -> dict[str, Any]:
        keys = self.unsettled(f"{prefix}.*")
        return {key.removeprefix(f"{prefix}."): self.take(key, None, into, object) for key in keys}

    def is_null(self, key: str) -> bool:
        return key in self._given and self._given[key] is None

    def is_skipped(self, key: str) -> bool:
        return key in self._not_needed

    def unsettled(self, *patterns: str) -> list[str]:
        settled = self._translated | self._not_needed | self._refused
        return [key for key in self._given if key not in settled and any(fnmatchcase(key, p) for p in patterns)]

    def skip(self, reason: str, *patterns: str) -> None:
        self._not_needed |= dict.fromkeys(self.unsettled(*patterns), reason)

    def refuse(self, key: str, advice: str) -> None:
        self._refused[f"{key}={self._given[key]!s:.60}" if key in self._given else key] = advice
        self._translated[key] = "refused"

    def pass_on(self, key: str) -> None:
        """For one of our own settings."""
        self.overrides.append(f"{key}={self.typed[key]}")
        self._translated |= dict.fromkeys(self.unsettled(key, f"{key}.*"), "itself: it is a setting of rltrain's")
        self._refused.pop(key, None)

    def raise_refusals(self) -> None:
        if self._refused:
            lines = "".join(f"\n  {key}: {advice}" for key, advice in self._refused.items())
            raise InputError(f"This verl command cannot be translated:{lines}")

    def describe(self, settings: Mapping[str, Any]) -> str:
        """A config file that holds `settings`, under comments on every key that was given."""
        width = max(map(len, self._translated), default=0)
        lines = ["Translated from verl:", *(f"  {key:{width}} -> {into}" for key, into in self._translated.items())]
        reasons = defaultdict(list)
        for key, reason in self._not_needed.items():
            reasons[reason].append(key)
        for reason, keys in reasons.items():
            lines += [f"Not needed here, since {reason}:", *(f"  {key}" for key in keys)]
        comments = "".join(f"# {line}\n" for line in "\n".join([*lines, *self.notices]).splitlines())
        return comments + yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
