"""What commands share in reading their arguments, and in writing where `--to` says."""

import argparse
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from rltrain.errors import InputError, RunStoppedError, describe_file_error, error_number
from rltrain.runs import atomic


class Parser(argparse.ArgumentParser):
    def __init__(self, usage: str) -> None:
        super().__init__(usage=usage, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Usage: {self.usage}")


def import_from_here() -> None:
    """For a setting's module:name, as under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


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


class Output:
    """A new file or folder. Making one refuses a place that is taken or cannot be written, before any long work."""

    def __init__(self, given: str) -> None:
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
