"""The sections of a `ControlConfig`. Settings that depend on the algorithm have their defaults in `algorithms/`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rltrain.config.objects import Arguments, Code
from rltrain.config.rules import NoEffect, Rules
from rltrain.config.section import Beta, Section, Share, Texts, as_list
from rltrain.errors import InputError

BY_ALGORITHM: Any = None
"""`fill_algorithm_defaults` replaces it wherever the algorithm reads the setting."""


def _by_head(values: Any, prefix: str = "", *, sections: bool = False) -> Any:
    """Puts heads' dotted names together again: reading a config splits every key at its dots."""
    if not isinstance(values, dict):
        return values
    named: dict[str, Any] = {}
    for key, value in values.items():
        is_branch = isinstance(value, dict) and bool(value)
        if is_branch and sections:
            is_branch = "when" not in value and all(isinstance(part, dict) for part in value.values())
        named |= _by_head(value, f"{prefix}{key}.", sections=sections) if is_branch else {f"{prefix}{key}": value}
    return named


_BY_HEAD, _SECTIONS_BY_HEAD = BeforeValidator(_by_head), BeforeValidator(lambda given: _by_head(given, sections=True))


class ControlEnvConfig(Section):
    """The environment of a control run."""

    id: Code | None = None
    """`library:name`, such as `gymnasium:CartPole-v1`, a registered id, or `file.py:Class`. Optional for `bc`."""
    args: Arguments = {}
    """Keyword arguments for the library or the class."""
    num_envs: PositiveInt = BY_ALGORITHM
    """Copies that step together."""

    def rules(self, is_required: bool) -> Rules:
        if is_required and not self.id:
            yield "env.id is not set. Name an environment, such as gymnasium:CartPole-v1."
        if self.args and not self.id:
            yield "env.args has no effect without env.id."


class ControlDataConfig(Section):
    """The demonstrations that behaviour cloning learns from."""

    train: Texts = BY_ALGORITHM
    """Recorded episodes, each as `format:path`, such as `minari:data/expert-v0`."""
    max_episodes: PositiveInt | None = None
    """Read only the first so many."""
    epochs: PositiveInt = BY_ALGORITHM
    """Passes over the data. Each is a step of the run."""

    def rules(self, is_required: bool) -> Rules:
        if is_required and not self.train:
            yield "data.train is not set. Name recorded episodes, such as minari:data/expert-v0."


class HeadConfig(Section):
    """How one head of a composite action depends on the others."""

    after: Texts = []
    """Heads whose choices this one sees before it makes its own."""
    when: Annotated[dict[str, Annotated[list[int], BeforeValidator(as_list)]], _BY_HEAD] = {}
    """As `{head: [choices]}`: it only counts when each of those Discrete heads made one of those choices."""


class ControlModelConfig(Section):
    """The networks of a control run's policy and critic."""

    hidden: Annotated[list[PositiveInt], BeforeValidator(as_list)] = BY_ALGORITHM
    """The width of each hidden layer, in the policy and in the critic. Images pass through convolutions first."""
    activation: Literal["tanh", "relu"] = BY_ALGORITHM
    """Between those layers."""
    normalize_observations: bool = BY_ALGORITHM
    """Scale vectors by their running mean and deviation, which are saved and exported with the weights."""
    heads: Annotated[dict[str, HeadConfig], _SECTIONS_BY_HEAD] = BY_ALGORITHM
    """How the parts of a composite action depend on each other, by dotted name, as `{name: {after, when}}`."""
    policies: Literal["shared", "separate"] = BY_ALGORITHM
    """Whether agents with the same spaces share one network, which is told which of them it acts for."""
    central_critic: bool = BY_ALGORITHM
    """Each agent's critic sees the observations of all."""

    def rules(self) -> Rules:
        if not self.hidden:
            yield NoEffect("model.activation", condition="without a layer in model.hidden")

    def check_agents(self, count: int) -> None:
        for name, is_set in [("policies", self.policies != "shared"), ("central_critic", self.central_critic)]:
            if is_set and count < 2:
                raise InputError(f"model.{name} has no effect with a single agent. Leave it out.")


class ControlRolloutConfig(Section):
    """How much experience each step of a control run collects."""

    steps_per_env: PositiveInt = BY_ALGORITHM
    """How far each copy goes in a step of the run."""


class EpsilonConfig(Section):
    """The schedule of epsilon-greedy exploration."""

    start: Share = BY_ALGORITHM
    """The chance of a random action at first."""
    end: Share = BY_ALGORITHM
    """The chance that it falls to, in a straight line."""
    env_steps: PositiveInt = BY_ALGORITHM
    """How long it falls."""


