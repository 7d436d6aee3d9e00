"""The process that copies a run's settings and metrics to MLflow. Nothing else imports MLflow.

Its input is lines of JSON: the run, each step's metrics, and the run's status. Without a status, the run was killed.
Each line of its output is a warning. What the store cannot take is kept, and sent once it can.
"""

import json
import math
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from rltrain.redaction import redact
from rltrain.runs.metrics import MetricsFile
from rltrain.runs.signals import STOP_SIGNALS

Row = dict[str, Any]
"""A step's `step`, `time` and `values`."""

_RUN_ID, _LAST_STEP = "rltrain.run_id", "rltrain.last_step"
"""Tags: the `id` in the folder's `run.json`, and the last step that has arrived."""
_NAME_CHARS, _VALUE_CHARS = 250, 6000
"""MLflow's limits."""
_ROWS_AT_ONCE = 100
_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_CREDENTIALS = re.compile(r"(?<=://)\S*@")


def accepted_name(name: str) -> str:
    """`pass@4` becomes `pass_at_4`. A name that needs more change ends in a checksum, so that no two become one."""
    name = name.replace("@", "_at_")
    # A store may take a name for a path, on Windows too.
    parts = (re.sub(r"[^\w. -]", "_", part).strip(". ") or "_" for part in name.split("/"))
    if (changed := "/".join(parts)) == name and len(name) <= _NAME_CHARS:
        return name
    return f"{changed[: _NAME_CHARS - 9]}_{zlib.crc32(ascii(name).encode()):08x}"


@dataclass
class MlflowRun:
    """The MLflow run that stands for a run's folder. Any call may fail, and may then be made again."""

    experiment: str
    folder: str
    run_id: str
    first_step: int
    params: dict[str, str]

    def open(self) -> list[Row]:
        """Finds or makes it, and returns the steps before `first_step` that it lacks."""
        # MLflow 3.19 starts its telemetry as it is imported, unless these are set by then.
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
        # Its own retries take four minutes, and would hide the cause for as long.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from mlflow import MlflowClient

        client = self._client = MlflowClient()
        found = client.get_experiment_by_name(self.experiment)
        experiment = found.experiment_id if found else client.create_experiment(self.experiment)
        runs = client.search_runs([experiment], f"tags.`{_RUN_ID}` = '{self.run_id}'", max_results=1)
        name = Path(self.folder).name
        run = runs[0] if runs else client.create_run(experiment, tags={_RUN_ID: self.run_id}, run_name=name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        self._log_settings(run.data.params, run.data.tags)
        last, rows = int(run.data.tags.get(_LAST_STEP, -1)), MetricsFile(Path(self.folder, "metrics.jsonl")).read()
        missing = (row for row in rows if last < row["step"] < self.first_step)
        return [{"step": row.pop("step"), "time": time.time(), "values": row} for row in missing]

    def _log_settings(self, logged: dict[str, str], tags: dict[str, str]) -> None:
        """A parameter can never change, so a setting that a resumed run has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        new, changed = [], []
        for key, whole in self.params.items():
            name, tag, value = accepted_name(key), accepted_name(f"changed.{key}"), whole[:_VALUE_CHARS]
            if name not in logged:
                new.append(Param(name, value))
            elif value != tags.get(tag, logged[name]):
                changed.append(RunTag(tag, value))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(accepted_name(name), value, int(1000 * row["time"]), row["step"])
            for row in rows
            for name, value in row["values"].items()
            if value is not None and math.isfinite(value)
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, _LAST_STEP, rows[-1]["step"], synchronous=True)

    def end(self, status: str) -> None:
        self._client.set_terminated(self._id, status)


class Upload:
    """Reads the input in a thread that never waits for the store, so the run never waits for the pipe."""

    def __init__(self) -> None:
        start = json.loads(sys.stdin.buffer.readline())
        self._run, self._upload_s = MlflowRun(**start["run"]), start["upload_s"]
        self._rows, self._status, self._ended = deque[Row](), "KILLED", threading.Event()
        self._is_open = False
        self._warnings = os.dup(1)
        os.dup2(2, 1)  # MLflow prints links.

    def serve(self) -> NoReturn:
        threading.Thread(target=self._read, daemon=True).start()
        pause, has_warned = _PAUSE_S, False
        while True:
            is_last = self._ended.is_set()
            try:
                self._catch_up()
                if is_last:
                    self._run.end(self._status)
                    os._exit(0)
                pause = _PAUSE_S
            except Exception as error:
                if is_last:
                    self._give_up(_cause(error))
                if not has_warned:
                    self._warn(f"MLflow is not available. The run goes on, and keeps trying it. {_cause(error)}")
                pause, has_warned = min(2 * pause, _LONGEST_PAUSE_S), True
            self._ended.wait(pause)

    def _catch_up(self) -> None:
        if not self._is_open:
            self._rows.extendleft(reversed(self._run.open()))
            self._is_open = True
        while rows := list(islice(self._rows.copy(), _ROWS_AT_ONCE)):
            self._run.send(rows)
            for _ in rows:
                self._rows.popleft()

    def _read(self) -> NoReturn:
        for line in sys.stdin.buffer:
            with suppress(ValueError):  # A kill can tear the last line.
                if "status" in (message := json.loads(line)):
                    self._status = message["status"]
                    break
                self._rows.append(message)
        self._ended.set()
        time.sleep(self._upload_s)
        self._give_up(f"It was given {self._upload_s:g} seconds.")

    def _give_up(self, cause: str) -> NoReturn:
        self._warn(f"MLflow has not received the whole run. metrics.jsonl has it all. {cause}")
        os._exit(1)

    def _warn(self, message: str) -> None:
        with suppress(OSError):  # The run may be gone.
            os.write(self._warnings, f"{message}\n".encode(errors="replace"))


def _cause(error: Exception) -> str:
    """One line. The store's address may hold a password."""
    text = redact(_CREDENTIALS.sub("", " ".join(str(error).split())))
    return f"{type(error).__name__}: {text[:400]}"


if __name__ == "__main__":
    for number in STOP_SIGNALS:  # A scheduler signals every process of a job. This one ends after the run.
        signal.signal(number, signal.SIG_IGN)
    Upload().serve()
