"""Mathematics with a symbolic answer, compared by math-verify."""

import logging
from typing import Any

from math_verify import parse, verify

from rlgym.scoring.numbers import as_text, final_answer
from rlgym.text.env import Message, Task, TextEnv, with_instruction

# math-verify 0.9's own time limits are off throughout. They use SIGALRM, which fails off the main thread, and they
# turn a timeout into a wrong answer without a word. The caller's deadline applies instead, so its warning is noise.
for _module in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_module).addFilter(lambda record: "Timeout is disabled" not in record.getMessage())


class Math(TextEnv):
    """Scores 1 when the response's final answer is equivalent to the reference."""

    def prompt(self, task: Task) -> list[Message]:
        instruction = "Work it out step by step, and put the final answer in \\boxed{}."
        return with_instruction(task.messages, instruction, unless=["\\boxed", "####"])

    def check(self, task: Task) -> None:
        if task.answer is None or not str(task.answer).strip():
            raise ValueError("the answer is empty")

    def score(self, response: str, task: Task) -> float:
        answer = as_text(task.answer)
        expected = _parse_marked(answer) or _parse_expression(answer)
        if not expected:
            raise ValueError(f"the reference answer {task.answer!r} cannot be read as mathematics")
        given = _parse_marked(response) or parse(response, parsing_timeout=None)
        return float(verify(expected, given, timeout_seconds=None))


def _parse_expression(text: str) -> Any:
    bare = text.lstrip("$* \n").rstrip("$*. \n")
    return parse(f"\\boxed{{{bare}}}", parsing_timeout=None)


def _parse_marked(text: str) -> Any:
    marked = final_answer(text)
    return _parse_expression(marked) if marked else None
