"""Makes tools of typed functions: a schema for the policy to read, and a check of the arguments that it writes."""

import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import pydantic

from rlgym.text.env import ToolError

_LIFECYCLE = ("open", "close")
_HEADING = re.compile(r"^(Args|Arguments|Parameters|Returns|Yields|Raises):[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Tool:
    """A function that the policy may call, with its schema."""

    name: str
    schema: dict[str, Any]
    """In OpenAI's form. Episodes share it, so it must not be changed."""
    function: Callable[..., Any]
    model: type[pydantic.BaseModel] = field(repr=False)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for `function`, converted to their declared types."""
        names = {key: str(info.alias) for key, info in self.model.model_fields.items()}
        try:
            checked = self.model.model_validate({key: given[key] for key in given if key in names.values()})
            problems = []
        except pydantic.ValidationError as error:
            problems = [f'"{".".join(map(str, item["loc"]))}": {item["msg"]}.' for item in error.errors()]
        problems += [f'"{key}": No such argument.' for key in given if key not in names.values()]
        if problems:
            takes = ", ".join(names.values()) or "no arguments"
            raise ToolError(f"Wrong arguments for {self.name}. {' '.join(problems[:5])} It takes {takes}.")
        return {name: getattr(checked, key) for key, name in names.items() if name in given}


def tools_of(sources: Sequence[Any]) -> dict[str, Tool]:
    """A source is a typed function, or an object whose public methods, but for `open` and `close`, are such.

    A callable object with no public method is one tool, under its class's name.
    """
    tools: dict[str, Tool] = {}
    for source in sources:
        for name, function in _functions(source):
            if name in tools:
                raise ValueError(f'Two tools are called "{name}". Rename one, or leave it out.')
            schema, model = _describe(name, _docstring(_inner(function)), _parameters(name, function))
            tools[name] = Tool(name, schema, function, model)
    return tools


def _inner(function: Any) -> Any:
    return _inner(function.func) if isinstance(function, functools.partial) else function


def _docstring(function: Any) -> str:
    is_bare_call = function.__name__ == "__call__" and not function.__doc__
    return inspect.getdoc(function.__self__ if is_bare_call else function) or ""


def _functions(source: Any) -> Iterator[tuple[str, Callable[..., Any]]]:
    if inspect.isclass(source):
        raise TypeError(f"The class {source.__name__} is no tool. Give an instance of it.")
    if inspect.isroutine(inspect.unwrap(_inner(source))):
        name = getattr(source, "__name__", None) or _inner(source).__name__
        if not re.fullmatch(r"[\w-]+", name):
            raise TypeError(f"{name} cannot be a tool's name. Define the function with def.")
        yield name, source
        return
    members = {name: member for base in reversed(type(source).__mro__) for name, member in vars(base).items()}
    methods = [
        name
        for name, member in members.items()
        if not name.startswith("_") and name not in _LIFECYCLE and inspect.isfunction(inspect.unwrap(member))
    ]
    if not methods and "__call__" in members and inspect.isfunction(members["__call__"]):
        yield type(source).__name__, source.__call__
    elif not methods:
        raise TypeError(f"{source!r:.60} is no tool: it is not a function, and has no public method.")
    yield from ((name, getattr(source, name)) for name in methods)


@dataclass(frozen=True)
class _Parameter:
    """Part of the cache's key, so that a closure that is defined anew for each episode is described only once."""

    name: str
    text: str
    hint: Any = field(hash=False)
    default: Any = field(compare=False)


def _parameters(tool: str, function: Callable[..., Any]) -> tuple[_Parameter, ...]:
    bound = function.keywords if isinstance(function, functools.partial) else {}
    scope = getattr(inspect.unwrap(_inner(function)), "__globals__", {})
    # In a worker, a function of the calling script has its own globals, and finds its types in `__main__`.
    module = getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", {})
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in bound or (bound and parameter.kind is parameter.VAR_KEYWORD):
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f'The tool {tool} has the {parameter.kind.description} argument "{name}". Name each one.')
        if parameter.annotation is parameter.empty:
            raise TypeError(f'The tool {tool} has no type for "{name}". Add one, as in `{name}: str`.')
        try:
            # One at a time: the types of the result and of bound arguments need not be importable.
            holder = SimpleNamespace(__annotations__={name: parameter.annotation})
            hint = get_type_hints(holder, module, scope, include_extras=True)[name]
        except NameError as error:
            raise TypeError(f'The tool {tool} has an unknown type for "{name}": {error}.') from None
        default = ... if parameter.default is parameter.empty else parameter.default
        found.append(_Parameter(name, repr((hint, default)), hint, default))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def _describe(
    name: str, docstring: str, parameters: tuple[_Parameter, ...]
) -> tuple[dict[str, Any], type[pydantic.BaseModel]]:
    description, notes = _read_docstring(docstring)
    # Under aliases, since pydantic keeps some names, such as `schema` and `_x`, for itself.
    fields: dict[str, Any] = {
        f"field_{index}": (Annotated[parameter.hint, pydantic.Field(alias=parameter.name)], parameter.default)
        for index, parameter in enumerate(parameters)
    }
    try:
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(coerce_numbers_to_str=True), **fields)
        full = model.model_json_schema()
        schema = _compact(full, full.get("$defs", {}))
    except (pydantic.PydanticUserError, RecursionError):
        types = ", ".join(f"{parameter.name}: {inspect.formatannotation(parameter.hint)}" for parameter in parameters)
        raise TypeError(f"The tool {name}({types}) takes a type that JSON lacks, or one that holds itself.") from None
    for key in notes.keys() & schema["properties"].keys():
        schema["properties"][key]["description"] = notes[key]
    schema.setdefault("required", [])
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}, model


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and what the `Args:` section says of each argument."""
    description, *sections = _HEADING.split(docstring)
    notes = {
        name: " ".join(note.split())
        for heading, body in zip(sections[::2], sections[1::2], strict=True)
        if heading in ("Args", "Arguments", "Parameters")
        for name, note in _ENTRY.findall(textwrap.dedent(re.split(r"\n\n(?=\S)", body)[0]))
    }
    return " ".join(description.split()), notes


def _compact(schema: Any, definitions: dict[str, Any]) -> Any:
    """Without titles and references, and with the type first. Every prompt pays for each token of it."""
    if isinstance(schema, list):
        return [_compact(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    compact = {"type": schema["type"]} if "type" in schema else {}
    for key, value in schema.items():
        if key == "properties":
            compact[key] = {name: _compact(item, definitions) for name, item in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties", "propertyNames"):
            compact[key] = _compact(value, definitions)
        elif key not in ("title", "$ref", "$defs", "discriminator"):
            compact[key] = value
    return compact
