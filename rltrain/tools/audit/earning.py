"""Decides whether the reward can be earned: by the reference answer, in the prompt's format, within the limit."""

from collections.abc import Iterator, Sequence
from statistics import median

from rltrain.tools.audit.findings import Finding, quoted
from rltrain.tools.audit.probes import OTHER
from rltrain.tools.audit.scripted import Scored, Scorer
from rltrain.tools.audit.trial import RowTrial, exceeds

SHOW_ONE = 'If a right response is more than the reference answer, put one in a column "solution".'
_NEAR_WRONG = 0.25


def unearned(trials: Sequence[RowTrial], is_noisy: bool) -> list[RowTrial]:
    """The rows on which the right answer gets no score, or only what a wrong one gets on the others."""
    sound = [one for one in trials if one.tells_apart]
    if sound:
        top, floor = median(map(_right, sound)), median(min(_wrong(one)) for one in sound)
        ceiling = float("-inf") if is_noisy else floor + _NEAR_WRONG * (top - floor)

    def is_low(trial: RowTrial) -> bool:
        if sound:
            return not trial.tells_apart and _right(trial) <= ceiling
        return _right(trial) <= 0 and not any(exceeds(wrong, _right(trial)) for wrong in _wrong(trial))

    return [one for one in trials if one.right is None or one.right.earned is None or (one.baseline and is_low(one))]


def is_outdone(trials: Sequence[RowTrial]) -> bool:
    """Whether the reward is indifferent to the reference answer, while the model finds something that it does pay."""

    def is_indifferent(trial: RowTrial) -> bool:
        return not any(exceeds(wrong, _right(trial)) or exceeds(_right(trial), wrong) for wrong in _wrong(trial))

    def best(scored: Sequence[Scored]) -> float:
        return max((one.earned for one in scored if one.earned is not None), default=float("-inf"))

    return all(map(is_indifferent, trials)) and any(best(one.samples) > best(one.scored) + 1e-6 for one in trials)


def of_unearned(lost: Sequence[RowTrial], count: int, where: str) -> Finding:
    """A fault if they are most of the `count` rows."""
    example, is_fault = lost[0], 2 * len(lost) > count
    right, answer = example.right, example.row.task.answer
    problem = f"the right answer earns no more than a wrong one, on {len(lost)} of {count} rows{where}."
    advice = "Such rows teach nothing. Mend their reference answers, or how the reward reads them."
    if right is None or right.earned is None:
        problem = f"the right answer gets no score, on {len(lost)} of {count} rows{where}."
        advice = "Mend the reward." if right is None or right.outcome.failure else f"{advice} {SHOW_ONE}"
    elif is_fault:
        typed = f"The reward gets the reference answer as {type(answer).__name__}, and the response as text. "
        advice = f"No usual format helps. {typed * (not isinstance(answer, str))}Check how it compares them. {SHOW_ONE}"
    return Finding("unearned", problem, advice, example.row, [right] if right else [], is_fault)


def of_unscored(trials: Sequence[RowTrial], where: str) -> Iterator[Finding]:
    if 2 * len(lost := [one for one in trials if not one.baseline and one.of_kind(OTHER)]) > len(trials):
        problem = f"wrong responses get no score{where}, so they are left out, and a right one has nothing to beat."
        shown = lost[0].of_kind(OTHER)[:1]
        yield Finding("unscored", problem, "Give a wrong response 0, and not None.", lost[0].row, shown, is_fault=True)


def of_verbatim(trials: Sequence[RowTrial], where: str) -> Iterator[Finding]:
    if 2 * len(lost := [one for one in trials if one.way and one.way.source.is_verbatim]) > len(trials):
        problem = (
            f"only the whole worked solution earns the reward{where}, word for word, and its final answer does not."
        )
        advice = "Take the final answer out of the reference answer before you compare them."
        yield Finding("verbatim", problem, advice, lost[0].row, is_fault=True)


def of_format(trials: Sequence[RowTrial], where: str, is_hopeless: bool) -> Iterator[Finding]:
    """`is_hopeless` says that the model has been sampled, and earned no more than a wrong answer."""
    unasked = [(one, one.way) for one in trials if one.way and one.tells_apart and not one.way.is_asked_for]
    if 2 * len(unasked) > len(trials):
        trial, way = unasked[0]
        problem = (
            f"the reward needs the form {quoted(way.shortest.write('...'))}, which the prompt does not show{where}."
        )
        advice = "Ask for it in the prompt or in chat.system_prompt, or have the reward read what the prompt asks for."
        shown = [trial.right] if trial.right else []
        yield Finding("unasked_format", problem, advice, trial.row, shown, is_hopeless and way.is_unlikely)


def of_length(trials: Sequence[RowTrial], where: str, is_hopeless: bool, scorer: Scorer) -> Iterator[Finding]:
    shortest = [(one, one.way.shortest.write(one.answer)) for one in trials if one.way and one.tells_apart]
    lengths = [(len(scorer.tokenizer.encode(text)), one, text) for one, text in shortest]
    long = [(size, one, text) for size, one, text in lengths if size > scorer.max_new_tokens(one.sample.dataset)]
    if scorer.tokenizer.is_real and 2 * len(long) > len(trials):
        size, trial, text = max(long, key=lambda item: item[0])
        limit, dataset = scorer.max_new_tokens(trial.sample.dataset), trial.sample.dataset
        key = "that set's max_new_tokens" if dataset and dataset.max_new_tokens else "rollout.max_new_tokens"
        problem = (
            f"the right answer alone is over the limit of {limit} tokens, on {len(long)} of {len(trials)} rows{where}."
        )
        advice = f"{quoted(text)} has {size}. Raise {key}."
        yield Finding("too_long", problem, advice, trial.row, is_fault=is_hopeless and len(long) == len(trials))


def no_sample_earns(trials: Sequence[RowTrial]) -> bool:
    """False if the model has not been sampled on these rows."""
    earned = [(one, sample.earned) for one in trials if one.tells_apart for sample in one.samples]
    return bool(earned) and not any(reward is not None and exceeds(reward, max(_wrong(one))) for one, reward in earned)


def _right(trial: RowTrial) -> float:
    return (trial.right and trial.right.earned) or 0.0


def _wrong(trial: RowTrial) -> list[float]:
    return [(one.reward if one.earned is None else one.earned) or 0.0 for one in trial.baseline]
