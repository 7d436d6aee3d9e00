"""Shows the policy its tools, calls and results: by the chat template where that can, and else as plain text."""

import json
import logging
from functools import cached_property

from rlgym.text.env import Message
from rlgym.text.tools.calls import CallFormat, ToolCall
from rltrain.models.chat_template import QUESTION, RESPONSE, SYSTEM, TOOL_RESULT, Schemas, Template, with_marks

log = logging.getLogger(__name__)

_TRIAL_TOOL = {"name": "trial_tool", "description": "Tries.", "parameters": {"type": "object", "properties": {}}}


class ToolDisplay:
    """Adapts a conversation with tools to what one chat template can render."""

    def __init__(self, template: Template, calls: CallFormat, format_is_guessed: bool) -> None:
        self._template, self._calls, self._format_is_guessed = template, calls, format_is_guessed

    def adapt(self, messages: list[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        """The messages and the schemas to give the template."""
        if not (tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)):
            return messages, tools
        if not self._knows_tools:
            return self._spelt_out(messages, tools), ()
        return list(map(_with_text_arguments, messages)) if self._template.takes_arguments_as_text else messages, tools

    @cached_property
    def _knows_tools(self) -> bool:
        """Responses come back as written, without `tool_calls`. Some templates then drop or refuse results."""
        next_result = TOOL_RESULT | {"tool_call_id": "c00000002", "content": "trial_next"}
        messages = [QUESTION, RESPONSE, TOOL_RESULT, RESPONSE, next_result]
        text = self._template.trial(messages, [{"type": "function", "function": _TRIAL_TOOL}])
        if not all(shown in text for shown in ("trial_tool", TOOL_RESULT["content"], "trial_next")):
            log.info("The chat template does not show tools and their results, so the policy gets them as plain text.")
            return False
        if self._format_is_guessed and self._writes_calls_otherwise():
            log.warning(
                "The chat template has a syntax of its own for calls, so the policy is told to write them as JSON. "
                "To keep that syntax, set agent.call_format to a parser for it."
            )
            return False
        return True

    def _writes_calls_otherwise(self) -> bool:
        text = self._template.trial([QUESTION, self._template.calling(1)])
        return "trial_call" in text and self._calls.write(ToolCall("trial_call", {"x": "y"})) not in text

    @cached_property
    def _knows_system(self) -> bool:
        return SYSTEM["content"] in self._template.trial([SYSTEM, QUESTION, RESPONSE, QUESTION])

    def _spelt_out(self, messages: list[Message], tools: Schemas) -> list[Message]:
        """For a template that cannot show tools: they, their calls and their results become ordinary text."""
        plain: list[Message] = []
        for before, message in zip([{"role": None}, *messages], messages, strict=False):
            if calls := [call["function"] for call in message.get("tool_calls") or ()]:
                written = (self._calls.write(ToolCall(call["name"], call["arguments"])) for call in calls)
                text = "\n".join(filter(None, [message.get("content"), *written]))
                plain.append({"role": "assistant", "content": text})
            elif message["role"] == "tool":
                # Some templates insist that user and assistant alternate.
                earlier = plain.pop() if before["role"] == "tool" else {}
                text = "\n".join(filter(None, [earlier.get("content"), self._calls.wrap(with_marks(message))]))
                images = [*earlier.get("images", ()), *message.get("images", ())]
                plain.append({"role": "user", "content": text, "images": images})
            else:
                plain.append(message)
        if tools and (listing := self._calls.describe(list(tools))):
            if self._knows_system:
                own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
                plain.insert(0, {"role": "system", "content": own + listing})
            else:
                first = next((place for place, message in enumerate(plain) if message["role"] == "user"), 0)
                plain[first] = {**plain[first], "content": f"{listing}\n\n{plain[first]['content']}"}
        return plain


class NativeToolDisplay(ToolDisplay):
    """For calls that come as `tool_calls`, which the template writes in its own syntax."""

    @cached_property
    def _knows_tools(self) -> bool:
        called = [QUESTION, self._template.calling(1)]
        text = self._template.trial([*called, TOOL_RESULT], [{"type": "function", "function": _TRIAL_TOOL}])
        shows_calls = "trial_call" in self._template.trial(called, prompts=False)
        if not (knows := shows_calls and "trial_tool" in text and TOOL_RESULT["content"] in text):
            log.info("The chat template does not show tools, calls and results, so they are written as plain text.")
        return knows


def _with_text_arguments(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}