class ControlAlgorithmConfig(Section):
    """A control run's algorithm and its hyperparameters."""

    name: Literal["ppo", "dqn", "sac", "bc"] = "ppo"
    """`bc` is behaviour cloning. A setting that the algorithm does not read is refused."""
    gamma: Share = BY_ALGORITHM
    """The discount for each of an agent's actions."""
    minibatch_size: PositiveInt = BY_ALGORITHM
    """Transitions in each optimizer step."""
    update_epochs: PositiveInt = BY_ALGORITHM
    """Passes over each step's batch."""
    gae_lambda: Share = BY_ALGORITHM
    """GAE's lambda."""
    clip: PositiveFloat = BY_ALGORITHM
    """The ratio is clipped to within this of 1."""
    ratio: Literal["joint", "per_head"] = BY_ALGORITHM
    """Clip the product of the heads' ratios once, or clip each and add up their objectives."""
    entropy_coef: Annotated[NonNegativeFloat | dict[str, NonNegativeFloat], _BY_HEAD] = BY_ALGORITHM
    """The weight of the entropy bonus: one for the sum over heads, or one for each head by name."""
    value_coef: NonNegativeFloat = BY_ALGORITHM
    """The weight of the critic's mean squared error."""
    normalize: bool = BY_ALGORITHM
    """Whiten the advantages of each mini-batch."""
    normalize_rewards: bool = BY_ALGORITHM
    """Divide rewards by the running deviation of the discounted return. Metrics stay raw."""
    warmup_env_steps: NonNegativeInt = BY_ALGORITHM
    """Steps with random actions before the first update."""
    updates_per_env_step: PositiveFloat = BY_ALGORITHM
    """Optimizer steps for each transition that is collected."""
    n_step: PositiveInt = BY_ALGORITHM
    """Rewards that a target adds up before it bootstraps."""
    tau: Annotated[float, Field(gt=0, le=1)] = BY_ALGORITHM
    """How far the target network moves towards the trained one after each update."""
    epsilon: EpsilonConfig = EpsilonConfig()
    target_entropy: Literal["auto"] | float = BY_ALGORITHM
    """What the temperature steers the entropy to. `auto`: minus the number of an action's dimensions."""

    def rules(self, total_env_steps: int, saves_in_background: bool) -> Rules:
        if self.name not in ("dqn", "sac"):
            return
        if saves_in_background:
            yield f"run.save_in_background would have to copy {self.name}'s whole replay buffer. Leave it off."
        if self.warmup_env_steps >= total_env_steps:
            yield (
                f"The run would end within algorithm.warmup_env_steps={self.warmup_env_steps}, before its "
                "first update. Lower that, or raise trainer.total_env_steps."
            )

    def check_heads(self, most_heads: int) -> None:
        if self.ratio == "per_head" and most_heads == 1:
            raise InputError("algorithm.ratio has no effect with one head. Only a Dict or Tuple action has several.")


class BufferConfig(Section):
    """The replay buffer of an off-policy algorithm."""

    capacity: PositiveInt = BY_ALGORITHM
    """Transitions that the replay buffer holds."""
    on_disk: bool = BY_ALGORITHM
    """Keep them in memory-mapped files in the run's folder, for more than fits in memory."""
    prioritized: bool = BY_ALGORITHM
    """Draw transitions by the size of their last error."""
    alpha: NonNegativeFloat = BY_ALGORITHM
    """The exponent of a priority."""
    beta: Share = BY_ALGORITHM
    """The exponent of the importance weights."""

    def rules(self) -> Rules:
        if not self.prioritized:
            yield NoEffect("buffer.alpha", "buffer.beta", condition="without buffer.prioritized")


class ControlOptimConfig(Section):
    """The optimizer of a control run, and the schedule of its rate."""

    lr: NonNegativeFloat = BY_ALGORITHM
    """AdamW's peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = BY_ALGORITHM
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on every trained tensor."""
    max_grad_norm: PositiveFloat | Literal["auto"] | None = "auto"
    """The gradient is scaled down to this norm. `null`: never. `auto`: the algorithm's default."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after warm-up. It changes once per step of the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps of the run over which the rate rises to its peak."""
    min_lr_ratio: Share = 0.0
    """The share of the peak that a decaying rate ends at."""

    def rules(self) -> Rules:
        if self.schedule == "constant":
            yield NoEffect("optim.min_lr_ratio", condition="with optim.schedule=constant")


class ControlTrainerConfig(Section):
    """A control run's length and device."""

    total_env_steps: PositiveInt = BY_ALGORITHM
    """The run ends with the first step that reaches this many, over all copies."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Of the networks and of a batched simulator. `auto`: a CUDA GPU where there is one."""
    threads: PositiveInt | None = None
    """PyTorch's threads. Unset: 1 for small networks, which lose by more, else PyTorch's choice."""


class ControlEvalConfig(Section):
    """The episodes on which a control policy is evaluated."""

    episodes: NonNegativeInt = 10
    """Run with the most likely actions after the last step, from the same seeds each time. 0: none."""
    every: NonNegativeInt = 0
    """Also run them every so many steps."""
    max_steps: PositiveInt = 100_000
    """An episode is cut off here, in case the environment never ends it."""

    def rules(self, has_env: bool) -> Rules:
        if not has_env:
            yield NoEffect("eval", condition="without env.id")
        if not self.episodes:
            yield NoEffect("eval.every", "eval.max_steps", condition="with eval.episodes=0")
