"""What the commands share in reading their arguments."""

import argparse
import os
import sys
from typing import NoReturn

from rltrain.errors import InputError


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are an `InputError`."""

    def __init__(self, usage: str) -> None:
        super().__init__(usage=usage, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Usage: {self.usage}")


def import_from_here() -> None:
    """For a setting's module:name, as under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
