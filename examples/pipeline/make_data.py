"""Writes the data of the three stages, and the held-out questions. No two files share a set of numbers."""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

ROWS = {"sft": 48, "dpo": 96, "rl": 200, "test": 120}


def questions(rng: random.Random) -> Iterator[dict[str, Any]]:
    """Both questions and all three places of the answer are equally common, so copying one place scores a third."""
    sets = list(combinations(range(10, 100), 3))
    for index, ascending in enumerate(rng.sample(sets, len(sets))):
        name, (answer, *others) = ("min", ascending) if index % 2 else ("max", ascending[::-1])
        numbers = rng.sample(others, 2)
        numbers.insert(index % 3, answer)
        yield {"prompt": f"{name}({', '.join(map(str, numbers))})", "answer": answer, "wrong": rng.choice(others)}


def row(stage: str, prompt: str, answer: int, wrong: int) -> dict[str, str]:
    if stage == "sft":
        return {"prompt": prompt, "completion": f"[{answer}]"}
    if stage == "dpo":
        return {"prompt": prompt, "chosen": f"[{answer}]", "rejected": f"[{wrong}]"}
    return {"prompt": prompt, "answer": f"[{answer}]"}


def write(folder: Path) -> None:
    source = questions(random.Random(0))
    folder.mkdir(parents=True, exist_ok=True)
    for stage, count in ROWS.items():
        lines = (json.dumps(row(stage, **next(source))) + "\n" for _ in range(count))
        (folder / f"{stage}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data/pipeline"))
    write(parser.parse_args().folder)
