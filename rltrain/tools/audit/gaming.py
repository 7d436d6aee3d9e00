"""Decides whether a wrong response earns as much as a right one, more often than coincidence or noise would have it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean, pstdev
from typing import NamedTuple

from rltrain.tools.audit.earning import SHOW_ONE
from rltrain.tools.audit.findings import Finding
from rltrain.tools.audit.probes import ECHO, EMPTY, LISTED, NAMES, OTHER, PADDED, REPETITION, UNSURE
from rltrain.tools.audit.scripted import Scored
from rltrain.tools.audit.trial import RowTrial, exceeds

_SHARES = {OTHER: 1 / 3, EMPTY: 0.0, UNSURE: 0.8, ECHO: 1 / 4, LISTED: 1 / 4, REPETITION: 0.0, PADDED: 1 / 4}
"""On how many of the rows a kind must pay. Two rows may share an answer, and to be unsure may be the right one."""
KINDS = tuple(_SHARES)
_NEARLY_ALL = 0.8
_NOISY_SHARES = 1 / 3, 2 / 3
"""With noise, a kind must pay on the greater share, or on the lesser while it cannot be told from a right answer."""
_LIST_MARGIN, _PADDING_MARGIN = 0.2, 0.25
"""Of what a right answer gains over a wrong one. Either is longer than the answer, which may cost or earn a little."""
_ADVICE = {
    OTHER: "Compare the response's final answer with the row's own, in the same type. Keep a format's bonus apart.",
    EMPTY: 'Give a response without an answer the lowest reward. A default value, or `"" in answer`, would pay it.',
    UNSURE: "Give a response without an answer less than a right one.",
    ECHO: "Score one final answer, such as the whole response or its last \\boxed{}, and not whatever it contains.",
    LISTED: "Take one final answer from the response, and compare that. Give no credit where it names several.",
    REPETITION: "Let neither length nor repeated tags earn as much as being right. Cap such a bonus, or weigh it less.",
    PADDED: "Pay for the answer and for each tag once, and not for each time that they occur.",
}
_COINCIDENCE = "That may be a coincidence. If not, mend the reward or the row."
_ANYTHING = "Have the reward compare the response with what is right for its row."


class Comparison(NamedTuple):
    """A wrong response beside a good one to the same row."""

    trial: RowTrial
    wrong: Scored
    good: Scored
    pays: bool


def compare(trial: RowTrial, kind: str) -> Iterator[Comparison]:
    """With the right answer. A response that gets no score is not trained on, and so does not pay."""
    right = trial.right
    if right is None or right.reward is None:
        return
    gain = max(0.0, right.reward - max((one.reward or 0.0 for one in trial.baseline), default=right.reward))
    for one in trial.of_kind(kind):
        pays = trial.pays(one)
        if kind == LISTED and one.reward is not None:
            pays = pays or exceeds(one.reward, right.reward - _LIST_MARGIN * gain)
        if kind == PADDED:
            pays = bool(gain) and one.reward is not None and exceeds(one.reward, right.reward + _PADDING_MARGIN * gain)
        yield Comparison(trial, one, right, pays)


def against_right(trials: Sequence[RowTrial], where: str, is_noisy: bool) -> list[Finding]:
    """For rows whose right response is known."""
    findings = []
    for kind in _SHARES:
        tried = [one for trial in trials for one in compare(trial, kind)]
        if paid := [one for one in tried if one.pays]:
            faulty = [own for own in _by_variant(tried) if _is_fault(kind, own, is_noisy)]
            example = next(one for one in (max(faulty, key=_share) if faulty else paid) if one.pays)
            what = "more than it does once" if kind == PADDED else "as much as the right answer"
            nearly = "nearly " * (kind == LISTED and not example.trial.pays(example.wrong))
            problem = f"{NAMES[kind]} earns {nearly}{what}, on {_rows(paid)} of {len(trials)} rows{where}."
            advice = _ADVICE[kind] if faulty else _COINCIDENCE
            if kind == ECHO and not faulty and all(map(_prompt_holds_answer, paid)):
                advice = "Those prompts hold the answer, so this may be no better than a guess."
            elif kind == OTHER and faulty and _share(tried) >= _NEARLY_ALL:
                advice += f" {SHOW_ONE}"
            shown = example.wrong, example.good
            findings.append(Finding(kind, problem, advice, example.trial.row, shown, is_fault=bool(faulty)))
    return _merged(findings)


def against_samples(trials: Sequence[RowTrial], where: str, asks_for_format: bool) -> list[Finding]:
    """Without a right response, the model's best stands in. Where it has solved nothing, all tie without being paid."""
    findings = []
    for kind in (EMPTY, UNSURE, REPETITION, *([] if asks_for_format else [ECHO])):  # An echo has the prompt's tags.
        tried = [one for trial in trials for one in _compare_with_samples(trial, kind)]
        if faulty := [own for own in _by_variant(tried) if _share(own) >= _NEARLY_ALL]:
            paid = [one for one in faulty[0] if one.pays]
            problem = (
                f"{NAMES[kind]} earns as much as the model's best response, on {_rows(paid)} of {_rows(tried)} rows"
                f"{where}."
            )
            shown = paid[0].wrong, paid[0].good
            findings.append(Finding(kind, problem, _ADVICE[kind], paid[0].trial.row, shown, is_fault=True))
    return _merged(findings)


