"""Copies the `args` of an environment or a tool, so that no two that are built from them share a list or a dict."""

from typing import Any


def copy_args(value: Any) -> Any:
    """Any other object stays itself, since it may be large or impossible to copy."""
    if type(value) is dict:
        return {key: copy_args(item) for key, item in value.items()}
    return list(map(copy_args, value)) if type(value) is list else value
