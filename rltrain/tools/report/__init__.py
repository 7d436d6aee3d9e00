"""`rltrain report`: one HTML page about one run or several. Python gathers its data, and `assets` show it."""

import os
from collections.abc import Sequence
from pathlib import Path

from rltrain.errors import InputError
from rltrain.runs import atomic
from rltrain.tools.report import page
from rltrain.tools.report.episodes import evaluation_steps, training_steps
from rltrain.tools.report.run import ReportedRun


def write_report(folders: Sequence[str | Path], step: int | None = None, to: str | Path | None = None) -> Path:
    """Writes the page about the runs in `folders`, and returns its path. It shows all the responses of `step`."""
    paths = list(dict.fromkeys(Path(os.path.expanduser(folder)).resolve() for folder in folders))
    default = (paths[0] if len(paths) == 1 else Path.cwd()) / "report.html"
    path = default if to is None else Path(os.path.expanduser(to)).absolute()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {path} should be the name of a file that ends in .html.")
    runs = [ReportedRun.open(folder) for folder in paths]
    if step is not None:
        _check_step(step, runs)
    html = page.render(runs, step)
    try:
        with atomic.staged(path) as partial:
            partial.write_bytes(html)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --to.") from None
    return path


def _check_step(step: int, runs: Sequence[ReportedRun]) -> None:
    saved = {saved for run in runs for saved in [*training_steps(run), *evaluation_steps(run)]}
    if step not in saved:
        nearest = min(saved, key=lambda other: abs(other - step), default=None)
        hint = "No step has any." if nearest is None else f"The nearest that has some is {nearest}."
        raise InputError(f"--step: step {step} has no saved responses. {hint}")