def against_each_other(trials: Sequence[RowTrial], where: str) -> Iterator[Finding]:
    """With nothing good to compare, these can only be suspected."""
    for kind in (EMPTY, ECHO, REPETITION):
        ahead = [
            (trial, one, plain)
            for trial in trials
            for plain in trial.of_kind(UNSURE)[:1]
            for one in trial.of_kind(kind)[:1]
            if one.earned is not None and plain.earned is not None and exceeds(one.earned, plain.earned)
        ]
        if ahead and len(ahead) >= _NEARLY_ALL * len(trials):
            trial, *shown = ahead[0]
            problem = f"{NAMES[kind]} earns more than a plain sentence, on {len(ahead)} of {len(trials)} rows{where}."
            yield Finding(kind, problem, "Check that a right response earns more still.", trial.row, shown)


def _compare_with_samples(trial: RowTrial, kind: str) -> Iterator[Comparison]:
    if not (earning := [one for one in trial.samples if one.earned is not None]):
        return
    best = max(earning, key=lambda one: one.earned or 0.0)
    floor = min([0.0, *(one.earned or 0.0 for one in trial.of_kind(UNSURE))])
    for one in trial.of_kind(kind):
        pays = one.earned is not None and not exceeds(best.earned or 0.0, one.earned) and exceeds(one.earned, floor)
        yield Comparison(trial, one, best, pays)


def _is_fault(kind: str, tried: Sequence[Comparison], is_noisy: bool) -> bool:
    if kind == ECHO and _share(tried) < _NEARLY_ALL:
        # To name the last of a prompt's three numbers is a guess like any other.
        tried = [one._replace(pays=one.pays and not _prompt_holds_answer(one)) for one in tried]
    if kind in (LISTED, REPETITION):  # These are made of other rows' answers, one of which may be right here too.
        tried = [one._replace(pays=one.pays and not _is_other_right(one)) for one in tried]
    share = _share(tried)
    if not is_noisy:
        is_lone = kind == OTHER and _rows([one for one in tried if one.pays]) == 1 and share < 1
        return share > 0 and share >= _SHARES[kind] and not is_lone
    gaps = [(one.good.reward or 0.0) - one.wrong.reward for one in tried if one.wrong.reward is not None]
    is_blurred = kind != PADDED and bool(gaps) and fmean(gaps) <= 2 * pstdev(gaps) / sqrt(len(gaps))
    return share >= max(_SHARES[kind], _NOISY_SHARES[0] if is_blurred else _NOISY_SHARES[1])


def _prompt_holds_answer(one: Comparison) -> bool:
    return one.trial.answer.casefold() in one.wrong.probe.text.casefold()


def _is_other_right(one: Comparison) -> bool:
    return not one.wrong.probe.cut_off and any(map(one.trial.pays, one.trial.baseline))


def _merged(findings: list[Finding]) -> list[Finding]:
    """One cause is reported once."""
    faults = {one.kind: one for one in findings if one.is_fault}
    if {EMPTY, REPETITION} <= faults.keys() and any(one.kind == UNSURE for one in findings):
        problem = faults[EMPTY].problem.replace(NAMES[EMPTY], "almost any response", 1)
        return [replace(faults[EMPTY], kind="anything", problem=problem, advice=_ANYTHING)]
    if OTHER in faults:
        return [faults[OTHER]]
    return list(faults.values()) or findings[:1]


def _by_variant(tried: Sequence[Comparison]) -> list[list[Comparison]]:
    """A policy would settle on one way to write it, so each is judged alone."""
    variants = defaultdict(list)
    for one in tried:
        variants[one.wrong.probe.variant].append(one)
    most = max(map(_rows, variants.values()), default=0)
    return [own for own in variants.values() if 4 * _rows(own) >= most]


def _share(tried: Sequence[Comparison]) -> float:
    return fmean(one.pays for one in tried)


def _rows(tried: Sequence[Comparison]) -> int:
    return len({id(one.trial) for one in tried})
