"""Values as Hydra's override grammar writes them. YAML would misread `{a:1}`, `1e-6` and `no`."""

import re
from collections import deque
from typing import Any

_TOKEN = re.compile(r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\[\]{},:]|(?:\\.|[^\[\]{},:'"\\])+)""", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None}
_MOST_DEPTH = 32


def parse_value(text: str) -> Any:
    """Raises ValueError, with the cause."""
    if "${" in text:
        raise ValueError("interpolation is not supported. Write the value out")
    text = text.strip()
    if not text.startswith(("[", "{")):
        return _scalar(text)
    tokens = deque(_TOKEN.findall(text))
    try:
        value = _next_value(tokens, 0)
    except IndexError:
        raise ValueError("a bracket is not closed") from None
    if tokens or _TOKEN.sub("", text):
        raise ValueError("its brackets or quotes do not match")
    return value


def _next_value(tokens: deque[str], depth: int) -> Any:
    if depth > _MOST_DEPTH:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
    if tokens[0] not in ("[", "{"):
        text = ""
        while tokens[0] not in (",", "]", "}"):  # A colon may be part of a value, as in an address.
            text += tokens.popleft()
        return _scalar(text.strip())
    is_list = tokens.popleft() == "["
    items: dict[Any, Any] = {}
    while tokens[0] != ("]" if is_list else "}"):
        if items and tokens.popleft() != ",":
            raise ValueError("its brackets or quotes do not match")
        key = len(items) if is_list else str(_scalar(tokens.popleft().strip()))
        if not is_list and tokens.popleft() != ":":
            raise ValueError("a mapping is written {key: value}")
        items[key] = _next_value(tokens, depth + 1)
    tokens.popleft()
    return list(items.values()) if is_list else items


def _scalar(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?\d(_?\d){0,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        return float(text)
    return re.sub(r"\\([ ,:=()\[\]{}])", r"\1", text)
