"""What the error that ends a run says: the cause, and where the run continues from."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from rltrain.errors import RltrainError, RunStoppedError, describe_file_error, is_out_of_memory


def add_sentence(error: BaseException, sentence: str) -> None:
    """To the message of one of ours. Any other error keeps its type and its traceback, and gets a note."""
    if isinstance(error, RltrainError):
        if sentence not in (message := str(error)):
            error.args = (f"{message}{'' if message.endswith(('.', '?')) else '.'} {sentence}",)
    elif sentence and sentence not in getattr(error, "__notes__", ()):
        error.add_note(sentence)


@contextmanager
def explaining_memory(advice: str = "") -> Iterator[None]:
    """Turns a lack of memory into a message. `advice` says how to need less."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the activations, and the last save needs room.
        raise RunStoppedError(f"The device ran out of memory. {advice}".rstrip()) from error


@contextmanager
def naming_the_cause() -> Iterator[None]:
    """Turns a failure of the disk or of memory into a message."""
    try:
        with explaining_memory():
            yield
    except (OSError, SafetensorError) as error:
        raise RunStoppedError(describe_file_error(error)) from error


@contextmanager
def explaining(advice: Callable[[], str]) -> Iterator[None]:
    """Ends a run that cannot go on with the cause, and with where it can continue from."""
    try:
        with naming_the_cause():
            yield
    except BaseException as error:
        add_sentence(error, advice())
        raise
