"""Settings as YAML text, read as people write it and written so that it reads back the same."""

import re
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import yaml

from rltrain.config.encoding import open_text
from rltrain.errors import InputError

MAX_CHARACTERS = 2**20
"""With every alias written out."""
MAX_DEPTH = 64

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_NO_BREAK_LAYOUT = "a no-break space, as web pages have, stands where YAML needs a plain one. Type the spaces again"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
# PyYAML follows YAML 1.1, where 1e-6 is text, 010 is eight, 1:30 is ninety and 2026-01-31 is a date.
_NUMBERS = {
    _TAG + "int": re.compile(r"[-+]?(0|[1-9][0-9_]*)$"),
    _TAG + "float": re.compile(
        r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|Inf|INF|nan|NaN|NAN))$"
    ),
}
_NO_BREAK = "\N{NO-BREAK SPACE}"


class _SettingsLoader(yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does. It is libyaml's loader, which takes a tab after a colon, unlike PyYAML's own."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in known if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, known in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        return super().construct_document(_without_repeats(node))


class _SettingsDumper(yaml.SafeDumper):
    """Quotes the texts that the loader would take for numbers, or refuse for their no-break spaces."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", data, '"' if _NO_BREAK in data else None)


_SettingsDumper.add_representer(str, _SettingsDumper.represent_str)


for _tag, _pattern in _NUMBERS.items():
    for _kind in (_SettingsLoader, _SettingsDumper):
        _kind.add_implicit_resolver(_tag, _pattern, list("-+.0123456789"))


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_SettingsDumper, sort_keys=False, allow_unicode=True)


def read(path: Path) -> Any:
    try:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
        return parse(_with_spaces_for_tabs(text))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid YAML: {error}.") from None


def parse(text: str, as_texts: bool = False) -> Any:
    """`as_texts` leaves every value as it was typed. Raises ValueError with the cause."""
    try:
        _check_limits(text)
        return yaml.load(text, yaml.CBaseLoader if as_texts else _SettingsLoader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(error, text.split("\n"))) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    except LookupError:
        raise ValueError("a value does not fit its !! tag") from None


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    number, problem = error.problem_mark.line if error.problem_mark else 0, error.problem
    if "".join(lines[number : number + 1]).lstrip(" -").startswith("\t"):
        problem = "this line is indented with a tab. Use spaces throughout"
    elif any(map(_has_no_break_layout, lines[max(number - 1, 0) : number + 1])):
        problem = f"{problem}: {_NO_BREAK_LAYOUT}"
    elif problem == "but found another document":
        problem = "--- starts a second document, and a config is one"
    elif problem == "exceeded maximum nesting depth":  # libyaml reads ahead, and can meet its own limit first.
        problem = _TOO_DEEP
    return f"{problem} (line {number + 1})"


def _with_spaces_for_tabs(text: str) -> str:
    """Where they can mean one thing only: in a file that is indented with tabs alone, and on lines without settings."""
    lines = text.split("\n")
    is_filled = [line.strip()[:1] not in ("", "#") for line in lines]
    if any(line.startswith(" ") for line in compress(lines, is_filled)):
        return "\n".join(line if filled else line.lstrip("\t") for line, filled in zip(lines, is_filled, strict=True))
    spaced = "\n".join("  " * (len(line) - len(rest := line.lstrip("\t"))) + rest for line in lines)
    with suppress(yaml.YAMLError):
        for event in yaml.parse(spaced, _SettingsLoader) if spaced != text else ():
            if isinstance(event, yaml.ScalarEvent) and event.style in ("|", ">") and "\n " in event.value:
                return text  # The tabs inside that block are its own, so the parser is left to refuse the file.
    return spaced


def _has_no_break_layout(line: str) -> bool:
    """Whether one stands in its indentation, or after its dash or its key."""
    return _NO_BREAK in line.lstrip(" -").partition(" ")[0]


def _check_limits(text: str) -> None:
    """On the parser's events, before anything is built."""
    size = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _SettingsLoader):
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            raise _problem(f"the tag {tag} has no meaning here", event)
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 2
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 2
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = size - before
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise _problem(f"*{event.anchor} names no value that ends above it. Put quotes around a text", event)
            size += sizes[event.anchor]
        if len(opened) > MAX_DEPTH:
            raise _problem(_TOO_DEEP, event)
        if size > MAX_CHARACTERS:
            raise _problem(f"with its aliases written out, it is over {MAX_CHARACTERS:,} characters", event)


def _without_repeats(node: yaml.Node) -> yaml.Node:
    """A section that is opened twice is one section. PyYAML would drop the first without a word."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_without_repeats, node.value)), node.start_mark)
    if not isinstance(node, yaml.MappingNode):
        return node
    entries: dict[str, list[tuple[yaml.Node, yaml.Node]]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem("a key should be a name. Put quotes around a text that starts with { or [", key)
        if not key.style and _has_no_break_layout(key.value):
            raise _problem(_NO_BREAK_LAYOUT, key)
        entries.setdefault(key.value, []).append((key, value))
    return yaml.MappingNode(node.tag, list(map(_joined, entries.values())), node.start_mark)


def _joined(entries: list[tuple[yaml.Node, yaml.Node]]) -> tuple[yaml.Node, yaml.Node]:
    (name, first), *others = entries
    if all(isinstance(value, yaml.MappingNode) for _, value in entries):
        inside = [entry for _, value in entries for entry in value.value]
        return name, _without_repeats(yaml.MappingNode(first.tag, inside, first.start_mark))
    for key, value in others:
        if (value.tag, value.value) != (first.tag, first.value):
            raise _problem(f'"{key.value}" is given twice', key)
    return name, _without_repeats(first)


def _problem(text: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=at.start_mark)
