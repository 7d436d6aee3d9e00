"""Recognises secrets, and takes them out of text. Text is redacted before it is cut, as a cut may split one."""

import os
import re

_MIN_LENGTH = 8
"""Anything shorter also occurs by chance."""
_KEY_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)$")
_KEY_VALUE = re.compile(r"(?![/~])(?=.*\d)\S{12,}")
"""Not a path, a word or a phrase, which a variable of such a name may hold too."""
ENV_REFERENCE = re.compile(r"env:([A-Z_][A-Z0-9_]*)")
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
_STRING = re.compile(rb"""(?<=["'])(?:Bearer )?[^\s"'{\x80-\xff]{8,}(?=["'])""")
_ASSIGNED_NAME = re.compile(rb"""([\w-]+)["'\]]*(?:: \w+)?\s*[:=,]\s*["']\Z""")
"""As in `key = "`, `key: str = "`, `"key": "` and `getenv("KEY", "`."""
_NAME_REACH = 80
_PLACEHOLDERS = ("", "empty", "none", "dummy", "unused")
"""What clients are given for a server that asks for no key."""

_replacements: dict[str, str] = {}


def register(variable: str | None, value: str) -> None:
    """From here on, `redact` puts `env:NAME` or REDACTED in place of the value, also where `repr` has escaped it."""
    if len(value := value.strip()) >= _MIN_LENGTH:
        _replacements.update(dict.fromkeys((value, repr(value)[1:-1]), f"env:{variable}" if variable else "REDACTED"))


def unnamed_secrets() -> list[str]:
    """Those that no variable holds, which another process knows only if it is told."""
    return [value for value, replacement in _replacements.items() if replacement == "REDACTED"]


def redact(text: str) -> str:
    """For a message that may repeat a secret, such as an exception from the user's code."""
    for variable in filter(_KEY_VARIABLE.search, list(os.environ)):  # That code may read a key by itself.
        if _KEY_VALUE.fullmatch(value := os.environ.get(variable, "")) and value not in _replacements:
            register(variable, value)
    for value in sorted(_replacements, key=len, reverse=True):  # An address may hold a key that is a secret of its own.
        text = text.replace(value, _replacements[value])
    return text


def excerpt(value: object) -> str:
    """The start of the `repr` of what the user's code returned."""
    return redact(repr(value))[:80]


def looks_secret(key: str, value: str) -> bool:
    """Whether `value`, held by a setting or a variable called `key`, is a key or a password."""
    if ENV_REFERENCE.fullmatch(value) or value.lower() in _PLACEHOLDERS:
        return False
    name = snake_case(key)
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
        return b"REDACTED" if looks_secret(name[1].decode() if name else "", found[0].decode()) else found[0]

    return _STRING.sub(replace, source)


def _names_a_key(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _MAYBE_SECRET_NAME.search(name)) and "credential" not in name


def snake_case(key: str) -> str:
    """The last part of a dotted key, with `apiKey` and `X-Api-Key` spelt as `api_key` is."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.rpartition(".")[2]).lower()
