import asyncio
import enum
import functools
import json
import random
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest

from rlgym.names import UnknownNameError
from rlgym.text.env import ToolError
from rlgym.text.tools import find
from rlgym.text.tools.calls import LLAMA, QWEN, ToolCall, choose_format
from rlgym.text.tools.tool import tools_of


def shelve(title: str, copies: int = 1, kind: Literal["book", "map"] = "book", tags: list[str] | None = None):
    """Puts an item
    on the shelf.

    Args:
        title: What it is
            called: in full.
        copies (int): How many.

    Returns:
        title: Not an argument's note.
    """


def only(*sources):
    (tool,) = tools_of(sources).values()
    return tool


def test_a_schema_comes_from_hints_and_docstring():
    properties = {
        "title": {"type": "string", "description": "What it is called: in full."},
        "copies": {"type": "integer", "default": 1, "description": "How many."},
        "kind": {"type": "string", "enum": ["book", "map"], "default": "book"},
        "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}], "default": None},
    }
    parameters = {"type": "object", "properties": properties, "required": ["title"]}
    function = {"name": "shelve", "description": "Puts an item on the shelf.", "parameters": parameters}
    assert only(shelve).schema == {"type": "function", "function": function}


def test_arguments_are_converted_and_wrong_ones_are_named():
    assert only(shelve).arguments({"title": 1984, "copies": "2"}) == {"title": "1984", "copies": 2}
    with pytest.raises(ToolError) as caught:
        only(shelve).arguments({"copies": 1.5, "kind": "disc", "field_0": "x"})
    for part in ['"title": Field required', '"copies"', "'book' or 'map'", '"field_0": No such', "takes title, copies"]:
        assert part in str(caught.value)


def test_structured_arguments_arrive_as_their_types_whatever_their_names():
    class Side(enum.Enum):
        LEFT = "left"

    @dataclass
    class Point:
        x: int

    def move(schema: Point, _side: Side, copy: Annotated[int, pydantic.Field(ge=1, description="Steps.")] = 1): ...

    tool = only(move)
    assert tool.arguments({"schema": {"x": "3"}, "_side": "left"}) == {"schema": Point(3), "_side": Side.LEFT}
    assert "title" not in json.dumps(tool.schema) and "$" not in json.dumps(tool.schema)
    copy = tool.schema["function"]["parameters"]["properties"]["copy"]
    assert copy == {"type": "integer", "minimum": 1, "description": "Steps.", "default": 1}


def test_a_closure_is_described_once_unless_its_types_differ():
    def make(*choices):
        def pick(choice: Literal[choices], seen: list[str] = []):  # noqa: B006
            return choices

        return only(pick)

    assert make("a", "b").schema is make("a", "b").schema
    assert make("c", "d").schema["function"]["parameters"]["properties"]["choice"]["enum"] == ["c", "d"]


class Counter:
    def __init__(self, start: int):
        self.count = start

    def open(self): ...

    def close(self): ...

    def _hidden(self, untyped): ...

    @property
    def state(self):
        raise AssertionError("A property is not read.")

    def add(self, amount: "int") -> "NotImportable":  # noqa: F821
        self.count += amount
        return self.count

    async def read(self):
        return self.count

    @staticmethod
    def zero():
        return 0


def test_an_objects_public_methods_are_tools_and_each_episode_has_its_own():
    make = find("test_tools:Counter", {"start": 5})
    first, second = tools_of([make()]), tools_of([make()])
    assert list(first) == ["add", "read", "zero"]
    assert first["add"].function(**first["add"].arguments({"amount": "2"})) == 7
    assert asyncio.run(second["read"].function()) == 5


def test_bound_arguments_are_hidden_and_cannot_be_overridden():
    tool = only(find("test_tools:shelve", {"copies": 3})())
    assert (tool.name, tool.function.keywords) == ("shelve", {"copies": 3})
    assert "copies" not in json.dumps(tool.schema)
    with pytest.raises(ToolError, match='"copies": No such argument'):
        tool.arguments({"title": "x", "copies": 9})
    assert only(functools.partial(shelve, "x")).schema["function"]["parameters"]["required"] == []


