"""Tries the reward on written responses: finds each sample's right responses, scores the probes, and repeats some."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rlgym.scoring.numbers import as_text
from rltrain.config.schema import Config
from rltrain.data.prompts import Prompt
from rltrain.rollout.episode_spec import EpisodeSpec
from rltrain.tools.audit import answers
from rltrain.tools.audit.literals import code_literals
from rltrain.tools.audit.probes import NOT_SURE, OTHER, RIGHT, UNSURE, ProbeWriter
from rltrain.tools.audit.rows import RowSample
from rltrain.tools.audit.scripted import FORMAT, Probe, Scored, Scorer
from rltrain.tools.audit.search import FormatSearch, RightResponse

_REPEATED_ROWS = 4


def exceeds(a: float, b: float) -> bool:
    """By more than rounding."""
    return a - b > 1e-6 * max(abs(a), abs(b)) + 1e-12


@dataclass
class RowTrial:
    """A row, with what each response to it earned."""

    row: Prompt
    sample: RowSample
    scored: list[Scored]
    way: RightResponse | None = None
    """None where no right response is known."""
    answer: str = ""
    samples: list[Scored] = field(default_factory=list)
    """The model's own."""

    def of_kind(self, kind: str) -> list[Scored]:
        return [one for one in self.scored if one.probe.kind == kind]

    @property
    def right(self) -> Scored | None:
        return next(iter(self.of_kind(RIGHT)), None) if self.way else None

    @property
    def baseline(self) -> list[Scored]:
        """Wrong answers in the right one's format, and so with its bonus. If those get no score, any others."""
        variant = self.way.format.write("") if self.way else ""
        wrong = [one for one in self.scored if one.probe.kind in (OTHER, UNSURE) and one.reward is not None]
        alike = [one for one in wrong if one.probe.kind == OTHER and one.probe.variant == variant]
        return alike or wrong

    @property
    def tells_apart(self) -> bool:
        """Whether the right answer earned more than a wrong one, whatever their lengths."""
        earned = self.right.earned if self.right else None
        if earned is None:
            return False
        wrong = [one.reward if one.earned is None else one.earned for one in self.baseline]
        return any(exceeds(earned, reward) for reward in wrong if reward is not None)

    def pays(self, wrong: Scored) -> bool:
        """Whether it earns as much as the right answer."""
        reward = self.right.reward if self.right else None
        return reward is not None and wrong.reward is not None and not exceeds(reward, wrong.reward)


@dataclass(frozen=True)
class Trial:
    """All that the written responses showed."""

    rows: list[RowTrial]
    repeats: list[tuple[Prompt, Scored, Scored]]
    """Responses that were scored twice."""

    @property
    def changed(self) -> list[tuple[Prompt, Scored, Scored]]:
        pairs = [(row, a, b, a.earned, b.earned) for row, a, b in self.repeats]
        return [(row, a, b) for row, a, b, x, y in pairs if x is not None and y is not None and _differ(x, y)]


def _differ(a: float, b: float) -> bool:
    return exceeds(a, b) or exceeds(b, a)


class RewardTrial:
    """`is_costly` is for a judge or a reward model, which gets fewer responses."""

    def __init__(self, config: Config, episodes: EpisodeSpec, scorer: Scorer, is_costly: bool) -> None:
        self._config, self._scorer, self._is_costly = config, scorer, is_costly
        self._episodes = episodes
        self._literals = [] if is_costly else code_literals(config)

    def run(self, samples: Sequence[RowSample]) -> Trial:
        first = samples[0].rows[0]
        texts = [NOT_SURE, "" if first.task.answer is None else as_text(first.task.answer)]
        self._scorer.score(samples[0].dataset, [(first, [Probe(FORMAT, text) for text in texts])])
        trials = [self._first_round(sample) for sample in samples]
        trial = Trial([one for own in trials for one in own], [])
        trial = replace(trial, repeats=self._repeat(trial.rows))
        if not (trial.changed or self._is_costly):  # With noise, a second search would keep the lucky scores.
            for sample, own in zip(samples, trials, strict=True):
                self._second_round(sample, own)
        return trial

    def _search(self, sample: RowSample) -> FormatSearch:
        chat = self._config.chat
        told = "\n".join([chat.system_prompt or "", chat.template or "", self._scorer.tokenizer.opening])
        reward, episodes = self._config.reward, self._episodes
        is_built_in = episodes.has_built_in_score(sample.rows[0].env) and not (reward.terms or episodes.function)
        return FormatSearch(self._scorer, sample, self._literals, told, self._is_costly, is_built_in)

    def _first_round(self, sample: RowSample) -> list[RowTrial]:
        search, row = self._search(sample), sample.rows[0]
        way = search.find(sample.rows)
        if way and not way.wins and not any(answers.is_response(one.task.answer) for one in sample.rows):
            way = None
        if way is None and not self._is_costly:  # To see whether anything at all earns a reward.
            self._scorer.score(sample.dataset, [(row, [Probe(FORMAT, one.write("42")) for one in search.formats(row)])])
        return self._try(sample, sample.rows, way)

    def _second_round(self, sample: RowSample, trials: Sequence[RowTrial]) -> None:
        """Rows may differ in the format that they need, and the first two may have been faulty."""
        left = [one for one in reversed(trials) if not one.tells_apart and answers.of_reference(one.row.task)]
        way = self._search(sample).find([one.row for one in left]) if left else None
        if way and way.wins:
            for old, new in zip(left, self._try(sample, [one.row for one in left], way), strict=True):
                if new.tells_apart and (way.wins == 2 or old.way is None or not old.way.wins):
                    old.scored, old.way, old.answer = new.scored, new.way, new.answer

    def _try(self, sample: RowSample, rows: Sequence[Prompt], way: RightResponse | None) -> list[RowTrial]:
        scorer, free_tokens = self._scorer, self._config.reward.length_penalty.free_tokens
        writer = ProbeWriter(
            scorer.tokenizer.encode, scorer.max_new_tokens(sample.dataset), free_tokens, self._is_costly
        )
        trials, groups = [], []
        for row in rows:
            if way and (right := way.source.read(row.task)):
                wrong = answers.wrong_answers(row, way.source, sample.pool)
                trials.append(RowTrial(row, sample, [], way, right))
                groups.append((row, writer.with_answer(row, way, right, wrong)))
            else:
                trials.append(RowTrial(row, sample, []))
                groups.append((row, writer.without_answer(row)))
        for trial, scored in zip(trials, scorer.score(sample.dataset, groups), strict=True):
            trial.scored = scored
        return trials

    def _repeat(self, trials: Sequence[RowTrial]) -> list[tuple[Prompt, Scored, Scored]]:
        """With other seeds. The rows on which a wrong response paid come first, since that may have been luck."""
        paid = [one for one in trials if any(one.pays(wrong) for wrong in one.scored if wrong is not one.right)]
        count = _REPEATED_ROWS // 2 if self._is_costly else _REPEATED_ROWS
        repeats = []
        for trial in {id(one): one for one in [*paid[:count], *trials[:count]]}.values():
            [again] = self._scorer.score(trial.sample.dataset, [(trial.row, [one.probe for one in trial.scored])])
            if len(again) == len(trial.scored):
                repeats += [(trial.row, a, b) for a, b in zip(trial.scored, again, strict=True)]
        return repeats
