"""Puts the data, the style and the scripts into one file.

What a run wrote reaches the page only as JSON, and the scripts only ever make text nodes of it. Should that fail, the
page's content security policy lets no other script run and nothing load.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from string import Template

from rltrain.runs import outcome
from rltrain.tools.report import advice
from rltrain.tools.report.curves import curves, time_spent
from rltrain.tools.report.run import Json, ReportedRun
from rltrain.tools.report.samples import SamplePicker
from rltrain.tools.report.state import changes, scores, state

SAMPLE_BYTES = 4_000_000
"""Shared among the page's runs."""
_SCRIPTS = ("elements.js", "chart.js", "curves.js", "search.js", "samples.js", "page.js")


def render(runs: Sequence[ReportedRun], full_step: int | None = None) -> bytes:
    """Of `full_step`, nothing that was saved is left out."""
    budget = SAMPLE_BYTES // max(1, sum(not run.is_control for run in runs))
    names = _names([run.folder.path for run in runs])
    data = {
        "made": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "fullStep": full_step,
        "runs": [_describe(run, name, budget, full_step) for run, name in zip(runs, names, strict=True)],
    }
    # Without a "<", nothing can end the element that holds it.
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = f"default-src 'none'; base-uri 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    html = Template(_asset("page.html")).substitute(policy=policy, style=style, data=text, script=script)
    return html.encode("utf-8", "backslashreplace")  # Half a surrogate pair becomes JSON's own escape.


def _describe(run: ReportedRun, name: str, budget: int, full_step: int | None) -> Json:
    warnings = advice.warnings(run)
    return {
        "name": name,
        "state": state(run),
        "changes": changes(run),
        "scores": scores(run),
        "verdict": outcome.assess(run.folder, run.settings).verdict,
        "settings": {key: _setting(value) for key, value in run.settings.items()},
        **curves(run),
        "time": time_spent(run.rows, run.is_control),
        "warnings": warnings[: advice.MAX_KINDS],
        "moreWarnings": len(warnings[advice.MAX_KINDS :]),
        "samples": SamplePicker(run, budget, full_step).gather(),
    }


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _names(paths: Sequence[Path]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _asset(name: str) -> str:
    return (files("rltrain.tools.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