def untyped(text): ...
def starred(*words: str): ...
def opaque(counter: Counter): ...


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([shelve, shelve], 'Two tools are called "shelve"'),
        ([untyped], 'no type for "text"'),
        ([starred], '"words"'),
        ([opaque], "a type that JSON lacks"),
        ([lambda: 1], "with def"),
        ([Counter], "Give an instance"),
        (["calculator"], "'calculator' is no tool"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(sources, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tools_of(sources)


def test_a_wrong_id_or_argument_is_refused_at_once():
    with pytest.raises(UnknownNameError, match="Did you mean calculator"):
        find("calculater", {})
    with pytest.raises(TypeError, match=r"'begin'.*It takes title"):
        find("test_tools:shelve", {"begin": 1})
    with pytest.raises(TypeError, match=r"missing.*'start'"):
        find("test_tools:Counter", {})


FIRST, SECOND = ToolCall("f", {"text": 'é; "}{\n<b>', "deep": {"list": [1, None]}}), ToolCall("g", {})


@pytest.mark.parametrize("form", [QWEN, LLAMA], ids=["qwen", "llama"])
def test_calls_are_read_back_but_not_from_a_thought(form):
    first, second = form.write(FIRST), form.write(SECOND)
    assert form.parse(f"{first}\n{second}") == ("", [FIRST, SECOND])
    assert form.parse(f"<think>{first}</think>\n\n{second}") == (f"<think>{first}</think>", [SECOND])
    assert form.parse(f"{first}</think>{second}") == (f"{first}</think>", [SECOND])
    for answer in [f"<think><|python_tag|>{first}", " 42\n", '{"name": "a town", "size": 3}', ""]:
        assert form.parse(answer) == (answer, [])
    described = form.describe([only(shelve).schema])
    assert json.dumps(only(shelve).schema) in described
    assert form.parse(described.rpartition(":\n")[2])[1] == [ToolCall("tool", {"argument": "value"})]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"name": "f", "arguments": {"a": }}', "not valid JSON"),
        ("", "not valid JSON"),
        ("[1]", 'no "name"'),
        ('{"name": "f", "arguments": "a=1"}', "should be an object"),
        ('{"name": "f", "arguments": {"a": NaN}}', "not finite"),
        ('{"name": "f", "arguments": {"a": "\\ud800"}}', "no character"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_malformed_call_says_why_and_spares_the_one_before(body, reason):
    for form, rest in [(QWEN, f"<tool_call>{body}</tool_call>"), (LLAMA, f"; {body or '{'}")]:
        good, bad = form.parse(form.write(SECOND) + rest)[1]
        assert good == SECOND and reason in bad.problem


def test_no_text_makes_a_parser_raise():
    pieces = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", '"name":', '"arguments":', '"f"']
    pieces += [*'{}[],;"\\ \n1', '{"name":"f","arguments":{}}']
    draw = random.Random(0)
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 12))) for _ in range(3000)]
    for form in (QWEN, LLAMA):
        assert {call.problem is None for text in texts for call in form.parse(text)[1]} == {True, False}


def angles(text):
    return [ToolCall("add", {"amount": int(part)}) for part in text.split("<<")[1:]]


def test_a_format_is_chosen_by_template_or_by_name():
    assert choose_format("auto", None) is choose_format("auto", "{{ messages }}") is QWEN
    assert choose_format("auto", "<|start_header_id|>ipython<|end_header_id|>") is LLAMA
    assert choose_format("qwen", "<|python_tag|>") is QWEN
    assert choose_format("test_tools:LLAMA", None) is LLAMA
    own = choose_format("test_tools:angles", None)
    assert own.parse("so <<3") == ("so <<3", [ToolCall("add", {"amount": 3})])
    assert "invalid literal" in own.parse("<<x")[1][0].problem
    with pytest.raises(UnknownNameError, match="auto, qwen, llama"):
        choose_format("mistral", None)
