"""Geometry problems with a diagram, as in Geometry3K (Lu et al., 2021)."""

from rlgym.scoring.answers import boxed_answer
from rlgym.scoring.equivalence import equivalent
from rlgym.text.env import Message, Task, TextEnv, with_instruction
from rlgym.text.math import reference_answer

_FORMAT_SHARE = 0.1


class Geo3k(TextEnv):
    """Scores 0.9 when the last `\\boxed{}` holds the right answer, and 0.1 for `<think>...</think>` and then a box."""

    def prompt(self, task: Task) -> list[Message]:
        instruction = "Reason between <think> and </think> first, then put the final answer in \\boxed{}."
        return with_instruction(task.messages, instruction, unless=["\\boxed"])

    def check(self, task: Task) -> None:
        reference_answer(task)

    def score(self, response: str, task: Task) -> dict[str, float]:
        boxed = boxed_answer(response)
        right = float(equivalent(reference_answer(task), boxed))
        in_form = float(response.lstrip().startswith("<think>") and any(boxed))
        return {"score": (1 - _FORMAT_SHARE) * right + _FORMAT_SHARE * in_form, "accuracy": right, "format": in_form}
