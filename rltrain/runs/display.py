"""What a person sees: the log, a line per step, a bar on a terminal, and responses before and after."""

import logging
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import groupby
from statistics import fmean
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rltrain.config.keys import flatten
from rltrain.config.load import AnyConfig
from rltrain.errors import printable
from rltrain.redaction import redact
from rltrain.runs import outcome, warning_file
from rltrain.runs.answers import EvalResponse
from rltrain.runs.folder import RunFolder
from rltrain.runs.health import limits_hit
from rltrain.types import Metrics

log = logging.getLogger(__name__)

_REPEATED_TAG = re.compile(r"(<[^<>]+>)\1{3,}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, because the progress bar swaps them while it is shown.
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text, encoding = printable(redact(record.getMessage())), stream.encoding or "utf-8"
        if warning:  # Indented, a line that it quotes cannot pass for one of the run's own.
            text = "warning: " + text.replace("\n", "\n  ")
        with suppress(OSError):  # A closed terminal or pipe must not keep the run from saving.
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def logging_to_console() -> Iterator[None]:
    logger, handler = logging.getLogger("rltrain"), _Handler()
    if any(isinstance(other, _Handler) for other in logger.handlers):  # A session's call inside a run.
        yield
        return
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        with warning_file.listening():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def with_repeats_counted(text: str) -> str:
    """With a count in place of a run of one tag, such as the placeholders of an image."""
    return _REPEATED_TAG.sub(lambda run: f"{run[1]} x {run[0].count(run[1])} ", text)


def excerpt(text: str, width: int) -> str:
    """One line, with control characters escaped: a model's output must not steer the terminal."""
    if len(text := redact(text)) > width:
        text = f"{text[: width // 2]} ... {text[-(width // 2) :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _number(value: float | None, form: str = ".3f") -> str:
    return "none" if value is None else format(value, form)


class Display:
    """The line for each step, and the progress bar."""

    def __init__(self, steps: int, done: int) -> None:
        self._steps, self._times = steps, deque[float](maxlen=20)
        self._shown_at = -math.inf
        self._return: float | None = None
        console = Console()
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)

    @contextmanager
    def showing_bar(self) -> Iterator[None]:
        self._draw(self._bar.start)
        try:
            yield
        finally:
            self._draw(self._bar.stop)

    def _draw(self, draw: Callable[[], None]) -> None:
        if not self._bar.disable:
            with suppress(OSError):  # A terminal may close at any moment, and that is no failure of the run.
                draw()

    def language_step(self, step: int, metrics: Metrics, sample: str) -> None:
        reward = f"reward {_number(metrics['reward/mean'])}"
        extras = "".join(f"  {text}" for text in _extras(metrics))
        details = f"entropy {metrics['entropy']:.2f}{extras}  {metrics['time/step']:.1f} s"
        self._show(step, metrics, reward, details, f'  "{excerpt(sample, 50)}"')

    def supervised_step(self, step: int, metrics: Metrics, loss: str) -> None:
        extras = "".join(f"{text}  " for text in _extras(metrics))
        details = f"{extras}grad_norm {metrics['grad_norm']:.2f}  epoch {metrics['epoch']:.2f}"
        self._show(step, metrics, f"loss {_number(metrics[loss])}", f"{details}  {metrics['time/step']:.1f} s")

    def control_step(self, step: int, metrics: Metrics, is_last: bool) -> None:
        """Steps can be very short, so only some get a line."""
        if (latest := metrics.get("episode/return")) is not None:
            self._return = latest
        self._steps = step if is_last else max(self._steps, step + 1)  # Steps that only reset an environment add some.
        if monotonic() - self._shown_at < 1 and not is_last:
            return
        if "env_steps" in metrics:
            details = f"{metrics['env_steps']:,} env steps  {metrics['env_steps_per_s']:,.0f}/s"
            self._show(step, metrics, f"return {_number(self._return, '.5g')}", details)
        else:
            self._show(step, metrics, f"loss {_number(metrics['loss/policy'])}", f"{metrics['time/step']:.1f} s")

    def _show(self, step: int, metrics: Metrics, headline: str, details: str, sample: str = "") -> None:
        self._times.append(metrics["time/step"] or 0.0)
        left = f"{timedelta(seconds=round(fmean(self._times) * (self._steps - step)))} left"
        log.info(f"step {step:>{len(str(self._steps))}}/{self._steps}  {headline}  {details}  {left}{sample}")
        self._bar.update(self._task, total=self._steps, completed=step, description=f"{headline}, {left}")
        self._draw(self._bar.refresh)
        self._shown_at = monotonic()


def _extras(metrics: Metrics) -> Iterator[str]:
    """What only some runs have."""
    if (accuracy := metrics.get("dpo/accuracy")) is not None:
        yield f"accuracy {accuracy:.2f}  margin {metrics['dpo/margin']:.3f}"
    if (kl := metrics.get("distill/kl")) is not None:
        yield f"distill/kl {kl:.3g}"
    if (turns := metrics.get("episode/turns") or 1) > 1:
        yield f"turns {turns:.1f}"
    if (kept := metrics.get("filter/kept")) is not None:
        yield f"kept {kept:.0%} of {metrics['filter/prompts']}"


def show_evaluation(step: int, sets: Sequence[str], metrics: Metrics) -> None:
    when = f"after step {step}" if step else "before training"
    for name in sets:
        prefix = f"eval/{name}/"
        values = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        passes = [key for key in values if re.fullmatch(r"pass@\d+", key) and f"{key}_low" in values]
        shown = [_estimate(values, "reward")] if "reward" in values else []
        shown += [f"{key} {_estimate(values, key)}" for key in passes]
        if values.get("unscored"):
            shown.append(f"{values['unscored']} unscored")
        if values.get("truncated"):
            shown.append(f"{values['truncated']} cut off at {limits_hit(values)}")
        shown += [f"{key} {_number(values[key])}" for key in ("loss", "accuracy") if key in values and "loss" in values]
        log.info(f"Evaluation {when}: {name} {', '.join(shown)}")


def _estimate(values: Metrics, key: str) -> str:
    low, high = values[f"{key}_low"], values[f"{key}_high"]
    return _number(values[key]) + ("" if low is None else f" (95%: {_number(low)} to {_number(high)})")


def show_before_and_after(before: Sequence[EvalResponse], after: Sequence[EvalResponse], rows: int = 8) -> None:
    """The first rows of the first set, whatever they show, each with its first response."""
    earlier = {(one.dataset, one.question): one for one in _firsts(before)}
    table = Table("Question", "Before (reward)", "After (reward)", box=None, pad_edge=False)
    for new in _firsts(after)[:rows]:
        if old := earlier.get((new.dataset, new.question)):
            cells = (f"{excerpt(one.response, 120)} ({_number(one.reward, '.3g')})" for one in (old, new))
            table.add_row(Text(excerpt(new.question, 120)), *map(Text, cells))
    if table.rows:
        console = Console(color_system=None)
        with console.capture() as captured:
            console.print(table)
        log.info(f"\n{captured.get()}")


def show_outcome(folder: RunFolder, config: AnyConfig) -> None:
    """A run's last lines."""
    figures, verdict = outcome.assess(folder, flatten(config.model_dump(mode="json")))
    for line in filter(None, [*figures, verdict]):
        log.info(line)


def _firsts(responses: Sequence[EvalResponse]) -> list[EvalResponse]:
    return [next(same) for _, same in groupby(responses, lambda one: (one.dataset, one.row))]
