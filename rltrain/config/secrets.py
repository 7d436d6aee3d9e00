"""Keeps keys and passwords out of stored settings: a setting names a variable, as `env:NAME`, and holds no secret."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rltrain import redaction
from rltrain.errors import InputError

_REFERENCE = re.compile(r"env:([A-Z_][A-Z0-9_]*)")
_SECRET_NAME = re.compile(
    r"(^|_)(api_?key|(access|auth|private|secret|subscription|license)_?key|password|passwd|credentials?|authorization"
    r"|client_secret|(access|api|auth|bearer|hf|hub|refresh|session)_?token)s?$"
)
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(key|token|secret|auth)s?$")
"""Such as `answer_key`, `stop_token` or a game's `secret`. The value decides."""
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=_.-]{20,}")
_SECRET_VALUE = re.compile(
    r"(sk-|sk_live_|hf_|ghp_|github_pat_|gsk_|xox[bp]-|AIza|tml-)(?=.*[\dA-Z])[\w-]{16,}|Bearer \S{8,}"
    r"|\w+://[^\s/@:]*:[^\s/@]+@\S+|\w+://\S*[?&](api[_-]?key|key|(access_)?token|sig)=[^\s&]{8,}\S*"
)
_SECRET_PARAMETER = re.compile(r"(key|token|secret|pass(word|wd)?|pwd|auth|sig|signature|^code)$")
_UNBROKEN_KEY = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}")
_STRING = re.compile(rb"""(?<=["'])(?:Bearer )?[^\s"'{\x80-\xff]{8,}(?=["'])""")
_ASSIGNED_NAME = re.compile(rb"""([\w-]+)["'\]]*(?:: \w+)?\s*[:=,]\s*["']\Z""")
"""As in `key = "`, `key: str = "`, `"key": "` and `getenv("KEY", "`."""
_NAME_REACH = 80
_PLACEHOLDERS = ("", "empty", "none", "dummy", "unused")
"""What clients are given for a server that asks for no key."""
ARGUMENTS = ("args", "template_args", "vllm")
"""The settings whose keys are the user's own."""


class Secret(str):
    """The value of an environment variable, which is stored and shown as `env:NAME`."""

    variable: str

    @classmethod
    def of(cls, variable: str, value: str) -> "Secret":
        secret = cls(value)
        secret.variable = variable
        redaction.register(variable, value)
        return secret

    def __reduce__(self) -> tuple[object, ...]:
        """A worker that is sent one learns to redact it."""
        return Secret.of, (self.variable, str(self))

    def __repr__(self) -> str:
        return repr(f"env:{self.variable}")


def is_secret(key: str, value: str) -> bool:
    """Whether the setting `key` would store a key or a password."""
    if isinstance(value, Secret) or _REFERENCE.fullmatch(value) or value.lower() in _PLACEHOLDERS:
        return False
    name = _words(key)
    if _SECRET_VALUE.fullmatch(value) or (_SECRET_NAME.search(name) and not os.path.isfile(value)):
        return True
    if _MAYBE_SECRET_NAME.search(name) and _RANDOM_TEXT.fullmatch(value) and not os.path.exists(value):
        return True
    # The shell has put it there.
    keys = [os.environ[name] for name in os.environ if _names_a_key(name.lower())] if len(value) >= 8 else []
    return any(
        value == key or (key in value and _RANDOM_TEXT.fullmatch(key) and not os.path.exists(key)) for key in keys
    )


def without_secrets(source: bytes) -> bytes:
    """A source file with REDACTED in place of each string that would be refused as a setting."""

    def replace(found: re.Match[bytes]) -> bytes:
        name = _ASSIGNED_NAME.search(source, max(found.start() - _NAME_REACH, 0), found.start())
        return b"REDACTED" if is_secret(name[1].decode() if name else "", found[0].decode()) else found[0]

    return _STRING.sub(replace, source)


def has_key_in_query(address: str) -> bool:
    """A parameter of an address is seldom anything else, so its name or its form is enough."""
    return any(
        _SECRET_PARAMETER.search(_words(name)) or is_secret(name, value or name) or _UNBROKEN_KEY.search(value or name)
        for name, value in parse_qsl(urlsplit(address).query, keep_blank_values=True)
    )


def _names_a_key(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _MAYBE_SECRET_NAME.search(name)) and "credential" not in name


def _words(key: str) -> str:
    """The last part of a dotted key, with `apiKey` and `X-Api-Key` spelt as `api_key` is."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.rpartition(".")[2]).lower()


def resolve(settings: Any) -> Any:
    """With each `env:NAME` among the arguments read from the environment. Refuses a secret that is written out."""

    def read(key: str, value: str) -> str:
        if is_secret(key, value):
            raise InputError(
                f"{key} holds a secret, which would be saved with the run. Put it in an environment variable, and "
                f"write env:{_words(key).upper()} in its place."
            )
        named = None if isinstance(value, Secret) else _REFERENCE.fullmatch(value)
        return Secret.of(named[1], os.environ.get(named[1], "")) if named else value

    return _with_texts(settings, read)


def adopt(settings: Any) -> Any:
    """For stored settings that hold a secret written out. It still serves, and is not written again."""
    return _with_texts(settings, lambda k, text: Secret.of(_words(k).upper(), text) if is_secret(k, text) else text)


def hidden(values: Any) -> Any:
    """With `env:NAME` in place of each secret."""
    return _with_texts(values, lambda _, text: f"env:{text.variable}" if isinstance(text, Secret) else text, True)


def find(values: Any) -> Iterator[Secret]:
    if isinstance(values, Secret):
        yield values
    elif isinstance(values, Mapping | list | tuple):
        for item in values.values() if isinstance(values, Mapping) else values:
            yield from find(item)


def _with_texts(value: Any, change: Callable[[str, str], str], is_argument: bool = False, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {
            name: _with_texts(item, change, is_argument or name in ARGUMENTS, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_with_texts(item, change, is_argument, key) for item in value)
    return change(key, value) if is_argument and isinstance(value, str) else value
