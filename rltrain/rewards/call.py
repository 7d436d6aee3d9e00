"""What a reward is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlgym import Task
from rlgym.text.env import Message


@dataclass(frozen=True)
class RewardCall:
    response: str
    task: Task
    seed: int
    env: str | None = None
    """The key of the row's environment."""
    tokens: int | None = None
    """How many the episode sampled. None in evaluation, which has no length penalty."""
    token_ids: Sequence[int] = ()
    """Of the episode's last context."""
    response_start: int = 0
    """Where in those the policy first spoke."""
    truncated: bool = False
    step: int = 0
    """How many steps had been trained when the episode's last token was sampled."""
    total_steps: int = 0
    """The run's planned length. 0 where nothing trains."""

    @property
    def conversation(self) -> list[Message]:
        return self.task.transcript or [*self.task.messages, {"role": "assistant", "content": self.response}]

    @property
    def response_ids(self) -> list[int]:
        return list(self.token_ids[self.response_start :])
