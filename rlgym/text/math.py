"""Mathematics with a symbolic answer. docs/graders.md says what counts as the same."""

from rlgym.scoring.answers import marked_answer, unmarked_answers
from rlgym.scoring.equivalence import equivalent
from rlgym.scoring.numbers import as_text
from rlgym.scoring.restated import is_restated
from rlgym.text.env import Message, Task, TextEnv, with_instruction


class Math(TextEnv):
    """Scores 1 when the response's final answer is equivalent to the reference, and no copy of the question."""

    def prompt(self, task: Task) -> list[Message]:
        instruction = "Work it out step by step, and put the final answer in \\boxed{}."
        return with_instruction(task.messages, instruction, unless=["\\boxed", "####"])

    def check(self, task: Task) -> None:
        reference_answer(task)

    def score(self, response: str, task: Task) -> float:
        expected, marked = reference_answer(task), marked_answer(response)
        question = next((m.get("content") or "" for m in reversed(task.messages) if m["role"] == "user"), "")
        readings = [marked] if marked else unmarked_answers(response)
        return float(any(equivalent(expected, one) and not is_restated(expected, one, question) for one in readings))


def reference_answer(task: Task) -> list[str]:
    """The row holds the answer, a list of its parts, or a worked solution that marks it."""
    given = task.answer if isinstance(task.answer, list | tuple) else [task.answer]
    texts = [as_text(part) for part in given if part is not None]
    parts = [part for text in texts for part in marked_answer(text) or [text]]
    if not parts or not all(part.strip() for part in parts):
        raise ValueError("the answer is empty")
    return parts
