import mpe2  # noqa: F401 (registers its environments)
import numpy as np
import pettingzoo
import pytest
from env_contract import assert_same, check_contract, check_render, play
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import rlgym
from rlgym.trees import row

pytestmark = pytest.mark.library("pettingzoo")


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("simple_spread_v4", {"max_cycles": 9}),
        ("mpe2.simple_speaker_listener_v4", {"max_cycles": 9, "continuous_actions": True}),
        ("classic/connect_four-v3", {}),
        ("tictactoe_v3", {}),
        ("rps_v2", {}),
    ],
)
def test_it_keeps_the_contract(name, args):
    check_contract(lambda n: rlgym.make(f"pettingzoo:{name}", num_envs=n, **args), steps=45)


def test_agents_that_act_at_once_match_the_library_stepped_directly():
    env = rlgym.make("pettingzoo:simple_spread_v4", num_envs=2, N=2, max_cycles=5)
    played, actions = play(env, 12, seed=3)
    for i in range(2):
        plain = pettingzoo.make("parallel", "mpe/simple_spread-v4", N=2, max_cycles=5)
        seen = plain.reset(seed=3 + i)[0]
        assert env.agents == tuple(plain.possible_agents) == ("agent_0", "agent_1")
        for before, action, after in zip(played, actions, played[1:], strict=False):
            assert_same(row(before.observation, i), seen)
            seen, *columns, _ = plain.step(row(action, i))
            assert_same(row(after.final_observation, i), seen)
            for got, expected in zip(after[1:4], columns, strict=True):
                assert np.allclose(got[i], [expected[agent] for agent in env.agents])
            if not plain.agents:
                seen = plain.reset()[0]
    assert played[5].truncated.all()


def spread_in_turns():
    return pettingzoo.make("aec", "mpe/simple_spread-v4", max_cycles=3)


def connect_four():
    return pettingzoo.make("aec", "classic/connect_four-v3")


@pytest.mark.parametrize("factory", [connect_four, spread_in_turns])
def test_agents_that_take_turns_match_the_library_s_own_loop(factory):
    env, plain = rlgym.make(f"{__name__}:{factory.__name__}"), factory()
    played, actions = play(env, 130, seed=3)
    t = 0
    for episode in range(3):
        plain.reset(seed=None if episode else 3)
        owed = np.zeros(len(env.agents))
        for agent in plain.agent_iter():
            seen, reward, terminated, truncated, _ = plain.last()
            a, step = env.agents.index(agent), played[t]
            assert owed[a] == pytest.approx(reward, abs=1e-5)
            owed[a] = 0
            if terminated or truncated:
                assert (step.terminated[0, a], step.truncated[0, a]) == (terminated, truncated)
                assert_same(row(step.final_observation[agent], 0), seen)
                plain.step(None)
            else:
                assert np.flatnonzero(step.active[0]).tolist() == [a]
                assert_same(row(step.observation[agent], 0), seen)
                plain.step(actions[t][agent][0])
                t += 1
                owed += played[t].reward[0]
    assert t > 20


