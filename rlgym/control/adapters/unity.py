"""Games built with Unity ML-Agents. Each copy runs the executable once.

Nothing here imports `mlagents_envs.envs`, which fetches a list of games from the internet as it loads.
"""

import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from gymnasium import Space, spaces
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import add_UnityToExternalProtoServicer_to_server
from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.rpc_communicator import RpcCommunicator, UnityToExternalServicerImplementation
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

from rlgym.control.adapters import check_known, unknown
from rlgym.control.copies import Copies, SingleEnv, SingleStep
from rlgym.control.env import MASK, BatchedEnv
from rlgym.control.spaces import blank
from rlgym.control.usage import Usage
from rlgym.trees import Tree

_ARGUMENTS = "agents", "time_scale", "no_graphics", "timeout_wait", "additional_args", "log_folder", "num_areas"
_PATIENCE = 10_000
"""Unity's steps to wait for an agent to ask for a decision."""


class _LoopbackCommunicator(RpcCommunicator):  # type: ignore[misc]
    """The library's own listens on every interface, without authentication."""

    def create_server(self) -> None:
        self.check_port(self.port)
        self.server, self.unity_to_external = grpc.server(ThreadPoolExecutor()), UnityToExternalServicerImplementation()
        add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        self.server.add_insecure_port(f"localhost:{self.port}")
        self.server.start()
        self.is_open = True


class LocalEnvironment(UnityEnvironment):  # type: ignore[misc]
    """A `UnityEnvironment` that listens on loopback alone."""

    _get_communicator = _LoopbackCommunicator


class Scene(SingleEnv):
    """One Unity game. An episode lasts until each agent has ended once. Those that restart earlier get zeros."""

    def __init__(
        self, path: str, agents: dict[str, int] | None = None, time_scale: float = 20.0, **launch: Any
    ) -> None:
        self._path, self._time_scale, self._launch = path, time_scale, launch
        self._start(0)
        try:
            self._behaviors = self._find_agents(agents or {})
        except BaseException:
            self.close()
            raise
        names = [f"{behavior}/{self._behaviors[:i].count(behavior)}" for i, behavior in enumerate(self._behaviors)]
        specs = [self._env.behavior_specs[behavior] for behavior in self._behaviors]
        self._spaces, acts = [_observation_space(spec) for spec in specs], [_action_space(spec) for spec in specs]
        self.agents = tuple(names) if len(names) > 1 else ()
        self.observation_space = spaces.Dict(self._by_agent(self._spaces)) if self.agents else self._spaces[0]
        self.action_space = spaces.Dict(self._by_agent(acts)) if self.agents else acts[0]

    def _start(self, seed: int) -> None:
        engine = EngineConfigurationChannel()
        # As mlagents-learn does: no waiting for the display, and a fixed time for each frame.
        engine.set_configuration_parameters(time_scale=self._time_scale, target_frame_rate=-1, capture_frame_rate=60)
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        self._env = LocalEnvironment(self._path, base_port=port, seed=seed, side_channels=[engine], **self._launch)
        self._is_open = True

    def _find_agents(self, counts: dict[str, int]) -> list[str]:
        """Each one's behavior. Unity tells of an agent only once it asks for a decision."""
        ids: dict[str, set[int]] = {}
        for _ in range(_PATIENCE):
            self._env.step()
            for behavior in self._env.behavior_specs:
                ids.setdefault(behavior, set()).update(self._env.get_steps(behavior)[0].agent_id)
            if ids and counts.keys() <= ids.keys():
                return [behavior for behavior in sorted(ids) for _ in range(counts.get(behavior, len(ids[behavior])))]
        if not ids:
            raise ValueError(f"No agent of {self._path} asks for a decision. Set their Behavior Type to Default.")
        raise unknown(self._path, min(counts.keys() - ids.keys()), ids, "behavior")

    def reset(self, seed: int | None) -> tuple[Tree, Any]:
        if seed is not None:  # Unity takes a seed only as it starts.
            self.close()
            self._start(seed)
        self._env.reset()
        self._slots: dict[int, int] = {}
        """By Unity's id, which changes when an agent is spawned again."""
        self._out = np.zeros(len(self._behaviors), bool)
        self._seen = [blank(space) for space in self._spaces]
        outcome = self._until_decision()
        return outcome.observation, outcome.active

    def step(self, action: Tree) -> SingleStep:
        own = [action[agent] for agent in self.agents] if self.agents else [action]
        for behavior, spec in self._env.behavior_specs.items():
            ids = self._env.get_steps(behavior)[0].agent_id
            batch = spec.action_spec.empty_action(len(ids))
            for row, slot in enumerate(map(self._slots.get, ids)):
                if slot is not None and not self._out[slot]:
                    _fill(batch, row, own[slot])
            self._env.set_actions(behavior, batch)
        self._env.step()
        return self._until_decision()

    def _until_decision(self) -> SingleStep:
        reward = np.zeros(len(self._out), np.float32)
        was_out, truncated, active = self._out.copy(), np.zeros_like(self._out), np.zeros_like(self._out)
        for _ in range(_PATIENCE):
            for behavior in self._env.behavior_specs:
                deciding, ending = self._env.get_steps(behavior)
                for steps in ending, deciding:  # An agent can end and start again in one message.
                    for row, agent_id in enumerate(steps.agent_id):
                        slot = self._slots.get(agent_id) if steps is ending else self._seat(behavior, agent_id)
                        if slot is None or self._out[slot]:
                            continue
                        reward[slot] += steps.reward[row] + steps.group_reward[row]
                        self._seen[slot] = _observation(steps, row, self._seen[slot])
                        if steps is ending:
                            self._out[slot], truncated[slot] = True, steps.interrupted[row]
                        else:
                            active[slot] = True
            if self._slots and self._out[list(self._slots.values())].all():
                self._out[:] = True  # Also those that never appeared.
            if active.any() or self._out.all():
                arrays = reward, self._out & ~was_out & ~truncated, truncated, active
                if self.agents:
                    return SingleStep(self._by_agent(self._seen), *arrays)
                return SingleStep(self._seen[0], *(array[0] for array in arrays))
            self._env.step()
        raise ValueError(f"No agent of {self._path} asked for a decision or ended in {_PATIENCE} steps.")

    def _seat(self, behavior: str, agent_id: int) -> int | None:
        """None for one that replaces an agent that has ended."""
        if agent_id not in self._slots:
            own = [slot for slot, name in enumerate(self._behaviors) if name == behavior]
            if free := sorted(set(own) - set(self._slots.values())):
                self._slots[agent_id] = free[0]
            elif not self._out[own].any():
                raise ValueError(
                    f"{behavior} has more agents than the {len(own)} that were expected. "
                    f'Give their number, as in env.args.agents={{"{behavior}": {len(own) + 1}}}.'
                )
        return self._slots.get(agent_id)

    def _by_agent(self, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self.agents, values, strict=True))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._env.close()


