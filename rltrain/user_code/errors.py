"""Turns an error in the user's code into a short message, with the user's own frames and none of ours."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlgym.names import UnknownNameError
from rltrain.errors import InputError, describe
from rltrain.redaction import redact, without_secrets
from rltrain.user_code import sources

_MAX_LINE_CHARS = 200


def locate(error: BaseException) -> str:
    """The error, and where in the user's code it was raised. Call it in the process that raised it."""
    return describe(error) + user_frames(error)


def user_frames(error: BaseException) -> str:
    """In brackets, so that a sentence can go on after them, the innermost last. Empty if there is none."""
    lines: list[str] = []
    for raised in _with_causes(error):
        frames = [frame for frame in _frames(raised) if frame not in lines]
        lines += [f"from {describe(raised)}", *frames] if frames and raised is not error else frames
    if len(lines) > 1:
        return " (" + "".join(f"\n  {line}" for line in lines) + "\n)"
    return "".join(f" ({line})" for line in lines)


def _with_causes(error: BaseException) -> list[BaseException]:
    """The error, what it was raised `from`, and so on. For a group, such as a TaskGroup's, its first member."""
    chain = [error]
    while True:
        cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        if cause is None or cause in chain:
            return chain
        chain.append(error := cause)


def _frames(error: BaseException) -> list[str]:
    frames = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        if sources.is_users(file := frame.f_code.co_filename):
            line = "".join(sources.lines_of(file)[number - 1 : number]).strip()
            text = redact(without_secrets(line.encode()).decode())[:_MAX_LINE_CHARS]
            frames.append(f"{sources.label_of(file)} line {number}, in {frame.f_code.co_name}{text and ': '}{text}")
    return list(dict.fromkeys(frames))  # A recursion repeats them.


@contextmanager
def user_code_errors(key: str) -> Iterator[None]:
    """Any error inside becomes bad input in the setting `key`."""
    try:
        yield
    except InputError:
        raise
    except UnknownNameError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {locate(error)}") from None
