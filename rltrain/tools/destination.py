"""Where a tool writes its result. Nothing is replaced, and nothing is left half written."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rltrain.errors import InputError, RunStoppedError, describe_file_error, error_number
from rltrain.runs import atomic


@contextmanager
def explaining_files(path: Path, advice: str = "") -> Iterator[None]:
    """For work that writes `path`."""
    try:
        yield
    except Exception as error:
        if not (number := error_number(error)):
            raise
        if not str(getattr(error, "filename", None) or path).startswith(str(path)):
            raise InputError(describe_file_error(error, "read")) from None
        cause = describe_file_error(OSError(number, ""), "write", path)
        raise RunStoppedError(f"{cause} {advice}".rstrip()) from None


class Destination:
    """A new file or folder. Making one refuses a place that is taken or cannot be written, before any long work."""

    def __init__(self, given: str | Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(given)))
        self._check_free()
        try:
            tempfile.TemporaryFile(dir=next(filter(os.path.exists, self.path.parents))).close()
        except OSError as error:
            error.filename = self.path
            raise InputError(describe_file_error(error)) from None

    def _check_free(self) -> None:
        if os.path.lexists(self.path):
            raise InputError(f"--to: {self.path} already exists, and is left as it is. Choose another name.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a hidden path, which gets the real name once it is complete."""
        # Its own name, in case another command is writing to the same place.
        ready = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex[:8]}")
        try:
            with explaining_files(self.path):
                with atomic.staged(ready) as partial:
                    yield partial
                self._check_free()
                ready.rename(self.path)
        finally:
            if os.path.lexists(ready):
                atomic.erase(ready)
