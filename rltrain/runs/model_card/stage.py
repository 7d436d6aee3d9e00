"""What a model card is made from, and the file that holds it. All of it may be published."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rltrain.errors import describe

log = logging.getLogger(__name__)

RECORD = "training_stages.json"
HUB_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?$"


class Point(BaseModel):
    """A metric's mean over some steps, with any 95% interval."""

    value: float
    steps: tuple[int, int]
    interval: tuple[float, float] | None = None


class Result(BaseModel):
    """A metric at the start of a stage, and as near to its end as it was measured."""

    metric: str
    first: Point | None = None
    last: Point


class Stage(BaseModel):
    """One run, or one session. Its kind is `unknown` for an adapter that was trained elsewhere."""

    kind: Literal["language", "sft", "dpo", "control", "session", "unknown"]
    settings: dict[str, Any]
    """By dotted key."""
    hub: dict[Annotated[str, Field(pattern=HUB_NAME)], str | None] = {}
    """The models and data sets among those that are on the Hub, with their revisions."""
    step: int = 0
    forked_at: int = 0
    """The step of the checkpoint that it went on from."""
    env_steps: int | None = None
    results: list[Result] = []
    changed: dict[str, int] = {}
    """The code, data and scoring that changed on a resume, and after which step."""
    versions: dict[str, str] = {}

    def get(self, key: str) -> Any:
        return self.settings.get(key)

    def each(self, key: str) -> list[Any]:
        """Of a setting that is a list."""
        return items if isinstance(items := self.get(key), list) else []


class Record(BaseModel):
    """`training_stages.json`. One that is read may have come from anywhere."""

    format_version: Literal[1] = 1
    card_crc32: int | None = None
    stages: list[Stage] = Field(min_length=1)
    """The earliest first."""

    @staticmethod
    def read(folder: Path) -> "Record | None":
        try:
            return Record.model_validate(json.loads((folder / RECORD).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            log.warning(f"The model card leaves out {folder / RECORD}: it is damaged, or newer. {describe(error)}")
            return None

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(self.model_dump(), indent=1) + "\n", encoding="ascii")
