"""`answers/step_N.jsonl`: what the policy said at each evaluation."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rltrain.runs import atomic


class Answer(NamedTuple):
    dataset: str
    row: int
    question: str
    response: str
    reward: float | None


def write(folder: Path, step: int, answers: Sequence[Answer]) -> None:
    atomic.write_text(folder / f"step_{step}.jsonl", "".join(json.dumps(answer._asdict()) + "\n" for answer in answers))


def read(folder: Path, step: int) -> list[Answer]:
    path = folder / f"step_{step}.jsonl"
    return [Answer(**json.loads(line)) for line in path.read_bytes().splitlines()] if path.exists() else []
