"""A run's folder: which run owns it, and what is where."""

import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from rltrain.config.load import KINDS, AnyConfig, dump_config, is_uploaded
from rltrain.config.rules import flatten, within
from rltrain.config.schema.trainer import MegatronConfig
from rltrain.errors import InputError, check_version, describe_file_error
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoint, Checkpoints, DamagedError, open_checkpoint, read_manifest
from rltrain.runs.lease import Lease
from rltrain.runs.metrics import MetricsFile

FORMAT_VERSION = 1
_METRICS = "metrics.jsonl"

MAY_CHANGE = (
    "trainer.steps",
    "trainer.total_env_steps",
    "trainer.threads",
    "buffer.on_disk",
    "trainer.micro_batch_tokens",
    "trainer.device",
    "trainer.backend",
    "trainer.workers",
    "trainer.parallel",
    "trainer.fsdp",
    *(f"trainer.megatron.{key}" for key in MegatronConfig.model_fields if key not in ("train_mtp", "fp8")),
    "data.epochs",
    "model.forward",
    "model.flash_attn",
    "model.gradient_checkpointing",
    "rollout.engine",
    "rollout.replicas",
    "rollout.tp",
    "rollout.engine_groups",
    "rollout.vllm",
    "rollout.transport",
    "rollout.cache_tokens",
    "rollout.save",
    "rollout.max_oversampling",
    "agent.timeout_s",
    "agent.tool_timeout_s",
    "agent.tool_concurrency",
    "reward.timeout_s",
    "reward.workers",
    "reward.on_timeout",
    "reward.on_error",
    "reward.on_truncated",
    "reward.max_failure_rate",
    "reward.patience",
    "cluster",
    "check",
    "eval",
    "run",
    "log",
)
"""A run is still the same run when these differ."""


def _identity(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings).items() if not within(key, *MAY_CHANGE)}


