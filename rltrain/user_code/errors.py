"""Loads the user's functions and classes, and turns what goes wrong in them into a short message."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlgym.names import FILE_MODULE_PREFIX, UnknownNameError
from rltrain.errors import InputError, describe


def locate(error: BaseException) -> str:
    """The error, and the last line of the user's own file that it passed through."""
    frames = [
        f" ({frame.f_code.co_filename} line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(FILE_MODULE_PREFIX)
    ]
    return describe(error) + "".join(frames[-1:])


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
