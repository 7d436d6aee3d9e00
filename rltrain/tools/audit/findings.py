"""What an audit has to say, and how it is printed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rltrain.data.prompts import Prompt
from rltrain.runs.display import excerpt
from rltrain.tools.audit.scripted import Scored
from rltrain.types import Metrics

UNEARNED = ("unearned", "unscored", "verbatim", "unasked_format", "too_long")
"""The kinds of fault by which a reward cannot be earned. By the others it can be gamed."""
_WIDTH = 80


@dataclass(frozen=True)
class Finding:
    """A fault or a warning."""

    kind: str
    problem: str
    advice: str = ""
    row: Prompt | None = None
    responses: Sequence[Scored] = ()
    """The one at issue, and then any that it is compared with."""
    is_fault: bool = False

    def lines(self) -> Iterator[str]:
        yield f"{'FAULT' if self.is_fault else 'Warning'}: {self.problem}"
        if self.row:
            place = self.row.place.removeprefix(os.getcwd() + os.sep)
            yield f"  {place}: {quoted(self.row.task.messages[-1].get('content') or '')}"
            if self.row.task.answer is not None:
                yield f"  Its reference answer: {excerpt(repr(self.row.task.answer), _WIDTH)}"
        for one in self.responses:
            yield f"  {quoted(one.probe.text)} {_result(one)}"
        if self.advice:
            yield f"  {self.advice}"


@dataclass
class AuditReport:
    """What `rltrain.audit` found. `str` gives it as the command prints it."""

    summary: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    repeatable: bool | None = None
    samples: Metrics | None = None
    """Of the model's own responses, under the names of a step's metrics."""
    knows_right_responses: bool = False

    @property
    def faults(self) -> list[Finding]:
        return [one for one in self.findings if one.is_fault]

    @property
    def warnings(self) -> list[Finding]:
        return [one for one in self.findings if not one.is_fault]

    @property
    def passed(self) -> bool:
        return not self.faults

    @property
    def verdict(self) -> str:
        if kinds := {one.kind in UNEARNED for one in self.faults}:
            return (
                f"The reward {' and '.join('cannot be earned' if kind else 'can be gamed' for kind in sorted(kinds))}."
            )
        if not self.summary:
            return "There is no reward to audit."
        return "The reward passed." if self.knows_right_responses else "No fault was found in what could be tried."

    def details(self) -> str:
        """All but the summary and the verdict."""
        parts = ["\n".join(one.lines()) for one in [*self.faults, *self.warnings]]
        if self.not_tried:
            parts.append("\n".join(["Not tried:", *(f"- {gap.rstrip('.')}." for gap in self.not_tried)]))
        return "\n\n".join(parts)

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [*self.summary, self.details(), self.verdict]))


def quoted(text: str) -> str:
    return f'"{excerpt(text, _WIDTH)}"'


def number(value: float) -> str:
    return f"{value + 0.0:.4g}"


def _result(one: Scored) -> str:
    if one.outcome.failure:
        counted = "is left out" if one.reward is None else f"gets {number(one.reward)}"
        return f"fails, and {counted}{': ' * bool(one.outcome.detail)}{one.outcome.detail}"
    cut = "is cut off, and " * one.probe.cut_off
    return f"{cut}gets no score" if one.reward is None else f"{cut}earns {number(one.reward)}"
