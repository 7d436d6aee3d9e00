"""The errors that end a run with a message and no traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

from rltrain.redaction import redact

_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f).",
    errno.EROFS: "Make it writable.",
    errno.EACCES: "Change its permissions.",
}
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory")
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters other than tab and newline, and those that reorder a line."""


class RltrainError(Exception):
    """An error whose message is for the user. It shows no secret, and nothing that steers a terminal."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(redact(super().__str__()))


class InputError(RltrainError):
    """A setting, file or row is wrong. The message names it and says what to do."""

    exit_status = 2


class RunStoppedError(RltrainError):
    """A check failed while the run was going."""


class WorkersOutOfMemoryError(RunStoppedError):
    """A worker on Ray has run out of memory, and the others may be waiting for it. New workers can try the new plan."""


class RunInterruptedError(RltrainError):
    """A signal asked the run to stop."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle would pass the constructor the message alone."""
        return type(self), (str(self), self.exit_status - 128), vars(self)


class AbandonedError(Exception):
    """Work under way was given up, because the run is stopping."""


class LostError(Exception):
    """Another process died, hung or broke. Whoever depends on it restarts it, or ends the run with this cause."""


def printable(text: str) -> str:
    """The text with escapes in place of what would steer a terminal."""
    return _STEERING.sub(lambda found: repr(found[0])[1:-1], text)


def suggest(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """One line about an exception from a library or from the user's code."""
    lines = redact(str(error)).strip().splitlines()
    first = " ".join(line.strip() for line in lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"{type(error).__name__}: {first[:300]}" if lines else type(error).__name__


def describe_with_cause(error: BaseException) -> str:
    """`describe`, and then of the error that began its chain, which a library's own message often hides."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    shown = [error] if describe(chain[-1]).partition(": ")[2] in describe(error) else [error, chain[-1]]
    return " Caused by ".join(f"{describe(one).rstrip('.')}." for one in shown)


def closing_message(error: BaseException) -> str:
    """What ended a run, with any notes that were added to it, such as where the run continues from."""
    cause = str(error) if isinstance(error, RltrainError) else f"{describe(error).rstrip('.')}."
    return " ".join([cause, *getattr(error, "__notes__", ())])


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class of its own for its GPU allocator, and raises a plain RuntimeError for the others."""
    by_torch = type(error).__name__ == "OutOfMemoryError" or any(text in str(error) for text in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and by_torch)


def error_number(error: BaseException) -> int | None:
    """The system's code for what went wrong. safetensors and tokenizers give it only as Rust's text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = None if isinstance(error, RltrainError) else re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else None


def describe_file_error(error: BaseException, verb: str = "write", path: object = "a file") -> str:
    """What could not be done to which file, why, and what to do. `path` stands in where the error names none."""
    number = error_number(error) or 0
    cause = os.strerror(number) if number else describe(error).rstrip(".")
    return f"Cannot {verb} {getattr(error, 'filename', None) or path}: {cause}. {_REMEDIES.get(number, '')}".rstrip()


def check_version(path: object, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format version {found}, from a newer rltrain. Upgrade to open it.")
