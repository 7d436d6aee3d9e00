"""Separates a response's reasoning, which is never graded, from what follows it."""

import re

_NAME = r"(?i:think|thinking|thought|reasoning|seed:think)"
_OPENING = re.compile(
    rf"<{_NAME}>|\[THINK\]|<\|begin_of_thought\|>|<\|START_THINKING\|>|<\|channel\|>analysis|<\|channel>thought"
    "|◁think▷"
)
_CLOSING = re.compile(
    rf"</{_NAME}>|\[/THINK\]|<\|end_of_thought\|>|<\|END_THINKING\|>|<\|channel\|>final<\|message\|>|<channel\|>"
    "|◁/think▷"
)


def after_reasoning(response: str) -> str:
    """What follows the last `</think>` or the like, up to any reasoning that opens again and is not finished."""
    return _OPENING.split(_CLOSING.split(response)[-1], maxsplit=1)[0]
