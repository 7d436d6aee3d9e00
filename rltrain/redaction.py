"""Takes the secrets that this process knows out of text. Text is redacted before it is cut, as a cut may split one."""

import os
import re

_MIN_LENGTH = 8
"""Anything shorter also occurs by chance."""
_KEY_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)$")
_KEY_VALUE = re.compile(r"(?![/~])(?=.*\d)\S{12,}")
"""Not a path, a word or a phrase, which a variable of such a name may hold too."""

_variables: dict[str, str] = {}


def register(variable: str, value: str) -> None:
    """From here on, `redact` puts `env:NAME` in place of the value, also where `repr` has escaped it."""
    if len(value := value.strip()) >= _MIN_LENGTH:
        _variables.update(dict.fromkeys((value, repr(value)[1:-1]), variable))


def redact(text: str) -> str:
    """For a message that may repeat a secret, such as an exception from the user's code."""
    for variable in filter(_KEY_VARIABLE.search, list(os.environ)):  # That code may read a key by itself.
        if _KEY_VALUE.fullmatch(value := os.environ.get(variable, "")) and value not in _variables:
            register(variable, value)
    for value in sorted(_variables, key=len, reverse=True):  # An address may hold a key that is a secret of its own.
        text = text.replace(value, f"env:{_variables[value]}")
    return text


def excerpt(value: object) -> str:
    """The start of the `repr` of what the user's code returned."""
    return redact(repr(value))[:80]
