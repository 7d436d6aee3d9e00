"""Tasks of 96 training rows and 48 held-out ones, on which a response counts only if it is exactly right.

`python benchmarks/small_tasks.py extract examples/own_data` writes one of them.
"""

import json
import random
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

TRAIN_ROWS, TEST_ROWS = 96, 48


def _words(text: str, held_out: bool) -> list[str]:
    """A third of the words appear only in the held-out rows."""
    return [word for index, word in enumerate(text.split()) if (index % 3 == 0) == held_out]


def extract(held_out: bool) -> Iterator[tuple[str, str]]:
    cities = """Lisbon Paris London Rome Berlin Madrid Tokyo Boston Chicago Vienna Dublin Athens Sydney Toronto Moscow
        Cairo Denver Seattle Prague Houston Venice Miami Dallas Geneva"""
    events = ("flew to {} on Monday", "opened a shop in {}", "left {} by train", "has lived in {} for years")
    for city, event, name in product(_words(cities, held_out), events, ("Anna", "Tom", "Maria", "David")):
        yield f"{name} {event.format(city)}. Which city is named? Answer in one word.", city


def classify(held_out: bool) -> Iterator[tuple[str, str]]:
    opinions = {
        "Positive": "wonderful excellent great lovely superb delightful perfect amazing fantastic",
        "Negative": "terrible awful horrible bad dreadful disappointing poor useless disgusting",
    }
    things = ["soup", "hotel", "film", "book", "room", "show", "meal", "trip"]
    for label, adjectives in opinions.items():
        for thing, adjective in product(things, _words(adjectives, held_out)):
            yield f"The {thing} was {adjective}. Is this review Positive or Negative? Answer in one word.", label


def count(held_out: bool) -> Iterator[tuple[str, str]]:
    for first in range(1, 151):
        if (first % 3 == 0) == held_out:
            yield f"Give only the next number: {first}, {first + 1}, {first + 2},", str(first + 3)


def add(held_out: bool) -> Iterator[tuple[str, str]]:
    for first, second in product(range(1, 16), repeat=2):
        if ((first * second + first + second) % 7 in (0, 1)) == held_out:  # Either order is on the same side.
            yield f"What is {first} + {second}? Answer with the number only.", str(first + second)


TASKS: dict[str, Callable[[bool], Iterator[tuple[str, str]]]] = {
    task.__name__: task for task in (extract, classify, count, add)
}


def write(task: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in [("train", TRAIN_ROWS), ("test", TEST_ROWS)]:
        rows = random.Random(split).sample(list(TASKS[task](split == "test")), size)
        lines = (json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in rows)
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
