"""An environment that makes its own problems."""

import re
from collections.abc import Iterator

import rlgym


class Addition(rlgym.TextEnv):
    def __init__(self, largest: int = 20) -> None:
        self.largest = largest

    def tasks(self, split: str) -> Iterator[dict[str, object]]:
        for a in range(self.largest):
            for b in range(a):
                if ((3 * a + b) % 7 == 0) == (split == "test"):
                    yield {"prompt": f"What is {a} + {b}?", "answer": a + b}

    def score(self, response: str, task: rlgym.Task) -> float:
        numbers = re.findall(r"\d+", response)
        return float(numbers[-1:] == [str(task.answer)])
