"""Tells a run that is ending whether an optimizer has touched its weights since the last step."""

from rltrain.errors import RunStoppedError


class UpdateCount:
    """How many updates an optimizer has begun. `halt` may come from another thread, and what it returns is final."""

    def __init__(self) -> None:
        self._begun, self._halted = 0, False

    def begin(self) -> None:
        # Each side writes before it reads, so an update is either counted or refused.
        self._begun += 1
        if self._halted:
            raise RunStoppedError("The run is ending, so the update was not applied.")

    def halt(self) -> int:
        self._halted = True
        return self._begun
