"""The types of the settings that Python may give an object for. Validation turns each object into a `PythonObject`."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from rlgym.names import is_object_name
from rltrain.config.section import as_list
from rltrain.errors import InputError
from rltrain.user_code.objects import PythonObject

DATA_IS_NAMED = {"data_is_named": True}
"""A validation context, for settings whose data objects have their names already, and whose strings are all sources."""

_WRITABLE = (type(None), int, float, str, bytes, date, time, timedelta, os.PathLike, dict, list, tuple, set, frozenset)
_DATA_KEYS = ("data.train", "data.test", "eval.datasets.path")
_PATH = re.compile(r"(/|~/|\.\.?[/\\]|[A-Z]:\\)\w.*|[^\n]*\.(jsonl?|parquet|[ct]sv|xlsx)", re.IGNORECASE)
_SOURCE_NAME = re.compile(r"[\w./\\-]+|\w+:\S.*")
"""As on the Hub, or a control run's `format:path`."""


def is_object(value: Any) -> bool:
    """Whether a settings file could not hold it."""
    return not isinstance(value, _WRITABLE) or callable(value)


def _name_code(value: Any) -> Any:
    """An object that has a name gets a new one, since what it uses may have been defined again."""
    if isinstance(value, PythonObject):
        return PythonObject.for_workers(value.value)
    return PythonObject.for_workers(value) if is_object(value) else value


def _name_arguments(value: Any) -> Any:
    if isinstance(value, dict):
        return {_name_code(key): _name_arguments(item) for key, item in value.items()}
    return type(value)(map(_name_arguments, value)) if type(value) in (list, tuple) else _name_code(value)


def _keeping_objects(value: Any, check_text: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would copy a subclass of `str` into a plain one."""
    return value if isinstance(value, PythonObject) else check_text(value)


def _name_data(value: Any, reads_texts: bool) -> Any:
    """A setting's value, with a name for each object in it. A list is one object if it holds rows, and not sources."""
    if type(value) in (list, tuple):
        if any(map(_is_row, value)) or (reads_texts and _are_prompts(value)):
            return PythonObject.of(value, is_data=True)
        return [_name_data(item, False) for item in value]
    if isinstance(value, PythonObject):
        return PythonObject.of(value.value, is_data=True)
    return PythonObject.of(value, is_data=True) if is_object(value) or isinstance(value, dict) else value


def _is_dataset_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping | list | tuple) and not _is_dataset_dict(item)


def _are_prompts(items: list[Any]) -> bool:
    """Strings are prompts if one could not name a source, and none is a path. A mixture is refused."""
    if not all(type(item) is str for item in items):
        return False
    texts = (item for item in items if item and not (_SOURCE_NAME.fullmatch(item) or _is_path(item)))
    if (prompt := next(texts, None)) is None:
        return False
    if path := next(filter(_is_path, items), None):
        raise ValueError(
            f"{path!r:.60} reads as a path, and {prompt!r:.60} as a prompt. For prompts, write each as "
            '{"prompt": ...}'
        )
    return True


def _is_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) or os.path.exists(text) or os.path.isdir(os.path.dirname(text))


def _as_sources(value: Any, info: ValidationInfo) -> Any:
    return as_list(value if info.context == DATA_IS_NAMED else _name_data(value, reads_texts=True))


_TextOrObject = Annotated[str, Field(min_length=1), WrapValidator(_keeping_objects)]
Code = Annotated[_TextOrObject, BeforeValidator(_name_code)]
"""The name of a function or a class or, from Python, the object."""
Arguments = Annotated[dict[str, Any], AfterValidator(_name_arguments)]
"""Keyword arguments for the user's code, which gets them through `rlgym.arguments.copy_args`."""
Sources = Annotated[list[_TextOrObject], BeforeValidator(_as_sources)]
"""Files, folders and Hub names or, from Python, the data. A list, or its one item."""


def with_named_data(settings: Mapping[str, Any], reads_texts: bool, prefix: str = "") -> dict[str, Any]:
    """Before settings are merged and searched for secrets, which would take rows and splits for more settings."""
    named = dict(settings)
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in _DATA_KEYS:
            try:
                named[name] = _name_data(value, reads_texts)
            except ValueError as error:
                raise InputError(f"{key}: {error}.") from None
        elif key in ("data", "eval") and isinstance(value, Mapping):
            named[name] = with_named_data(value, reads_texts, f"{key}.")
        elif key == "eval.datasets" and isinstance(value, list | tuple):
            named[name] = [with_named_data(s, reads_texts, f"{key}.") if isinstance(s, Mapping) else s for s in value]
    return named


def object_names(value: Any) -> Iterator[str]:
    """Those in a setting's value. One that was read from a file is plain text, and has lost its object."""
    if is_object_name(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from object_names(item)
