"""MLflow as a tracker. A process of its own talks to the store, so no server, however slow, holds up a step."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.config.keys import flatten
from rltrain.errors import RunInterruptedError
from rltrain.redaction import redact

log = logging.getLogger(__name__)

_UPLOAD_S = 60.0


class MLflow:
    """The run's side of `mlflow_upload`, which gets a line of JSON for each step and answers with its warnings."""

    def __init__(self, experiment: str, folder: Path, run_id: str, first_step: int, settings: dict[str, Any]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rltrain.runs.mlflow_upload"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # MLflow's own log may repeat an address with its password.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_warnings, name="mlflow", daemon=True)
        self._relay.start()
        params = {redact(key): redact(_as_text(value)) for key, value in flatten(settings).items()}
        run = {"experiment": experiment, "folder": str(folder), "run_id": run_id, "first_step": first_step}
        self._send({"run": run | {"params": params}, "upload_s": _UPLOAD_S})

    def log(self, step: int, values: dict[str, float]) -> None:
        self._send({"step": step, "time": time.time(), "values": {k: float(v) for k, v in values.items()}})

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the run. After a second Ctrl-C, the upload ends by itself, with nobody waiting."""
        assert self._process.stdin
        was_stopped = isinstance(error, RunInterruptedError | KeyboardInterrupt)
        try:
            self._send({"status": "FINISHED" if error is None else "KILLED" if was_stopped else "FAILED"})
        finally:
            with suppress(OSError):
                self._process.stdin.close()
        if not isinstance(error, KeyboardInterrupt):
            self._relay.join(2 * _UPLOAD_S)  # It gives up by itself in half that time.
            self._process.kill()

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()

    def _relay_warnings(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                log.warning(line.decode(errors="replace").rstrip())
        self._process.wait()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
