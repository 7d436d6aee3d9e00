"""`warnings.jsonl`: the warnings that a run has shown, and what stopped it."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rltrain.errors import closing_message
from rltrain.redaction import redact
from rltrain.runs import atomic

_NAME = "warnings.jsonl"


class Entry(NamedTuple):
    """One warning, or the cause of a stop."""

    step: int
    """The step under way. For a stop, or a warning while the run started, the last step that had ended."""
    message: str
    stopped: bool = False


class _Listener(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.held: list[str] = []
        self.take: Callable[[str], None] = self.held.append

    def emit(self, record: logging.LogRecord) -> None:
        self.take(record.getMessage())


@contextmanager
def listening() -> Iterator[_Listener]:
    """Holds warnings until `recording` begins, since many come before the run has a folder."""
    logger = logging.getLogger("rltrain")
    if listener := next((handler for handler in logger.handlers if isinstance(handler, _Listener)), None):
        yield listener
        return
    logger.addHandler(listener := _Listener())
    try:
        yield listener
    finally:
        logger.removeHandler(listener)


@contextmanager
def recording(run: Path, ended: Callable[[], int]) -> Iterator[None]:
    """`ended` gives the last step that has ended. What an earlier attempt wrote past it is dropped, as metrics are."""
    path, done = run / _NAME, ended()

    def append(entry: Entry) -> None:
        with suppress(OSError):  # The console has it too.
            file.write(_line(entry).encode())

    with listening() as listener, ExitStack() as stack:
        earlier = [entry for entry in read(run) if done and entry.step <= done and not entry.stopped]
        entries = dict.fromkeys([*earlier, *(Entry(done, message) for message in listener.held)])
        atomic.write_text(path, "".join(map(_line, entries)))
        # Kept open: a run that takes the folder over puts a new file in its place, which this run then cannot touch.
        file = stack.enter_context(path.open("ab", buffering=0))
        listener.held.clear()
        listener.take = lambda message: append(Entry(ended() + 1, message))
        try:
            yield
        except BaseException as error:
            append(Entry(ended(), _cause(error), stopped=True))
            raise
        finally:
            listener.take = listener.held.append


def _cause(error: BaseException) -> str:
    return "Ctrl-C (SIGINT) ended it at once." if isinstance(error, KeyboardInterrupt) else closing_message(error)


def read(run: Path) -> list[Entry]:
    path, entries = run / _NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):  # A kill can tear the last line.
            row = json.loads(line)
            entries.append(Entry(int(row["step"]), str(row["message"]), bool(row.get("stopped"))))
    return entries


def _line(entry: Entry) -> str:
    return json.dumps(entry._replace(message=redact(entry.message))._asdict()) + "\n"
