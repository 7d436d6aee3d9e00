"""Settings as YAML text, read as people write it and written so that it reads back the same."""

import re
from pathlib import Path
from typing import Any

import yaml

from rltrain.config.encoding import open_text
from rltrain.errors import InputError

MAX_CHARACTERS = 2**20
"""With every alias written out."""
MAX_DEPTH = 64

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
# PyYAML follows YAML 1.1, where 1e-6 is text, 010 is eight, 1:30 is ninety and 2026-01-31 is a date.
_NUMBERS = {
    _TAG + "int": re.compile(r"[-+]?(0|[1-9][0-9_]*)$"),
    _TAG + "float": re.compile(
        r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|Inf|INF|nan|NaN|NAN))$"
    ),
}
_INDENT = re.compile(r"^[ \t]+", re.MULTILINE)
_LEAD = re.compile(r"^(?:[^\S\n]|-)*(?:[\w.-]+:[^\S\n]*)?", re.MULTILINE)
"""All that comes before a line's value."""


class _Loader(yaml.CSafeLoader):  # Unlike the one in Python, it takes a tab after a colon.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in known if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, known in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        return super().construct_document(_without_repeats(node))


class _Dumper(yaml.SafeDumper):
    """Quotes the texts that `_Loader` would take for numbers, or whose no-break spaces it would take for layout."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", data, '"' if "\N{NO-BREAK SPACE}" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


for _tag, _pattern in _NUMBERS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_tag, _pattern, list("-+.0123456789"))


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read(path: Path, as_written: bool = False) -> Any:
    """`as_written` is for a file that `dump` wrote."""
    try:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
        return parse(text if as_written else _with_plain_layout(text))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid YAML: {error}.") from None


def parse(text: str, as_texts: bool = False) -> Any:
    """`as_texts` leaves every value as it was typed. Raises ValueError with the cause."""
    try:
        _check_limits(text)
        return yaml.load(text, yaml.CBaseLoader if as_texts else _Loader)
    except yaml.MarkedYAMLError as error:
        number, problem = error.problem_mark.line if error.problem_mark else 0, error.problem
        if re.match(r"[ -]*\t", "".join(text.split("\n")[number : number + 1])):
            problem = "this line is indented with a tab, and others with spaces. Use spaces throughout"
        elif problem == "but found another document":
            problem = "--- starts a second document, and a config is one"
        elif problem == "exceeded maximum nesting depth":  # libyaml reads ahead, and can meet its own limit first.
            problem = _TOO_DEEP
        raise ValueError(f"{problem} (line {number + 1})") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    except LookupError:
        raise ValueError("a value does not fit its !! tag") from None


def _with_plain_layout(text: str) -> str:
    """With spaces for the tabs and no-break spaces of the file's layout. Those inside a text stay as they are."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    if (spaced := _indented_with_spaces(text)) == text:
        return text
    typed, lines = text.split("\n"), spaced.split("\n")
    texts = _lines_of_texts(text)
    # With no-break spaces for indents, a file may still be YAML, of another meaning.
    is_valid = texts is not None and not any(
        typed[n].startswith("\xa0") for n in set(range(len(typed))).difference(*texts)
    )
    for numbers in (texts if is_valid else _lines_of_texts(spaced)) or []:
        numbers = numbers[: max(len(typed) - numbers.start, 0)]  # YAML also counts line breaks that `split` does not.
        first = next((typed[number] for number in numbers if typed[number].strip()), "")
        indent = "" if is_valid else first[: len(first) - len(first.lstrip())]
        for number in numbers:
            if typed[number].startswith(indent):
                lines[number] = _indented_with_spaces(f"{indent}x")[:-1] + typed[number].removeprefix(indent)
    return "\n".join(lines)


def _lines_of_texts(text: str) -> list[range] | None:
    """For each block or quoted text, the numbers of its lines after the first. None if it is not YAML."""
    found, depth = [], 0
    try:
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                return None
            if isinstance(event, yaml.ScalarEvent) and event.style and event.start_mark and event.end_mark:
                found.append(range(event.start_mark.line + 1, event.end_mark.line + bool(event.end_mark.column)))
    except yaml.YAMLError:
        return None
    return found


def _indented_with_spaces(text: str) -> str:
    """Tabs have one meaning only where no line begins with a space. No-break spaces come from web pages."""
    text = _LEAD.sub(lambda lead: re.sub(r"(?<=-)\t|\N{NO-BREAK SPACE}", " ", lead[0]), text)
    if re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):
        return re.sub(r"^\t[ \t]*(?=#|$)", "", text, flags=re.MULTILINE)
    return _INDENT.sub(lambda indent: indent[0].expandtabs(2), text)


def _check_limits(text: str) -> None:
    """On the parser's events, before anything is built."""
    size = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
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
