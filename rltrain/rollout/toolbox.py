"""One episode's tools: finds the one that a call names, and turns what it returns or raises into an observation."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from rlgym.text.env import Message, ToolError
from rlgym.text.tools.calls import ToolCall
from rlgym.text.tools.tool import tools_of
from rltrain.errors import describe
from rltrain.redaction import redact


class Toolbox:
    """The tools of one episode, by name."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources, self._tools = sources, tools_of(sources)
        self.schemas = [tool.schema for tool in self._tools.values()]

    def bind(self, call: ToolCall) -> tuple[Callable[[], Any], bool]:
        """The call as a function, and whether that is async."""
        if call.problem:
            raise ToolError(call.problem)
        if call.name not in self._tools:
            raise ToolError(f'there is no tool "{call.name}". The tools are: {", ".join(self._tools)}.')
        tool = self._tools[call.name]
        return lambda: tool.function(**tool.arguments(call.arguments)), inspect.iscoroutinefunction(tool.function)


def show_result(result: Any) -> Message:
    if isinstance(result, dict) and "content" in result and result.keys() == {"content", "images"}:
        return {"content": str(result["content"]), "images": list(result["images"])}
    return {"content": str(result) if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)}


def show_error(error: BaseException | str) -> Message:
    return {"content": f"Error: {error if isinstance(error, ToolError | str) else describe(error)}"}


def observation(call: ToolCall, shown: Message, limit: int) -> Message:
    # A file's name may hold half a surrogate pair, which no tokenizer takes.
    text = redact(shown["content"]).encode(errors="replace").decode()
    if len(text) > limit:
        head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
        text = f"{head}\n[{len(text) - limit} characters left out]\n{tail}"
    return {"role": "tool", "name": call.name, **shown, "content": text}


def with_row_tools(schemas: list[dict[str, Any]], of_row: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where a row describes a tool that the run has, the policy reads the row's description."""
    described = names_of(of_row)
    return [*of_row, *(schema for schema in schemas if schema["function"]["name"] not in described)]


def names_of(schemas: list[dict[str, Any]]) -> set[str]:
    return {schema.get("function", schema).get("name") for schema in schemas}
