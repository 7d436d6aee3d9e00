"""A run's warnings, with the repeats of each folded into one, and what to try."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rltrain.runs.warning_file import Entry
from rltrain.tools.report.run import Json, ReportedRun

MAX_KINDS, MAX_REPEATS = 50, 100
_STEP = re.compile(r"^Step \d+: ")
_NUMBER = re.compile(r"\d[\d.,]*\d(e[+-]?\d+)?|\d(e[+-]?\d+)?")
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
# For the warnings that give only the facts. The others end with their own advice.
_ADVICE = {
    r"The reward timed out": "Raise reward.timeout_s, or look at what the reward does with that row's responses.",
    r"The reward failed": "Mend the error in the reward. reward.on_error says what such a response earns until then.",
    r"The episode (failed|timed out)": "Mend the error in the environment, the tool or the rollout function.",
    r"Engine .* was lost": "If it recurs, check the machine's memory, and lower rollout.cache_tokens.",
    r"\w+_gap is ": "From the first step on, the two sides compute differently: check model.dtype and the engine's "
    "settings. If it begins later, suspect the weight sync. If it is expected, raise check.max_logprob_gap.",
}


def warnings(run: ReportedRun) -> list[Json]:
    """In order of first appearance, each in its latest words, with the others where they differ."""
    kinds: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in run.warnings:
        if not entry.stopped:
            kinds[_NUMBER.sub("", _sentences(entry.message)[0])].append(entry)
    return [_fold(run, same) for same in kinds.values()]


def _sentences(message: str) -> list[str]:
    return _SENTENCE_END.split(_STEP.sub("", message), maxsplit=1)


def _fold(run: ReportedRun, same: Sequence[Entry]) -> Json:
    what, *more = _sentences(same[-1].message)
    advice = next((text for pattern, text in _ADVICE.items() if re.match(pattern, what)), "")
    earlier = same[:-1] if len({_STEP.sub("", entry.message) for entry in same}) > 1 else []
    shown = earlier[:: len(earlier) // MAX_REPEATS + 1]
    return {
        "when": [_when(run, step) for step in dict.fromkeys([same[0].step, same[-1].step])],
        "earlier": [[_when(run, entry.step), _STEP.sub("", entry.message)[:400]] for entry in shown],
        "first": same[0].step,
        "last": same[-1].step,
        "count": len(same),
        "what": what[:1000],
        "more": "".join(more)[:2000],
        "advice": advice,
    }


def _when(run: ReportedRun, step: int) -> str:
    return run.moment(step) if step else "the start"
