"""Goes through an audit's checks, and collects what they find."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rltrain.config.schema import Config
from rltrain.launch.inputs import Inputs
from rltrain.tools.audit import earning, gaming
from rltrain.tools.audit.findings import Finding, number, quoted
from rltrain.tools.audit.formats import MARKED
from rltrain.tools.audit.probes import OTHER
from rltrain.tools.audit.scripted import FORMAT, Scorer
from rltrain.tools.audit.trial import RowTrial, Trial
from rltrain.types import Failure

_COMMON_ANSWER = 0.8


@dataclass(frozen=True)
class Checks:
    """`is_learned` is for a judge or a reward model, whose slips count as noise even if it repeats them."""

    config: Config
    inputs: Inputs
    scorer: Scorer
    trial: Trial
    is_learned: bool

    def findings(self) -> list[Finding]:
        """One of each kind: the first fault or, failing one, the first warning."""
        if self.scorer.is_down:
            row, scored = self.scorer.history[0]
            return [Finding("unearned", "the reward gave no score.", "Mend that first.", row, [scored], is_fault=True)]
        found = [one for trials, name in self._parts() for one in self._of_part(trials, name)]
        found = [*self._with_noise(found), *self._of_failures(), *self._of_terms()]
        by_kind: dict[str, Finding] = {}
        for one in sorted(found, key=lambda one: not one.is_fault):
            by_kind.setdefault(one.kind, one)
        return list(by_kind.values())

    @property
    def _is_noisy(self) -> bool:
        return self.is_learned or bool(self.trial.changed)

    def _parts(self) -> Iterator[tuple[list[RowTrial], str]]:
        """Each sample of rows, with its name if there are several. Noise needs all the rows that there are."""
        parts = defaultdict(list)
        for one in self.trial.rows:
            parts["" if self._is_noisy else one.sample.name].append(one)
        for name, trials in parts.items():
            yield trials, name if len(parts) > 1 else ""

    def _of_part(self, trials: Sequence[RowTrial], name: str) -> Iterator[Finding]:
        known, where = [one for one in trials if one.way], name and f" of {name}"
        found = list(self._with_right(known, name and f" in {name}", where)) if known else []
        if known and (problem := self._why_saying_is_not_enough(known, found)):
            found = [Finding("unearned", problem, earning.SHOW_ONE, known[0].row, known[0].scored[:1])]
            known = []
        yield from found
        if unknown := [one for one in trials if not (known and one.way)]:
            yield from self._without_right(unknown, where)

    def _why_saying_is_not_enough(self, trials: Sequence[RowTrial], found: Sequence[Finding]) -> str | None:
        """For a reward that ignores the reference answers, and may be sound all the same."""
        if any(one.tells_apart for one in trials) or any(one.kind == "anything" for one in found):
            return None
        problem, env = "the reference answer earns no more than a wrong one", trials[0].row.env
        sampled = [one for one in self.trial.rows if one.way and one.samples and one.row.env == env]
        if not self.trial.changed and earning.is_outdone(sampled):
            return f"{problem}, though some of the model's responses do."
        episodes = self.inputs.episodes
        has_state = episodes.function or episodes.scores_in_episode(env)
        if self.inputs.has_turns([trials[0].row]) and (has_state or any(one.kind == "unearned" for one in found)):
            return f"{problem}. The reward may go by what an episode does."
        return None

    def _with_right(self, trials: Sequence[RowTrial], inside: str, of: str) -> Iterator[Finding]:
        lost = earning.unearned(trials, self._is_noisy)
        rest = [one for one in trials if not any(one is other for other in lost)]
        yield from (gamed := gaming.against_right(rest, of, self._is_noisy))
        if lost and not any(one.is_fault and one.kind == OTHER for one in gamed):
            yield earning.of_unearned(lost, len(trials), of)
        if rest:
            is_hopeless = earning.no_sample_earns(rest)
            yield from earning.of_unscored(rest, inside)
            yield from earning.of_verbatim(rest, inside)
            yield from earning.of_format(rest, inside, is_hopeless)
            yield from earning.of_length(rest, of, is_hopeless, self.scorer)
        answers = trials[0].sample.answers
        for answer, count in answers.most_common(1):
            if count >= _COMMON_ANSWER * answers.total() and count > 1:
                problem = f"{quoted(answer)} is the answer to {count / answers.total():.0%} of the rows{of}."
                yield Finding("common_answer", problem, "A policy may learn to give it always. Balance the data.")

    def _without_right(self, trials: Sequence[RowTrial], where: str) -> Iterator[Finding]:
        if not (sampled := [one for one in trials if one.samples]):
            yield from gaming.against_each_other(trials, where)
            return
        prompt = "\n".join(
            [self.config.chat.system_prompt or "", *(m.get("content") or "" for m in trials[0].row.messages)]
        )
        asks_for_format = "</" in prompt or any(one.is_named_in(prompt) for one in MARKED)
        yield from (gamed := gaming.against_samples(sampled, where, asks_for_format))
        rows = {id(one.row) for one in trials}
        scored = [one for row, one in self.scorer.history if id(row) in rows]
        scored += [sample for one in sampled for sample in one.samples]
        earned = {round(one.earned, 9) for one in scored if one.earned is not None}
        if len(earned) <= 1 and not gamed:
            what = f"earned {number(*earned)}" if earned else "went without a score"
            problem = f"every response {what}, the model's own too, so a run would learn nothing."
            advice = 'To show that it can be earned, put a right response in a column "solution".'
            first = sampled[0]
            # A built-in environment has checked that each row can be scored.
            is_fault = not self.inputs.episodes.has_built_in_score(first.row.env)
            yield Finding("unearned", problem, advice, first.row, first.samples[:1], is_fault)

    def _with_noise(self, found: Sequence[Finding]) -> Iterator[Finding]:
        if not (changed := self.trial.changed):
            yield from found
            return
        row, *scores = max(changed, key=lambda one: abs((one[1].earned or 0.0) - (one[2].earned or 0.0)))
        problem = (
            f"the reward is not repeatable: {len(changed)} of {len(self.trial.repeats)} responses changed their score."
        )
        advice = "Take out what is random, such as a judge's temperature, or average several scores."
        noise = Finding("noise", problem, advice, row, scores)
        if any(one.is_fault and one.kind in (OTHER, "anything") for one in found):
            yield replace(noise, problem=f"{problem} Beside that, a right answer gains nothing.", is_fault=True)
        else:
            yield noise
            yield from (one for one in found if one.is_fault or one.kind not in gaming.KINDS)

    def _of_failures(self) -> Iterator[Finding]:
        history = self.scorer.history
        for failure, verb in [(Failure.TIMEOUT, "timed out"), (Failure.ERROR, "failed")]:
            if failed := [(row, one) for row, one in history if one.outcome.failure is failure]:
                row, example = next((pair for pair in failed if pair[1].probe.kind != FORMAT), failed[0])
                problem = f"the reward {verb} on {len(failed)} of {len(history)} responses."
                advice = "Mend it, unless that is meant."
                if failure is Failure.TIMEOUT:
                    advice = "Each such response holds up a step. No more of its kind were tried."
                yield Finding(str(failure), problem, advice, row, [example])

    def _of_terms(self) -> Iterator[Finding]:
        scored = [one for _, one in self.scorer.history] + [one for row in self.trial.rows for one in row.samples]
        for term in self.config.reward.terms:
            values = {one.outcome.parts[term.name] for one in scored if term.name in one.outcome.parts}
            if term.weight and len(values) <= 1 and len(self.config.reward.terms) > 1:
                gave = f"gave every response {number(*values)}" if values else "gave no response a score"
                advice = "It adds nothing, unless it wants a format that was not tried."
                yield Finding(f"term/{term.name}", f'the term "{term.name}" {gave}.', advice)
