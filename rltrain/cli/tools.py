"""The short commands. Each imports its tool late: `doctor` has to work where a library is broken."""

import json
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rltrain.cli.arguments import Parser, import_from_here
from rltrain.errors import InputError, RltrainError, printable


def export(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain export SOURCE --to DIR [--merge] [key=value ...]")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("settings", nargs="*", default=[])
    parser.add_argument("--to", required=True)
    parser.add_argument("--merge", action="store_true")
    given = parser.parse_intermixed_args(arguments)
    from rltrain.runs.display import logging_to_console
    from rltrain.runs.signals import unwinding_on_sigterm
    from rltrain.tools.export import export

    import_from_here()
    with logging_to_console(), unwinding_on_sigterm():
        path, form, step = export(given.source, given.to, given.merge, given.settings)
    print(f"The {form}{f' of step {step}' if step else ''} is in {path}")


def report(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain report RUN... [--step N] [--to FILE]")
    parser.add_argument("runs", metavar="RUN", nargs="+")
    parser.add_argument("--step", type=int)
    parser.add_argument("--to")
    given = parser.parse_intermixed_args(arguments)
    from rltrain.tools.report import write_report

    path = write_report(given.runs, given.step, given.to)
    print(printable(f"The report is {path} ({path.stat().st_size / 1e3:,.0f} kB)."))


def doctor(arguments: Sequence[str]) -> None:
    if arguments:
        raise InputError("rltrain doctor takes no arguments.")
    from rltrain.tools.doctor import diagnose

    levels, encoding = [], sys.stdout.encoding or "utf-8"
    for level, text, fix, topic in diagnose():
        lines = f"{level:8} {topic:18} {text}" + (f"\n{'':27} Fix: {fix}" if fix else "")
        print(lines.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        levels.append(level)
    if problems := levels.count("problem"):
        raise RltrainError(f"{problems} problem{'s' * (problems > 1)} will break runs. Each has its fix above.")
    print("\nNo problems." + (" A warning matters only to the runs that it names." if "warning" in levels else ""))


def prepare(arguments: Sequence[str]) -> None:
    from rltrain.tools.prepare import DATASETS, prepare

    parser = Parser("rltrain prepare gsm8k|geo3k [--to DIR] [--from SOURCE]")
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("--to")
    parser.add_argument("--from", dest="source")
    given = parser.parse_args(arguments)
    if "" in (given.to, given.source):
        parser.error(f"{'--to' if given.to == '' else '--from'} is empty")
    files = prepare(given.name, given.to, given.source)
    for file in files:
        print(f"{file.path}: {file.rows:,} rows{'' if file.is_new else ', already there'}")
    print(DATASETS[given.name].credit)
    print(f"Train with: {_data_settings(given.name, files[0].path.parent)}")


def _data_settings(dataset: str, folder: Path) -> str:
    """Quoted for YAML, then for a shell, where the folder's name needs it."""
    name = folder.as_posix()
    if not re.fullmatch(r"[\w.-]*/[\w./-]*", name):
        name = json.dumps(name, ensure_ascii=False)
    return shlex.join([f"data.train={name}", f"eval.datasets=[{{name: {dataset}, path: {name}}}]"])


def video(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain video RUN [--to FILE] [--seed N]")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--to")
    parser.add_argument("--seed", type=int)
    given = parser.parse_args(arguments)
    from rltrain.tools.video import record_video

    made = record_video(given.run, given.to, given.seed)
    print(f"{made.path}: {made.steps:,} steps, return {', '.join(f'{value:.5g}' for value in made.returns)}")
    if made.cut_off_by:
        print("A GIF ends there. An MP4 holds more." if made.cut_off_by == "gif" else "That is eval.max_steps.")
