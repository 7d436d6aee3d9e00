"""A run's folder: which run owns it, and what is where."""

import glob
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rltrain.config.identity import chosen_keys, identity
from rltrain.config.keys import within
from rltrain.config.load import AnyConfig, dump_config
from rltrain.config.paths import is_uploaded
from rltrain.errors import InputError, check_version, describe_file_error
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoint, Checkpoints, DamagedError, open_checkpoint, read_manifest
from rltrain.runs.metrics import MetricsFile
from rltrain.runs.provenance import Change, Provenance, package_versions
from rltrain.runs.run_lock import RunLock
from rltrain.runs.stored_run import StoredRun, continue_order, is_edited_object
from rltrain.user_code.objects import without_fingerprints

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_METRICS = "metrics.jsonl"


def _subject(config: AnyConfig) -> str:
    if config.kind != "control":
        return Path(config.model.path or "").name + f"-{config.kind}" * config.is_supervised
    task = re.split(r"[:/\\]", without_fingerprints(config.env.id or config.data.train[0]))[-1]
    return re.sub(r"[^\w.-]", "_", f"{task}-{config.algorithm.name}")


class RunFolder:
    """A run's folder, with the paths of what it holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = MetricsFile(path / _METRICS)
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.rollouts = path / "rollouts"
        self.tokenizer = path / "tokenizer.json"
        self.chat_template = path / "chat_template.jinja"
        self.answers = path / "answers"
        self.samples = path / "samples"
        self.reference_logprobs = path / "reference_logprobs.npz"
        self.record = path / "run.json"
        self.provenance = Provenance()
        """What this command's run reads from outside the folder. `begin` records it."""
        self._lock = RunLock(path)

    @classmethod
    def choose(cls, config: AnyConfig) -> "RunFolder":
        """`run.dir`; else the unfinished run under `runs/` that this command began; else a new folder there."""
        if config.run.dir:
            return cls(Path(os.path.expanduser(config.run.dir)).absolute())
        subject, runs = _subject(config), Path("runs").absolute()
        edited: list[tuple[Path, str]] = []
        for path in sorted(runs.glob(f"{glob.escape(subject)}-{'[0-9a-f]' * 6}*")):
            is_ours = re.fullmatch(r"-\w{6}(-\d+)?", path.name.removeprefix(subject))
            if is_ours and (differences := cls(path)._differences_if_unfinished(config)) is not None:
                if not differences:
                    return cls(path)
                edited += [(path, differences[0].what)] if all(map(is_edited_object, differences)) else []
        for path, key in edited[-1:]:
            log.info(f"This is a new run, since its {key} differs from that of {path}. To go on there, set run.dir.")
        settings = identity(config, chosen_keys(config))
        if config.run.resume not in ("auto", "never"):
            settings["fork"] = config.run.resume
        name = f"{subject}-{hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()[:6]}"
        folders = (cls(runs / (name + (f"-{n}" if n > 1 else ""))) for n in itertools.count(1))
        if config.run.resume == "never":
            return next(folder for folder in folders if not folder._has_trained())
        return next(folder for folder in folders if folder.finished_at is None)

    def _differences_if_unfinished(self, config: AnyConfig) -> list[Change] | None:
        """None unless it holds an unfinished run from where `config` starts."""
        with suppress(InputError, OSError):  # Another run's damage is not this one's matter.
            if self.read_record() and self.finished_at is None and self._has_trained():
                stored = self._stored()
                origin = "auto" if stored.config.run.resume == "never" else stored.config.run.resume
                return stored.differences(config) if origin == config.run.resume else None
        return None

    def adopt(self, config: AnyConfig) -> None:
        """Refuses a folder that holds anything but this run, and gives `config` the values that the run began with."""
        self.check(config)
        if self.read_record() and self._has_trained():
            (stored := self._stored()).hand_down(config)
            # An unfinished run says so as it begins again, which a finished one may never do.
            for change in stored.differences(config) if self.finished_at is not None else ():
                log.warning(f"{self.path} was trained to step {self.finished_at} with another {change.what}.")
        elif config.run.resume not in ("auto", "never"):
            continue_order(config, Path(config.run.resume) / "config.yaml")

    def read_record(self) -> dict[str, Any]:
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
        self.read_record()

    @property
    def id(self) -> str:
        return str(self.read_record()["id"])

    @property
    def finished_at(self) -> int | None:
        """The step whose weights `model/` holds, or at which a run that only samples ended."""
        record = self.read_record()
        return record.get("finished_at") if (self.path / "model").is_dir() or record.get("exported") == [] else None

    @property
    def memory_plan(self) -> dict[str, Any]:
        """The one that the run last had, if any."""
        plan = self.read_record().get("memory_plan")
        return plan if isinstance(plan, dict) else {}

    def last_change(self, what: str) -> int | None:
        """The step after which a resumed run last found that setting or source changed."""
        changes = self.read_record().get("changes", ())
        return max((change["step"] for change in changes if change["what"] == what), default=None)

    def remember_plan(self, plan: dict[str, Any]) -> None:
        self.confirm_claim()
        self._update_record(memory_plan=plan)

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
        if not self.read_record():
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

    def _stored(self) -> StoredRun:
        try:
            return StoredRun.read(self.config, self.read_record().get("chosen"))
        except (InputError, ValueError, KeyError, TypeError):
            raise InputError(
                f"run.dir: {self.path} holds a run whose config.yaml cannot be read. Each checkpoint has a copy to "
                "restore it from."
            ) from None

    def _check_same_run(self, config: AnyConfig) -> None:
        if config.run.resume == "never":
            raise InputError(f"run.dir: {self.path} already holds a run, and run.resume=never. Choose another folder.")
        stored = self._stored()
        if config.run.resume not in ("auto", stored.config.run.resume):
            raise InputError(f"run.dir: {self.path} already holds a run. A fork needs a new folder.")
        changed = stored.differences(config)
        if config.run.dir:  # Only a folder that the user names says that other code is meant to carry on this run.
            changed = [change for change in changed if not is_edited_object(change)]
        if changed:
            differences = "; ".join(f"{key} is {old!r:.80}, not {new!r:.80}" for key, old, new in changed[:3])
            raise InputError(
                f"run.dir: {self.path} holds another run: its {differences}. Choose another folder. "
                f"To carry its weights over, also set run.resume={self.checkpoints.folder / 'step_N'}."
            )

    @contextmanager
    def claim(self, config: AnyConfig) -> Iterator[None]:
        with _reaching(self.path, "write"):
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_writable()
            self._lock.acquire()
        try:
            self.check(config)
            if not self.read_record():
                with _reaching(self.path, "write"):
                    self._update_record(rltrain_format_version=FORMAT_VERSION, id=uuid.uuid4().hex[:12])
            yield
        finally:
            self._lock.release()

    def _check_writable(self) -> None:
        """Now, and not hours later at the first save."""
        inside = [self.checkpoints.folder, self.rollouts, self.answers, self.samples]
        inside += [self.path / name for name in ("model", "critic", "code")]
        for folder in filter(Path.is_dir, [self.path, *inside]):
            if not os.access(folder, os.W_OK):
                steps = self.checkpoints.steps()
                fork = f" and run.resume={self.checkpoints.path_for(steps[-1])}" if steps else ""
                raise InputError(f"run.dir: {folder} is read-only. Make it writable, or set a new run.dir{fork}.")

    def confirm_claim(self) -> None:
        self._lock.confirm()

    def _update_record(self, **values: Any) -> None:
        atomic.write_text(self.record, json.dumps(self.read_record() | values, indent=1, default=repr))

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
        record, changes = self.read_record(), []
        chosen, began = chosen_keys(config), max(last, 0)
        if after is not None and self._has_trained() and self.config.exists():
            stored = self._stored()
            changes = stored.changes(config) + self.provenance.changes(record.get("provenance", {}))
            chosen = stored.chosen | {key for key in chosen if any(within(change.what, key) for change in changes)}
            if config.run.resume == "auto":  # A fork's config.yaml repeats it only as long as it names the origin.
                config = config.model_copy(deep=True)
                config.run.resume = stored.config.run.resume
        earlier = record.get("changes", []) if after is not None else []
        self.provenance.keep_code(self.path / "code", began, record.get("provenance", {}) if after else {})
        # First: it says which of the stored settings were chosen, which the next config.yaml no longer shows.
        self._update_record(
            rltrain_format_version=FORMAT_VERSION,
            finished_at=None,
            chosen=sorted(chosen),
            provenance=self.provenance.versions,
            packages=package_versions(),
            changes=earlier + [{"step": began, **change._asdict()} for change in changes],
        )
        atomic.write_text(self.config, dump_config(config))
        self._drop_after(last)

    def _drop_after(self, last: int) -> None:
        """What led up to a damaged checkpoint is kept beside it. Its copy of the metrics marks that as done."""
        damaged = [folder for folder in self.checkpoints.damaged_after(last) if not (folder / _METRICS).exists()]
        by_step = {self.rollouts: "parquet", self.answers: "jsonl", self.samples: "json"}
        for path in [path for folder, suffix in by_step.items() for path in folder.glob(f"step_*.{suffix}")]:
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
