"""Brings tool schemas, and messages with calls, into the one form that chat templates get, whatever they came from."""

from typing import Any

from rlgym.text.env import Message
from rltrain.data.cells import read_cell

Schema = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"}
_FUNCTION_KEYS = {"type", "name", "description", "parameters", "input_schema", "strict"}
_OUTER_KEYS = ("type", "function")
_MAY_BE_NULL = ("default", "const")


def standard_message(given: Message, is_padded: bool = False) -> Message:
    """Without empty keys, which a template would take for content, and with each call's arguments as an object.

    In a message that `is_padded`, a null argument is some other call's. Raises ValueError for a call that is not one.
    """
    message = {name: item for name, item in given.items() if item is not None and item != []}
    message["content"] = message.get("content", "")
    message["role"] = _ROLES.get(message["role"], message["role"])
    if calls := _parsed(message.get("tool_calls") or message.pop("function_call", None)):
        message["tool_calls"] = [_standard_call(_parsed(call), is_padded) for call in _listed(calls)]
    else:
        message.pop("tool_calls", None)
    return message


def _standard_call(call: Any, is_padded: bool) -> dict[str, Any]:
    function = _parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'a tool call should have a function with a "name" and "arguments", not {call!r:.80}')
    arguments = function.get("arguments") or {}
    # Text that is no JSON object stays as it is: a model once wrote it so.
    if isinstance(arguments, str) and isinstance(parsed := read_cell(arguments), dict):
        arguments = parsed
    elif is_padded:
        arguments = _unpadded(arguments)
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def standard_schema(given: Any, is_padded: bool = False) -> Schema:
    """In OpenAI's form, also from a bare function or from Anthropic's. Raises ValueError for what is no schema."""
    function = _parsed(given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'a tool should be a function\'s schema, with a "name", not {given!r:.80}')
    standard = {}
    for key, item in function.items():
        if key in ("parameters", "input_schema") and isinstance(item, str):
            standard["parameters"] = _parsed(item)
        elif item is not None and key not in _OUTER_KEYS:
            # A null where a schema allows none shows that the nulls are padding, as in JSON written from parquet.
            is_padded = is_padded or _unpadded(item, _MAY_BE_NULL) != item
            standard["parameters" if key == "input_schema" else key] = _unpadded(item) if is_padded else item
    if given.get("function") and given.get("type"):
        return {key: standard if key == "function" else item for key, item in given.items() if key in _OUTER_KEYS}
    return {"type": "function", "function": standard}


def schemas_in(cell: Any, is_padded: bool) -> list[Schema]:
    """Of a row's column of tools. One that holds something else, such as their names, has none. Raises ValueError."""
    items = [_parsed(item) for item in _listed(_parsed(cell)) if item is not None]
    if isinstance(cell, str) and items == [cell] and "".join(cell[:200].split()).startswith(('[{"', "[{'")):
        raise ValueError(f"it is not valid JSON: {cell!r:.80}")
    return [standard_schema(item, is_padded) for item in items] if any(map(_is_schema, items)) else []


def _is_schema(item: Any) -> bool:
    keys = {key for key, value in item.items() if value is not None} if isinstance(item, dict) else set()
    return bool(keys & {"function", "parameters", "input_schema"}) or ("name" in keys and keys <= _FUNCTION_KEYS)


def _parsed(value: Any) -> Any:
    parsed = read_cell(value) if isinstance(value, str) else None
    return value if parsed is None else parsed


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _unpadded(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Without nulls, but for the keys in `kept`. Beside another row's null or fraction, a 1 has also become 1.0."""
    if isinstance(value, dict):
        return {key: _unpadded(item, kept) for key, item in value.items() if item is not None or key in kept}
    if isinstance(value, list):
        return [_unpadded(item, kept) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
