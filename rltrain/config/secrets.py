"""Keeps keys and passwords out of stored settings: a setting names a variable, as `env:NAME`, and holds no secret."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rltrain import redaction
from rltrain.errors import InputError
from rltrain.redaction import ENV_REFERENCE, snake_case

_SECRET_PARAMETER = re.compile(r"(key|token|secret|pass(word|wd)?|pwd|auth|sig|signature|^code)$")
_UNBROKEN_KEY = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}")
ARGUMENTS = ("args", "advantage_args", "loss_args", "template_args", "vllm")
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
    return not isinstance(value, Secret) and redaction.looks_secret(key, value)


def has_key_in_query(address: str) -> bool:
    """A parameter of an address is seldom anything else, so its name or its form is enough."""
    return any(
        _SECRET_PARAMETER.search(snake_case(name))
        or is_secret(name, value or name)
        or _UNBROKEN_KEY.search(value or name)
        for name, value in parse_qsl(urlsplit(address).query, keep_blank_values=True)
    )


def resolve(settings: Any) -> Any:
    """With each `env:NAME` among the arguments read from the environment. Refuses a secret that is written out."""

    def read(key: str, value: str) -> str:
        if is_secret(key, value):
            raise InputError(
                f"{key} holds a secret, which would be saved with the run. Put it in an environment variable, and "
                f"write env:{snake_case(key).upper()} in its place."
            )
        named = None if isinstance(value, Secret) else ENV_REFERENCE.fullmatch(value)
        return Secret.of(named[1], os.environ.get(named[1], "")) if named else value

    return _with_texts(settings, read)


def adopt(settings: Any) -> Any:
    """For stored settings that hold a secret written out. It still serves, and is not written again."""
    return _with_texts(settings, lambda k, text: Secret.of(snake_case(k).upper(), text) if is_secret(k, text) else text)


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