class Relay(pettingzoo.ParallelEnv):
    """Runner 0 finishes at step 2, runner 1 runs from step 1 until time is up at 3, and runner 2 never comes."""

    metadata, render_mode, possible_agents = {"name": "relay"}, None, (0, 1, 2)

    def observation_space(self, agent):
        return spaces.Box(1, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.clock = [0], 0, np.array([5.0])
        return {0: self.clock}, self._infos([0])

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.clock += 1
        there = {1: [0, 1], 2: [0, 1], 3: [1]}[self.time]
        terminated, truncated = {a: (a, self.time) == (0, 2) for a in there}, dict.fromkeys(there, self.time == 3)
        self.agents = [a for a in there if not (terminated[a] or truncated[a])]
        rewards = {a: float(actions.get(a, 0)) for a in there}
        return dict.fromkeys(there, self.clock), rewards, terminated, truncated, self._infos(there)

    def _infos(self, agents):
        return {agent: {"action_mask": np.arange(3) == (self.time + agent + 1) % 3} for agent in agents}


def test_agents_may_come_late_leave_early_or_never_come():
    check_contract(lambda n: rlgym.make(f"{__name__}:Relay", num_envs=n), steps=10)
    played = play(rlgym.make(f"{__name__}:Relay"), 3, seed=0)[0]

    def column(field):
        return [getattr(step, field)[0].tolist() for step in played]

    assert column("active") == [[1, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert column("terminated") == [[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert column("truncated") == [[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 1, 0]]
    assert column("reward") == [[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0]]
    seen = [[step.final_observation[agent]["observation"].item() for agent in "012"] for step in played]
    assert seen == [[5, 1, 1], [6, 6, 1], [7, 7, 1], [7, 8, 1]]


class Dropouts(Relay):
    """All three start, and runner `i` finishes at step `i + 1`."""

    def reset(self, seed=None, options=None):
        self.agents, self.time = [0, 1, 2], 0
        return dict.fromkeys(self.agents, np.ones(1)), self._infos(self.agents)

    def step(self, actions):
        self.time += 1
        there, self.agents = self.agents, self.agents[1:]
        seen, rewards = dict.fromkeys(there, np.full(1, self.time)), {a: float(actions[a]) for a in there}
        return seen, rewards, {a: a == there[0] for a in there}, dict.fromkeys(there, False), self._infos(there)


def dropouts_in_turns():
    return parallel_to_aec(Dropouts())


def test_an_agent_that_leaves_a_turn_based_game_ends_once_while_the_others_play_on():
    check_contract(lambda n: rlgym.make(f"{__name__}:dropouts_in_turns", num_envs=n), steps=14)
    played = play(rlgym.make(f"{__name__}:dropouts_in_turns"), 6, seed=0)[0]
    assert [step.active[0].argmax() for step in played] == [0, 1, 2, 1, 2, 2, 0]
    assert np.argwhere([step.terminated[0] for step in played]).tolist() == [[3, 0], [5, 1], [6, 2]]
    assert sum(step.reward[0] for step in played).tolist() == [1, 2 + 0, 0 + 1 + 2]


@pytest.mark.parametrize("name", ["simple_spread_v4", "connect_four_v3"])
def test_it_is_drawn(name):
    check_render(rlgym.make(f"pettingzoo:{name}", render=True))


def test_a_wrong_name_or_argument_gets_a_suggestion():
    with pytest.raises(LookupError, match="Did you mean simple_spread_v4"):
        rlgym.make("pettingzoo:mpe/simple_spread_v3")
    with pytest.raises(LookupError, match="Did you mean continuous_actions"):
        rlgym.make("pettingzoo:simple_spread_v4", continuous=True)


def test_a_wrapper_s_rewards_are_trained_on_and_the_game_s_own_are_kept(tmp_path):
    (tmp_path / "clipped.py").write_text(CLIPPED)
    plain = play(rlgym.make("pettingzoo:simple_spread_v4", num_envs=2, max_cycles=4), 5, seed=0)
    env = rlgym.make(f"{tmp_path}/clipped.py:make", num_envs=2)
    env.reset(0)
    for expected, action in zip(plain[0][1:], plain[1], strict=True):
        np.testing.assert_array_equal(env.step(action).reward, np.sign(expected.reward))
        np.testing.assert_allclose(env.score.reward, expected.reward, rtol=1e-6)
        np.testing.assert_array_equal(env.score.game_over, expected.truncated)


CLIPPED = """
import mpe2, numpy, pettingzoo
from pettingzoo.utils.wrappers import BaseParallelWrapper

class Signs(BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: numpy.sign(reward) for agent, reward in rewards.items()}, *rest

def make():
    return Signs(pettingzoo.make("parallel", "mpe/simple_spread-v4", max_cycles=4))
"""
