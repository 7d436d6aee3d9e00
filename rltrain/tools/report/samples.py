"""Chooses the episodes that fit on the page, and says what that leaves out."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa

from rltrain.config.schema.supervised import SUPERVISED_KINDS
from rltrain.errors import describe
from rltrain.runs.samples import fair_order, mean_reward
from rltrain.tools.report import advice, episodes
from rltrain.tools.report.episodes import StepEpisodes
from rltrain.tools.report.run import Json, ReportedRun
from rltrain.tools.report.transcript import Transcriber

MAX_STEPS, MAX_EVALUATIONS = 50, 12


class SamplePicker:
    """Chooses the episodes that the page shows: about `budget` bytes of them, and all those of `full_step`."""

    def __init__(self, run: ReportedRun, budget: int, full_step: int | None) -> None:
        self._run, self._left, self._full_step = run, budget, full_step
        self._transcriber = Transcriber(run)
        self._texts: dict[str, int] = {}
        self._notes: list[str] = []

    def gather(self) -> Json:
        """A turn's text is an index into `texts`, so that a prompt is there once."""
        run, budget = self._run, self._left
        trained, evaluated = episodes.training_steps(run), episodes.evaluation_steps(run)
        if not trained:
            self._notes.append(_why_no_rollouts(run))
        elif self._transcriber.tokenizer is None and episodes.rollout_steps(run):
            self._notes.append(
                f"Rollouts are shown as token ids. For text, copy the tokenizer.json of "
                f"{run.settings.get('model.path')} into the run's folder, and make the report again."
            )
        first_warnings = [warning["first"] for warning in advice.warnings(run)]
        steps = _spread(trained, MAX_STEPS, wanted=[*_worst_steps(run, "reward/mean"), *first_warnings])
        read = partial(episodes.training, run, self._transcriber.decode)
        sources = self._sources(steps, trained, budget * 3 // 4 if evaluated else budget, read)
        steps = _spread(evaluated, MAX_EVALUATIONS, wanted=_worst_steps(run, "/reward"))
        sources += self._sources(steps, evaluated, max(self._left, budget // 4), partial(episodes.evaluation, run))
        everything = "\n".join(self._texts)
        special = [token for token in self._transcriber.special if token in everything]
        return {"sources": sources, "texts": list(self._texts), "special": special, "notes": self._notes}

    def _sources(
        self, steps: list[int], saved: list[int], budget: int, read: Callable[[int], dict[str, StepEpisodes]]
    ) -> list[Json]:
        shown: defaultdict[str, list[Json]] = defaultdict(list)
        for step in [step for step in saved if step in steps or step == self._full_step]:
            try:
                batches = read(step)
                for name, batch in batches.items():
                    share = None if step == self._full_step else budget // (len(steps) * len(batches))
                    chosen = self._choose(batch, share)
                    note = _extent(step, batch, chosen, self._run)
                    shown[name].append({"step": step, "total": batch.total, "attempts": chosen, "note": note})
            except (OSError, ValueError, TypeError, KeyError, OverflowError, pa.ArrowException) as error:
                self._notes.append(f"A file of step {step:,} could not be read. {describe(error)}")
        return [{"name": name, "saved": len(saved), "steps": own} for name, own in shown.items()]

    def _choose(self, batch: StepEpisodes, budget: int | None) -> list[Json]:
        """Until the budget is spent, but never without the lowest reward and the highest. None: all, uncut."""
        rewards, groups = ([episode.facts[name] for episode in batch.episodes] for name in ("reward", "group"))
        chosen: list[Json] = []
        spent = 0
        for episode in (batch.episodes[index] for index in fair_order(rewards, groups, batch.mean)):
            turns = self._transcriber.for_page(episode.turns(), budget is not None and not episode.is_shortened)
            for turn in turns:
                spent += 0 if turn["text"] in self._texts else len(json.dumps(turn["text"]))
                turn["text"] = self._texts.setdefault(turn["text"], len(self._texts))
            chosen.append({key: value for key, value in episode.facts.items() if value is not None} | {"turns": turns})
            spent += len(json.dumps(chosen[-1]))
            if budget is not None and spent >= budget and len(chosen) > 1:
                break
        self._left -= 0 if budget is None else spent
        return chosen


def _extent(step: int, batch: StepEpisodes, chosen: Sequence[Json], run: ReportedRun) -> str:
    """What the page shows of a step, beside what it does not."""
    whole = _figures(batch.mean, batch.unscored)
    if len(chosen) == batch.total:
        return f"This step shows all its {batch.total:,} rollout{'s' * (batch.total != 1)}: {whole}."
    rewards = [episode.get("reward") for episode in chosen]
    sentences = [
        f"This step shows {len(chosen):,} of its {batch.total:,} rollouts.",
        "Its lowest and its highest reward are among them."
        if batch.has_extremes
        else "The groups that the filter rejected were not saved, so its lowest rewards may be missing.",
        f"Those shown: {_figures(mean_reward(rewards), rewards.count(None))}. The whole step: {whole}.",
    ]
    if len(chosen) < len(batch.episodes):
        sentences.append(f"For all {len(batch.episodes):,} that were saved, make the report with --step {step}.")
    if len(batch.episodes) < batch.total and not run.settings.get("rollout.save"):
        sentences.append("A run saves all that it trains on with rollout.save=true.")
    return " ".join(sentences)


def _figures(mean: float | None, unscored: int) -> str:
    if mean is None:
        return "none was scored"
    return f"mean reward {mean:.3g}" + (f", apart from {unscored:,} unscored" if unscored else "")


def _worst_steps(run: ReportedRun, ending: str) -> list[int]:
    """Where each metric whose name has that ending was lowest."""
    names = dict.fromkeys(name for row in run.rows for name in row if name.endswith(ending))
    return [int(min(run.rows, key=lambda row: row.get(name, math.inf))["step"]) for name in names]


def _spread(steps: list[int], count: int, wanted: Iterable[int]) -> list[int]:
    """Evenly from the first to the last, and the first few that are `wanted`."""
    if len(steps) <= count:
        return steps
    inner = set(steps[1:-1])
    chosen = set([step for step in dict.fromkeys(wanted) if step in inner][: count // 5])
    others, gaps = [step for step in steps if step not in chosen], count - len(chosen) - 1
    return sorted(chosen | {others[round(place * (len(others) - 1) / gaps)] for place in range(gaps + 1)})


def _why_no_rollouts(run: ReportedRun) -> str:
    if run.is_control:
        return "A control run saves no rollouts. To watch its policy, use: rltrain video RUN"
    if (kind := run.settings.get("kind")) in SUPERVISED_KINDS:
        return f"With kind={kind}, training samples nothing: it learns from the responses in data.train."
    if not run.last_step:
        return "No step has been trained."
    if source := run.settings.get("rollout.load"):
        return f"This run trained on the rollouts in {source}. The report of the run that sampled them shows them."
    return "This run's folder holds no responses from training."
