"""Python objects in settings: a function, a class, an environment or data, given where a file would give a name.

Each becomes a name that carries its object. So settings stay text, which can be compared and stored; whatever is handed
the name has the object, in any process; and no table of objects is shared between runs.
"""

import functools
import re
from typing import Any

from rlgym.names import OBJECT_PREFIX, NamedObject
from rltrain import redaction
from rltrain.errors import describe
from rltrain.user_code import pickling, sources
from rltrain.user_code.fingerprint import Fingerprint

_DIGEST_CHARS = 12
_MAX_SECRET_CHARS = 4096


class PythonObject(NamedObject):
    """The name of an object that a setting was given, such as `python:score#1a2b3c4d5e6f`. It ends in a fingerprint."""

    fingerprint: Fingerprint | None = None
    """None for data, and in any process but the one that was given the object."""
    pickled: bytes | None = None

    @classmethod
    def of_code(cls, value: object) -> "PythonObject":
        """For what runs in workers. Raises ValueError if it cannot be sent to them."""
        named = cls.of_unsent_code(value)
        named.pickled = _dumps(value, named.fingerprint)
        return named

    @classmethod
    def of_unsent_code(cls, value: object) -> "PythonObject":
        """Only for its fingerprint and its source."""
        _hide_secrets(fingerprint := Fingerprint(value))
        named = cls._named(value, fingerprint)
        named.fingerprint = fingerprint
        return named

    @classmethod
    def of_data(cls, value: object) -> "PythonObject":
        """For rows, which only this process reads."""
        named = cls._named(value, Fingerprint(value))
        named.is_data = True
        return named

    @classmethod
    def _named(cls, value: object, fingerprint: Fingerprint) -> "PythonObject":
        named = cls(f"{OBJECT_PREFIX}{name_of(value)}#{fingerprint.digest[:_DIGEST_CHARS]}")
        named.value = value
        return named

    @functools.cached_property
    def value(self) -> Any:
        """In another process, it is unpickled when it is first used."""
        assert self.pickled
        return pickling.loads(self.pickled)

    @property
    def digest(self) -> str:
        return self.rpartition("#")[2]

    def source(self) -> str:
        """The text of the functions that are sent with it, without the values that they use."""
        codes = [function.__code__ for function in self.fingerprint.functions] if self.fingerprint else []
        texts = (text for code in codes if sources.is_users(code.co_filename) for text in sources.texts_of(code))
        return "\n\n".join(dict.fromkeys(texts))

    def __reduce__(self) -> tuple[Any, ...]:
        """Any pickler can then send a section of the settings that holds it."""
        return (str, (str(self),)) if self.is_data else (PythonObject, (str(self),), {"pickled": self.pickled})

    def __deepcopy__(self, memo: object) -> "PythonObject":
        return self


def name_of(value: Any) -> str:
    """Of a function or a class, or else of the object's class."""
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None)
    return re.sub(r"\W", "", name if isinstance(name, str) else "") or type(value).__name__


def without_fingerprints(text: str) -> str:
    """With each object's name cut down to what stays the same when its code is edited."""
    return re.sub(rf"({OBJECT_PREFIX}\w+)#[0-9a-f]+", r"\1", text)


def _hide_secrets(fingerprint: Fingerprint) -> None:
    """Keeps the keys that an object holds out of every message from here on."""
    for name, text in set(fingerprint.texts):
        if len(text) < _MAX_SECRET_CHARS and redaction.looks_secret(name, text):
            redaction.register(None, text)


def _dumps(value: object, fingerprint: Fingerprint | None) -> bytes:
    """Raises a ValueError that names the part which cannot be pickled."""
    try:
        return pickling.dumps(value)
    except Exception as error:
        cause = describe(error).rstrip(".")
        for path, kind in fingerprint.unpicklable[:1] if fingerprint else ():
            held = f"uses {' > '.join(path)}, which is" if path else "is or holds"
            cause = f"it {held} a {kind.__module__}.{kind.__qualname__}".replace(" builtins.", " ")
        raise ValueError(
            f"{name_of(value)} cannot be pickled for the run's worker processes: {cause}. Make that inside the "
            "function, or move the code to a file and name it as file.py:name"
        ) from None
