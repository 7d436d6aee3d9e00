"""TensorBoard, W&B and MLflow. Each gets a copy of the metrics, and a copy is not worth a run."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rltrain.config.schema.run import LogConfig
from rltrain.errors import describe
from rltrain.runs.mlflow_tracker import MLflow

log = logging.getLogger(__name__)

_UPLOAD_S = 60.0


class Trackers:
    """A run's trackers. One that fails is reported once, and left out from then on."""

    def __init__(self, config: LogConfig, folder: Path, run_id: str, first_step: int, settings: dict[str, Any]) -> None:
        self._open: dict[str, TensorBoard | WandB | MLflow] = {}
        if config.tensorboard:
            with self._tolerating("TensorBoard"):
                self._open["TensorBoard"] = TensorBoard(folder / "tensorboard", first_step)
        if config.wandb:
            with self._tolerating("W&B"):
                self._open["W&B"] = WandB(config.wandb, folder, run_id, settings)
        if config.mlflow:
            with self._tolerating("MLflow"):
                self._open["MLflow"] = MLflow(config.mlflow, folder, run_id, first_step, settings)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in list(self._open.items()):
            with self._tolerating(name):
                tracker.log(step, values)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._tolerating(name):
                if isinstance(tracker, MLflow):
                    tracker.close(error)
                else:
                    tracker.close()

    @contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"{name} failed, so the run goes on without it. metrics.jsonl has it all. {describe(error)}")
            with suppress(Exception):
                self._open.pop(name).close()


class TensorBoard:
    """Writes an event file. In tensorboard 2.22, a `SummaryWriter` whose write fails dies with a traceback."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._writer = RecordWriter((folder / name).open("wb", buffering=0))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})  # Hides the steps that this run will repeat.

    def log(self, step: int, values: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": k, "simple_value": float(v)} for k, v in values.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self._writer.close()


class WandB:
    """A Weights & Biases run, which records offline if the server cannot be reached."""

    def __init__(self, project: str, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        name = os.environ.get("WANDB_NAME") or folder.name
        given: dict[str, Any] = {"project": project, "dir": folder, "name": name, "id": run_id, "config": settings}
        if "finish_timeout" in wandb.Settings.model_fields:  # Left alone, it waits for ever on a server that is down.
            given["settings"] = {"finish_timeout_raises": True}
            given["settings"] |= {} if "WANDB_FINISH_TIMEOUT" in os.environ else {"finish_timeout": _UPLOAD_S}
        try:
            self._run = wandb.init(**given, resume="allow")
        except wandb.Error as error:
            wandb.teardown()  # In wandb 0.32, its service keeps trying the failed run, and so holds on to the id.
            self._run = wandb.init(**given, mode="offline")
            log.warning(f"W&B is not available, so it records offline. {self._how_to_upload()} {describe(error)}")
        # W&B's own step cannot go back, and a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def _how_to_upload(self) -> str:
        return f"Upload later with `wandb sync {self._run.settings.sync_dir}`."

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({**values, "step": step})

    def close(self) -> None:
        import wandb

        advice = self._how_to_upload()
        try:
            self._run.finish()
        except TimeoutError:
            log.warning(f"W&B has not received the whole run. {advice}")
        except Exception:
            with suppress(Exception):  # Its service has died. Left for the process's exit, this prints a traceback.
                wandb.teardown()
            raise