def _observation_space(spec: Any) -> Space[Any]:
    parts: dict[str, Space[Any]] = {
        f"sensor_{i}": spaces.Box(-np.inf, np.inf, sensor.shape, np.float32)
        for i, sensor in enumerate(spec.observation_specs)
    }
    if branches := spec.action_spec.discrete_branches:
        mask = spaces.MultiBinary(sum(branches))
        parts[MASK] = spaces.Dict(discrete=mask) if spec.action_spec.continuous_size else mask
    return spaces.Dict(parts)


def _action_space(spec: Any) -> Space[Any]:
    size, branches = spec.action_spec
    continuous = spaces.Box(-1, 1, (size,), np.float32)
    if not branches:
        return continuous
    discrete = spaces.MultiDiscrete(list(branches)) if len(branches) > 1 else spaces.Discrete(branches[0])
    return spaces.Dict(continuous=continuous, discrete=discrete) if size else discrete


def _observation(steps: Any, row: int, before: Tree) -> Tree:
    seen = {f"sensor_{i}": sensor[row] for i, sensor in enumerate(steps.obs)}
    if forbidden := getattr(steps, "action_mask", None):  # An agent's last step has none.
        allowed = (~np.concatenate([branch[row] for branch in forbidden])).astype(np.int8)
        seen[MASK] = {"discrete": allowed} if isinstance(before[MASK], dict) else allowed
    return before | seen


def _fill(batch: ActionTuple, row: int, action: Tree) -> None:
    if isinstance(action, dict):
        batch.continuous[row], batch.discrete[row] = action["continuous"], action["discrete"]
    else:
        (batch.discrete if batch.discrete.size else batch.continuous)[row] = action


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    if not validate_environment_path(name):
        raise ValueError(f'There is no Unity executable at "{name}". Give the path of a build, as unity:path/to/Game.')
    check_known("unity", args, _ARGUMENTS, "argument")
    counts = args.get("agents", {})
    if not (isinstance(counts, dict) and all(isinstance(count, int) and count > 0 for count in counts.values())):
        raise ValueError(f"agents is {counts!r}, but should be {{behavior: number of agents}}.")
    if render:
        raise ValueError("Unity sends no image of its scene. Record the game's own window instead.")
    return Copies(lambda: Scene(name, **args), num_envs)
