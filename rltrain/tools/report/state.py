"""The top of the page: whether a run finished, is running or has stopped, how to go on, and its scores."""

import re
import shlex
import textwrap
import time
from contextlib import suppress
from itertools import chain

from rltrain.runs import outcome
from rltrain.runs.run_lock import EXPIRY_S
from rltrain.runs.warning_file import Entry
from rltrain.tools.report.run import Json, ReportedRun, Row

_UNNAMED_SIGNAL = re.compile(r"Stopped after step \d+\.")
"""All that a folder of format version 1 holds of a signal."""
_SCORE = re.compile(
    r"reward/mean|distill/kl|loss/(sft|dpo)|episode/return|eval/return|eval/(?P<set>.+)/(reward|pass@\d+)"
    r"|eval/(?P<held_out>[^/]+)/loss"
)
_FAULTS = {"unscored": "unscored", "errors": "failed", "timeouts": "timed out", "truncated": "cut off"}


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


def scores(run: ReportedRun) -> list[Json]:
    """Each score's first and last value, with their steps: every evaluation set's, and then training's."""
    names = dict.fromkeys(chain(*run.rows, run.nulls))
    found = [score for name in names if (score := _SCORE.fullmatch(name))]
    found.sort(key=lambda score: not score[0].startswith("eval/"))
    return [_score(run, score[0], score["set"], score["held_out"]) for score in found]


def _score(run: ReportedRun, name: str, eval_set: str | None, held_out: str | None) -> Json:
    section, remarks = name.rpartition("/")[0], []
    # A step at which nothing was scored counts, or an earlier value would stand for it.
    rows = [row for row in run.rows if name in row or f"{section}/unscored" in row]
    if eval_set:
        if len(comparable := outcome.since_questions_changed(run.folder, rows, eval_set)) < len(rows):
            remarks.append("since its questions changed")
        rows = comparable
        datasets = run.settings.get("eval.datasets") or ()
        if group := next((one.get("engine_group") for one in datasets if one["name"] == eval_set), None):
            remarks.append(f"by the frozen group {group}, not the policy")
    if held_out:
        if len(comparable := outcome.held_out_losses(run.folder, rows, held_out)) < len(rows):
            remarks.append("since its rows changed")
        rows = comparable
    ends = [rows[0], rows[-1]] if len(rows) > 1 else rows
    return {"name": name, "about": ", ".join(remarks), "values": [_value(run, name, row) for row in ends]}


def _value(run: ReportedRun, name: str, row: Row) -> Json:
    step = int(row["step"])
    section = "" if name.endswith("/loss") else name.rpartition("/")[0]  # A loss has no faults: nothing is sampled.
    return {
        "value": row.get(name),
        "when": f"at {run.moment(step)}" if step else "before training",
        "interval": [row[bound] for bound in (f"{name}_low", f"{name}_high") if bound in row],
        "faults": [f"{count:,.0f} {word}" for key, word in _FAULTS.items() if (count := row.get(f"{section}/{key}"))],
    }
