"""Copies the `args` of an environment or a tool, so that no two that are built from them share a list or a dict."""

from typing import Any

from rlgym import names


def copy_args(value: Any) -> Any:
    """An object's name gives way to the object. That is not copied, since it may be large or impossible to copy."""
    if type(value) is dict:
        return {copy_args(key): copy_args(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_args, value))
    return names.load(value) if names.is_object_name(value) else value
