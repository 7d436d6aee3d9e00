"""`rltrain report`: writes one HTML page about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from rltrain.errors import InputError, printable
from rltrain.runs import atomic
from rltrain.tools.arguments import Parser
from rltrain.tools.report import page
from rltrain.tools.report.episodes import evaluation_steps, training_steps
from rltrain.tools.report.run import Run


def main(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain report RUN... [--step N] [--to FILE]")
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--step", type=int)
    parser.add_argument("--to")
    given = parser.parse_intermixed_args(arguments)
    folders = list(dict.fromkeys(Path(run).expanduser().resolve() for run in given.runs))
    default = (folders[0] if len(folders) == 1 else Path.cwd()) / "report.html"
    path = default if given.to is None else Path(given.to).expanduser().absolute()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {path} should be the name of a file that ends in .html.")
    runs = [Run.open(folder) for folder in folders]
    if given.step is not None:
        _check_step(given.step, runs)
    html = page.render(runs, given.step)
    try:
        with atomic.staged(path) as partial:
            partial.write_bytes(html)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --to.") from None
    print(printable(f"The report is {path} ({len(html) / 1e3:,.0f} kB)."))


def _check_step(step: int, runs: Sequence[Run]) -> None:
    saved = {saved for run in runs for saved in [*training_steps(run), *evaluation_steps(run)]}
    if step not in saved:
        nearest = min(saved, key=lambda other: abs(other - step), default=None)
        hint = "No step has any." if nearest is None else f"The nearest that has some is {nearest}."
        raise InputError(f"--step: step {step} has no saved responses. {hint}")
