"""The state of an environment's wrappers, as `env.json` holds it in a checkpoint and beside an exported policy."""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from rlgym.control.env import BatchedEnv
from rltrain.errors import InputError, RunStoppedError, check_version, describe
from rltrain.user_code.errors import locate, user_code_errors

FORMAT_VERSION = 1
FILE = "env.json"


class EnvState:
    """A copy of the state, so that it can still be saved once the environment has failed."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def capture(self, env: BatchedEnv) -> None:
        try:
            state = deepcopy(env.state_dict())
            if state and not self._state:
                _text(state)  # Now, and not hours later at the first save.
        except Exception as error:
            raise RunStoppedError(f"The environment's state_dict cannot be saved. {locate(error)}.") from error
        self._state = state

    def give(self, env: BatchedEnv) -> None:
        if self._state:
            with user_code_errors("env.id"):
                env.load_state_dict(deepcopy(self._state))

    def snapshot(self) -> Callable[[Path], None]:
        """Writes nothing where there is no state. The folder may exist."""
        state = self._state

        def write(folder: Path) -> None:
            if state:
                folder.mkdir(exist_ok=True)
                (folder / FILE).write_text(_text(state), encoding="utf-8")

        return write

    def save(self, folder: Path) -> None:
        self.snapshot()(folder)

    def load(self, folder: Path) -> "EnvState":
        if (file := folder / FILE).exists():
            try:
                saved = json.loads(file.read_bytes(), object_hook=_decode)
                check_version(file, saved["rltrain_format_version"], FORMAT_VERSION)
                self._state = saved["state"]
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise InputError(f"Cannot read {file}: {describe(error)}") from None
        return self


def _text(state: dict[str, Any]) -> str:
    return json.dumps({"rltrain_format_version": FORMAT_VERSION, "state": state}, default=_encode) + "\n"


def _encode(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"it holds a {type(value).__name__}. Give only JSON's types and NumPy's arrays")
    return {"numpy_dtype": value.dtype.name, "values": value.tolist()}


def _decode(saved: dict[str, Any]) -> Any:
    return np.array(saved["values"], saved["numpy_dtype"])[()] if saved.keys() == {"numpy_dtype", "values"} else saved
