"""An audit's steps: the written responses, the model's own, and the checks. A rehearsal leaves out the second."""

from contextlib import ExitStack, closing

from rltrain.config.schema import Config
from rltrain.launch.inputs import Inputs
from rltrain.models.chat import Chat
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.tools.audit import summary
from rltrain.tools.audit.checks import Checks
from rltrain.tools.audit.findings import AuditReport
from rltrain.tools.audit.rows import sample_rows
from rltrain.tools.audit.scripted import Scorer
from rltrain.tools.audit.trial import RewardTrial

_ROWS, _COSTLY_ROWS = 32, 12


def has_reward(config: Config, inputs: Inputs) -> bool:
    """Distillation alone needs none, nor does a run that samples nothing."""
    return inputs.reward is not None and bool(config.reward.function or config.reward.terms or inputs.reward.envs)


def is_learned(config: Config) -> bool:
    return any(term.judge or term.model for term in config.reward.terms)


class Auditor:
    """Making one starts the reward, which `stack` ends, and tries the written responses."""

    def __init__(
        self, config: Config, inputs: Inputs, chat: Chat | None, stack: ExitStack, rows: int | None = None
    ) -> None:
        assert inputs.reward
        self._config, self._inputs, self.is_learned = config, inputs, is_learned(config)
        self.rewards = stack.enter_context(
            closing(Rewards(inputs.reward, config.reward, config.rollout.max_new_tokens))
        )
        # A written response takes no time, but its episode may wait for hundreds of others.
        self.agent = stack.enter_context(closing(Agent(inputs.episodes, config.agent.model_copy())))
        self.agent.config.timeout_s = None
        has_turns = inputs.has_turns([row for own in (inputs.train, *inputs.evaluation.values()) for row in own])
        samples, left_out = sample_rows(
            config, inputs, rows or (_COSTLY_ROWS if self.is_learned or has_turns else _ROWS)
        )
        self.scorer = Scorer(config, self.agent, self.rewards, chat)
        self.trial = RewardTrial(config, inputs.episodes, self.scorer, self.is_learned).run(samples)
        self.agent.config.timeout_s = config.agent.timeout_s

        self.report = report = AuditReport([summary.of_trial(self.trial, len(self.scorer.history))])
        report.repeatable = not self.trial.changed if self.trial.repeats else None
        report.knows_right_responses = any(one.tells_apart for one in self.trial.rows)
        if unknown := sum(not one.way for one in self.trial.rows):
            report.not_tried.append(
                f'A right response on {unknown} of the rows, since none is known. Put one in a column "solution"'
            )
        if has_turns:
            report.not_tried.append("Written episodes that use tools or change course: they say the same at every turn")
        if left_out:
            report.not_tried.append(f"The {len(left_out)} smallest sources, such as {left_out[0]}")

    def check(self) -> AuditReport:
        checks = Checks(self._config, self._inputs, self.scorer, self.trial, self.is_learned)
        self.report.findings = checks.findings()
        return self.report
