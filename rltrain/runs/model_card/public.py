"""What a model card may show of a run's settings: no secret, no address, no absolute path and no user's name."""

import getpass
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

from rlgym.names import is_object_name
from rltrain.config.secrets import ARGUMENTS
from rltrain.redaction import looks_secret, redact
from rltrain.runs.model_card.stage import HUB_NAME
from rltrain.user_code.objects import without_fingerprints

WITHHELD = "(not shown)"
_SOURCES = ("path", "train", "test", "init", "teacher", "model", "load", "resume")
"""The last part of each setting that names a model or data."""
_CODE = ("id", "function", "filter", "advantage", "loss", "call_format")
_PRIVATE = ("base_url", "api_key_env", "prompt", "system_prompt", "template")
_TEMPLATE_ARGS = "template_args"
_OWN_ARGUMENTS = tuple(name for name in ARGUMENTS if name != _TEMPLATE_ARGS)
"""Their text may be anything, such as a password under any name."""
_REVISION = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(rf"models--([\w.-]+)[/\\]snapshots[/\\]({_REVISION.pattern})$")
_DATA_FILE = re.compile(r"\.(jsonl?|parquet|[ct]sv|xlsx)$", re.IGNORECASE)
_PATH = re.compile(
    r"(?:file://|(?<![\w/.:<~-]))(?:~[\w.-]*(?:/[\w.@+-]+)+|(?:/[\w.@+-]+){2,}|[A-Za-z]:(?:[/\\][\w.@+-]+){2,})"
)
_WORD = re.compile(r"""(?:([\w-]+)["']?\s*[:=]\s*["']?(?!//))?((?:Bearer )?[^\s"'`<>()\[\]{},;]+)""")
"""With the name that it is given to, as in `api_key: ...`."""


class PublicSettings:
    """`revisions` is the run's provenance. `hub` collects the names that turn out to be on the Hub."""

    def __init__(self, revisions: Mapping[str, str]) -> None:
        self._revisions = revisions
        self.hub: dict[str, str | None] = {}

    def setting(self, key: str, value: Any) -> dict[str, Any]:
        *sections, name = key.split(".")
        return {public_text(key): self._value(value, name, any(part in _OWN_ARGUMENTS for part in sections))}

    def _value(self, value: Any, key: str, is_argument: bool) -> Any:
        if isinstance(value, Mapping):
            inside = is_argument or key in _OWN_ARGUMENTS
            # A template's variable is text, even under a name such as `model`.
            items = ((str(name), key if key == _TEMPLATE_ARGS else str(name), item) for name, item in value.items())
            return {public_text(name): self._value(item, read_as, inside) for name, read_as, item in items}
        if isinstance(value, list | tuple):
            return [self._value(item, key, is_argument) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return WITHHELD if is_argument and looks_secret(key, str(value)) else value
        if is_argument or key in _PRIVATE or looks_secret(key, text := str(value)):
            return WITHHELD
        if is_object_name(text):
            return without_fingerprints(text)
        if key in _SOURCES:
            return self.source(text)
        file, _, name = text.rpartition(":")
        return f"{file_name(file)}:{name}" if key in _CODE and file.endswith(".py") else public_text(text)

    def source(self, name: str) -> str:
        """A name on the Hub, or the end of a path."""
        revision = self._revisions.get(name)
        if found := _SNAPSHOT.search(name):
            name, revision = found[1].replace("--", "/"), found[2]
        is_local = not _REVISION.fullmatch(revision) if revision else os.path.exists(name) or _DATA_FILE.search(name)
        if is_local or not re.fullmatch(HUB_NAME, name):
            form = re.match(r"\w\w+:(?!//)", name)  # A control run's `format:path`.
            return form[0] + file_name(name[form.end() :]) if form else file_name(name)
        self.hub[name] = revision
        return name


def file_name(path: str) -> str:
    """Its last part, with the folder's name where that alone would say nothing."""
    parts = PureWindowsPath(path).parts  # It takes both kinds of slash.
    count = 3 if parts[-2:-1] == ("checkpoints",) else 2 if parts[-1:] in [("model",), ("rollouts",)] else 1
    name = "/".join(part for part in parts[-count:] if not part.endswith("\\"))
    # A container's user is not the one whose home is mounted there.
    owners = {owner for folder, owner in pairwise(parts) if folder in ("home", "Users")}
    for user in sorted(_user_names() | owners, key=len, reverse=True):
        name = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "USER", name, flags=re.IGNORECASE)
    return _without_secrets(name)


def public_text(text: str) -> str:
    """Such as a stop string."""
    if len(home := os.path.expanduser("~")) > 1:  # Its name may have spaces.
        text = re.sub(rf"(?<![\w/]){re.escape(home)}\b", "~", text)
    return _PATH.sub(lambda found: file_name(found[0]), _without_secrets(text))


def _without_secrets(text: str) -> str:
    return _WORD.sub(_unless_secret, redact(text))


def _unless_secret(found: re.Match[str]) -> str:
    word = found[2].rstrip(".")
    return found[0].replace(word, "REDACTED") if word and looks_secret(found[1] or "", word) else found[0]


def _user_names() -> set[str]:
    names = {os.path.basename(os.path.expanduser("~"))}
    with suppress(KeyError, OSError):  # A container's user may have none.
        names.add(getpass.getuser())
    return names - {"", "root", "~"}