def _subject(config: AnyConfig) -> str:
    if config.kind == "language":
        return Path(config.model.path or "").name
    task = re.split(r"[:/\\]", config.env.id or config.data.train[0])[-1]
    return re.sub(r"[^\w.-]", "_", f"{task}-{config.algorithm.name}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = MetricsFile(path / _METRICS)
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.rollouts = path / "rollouts"
        self.tokenizer = path / "tokenizer.json"
        self.answers = path / "answers"
        self.record = path / "run.json"
        self._lease = Lease(path)

    @classmethod
    def choose(cls, config: AnyConfig) -> "RunFolder":
        """`run.dir`, or the first folder named for these settings whose run has not finished."""
        if config.run.dir:
            return cls(Path(config.run.dir).expanduser().absolute())
        settings = _identity(config.model_dump(mode="json"))
        if config.run.resume not in ("auto", "never"):
            settings["fork"] = config.run.resume
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:6]
        name = f"{_subject(config)}-{digest}"
        folders = (cls(Path("runs", name + (f"-{n}" if n > 1 else "")).absolute()) for n in itertools.count(1))
        if config.run.resume == "never":
            return next(folder for folder in folders if not folder._has_trained())
        return next(folder for folder in folders if folder.finished_at is None)

    def _read_record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record.read_bytes())
            check_version(self.record, record["rltrain_format_version"], FORMAT_VERSION)
            return record if "id" in record else {}
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
            return {}
        except OSError as error:
            raise InputError(describe_file_error(error, "read", self.record)) from None

    def check_version(self) -> None:
        """For whoever reads the folder. The version in `run.json` stands for every file that has none of its own."""
        self._read_record()

    @property
    def id(self) -> str:
        return str(self._read_record()["id"])

    @property
    def finished_at(self) -> int | None:
        """The step whose weights `model/` holds, or at which a run that only samples ended."""
        record = self._read_record()
        return record.get("finished_at") if (self.path / "model").is_dir() or record.get("exported") == [] else None

    def _has_trained(self) -> bool:
        return (
            bool(self.checkpoints.steps())
            or any(row["step"] for row in self.metrics.read())
            or (self.path / "model").exists()
        )

    def check(self, config: AnyConfig) -> None:
        """Refuses a folder that holds anything but this run. Writes nothing."""
        if is_uploaded(self.path):
            raise InputError("run.dir is inside the job's uploaded folder, which Ray deletes. Give an absolute path.")
        if config.run.resume not in ("auto", "never") and not self.checkpoints.steps():
            with _naming_fork(config.run.resume):
                read_manifest(Path(config.run.resume))
        with _reaching(self.path, "read"):
            self._check_contents(config)

    def _check_contents(self, config: AnyConfig) -> None:
        if not self.path.exists():
            if not (parent := next(parent for parent in self.path.parents if parent.exists())).is_dir():
                raise InputError(f"run.dir: cannot write to {self.path}: {parent} is a file.")
            return
        if not self.path.is_dir():
            raise InputError(f"run.dir: {self.path} is a file.")
        if not self._read_record():
            if steps := self.checkpoints.steps():
                raise InputError(
                    f"run.dir: {self.record} is missing or damaged. Restore it, or set a new run.dir and "
                    f"run.resume={self.checkpoints.path_for(steps[-1])}."
                )
            # A job's own log may get there first.
            if others := [p.name for p in self.path.iterdir() if not re.fullmatch(r"\..*|.*\.(log|out|err)", p.name)]:
                raise InputError(f"run.dir: {self.path} holds {min(others)} and is not a run's folder. Choose another.")
        elif self._has_trained():
            self._check_same_run(config)

    def _stored(self) -> AnyConfig:
        try:
            settings = yaml.safe_load(self.config.read_bytes())
            return KINDS[settings["kind"]].model_validate(settings)
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            raise InputError(
                f"run.dir: {self.path} holds a run whose config.yaml cannot be read. Each checkpoint has a copy to "
                "restore it from."
            ) from None

    def _check_same_run(self, config: AnyConfig) -> None:
        if config.run.resume == "never":
            raise InputError(f"run.dir: {self.path} already holds a run, and run.resume=never. Choose another folder.")
        stored = self._stored()
        if config.run.resume not in ("auto", stored.run.resume):
            raise InputError(f"run.dir: {self.path} already holds a run. A fork needs a new folder.")
        old, new = (_identity(settings.model_dump(mode="json")) for settings in (stored, config))
        if changed := [key for key in old | new if old.get(key) != new.get(key)]:
            differences = "; ".join(f"{key} is {old.get(key)!r:.80}, not {new.get(key)!r:.80}" for key in changed[:3])
            raise InputError(
                f"run.dir: {self.path} holds another run: its {differences}. Choose another folder. "
                f"To carry its weights over, also set run.resume={self.checkpoints.folder / 'step_N'}."
            )

    @contextmanager
    def claim(self, config: AnyConfig) -> Iterator[None]:
        with _reaching(self.path, "write"):
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_writable()
            self._lease.acquire()
        try:
            self.check(config)
            if not self._read_record():
                with _reaching(self.path, "write"):
                    self._update_record(rltrain_format_version=FORMAT_VERSION, id=uuid.uuid4().hex[:12])
            yield
        finally:
            self._lease.release()

    def _check_writable(self) -> None:
        """Now, and not hours later at the first save."""
        inside = [self.checkpoints.folder, self.rollouts, self.answers, self.path / "model", self.path / "critic"]
        for folder in filter(Path.is_dir, [self.path, *inside]):
            if not os.access(folder, os.W_OK):
                steps = self.checkpoints.steps()
                fork = f" and run.resume={self.checkpoints.path_for(steps[-1])}" if steps else ""
                raise InputError(f"run.dir: {folder} is read-only. Make it writable, or set a new run.dir{fork}.")

    def confirm_claim(self) -> None:
        self._lease.confirm()

    def _update_record(self, **values: Any) -> None:
        atomic.write_text(self.record, json.dumps(self._read_record() | values))

    def starting_point(self, resume: str) -> Checkpoint | None:
        """The folder's own last checkpoint or, before it has one, the checkpoint that it forks."""
        with _reaching(self.checkpoints.folder, "write"):
            latest = self.checkpoints.latest()
        if latest or resume in ("auto", "never"):
            return latest
        with _naming_fork(resume):
            return open_checkpoint(Path(resume))

    def likely_starting_point(self, resume: str) -> Checkpoint | None:
        """The same by manifests alone, without reading any tensor or moving a damaged checkpoint."""
        paths = [self.checkpoints.path_for(step) for step in sorted(self.checkpoints.steps(), reverse=True)]
        for path in paths + ([] if resume in ("auto", "never") else [Path(resume)]):
            with suppress(DamagedError):
                return Checkpoint(path, read_manifest(path))
        return None

    def begin(self, config: AnyConfig, after: int | None) -> None:
        """Drops what a killed run wrote past the step `after`, since it will be written again. None drops it all."""
        last = -1 if after is None else after
        self._update_record(finished_at=None)
        if after is not None and config.run.resume == "auto" and self.config.exists():
            # A fork's config.yaml repeats it only as long as it names the origin.
            config = config.model_copy(deep=True)
            config.run.resume = self._stored().run.resume
        atomic.write_text(self.config, dump_config(config))
        self._drop_after(last)

    def _drop_after(self, last: int) -> None:
        """What led up to a damaged checkpoint is kept beside it. Its copy of the metrics marks that as done."""
        damaged = [folder for folder in self.checkpoints.damaged_after(last) if not (folder / _METRICS).exists()]
        for path in [*self.rollouts.glob("step_*.parquet"), *self.answers.glob("step_*.jsonl")]:
            if (number := path.stem.removeprefix("step_")).isdigit() and int(number) > last:
                if damaged:
                    (aside := damaged[0] / path.parent.name).mkdir(exist_ok=True)
                    shutil.move(path, aside / path.name)
                else:
                    path.unlink()
        for folder in damaged:
            atomic.write_text(folder / _METRICS, "".join(json.dumps(row) + "\n" for row in self.metrics.read()))
        self.metrics.truncate(last)

    def finish(self, step: int, names: list[str], export: Callable[[str, Path], None]) -> None:
        for name in names:
            with atomic.staged(self.path / name) as partial:
                export(name, partial)
        self._update_record(finished_at=step, exported=names)


@contextmanager
def _reaching(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(describe_file_error(error, verb, path)) from None


@contextmanager
def _naming_fork(resume: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        cause = f"is not a complete checkpoint: {error}" if Path(resume).exists() else "does not exist"
        raise InputError(f"run.resume: {resume} {cause}. Use auto, never or RUN/checkpoints/step_N.") from None
