"""Finds out how a right response is written for a reward: which of a row's texts, in which format."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rltrain.data.prompts import Prompt
from rltrain.tools.audit import answers, formats
from rltrain.tools.audit.answers import AnswerSource
from rltrain.tools.audit.formats import BARE, MARKED, Format
from rltrain.tools.audit.rows import FEW_LABELS, RowSample
from rltrain.tools.audit.scripted import FORMAT, Probe, Scored, Scorer

_GROUP, _FIRST_FORMATS, _MOST_WORDS = 8, 6, 60
_USUAL_LABELS = [*"ABCDE", "yes", "no", "true", "false", "positive", "negative", "neutral"]
_ROUNDING = 1e-9


@dataclass(frozen=True)
class RightResponse:
    """How to write a row's right response."""

    source: AnswerSource
    format: Format
    wins: int
    """On how many of two rows it earned more than a wrong answer in the same format."""
    shortest: Format = BARE
    """Of the formats that did as well."""
    loosest: Format | None = None
    """Another format, in which a wrong answer earned no less."""
    is_asked_for: bool = True
    """Whether the prompt names a format that did as well."""
    is_unlikely: bool = False
    """If not: whether the prompt names another, or only the reward's own code knows this one."""


class _Result(NamedTuple):
    format: Format
    right: list[float]
    wrong: list[float]

    @property
    def wins(self) -> int:
        return sum(right > wrong + _ROUNDING for right, wrong in zip(self.right, self.wrong, strict=True))


@dataclass(frozen=True)
class FormatSearch:
    """Tries each candidate on two rows, each with its own answer and the other's.

    So a reward that does not depend on the row cannot favour the right answer on both.
    """

    scorer: Scorer
    sample: RowSample
    literals: Sequence[str]
    told: str
    """What the model is told beside a row's messages."""
    is_costly: bool
    is_built_in: bool
    """Whether a built-in environment alone scores, which pays in the format that it asks for."""

    def find(self, rows: Sequence[Prompt]) -> RightResponse | None:
        """None if the rows offer nothing to try. Where nothing wins, the reference answer as it does best."""
        best = None
        for row, source, is_reference in self._sources(rows):
            found = self._try(row, source, rows)
            if found.wins == 2:
                return found
            if is_reference and (best is None or found.wins > best.wins):
                best = found
        return best

    def formats(self, row: Prompt) -> list[Format]:
        return formats.candidates(self._prompt(row), self.literals)

    def _prompt(self, row: Prompt) -> str:
        return "\n".join([self.told, *(message.get("content") or "" for message in row.messages)])

    def _sources(self, rows: Sequence[Prompt]) -> Iterator[tuple[Prompt, AnswerSource, bool]]:
        row = next((row for row in rows if answers.of_reference(row.task)), rows[0])
        yield from ((row, source, True) for source in answers.of_reference(row.task))
        yield from ((row, source, False) for source in answers.of_columns(row.task, usual_only=self.is_costly))
        has_labels = 1 < len(self.sample.answers) <= FEW_LABELS and answers.is_response(row.task.answer)
        if has_labels and not (self.is_costly or self.is_built_in) and (names := self._label_names(row)):
            yield row, answers.of_labels(names), False

    def _try(self, row: Prompt, source: AnswerSource, rows: Sequence[Prompt]) -> RightResponse:
        right = source.read(row.task) or ""
        wrong = answers.wrong_answers(row, source, rows if len(rows) > 2 else self.sample.pool)[0]
        partner = next((one for one in [*rows, *self.sample.pool] if source.read(one.task) == wrong), None)
        pairs = [(row, right, wrong), (partner, wrong, right) if partner else (row, right, wrong)]
        candidates = self.formats(row)
        split = _FIRST_FORMATS if self.is_costly or self.is_built_in else len(candidates)
        results = self._score(pairs, candidates[:split])
        if not any(one.wins for one in results):
            results += self._score(pairs, [one for one in candidates[split:] if one in (BARE, *MARKED)])
        best = _best(results)
        winners, prompt = [one.format for one in results if one.wins == best.wins], self._prompt(row)
        loose = [one for one in results if one is not best and min(one.wrong) >= min(best.right) - _ROUNDING]
        found = RightResponse(source, best.format, best.wins, min(winners, key=lambda one: len(one.write(""))))
        if loose and best.wins:
            found = replace(found, loosest=max(loose, key=lambda one: min(one.wrong)).format)
        if not any(one.is_named_in(prompt) for one in winners):
            is_unlikely = all(one.from_code for one in winners) or any(one.is_named_in(prompt) for one in MARKED)
            found = replace(found, is_asked_for=False, is_unlikely=is_unlikely)
        return found

    def _score(self, pairs: Sequence[tuple[Prompt, str, str]], candidates: Sequence[Format]) -> list[_Result]:
        scores = [
            self._rewards(row, [one.write(text) for one in candidates for text in (right, wrong)])
            for row, right, wrong in pairs
        ]
        return [
            _Result(one, [own[2 * place] for own in scores], [own[2 * place + 1] for own in scores])
            for place, one in enumerate(candidates)
        ]

    def _label_names(self, row: Prompt) -> dict[str, str]:
        """For each label, the word that earns more on its row than on the other labels'."""
        labelled = {str(one.task.answer): one for one in self.sample.pool if one.task.answer is not None}
        own = [text for text in self.literals if len(text.split()) <= 2]
        words = list(dict.fromkeys([*_USUAL_LABELS, *own, *re.findall(r"\w+", self._prompt(row))]))[:_MOST_WORDS]
        for form in dict.fromkeys([self.formats(row)[0], BARE]):
            scores = {label: self._rewards(one, list(map(form.write, words))) for label, one in labelled.items()}
            lowest = [min(column) for column in zip(*scores.values(), strict=True)]
            names = {}
            for label, rewards in scores.items():
                if better := [place for place, reward in enumerate(rewards) if reward > lowest[place] + _ROUNDING]:
                    names[label] = words[max(better, key=rewards.__getitem__)]
            if len(set(names.values())) == len(labelled):
                return names
        return {}

    def _rewards(self, row: Prompt, texts: Sequence[str]) -> list[float]:
        """Minus infinity for a response that gets no score."""
        probes = [Probe(FORMAT, text) for text in texts]
        groups = [(row, probes[start : start + _GROUP]) for start in range(0, len(probes), _GROUP)]
        scored = {one.probe: one for group in self.scorer.score(self.sample.dataset, groups) for one in group}
        return [_or_lowest(scored.get(probe)) for probe in probes]


def _best(results: Sequence[_Result]) -> _Result:
    """A win on one row alone may be a matter of length, so it counts only if no format without a win earns more."""
    steady = max(results, key=lambda one: min(one.right))
    best = max(results, key=lambda one: (one.wins, sum(one.right)))
    return best if best.wins == 2 or (best.wins and max(best.right) >= min(steady.right)) else steady


def _or_lowest(scored: Scored | None) -> float:
    return -math.inf if scored is None or scored.earned is None else scored.earned
