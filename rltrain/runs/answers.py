"""`answers/step_N.jsonl`: the policy's responses at each evaluation."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rltrain.redaction import redact
from rltrain.runs import atomic, turns
from rltrain.runs.turns import Decode, Turn
from rltrain.types import Trajectory


class EvalResponse(NamedTuple):
    """One response to one question. Older files end at `reward`."""

    dataset: str
    row: int
    question: str
    response: str
    reward: float | None
    stop_reason: str | None = None
    failure: str | None = None
    turns: Sequence[Turn] = ()
    """All that the policy read and wrote. Empty where the question and the response are all there was."""


def of_episode(dataset: str, question: str, trajectory: Trajectory, messages: int, decode: Decode) -> EvalResponse:
    """`messages` is how many the prompt has."""
    is_bare = messages == trajectory.turns == 1 and "tools/calls" not in trajectory.reward_parts
    transcript = [] if is_bare else turns.of(trajectory, decode)
    ending = trajectory.reward, trajectory.stop_reason, trajectory.failure
    return EvalResponse(dataset, trajectory.row, question, redact(trajectory.response), *ending, transcript)


def write(folder: Path, step: int, responses: Sequence[EvalResponse]) -> None:
    atomic.write_text(folder / f"step_{step}.jsonl", "".join(json.dumps(one._asdict()) + "\n" for one in responses))


def read(folder: Path, step: int) -> list[EvalResponse]:
    path = folder / f"step_{step}.jsonl"
    return [EvalResponse(**json.loads(line)) for line in path.read_bytes().splitlines()] if path.exists() else []
