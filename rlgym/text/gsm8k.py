"""Word problems with a number for an answer, as in GSM8K (Cobbe et al., 2021)."""

from collections.abc import Callable

from rlgym.scoring.answers import marked_answer
from rlgym.scoring.numbers import Quantity, as_text, read_quantity
from rlgym.text.env import Message, Task, TextEnv, with_instruction
from rlgym.text.tools.calculator import calculator


class Gsm8k(TextEnv):
    """Scores 1 when the response's last `####` or `\\boxed{}` holds the right number and no other."""

    def prompt(self, task: Task) -> list[Message]:
        instruction = 'Work it out step by step, then end with "#### " and the number.'
        return with_instruction(task.messages, instruction, unless=["####", "\\boxed"])

    def check(self, task: Task) -> None:
        reference_number(task.answer)

    def score(self, response: str, task: Task) -> float:
        expected, given = reference_number(task.answer), [read_quantity(part) for part in marked_answer(response) or []]
        return float(bool(given) and all(number and expected.matches(number) for number in given))


class Gsm8kWithCalculator(Gsm8k):
    """The same score, for the last response of an episode in which the policy may call a calculator."""

    def prompt(self, task: Task) -> list[Message]:
        instruction = 'Use the calculator for the arithmetic, then end with "#### " and the number.'
        return with_instruction(task.messages, instruction, unless=["####", "\\boxed"])

    def tools(self, task: Task) -> list[Callable[[str], str]]:
        return [calculator]


def reference_number(answer: object) -> Quantity:
    """The answer is a bare number, or a worked solution that ends in one."""
    text = as_text(answer)
    number, *others = {read_quantity(part) for part in marked_answer(text) or [text]}
    if number is None or others:
        raise ValueError(f'the answer should be a number or end in "#### <number>", not {text[-40:]!r}')
    return number
