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

_WORDS = re.compile(r"[A-Za-z_ ]*")
"""Under a name such as `password`, these are a label or a game's word, which a tool must be able to return."""


class PythonObject(NamedObject):
    """The name of an object that a setting was given, such as `python:score#1a2b3c4d5e6f`. It ends in a fingerprint."""

    fingerprint: Fingerprint
    """Only in the process that was given the object."""
    pickled: bytes | None = None

    @classmethod
    def of(cls, value: object, is_data: bool = False) -> "PythonObject":
        fingerprint = Fingerprint(value)
        named = cls(f"{OBJECT_PREFIX}{name_of(value)}#{fingerprint.digest}")
        named.value, named.fingerprint, named.is_data = value, fingerprint, is_data
        for name, text in () if is_data else fingerprint.texts:
            if not _WORDS.fullmatch(text) and redaction.looks_secret(name, text):
                redaction.register(None, text)
        return named

    @classmethod
    def for_workers(cls, value: object) -> "PythonObject":
        """Raises a ValueError that names the part which cannot be pickled."""
        named = cls.of(value)
        try:
            named.pickled = pickling.dumps(value)
        except Exception as error:
            cause = named.fingerprint.unpicklable or describe(error).rstrip(".")
            raise ValueError(
                f"{name_of(value)} cannot be pickled for the run's worker processes: {cause}. Make that inside the "
                "function, or move the code to a file and name it as file.py:name"
            ) from None
        return named

    @functools.cached_property
    def value(self) -> Any:
        """In another process, it is unpickled when it is first used."""
        assert self.pickled
        return pickling.loads(self.pickled)

    def source(self) -> str:
        """The text of the functions that are sent with it, without the values that they use."""
        codes = [function.__code__ for function in self.fingerprint.functions]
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
