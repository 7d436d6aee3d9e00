"""What the reader of every format promises. The oracle is the environment, in which each episode must replay."""

import re
import tracemalloc
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from env_contract import stack

from rlgym.offline.episode import DataError
from rlgym.offline.registry import read_episodes
from rlgym.trees import map_leaves, named_leaves


class Played(NamedTuple):
    seed: int
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool

    def ends(self, flag=True):
        """A flag for each step, which only the last may have."""
        return (np.arange(len(self.rewards)) == len(self.rewards) - 1) & flag


class Balance(gym.Wrapper):
    """CartPole, ending either way, with actions and rewards that differ at every step so that a shift shows."""

    def __init__(self, pixels=False):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=16, render_mode="rgb_array" if pixels else None))
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        if pixels:
            self.observation_space = gym.spaces.Box(0, 255, (48, 64, 3), np.uint8)

    def reset(self, **arguments):
        state, info = self.env.reset(**arguments)
        return self.seen(state), info

    def step(self, action):
        state, _, terminated, truncated, info = self.env.step(int(action[0] > 0))
        return self.seen(state), float(state[1] + action[1]), terminated, truncated, info

    def seen(self, state):
        return self.render()[160:304:3, 236:364:2].copy() if self.render_mode else state


def play(env, seed):
    env.action_space.seed(seed)
    observations, actions, rewards, terminated, truncated = [env.reset(seed=seed)[0]], [], [], False, False
    while not (terminated or truncated):
        actions.append(env.action_space.sample())
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return Played(seed, stack(observations), stack(actions), np.array(rewards), bool(terminated))


def joined(played, column):
    return np.concatenate([column(one) for one in played])


def assert_same(tree, expected):
    assert dict(named_leaves(tree)).keys() == dict(named_leaves(expected)).keys()
    map_leaves(np.testing.assert_array_equal, tree, expected)


def row(tree, index):
    return map_leaves(lambda leaf: leaf[index], tree)


class EpisodeContract:
    """A subclass has `write(folder, played)`, which returns the source and the file with the last episode in it."""

    seeds = range(12)
    both_endings = True
    has_last_observation = True
    copies = 10
    """So many times the episodes take far more memory than the reader's own buffers."""

    def make_env(self):
        return Balance()

    @pytest.fixture(scope="class")
    @classmethod
    def played(cls):
        env = cls().make_env()
        played = [play(env, seed) for seed in cls.seeds]
        assert {one.terminated for one in played} == {True, not cls.both_endings}
        assert len(np.unique(joined(played, lambda one: one.rewards))) > 1
        return played

    def test_episodes_replay_in_the_environment(self, tmp_path, played):
        env = self.make_env()
        for episode, original in zip(read_episodes(self.write(tmp_path, played)[0]), played, strict=True):
            assert episode.terminated is original.terminated
            assert len(episode) == len(original.rewards) - (not self.has_last_observation and not original.terminated)
            assert_same(episode.actions, row(original.actions, slice(len(episode))))
            assert_same(row(episode.observations, 0), env.reset(seed=original.seed)[0])
            for t in range(len(episode)):
                observation, reward, terminated, *_ = env.step(row(episode.actions, t))
                assert episode.rewards[t] == np.float32(reward)
                if terminated and not self.has_last_observation:
                    observation = row(episode.observations, t)
                assert_same(row(episode.observations, t + 1), observation)

    def test_arrays_have_the_environments_types_and_may_be_changed(self, tmp_path, played):
        episode = next(read_episodes(self.write(tmp_path, played)[0]))
        assert episode.rewards.dtype == np.float32

        def check(leaf, original):
            assert type(leaf) is np.ndarray and leaf.flags.writeable
            assert (leaf.dtype, leaf.shape[1:]) == (original.dtype, original.shape[1:])

        map_leaves(check, (episode.observations, episode.actions), (played[0].observations, played[0].actions))

    def test_memory_holds_a_few_episodes_and_not_the_data_set(self, tmp_path, played):
        source, _ = self.write(tmp_path, played * self.copies)
        next(read_episodes(source))  # Imports its libraries.
        tracemalloc.start()
        try:
            steps = sum(map(len, read_episodes(source)))
            streaming = tracemalloc.get_traced_memory()[1]
            kept = list(read_episodes(source))
            whole = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert steps == sum(map(len, kept))
        assert streaming < whole / 2

    def test_reading_writes_nothing(self, tmp_path, played):
        source, _ = self.write(tmp_path, played)
        before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
        assert len(list(read_episodes(source))) == len(played)
        assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before

    @pytest.mark.parametrize("kept", [0, 0.5, 0.9])
    def test_a_truncated_file_is_named(self, tmp_path, played, kept):
        source, file = self.write(tmp_path, played)
        file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
        assert_refused(source, file)

    def test_a_file_in_another_format_is_named(self, tmp_path, played):
        source, file = self.write(tmp_path, played)
        file.write_text("observation,action,reward\n" * 100)
        assert_refused(source, file)

    def test_a_folder_without_data_is_named(self, tmp_path, played):
        source, _ = self.write(tmp_path, played[:1])
        (tmp_path / "empty").mkdir()
        assert_refused(f"{source.partition(':')[0]}:{tmp_path / 'empty'}", tmp_path / "empty")


def assert_refused(source, file: Path, cause=""):
    with pytest.raises(DataError, match=f"(?s){re.escape(str(file))}.*{cause}"):
        list(read_episodes(source))
