"""Chooses the rows that an audit tries. A fault often lies in one source's rows alone, so each has its own sample."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rltrain.config.schema import Config
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.data.order import permutation
from rltrain.data.prompts import Prompt
from rltrain.launch.inputs import Inputs

FEW_LABELS = 10
"""Data with no more reference answers than this is a classification."""
_SCANNED, _POOL, _MOST_SOURCES, _FEWEST_ROWS, _LAYOUTS = 2000, 64, 16, 4, 8


@dataclass(frozen=True)
class RowSample:
    """Rows of one set that share an environment and a `data_source`."""

    name: str
    dataset: EvalSetConfig | None
    """None for the training data."""
    rows: list[Prompt]
    pool: list[Prompt]
    """Those and more, with as many different reference answers as can be had. Wrong answers come from them."""
    answers: Counter[str]
    """How often each reference answer occurs."""


def sample_rows(config: Config, inputs: Inputs, count: int) -> tuple[list[RowSample], list[str]]:
    """About `count` training rows, and a quarter as many of each evaluation set. Also the sources that are left out."""
    sets: list[tuple[EvalSetConfig | None, list[Prompt]]] = [(None, inputs.train)]
    sets += [(dataset, inputs.evaluation.get(dataset.name, [])) for dataset in config.eval.datasets]
    samples, left_out = [], []
    for dataset, prompts in sets:
        sources: dict[tuple[str | None, str], list[Prompt]] = defaultdict(list)
        for prompt in prompts:
            sources[prompt.env, str(prompt.task.row.get("data_source") or "")].append(prompt)
        wanted = count // 4 if dataset and inputs.train else count
        for place, ((env, source), own) in enumerate(sorted(sources.items(), key=lambda item: -len(item[1]))):
            name = f"the evaluation set {dataset.name}" if dataset else "the training data"
            name += f" ({source or env})" if len(sources) > 1 else ""
            if place < _MOST_SOURCES:
                size = max(min(count, _FEWEST_ROWS), wanted * len(own) // len(prompts))
                samples.append(_sample(name, dataset, own, size, config.seed))
            else:
                left_out.append(name)
    return samples, left_out


def _sample(name: str, dataset: EvalSetConfig | None, prompts: Sequence[Prompt], size: int, seed: int) -> RowSample:
    """At random, with a row of each layout and of each label."""
    shuffled = [prompts[index] for index in permutation(len(prompts), seed)]
    layouts = {tuple((key, type(value)) for key, value in one.task.row.items()): one for one in reversed(shuffled)}
    scanned = [one for one in shuffled[:_SCANNED] if one.task.answer is not None]
    labels = list({str(one.task.answer): one for one in reversed(scanned)}.values())
    rows = _distinct(
        [*shuffled[:size], *[*layouts.values()][:_LAYOUTS], *(labels if len(labels) <= FEW_LABELS else ())]
    )
    pool = _distinct([*rows, *labels[:_POOL], *shuffled[:_POOL]])
    return RowSample(name, dataset, rows, pool, Counter(str(one.task.answer) for one in scanned))


def _distinct(prompts: Sequence[Prompt]) -> list[Prompt]:
    return list({id(prompt): prompt for prompt in prompts}.values())
