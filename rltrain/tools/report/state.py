"""Whether a run finished, is running or has stopped, and for the last, why and how to go on."""

import re
import shlex
import textwrap
import time
from contextlib import suppress

from rltrain.runs.run_lock import EXPIRY_S
from rltrain.runs.warning_file import Entry
from rltrain.tools.report.run import Json, ReportedRun

_UNNAMED_SIGNAL = re.compile(r"Stopped after step \d+\.")
"""All that a folder of format version 1 holds of a signal."""


def state(run: ReportedRun) -> Json:
    """A `word` and its `text`. A run that can go on has `next`, which leads up to its `command`."""
    stop, silent_s = next((entry for entry in run.warnings if entry.stopped), None), _silence_s(run)
    now, origin = run.moment(run.last_step), f" It is a fork of {fork}." if (fork := _fork(run)) else ""
    if not stop and run.record.get("finished_at") is not None:
        is_gone = run.record.get("exported") != [] and not (run.folder.path / "model").is_dir()
        model = " Its model/ is no longer in the folder." if is_gone else ""
        return {"word": "finished", "text": f"Finished after {now}.{origin}{model}"}
    if silent_s is not None:
        text = f"At {now}. Its last sign of life was {silent_s:.0f} s before this page was made.{origin}"
        return {"word": "running", "text": text}
    text = _why(run, stop) if stop else f"Ended after {now} with no message, as when killed."
    has_fault = stop is not None and not stop.message.startswith(("Stopped ", "Ctrl-C "))
    return {
        "word": "stopped" if stop else "unfinished",
        "text": text + origin,
        "next": f"{_checkpoint(run)} {'Mend the cause, then run:' if has_fault else 'To go on, run:'}",
        "command": f"rltrain train {shlex.quote(f'run.dir={run.folder.path}')}",
    }


def changes(run: ReportedRun) -> list[str]:
    """The settings, code and data that differed when the run was resumed. A curve may jump there."""
    return [
        f"After {run.moment(change['step'])}: {change['what']} changed from {_short(change['before'])} to "
        f"{_short(change['after'])}."
        for change in run.record.get("changes", ())
    ]


def _short(value: object) -> str:
    return textwrap.shorten(str(value), 200, placeholder=" ...")


def _why(run: ReportedRun, stop: Entry) -> str:
    after = f"after {run.moment(stop.step)}"
    if _UNNAMED_SIGNAL.fullmatch(stop.message):
        return f"Stopped {after} by a signal, such as SIGTERM or Ctrl-C. The run did not record which."
    if stop.message.startswith("Stopped "):
        return re.sub(r"after step \d+", after, stop.message, count=1)
    return f"Stopped {after}. {stop.message}"


def _checkpoint(run: ReportedRun) -> str:
    """From the folder as it is now, which may have been moved or pruned since."""
    if not (steps := run.folder.checkpoints.steps()):
        return f"It has no checkpoint, so it will start over{' from the one that it forked' if _fork(run) else ''}."
    repeated = f", so what came after {run.moment(steps[-1])} will be repeated" if steps[-1] < run.last_step else ""
    return f"Its last checkpoint is {run.folder.checkpoints.path_for(steps[-1])}{repeated}."


def _fork(run: ReportedRun) -> str | None:
    resume = run.settings.get("run.resume", "auto")
    return None if resume in ("auto", "never") else str(resume)


def _silence_s(run: ReportedRun) -> float | None:
    """Since the last sign of a process that holds the folder. None if there is no such process."""
    with suppress(OSError):
        if (silent_s := max(0.0, time.time() - (run.folder.path / ".owner").stat().st_mtime)) < EXPIRY_S:
            return silent_s
    return None
