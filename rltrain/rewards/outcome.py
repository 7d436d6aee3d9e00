"""What came of scoring a response."""

from dataclasses import dataclass, field

from rltrain.types import Failure
from rltrain.user_code.errors import locate
from rltrain.user_code.failures import TooLongError, is_excused


@dataclass(frozen=True)
class RewardOutcome:
    """A response's score and the other numbers to log, or else the failure that left it without one."""

    score: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None
    detail: str = ""
    final: bool = False
    """A rollout function gave the score, so nothing but the length penalty is added to it."""
    excused: bool = False
    """The failure is not the response's fault, so the response is left out of training."""
    refused: bool = False
    """A judge or a reward model works, but does not take this response, such as for its length."""

    @classmethod
    def of_error(cls, error: BaseException) -> "RewardOutcome":
        refused = isinstance(error, TooLongError)
        return cls(failure=Failure.ERROR, detail=locate(error), excused=is_excused(error), refused=refused)
