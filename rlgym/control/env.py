"""What a batched environment is."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlgym.trees import Tree

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.typing import NDArray

MASK = "action_mask"
"""The key of a Dict observation that says which choices are allowed."""


class ContractError(ValueError):
    """An environment does not do what it declares. The message says what it did, and what to change."""


class Step(NamedTuple):
    """What a batch returns. `reward` and the flags are [envs], or [envs, agents]. Every array may be kept."""

    observation: Tree
    """What to act on next. After an episode's end, that is the next episode's first."""
    reward: Any
    """float32. An agent may be rewarded at a step where it did not act."""
    terminated: Any
    """Nothing follows. Each agent ends once in each episode, and the others may go on."""
    truncated: Any
    """The episode was cut short, as by a time limit. Never true together with `terminated`."""
    final_observation: Tree
    """Where an episode ended, its last observation. Elsewhere, `observation`."""
    active: Any
    """Whose next action counts: no agent that waits for its turn or is out, and no copy that needs a step to reset."""

    @classmethod
    def first(cls, observation: Tree, active: "NDArray[np.bool_]") -> "Step":
        """What a reset returns, in NumPy's arrays."""
        never = np.zeros_like(active)
        return cls(observation, np.zeros(active.shape, np.float32), never, never, observation, active)


class Score(NamedTuple):
    """A step as the game itself counts it, beneath any wrapper. Both have the shape of a `Step`'s reward."""

    reward: Any
    game_over: Any
    """True once for each game. An episode that ends with a lost life is only a part of one."""


class EnvBase:
    """What a single environment and a batch of them have in common."""

    observation_space: "Space[Any]"
    """Of one copy, as is `action_space`."""
    action_space: "Space[Any]"
    agents: tuple[str, ...] = ()
    """Empty for a single agent, whose arrays have no axis of agents."""
    frames_per_second: float = 30.0
    needs_normalization: bool = False
    """It leaves the work of a `NormalizeObservation` wrapper to the policy, which can save and export its state."""

    def state_dict(self) -> dict[str, Any]:
        """What outlasts episodes, in JSON's types and NumPy's. It is saved with each checkpoint and with the policy."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Is called before the first reset of a resumed run, and of each evaluation."""

    def render(self) -> "NDArray[np.uint8] | None":
        """The first copy as [height, width, 3], if it can be drawn."""
        return None

    def close(self) -> None:
        """Ends its processes and threads."""


class BatchedEnv(EnvBase, ABC):
    """Copies of an environment that step together, and start their next episodes by themselves.

    Observations and actions are trees in the shape of their spaces, with a first axis of copies. With several agents,
    both spaces are Dicts by agent.

    An agent's Dict observation may hold `action_mask`, which is true for each choice that is allowed: `[n]` for a
    Discrete action, the parts end to end for a MultiDiscrete one, and a dict of those, by key or by a Tuple's index as
    text, for the parts of a composite action that have a mask. It is boolean, or holds 0 and 1. The mask of an agent
    that is not active, or of a final observation, may allow nothing.
    """

    num_envs: int
    device: str | None = None
    """None where arrays are NumPy's. A batched simulator names its device, such as `cuda:0`, returns its own kind of
    arrays, and takes any that are there and support DLPack."""
    score: Score | None = None
    """Of the last step. None where that step's own rewards and flags are the game's."""

    @abstractmethod
    def reset(self, seed: int | None = None) -> Step:
        """Starts an episode in every copy. Rewards are 0, and nothing has ended. `seed` is below 2**31."""

    @abstractmethod
    def step(self, action: Tree) -> Step:
        """The actions of agents that are not active are ignored."""

    def simulators(self) -> list[Any]:
        """The objects that a step changes. Two environments that share one disturb each other."""
        return [self]
