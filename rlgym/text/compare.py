"""The quick start's task: the largest or the smallest of three two-digit numbers."""

import random
import zlib
from collections.abc import Iterator
from typing import Any

from rlgym.scoring.reasoning import after_reasoning
from rlgym.text.env import Task, TextEnv

_SIZES = {"train": 4000, "test": 200}
# Without answered examples, a small model replies in prose and never earns a reward to learn from.
_EXAMPLES = [("max", [41, 87, 25]), ("min", [63, 90, 18])]


class Compare(TextEnv):
    """Scores 1 for the number and nothing else.

    Both questions and all three positions are equally common, so always copying one position scores a third, and
    always taking the largest scores a half. No three numbers appear in both splits, in any order.
    """

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        examples = [message for example in _EXAMPLES for message in _turn(*example)]
        draw = random.Random(split).random  # The one method whose stream Python promises to keep.
        for index in range(_SIZES.get(split, 0)):
            numbers: list[int] = []
            while len(set(numbers)) < 3 or _is_held_out(numbers) != (split == "test"):
                numbers = [10 + int(90 * draw()) for _ in range(3)]
            kind = ("max", "min")[index % 2]
            numbers.insert(index % 3, numbers.pop(numbers.index(_solve(kind, numbers))))
            question, answer = _turn(kind, numbers)
            yield {"prompt": [*examples, question], "answer": answer["content"]}

    def check(self, task: Task) -> None:
        if task.answer is None:
            raise ValueError("the answer is missing")

    def score(self, response: str, task: Task) -> float:
        return float(after_reasoning(response).strip() == str(task.answer).strip())


def _solve(kind: str, numbers: list[int]) -> int:
    return max(numbers) if kind == "max" else min(numbers)


def _turn(kind: str, numbers: list[int]) -> list[dict[str, str]]:
    question = f"{kind}({', '.join(map(str, numbers))})"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": str(_solve(kind, numbers))}]


def _is_held_out(numbers: list[int]) -> bool:
    return zlib.crc32(bytes(sorted(numbers))) % 5 == 0 and all(sorted(numbers) != sorted(seen) for _, seen in _EXAMPLES)
