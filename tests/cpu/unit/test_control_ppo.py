"""PPO's maths against plain loops, and PPO itself on environments whose right answers are known."""

import math
import runpy
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from ppo_code import NUMBER, Count, Glance, Relay, Unruly, build, number
from safetensors.torch import load_file

import rltrain
from rlgym.control.copies import SingleEnv, SingleStep
from rlgym.trees import map_leaves
from rltrain import InputError, RunStoppedError
from rltrain.algorithms import losses
from rltrain.algorithms.control import Turns, composite_ppo, gae, running_returns
from rltrain.config.control.defaults import algorithm_defaults
from rltrain.control import export
from rltrain.control.evaluation import run_episodes
from rltrain.control.ppo import Learner

Workshop = runpy.run_path(Path(__file__).parents[3] / "examples/control/workshop.py")["Workshop"]
HEADS = {"model.heads": {"settings.depth": {"when": {"tool": [0, 1]}}, "settings.switches": {"when": {"tool": [2, 3]}}}}
RAW = {"model.normalize_observations": False, "algorithm.normalize_rewards": False}


@pytest.fixture
def batches(monkeypatch):
    """What each update was given."""
    given, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, batch, by: (given.append(batch), update(self, batch, by))[1])
    return given


def random_rollout(steps):
    torch.manual_seed(steps)
    ends = torch.rand(steps, 30)
    turns = Turns(torch.rand(steps + 1, 30) < torch.linspace(0.1, 1.2, 30), ends < 0.1, ends > 0.9)
    return turns, *torch.randn(3, steps, 30, dtype=torch.float64)


def turn_end(turns, t, agent):
    later = range(t, len(turns.ended))
    return next((u for u in later if turns.ended[u, agent] or turns.active[u + 1, agent]), None)


@pytest.mark.parametrize("steps", [1, 2, 19])
def test_gae_follows_each_agents_own_actions(steps):
    turns, rewards, values, following = random_rollout(steps)
    values[~turns.active[:-1]] = following[turns.terminated | ~(turns.truncated | turns.active[1:])] = math.nan
    expected = torch.zeros(steps + 1, 30, dtype=torch.float64)
    for t, agent in reversed(turns.active[:-1].nonzero().tolist()):
        if (end := turn_end(turns, t, agent)) is not None:
            after = 0 if turns.terminated[end, agent] else following[end, agent]
            expected[t, agent] = rewards[t : end + 1, agent].sum() + 0.9 * after - values[t, agent]
            expected[t, agent] += 0 if turns.ended[end, agent] else 0.9 * 0.7 * expected[end + 1, agent]
    assert torch.equal(turns.complete(), expected[:-1] != 0)
    torch.testing.assert_close(gae(rewards, values, following, turns, 0.9, 0.7), expected[:-1])


def test_running_returns_go_on_from_the_last_rollout_and_restart_with_an_episode():
    turns, rewards, (before, *_), _ = random_rollout(19)
    found, after = running_returns(rewards, before, turns, 0.9)
    for agent, total in enumerate(before.tolist()):
        for t in range(19):
            if turns.active[t, agent] and (end := turn_end(turns, t, agent)) is not None:
                total = 0.9 * total + rewards[t : end + 1, agent].sum().item()
                assert found[t, agent].item() == pytest.approx(total)
            total *= not turns.ended[t, agent]
        assert after[agent].item() == pytest.approx(total)


def test_the_loss_and_its_gradient_are_those_of_language_runs():
    torch.manual_seed(0)
    log_ratios, advantages = torch.randn(50, 3).mul(0.3).requires_grad_(), torch.randn(50, 3)
    ours, clipped = composite_ppo(log_ratios, advantages, 0.2)
    theirs, expected = losses.ppo(log_ratios, torch.zeros(50, 3), advantages, torch.ones(50, 3).bool(), 0.2, 0.2, None)
    theirs = theirs.sum(1).mean()
    assert clipped.any() and torch.equal(clipped, expected["clip_fraction"])
    assert ours.item() == pytest.approx(theirs.item())
    torch.testing.assert_close(torch.autograd.grad(ours, log_ratios), torch.autograd.grad(theirs, log_ratios))
    with pytest.raises(ValueError, match="actions, ratios"):
        composite_ppo(log_ratios, advantages[:, :1], 0.2)


@pytest.mark.parametrize(("ratio", "objective", "clipped"), [("joint", 1.2, 1), ("per_head", 2 * 1.16, 0)])
def test_a_joint_ratio_is_clipped_once(monkeypatch, ratio, objective, clipped):
    """C4. Of the workshop's three heads, two are on in each action."""
    descend = Learner._descend

    def moved(self, rows, optimizer):
        old = rows["old"] - math.log(1.16) * self.team.policy.heads_on(rows["choices"])
        return descend(self, rows | {"old": old, "advantages": torch.ones(len(old))}, optimizer)

    monkeypatch.setattr(Learner, "_descend", moved)
    metrics = build(Workshop, **HEADS, algorithm={"ratio": ratio, "normalize": False, "update_epochs": 1})[0].step()
    assert (-metrics["loss/policy"], metrics["clip_fraction"]) == pytest.approx((objective, clipped))
    assert metrics["approx_kl"] == pytest.approx(0.3456 - math.log(1.3456), rel=1e-4)


@pytest.mark.parametrize("is_cut", [True, False])
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(batches, is_cut):
    """C1."""
    ppo, stream = build(partial(Count, is_cut), 1, 4, algorithm={"gamma": 0.5, "gae_lambda": 0.0}, **RAW)
    ppo.networks[0].critic.register_forward_hook(lambda _, inputs, output: output - output.detach() + inputs[0])
    ppo.step()  # The value of an observation is now the number that it shows.
    assert batches[0].returns.tolist() == [5 + 101 / 2, 5 + 102 / 2, 5 + is_cut * 103 / 2, 5 + 101 / 2]
    assert [ended.total_reward for ended in stream.take_episodes()] == [15]


def test_rewards_are_scaled_for_learning_and_reported_raw(batches):
    """C1."""
    ppo, stream = build(partial(Count, False), 1, 6, algorithm={"gamma": 0.5, "gae_lambda": 1.0})
    ppo.step()
    np.testing.assert_allclose(batches[0].returns, np.array([8.75, 7.5, 5] * 2) / np.std([5, 7.5, 8.75]), rtol=1e-5)
    assert [ended.total_reward for ended in stream.take_episodes()] == [15, 15]


def test_steps_that_only_reset_are_in_no_loss_or_statistic(batches):
    """C2."""
    found = []
    for mode in AutoresetMode:
        vector = partial(SyncVectorEnv, [Count] * 2, autoreset_mode=mode)
        ppo, _ = build(vector, 2, 8 if mode is AutoresetMode.NEXT_STEP else 6, **{"algorithm.update_epochs": 1})
        loss, learner = ppo.step()["loss/value"], ppo.networks[0]
        moments = learner.team.policy.encoder.vectors[0].moments
        assert (moments.count, moments.mean, learner.returns.count) == (12, 101, 12)
        found.append((batches[-1].seen, batches[-1].returns, loss, learner.returns.variance))
    torch.testing.assert_close(found[1:], found[:-1], rtol=1e-5, atol=0)


@pytest.mark.parametrize(("policies", "steps"), [("shared", 1), ("shared", 7), ("separate", 3)])
def test_each_action_is_learnt_from_once_with_all_that_it_earned(batches, policies, steps):
    earned = []
    settings = {"model.policies": policies, "algorithm.gamma": 0.0, "algorithm.update_epochs": 1}
    ppo, _ = build(partial(Unruly, earned), 2, steps, **settings, **{"algorithm.normalize_rewards": False})
    assert all(math.isfinite(ppo.step()["grad_norm"] or 0) for _ in range(42 // steps))
    ids = torch.cat([batch.seen["own"]["id"] for batch in batches]).flatten().long().tolist()
    assert len(ids) == len(set(ids)) >= len(earned) - 6 > 50
    np.testing.assert_allclose(torch.cat([batch.returns for batch in batches]), np.array(earned)[ids], rtol=1e-5)
    assert torch.cat([batch.choices["action"] for batch in batches]).flatten().tolist() == [i % 2 for i in ids]
    moments = [learner.team.policy.encoder.vectors[-1].moments for learner in ppo.networks]
    assert sum(one.count * one.mean for one in moments).item() == pytest.approx(sum(ids))


def test_the_first_ratio_is_to_the_policy_that_sampled(monkeypatch, batches):
    ppo, _ = build(Workshop, **HEADS, algorithm={"update_epochs": 1}, optim={"lr": 0.1})
    ppo.step()
    sampled_by, olds, descend = deepcopy(ppo.policy.all[0].policy), [], Learner._descend
    monkeypatch.setattr(Learner, "_descend", lambda self, rows, by: (olds.append(rows), descend(self, rows, by))[1])
    assert ppo.step()["approx_kl"] < 1e-7
    seen, choices = batches[-1][:2]
    expected = sampled_by.score(sampled_by.encoder(seen), sampled_by.masks(seen), choices).logprobs
    torch.testing.assert_close(olds[0]["old"].sort(0).values, expected.sort(0).values)
    assert not torch.equal(ppo.policy.all[0].policy.encoder(seen), sampled_by.encoder(seen))


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_mask_that_allows_nothing_is_named_whether_or_not_the_environment_objects(is_strict):
    class Stuck(Workshop):
        def step(self, action):
            self.job["action_mask"] = {"tool": self.job["action_mask"]["tool"] | (not is_strict)}
            observation, *rest = super().step(action)
            observation["action_mask"]["tool"] *= self.done != 3
            return deepcopy(observation), *rest

    with pytest.raises(RunStoppedError, match=r"In copy 0 .* action_mask allowed no choice for the head 'tool'"):
        build(Stuck)[0].step()


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (Count, {"model.policies": "separate"}, "model.policies has no effect with a single agent"),
        (Count, {"model.central_critic": True}, "model.central_critic has no effect with a single agent"),
        (Count, {"algorithm.ratio": "per_head"}, "algorithm.ratio has no effect with one head"),
        (
            Workshop,
            {"algorithm.entropy_coef.depth": 1},
            "entropy_coef: .* no head 'depth'. It has: tool, settings.depth",
        ),
        (Workshop, {"model.heads.settings.dept.after": "tool"}, "model.heads: .* no head 'settings.dept'"),
        (Relay, {"model.heads.first.after": "second"}, "no head 'first'. It has: action"),
    ],
)
def test_a_setting_without_effect_is_refused(env, changes, message):
    with pytest.raises(InputError, match=message):
        build(env, **changes)


def test_every_setting_changes_what_is_learnt():
    def learnt(env, **changes):
        base = {"algorithm.minibatch_size": 8, "algorithm.update_epochs": 2, "optim.lr": 0.05, "model.hidden": [8]}
        ppo, stream = build(env, **base | changes)
        ppo.step()
        return ppo.step()["loss/policy"], stream.take_episodes()

    single = {
        **HEADS,
        "model.hidden": [9],
        "model.activation": "relu",
        "model.normalize_observations": False,
        "rollout.steps_per_env": 9,
        "algorithm.gamma": 0.5,
        "algorithm.minibatch_size": 4,
        "algorithm.update_epochs": 3,
        "algorithm.gae_lambda": 0.5,
        "algorithm.clip": 0.01,
        "algorithm.ratio": "per_head",
        "algorithm.entropy_coef": 0.5,
        "algorithm.value_coef": 0.0,
        "algorithm.normalize": False,
        "algorithm.normalize_rewards": False,
        "optim.lr": 0.01,
        "optim.eps": 0.1,
        "optim.max_grad_norm": None,
    }
    several = {"model.policies": "separate", "model.central_critic": True}
    assert algorithm_defaults()["ppo"].keys() - {*single, *several} == {"env.num_envs", "trainer.total_env_steps"}
    for env, changes in [(Workshop, single), (Relay, several)]:
        usual = learnt(env)
        assert learnt(env) == usual
        assert [key for key, value in changes.items() if learnt(env, **{key: value}) == usual] == []


def test_entropy_is_weighted_and_reported_by_head():
    def entropies(coefs):
        ppo, _ = build(Workshop, 4, 16, algorithm={"entropy_coef": coefs}, optim={"lr": 0.01})
        metrics = [ppo.step() for _ in range(3)][-1]
        by_head = {name: metrics[f"entropy/{name}"] for name in ("tool", "settings.depth", "settings.switches")}
        assert metrics["entropy"] == pytest.approx(sum(by_head.values()))
        return by_head

    tool, depth = entropies({"tool": 10.0}), entropies({"settings.depth": 10.0})
    assert tool["tool"] > depth["tool"] + 0.05 and depth["settings.depth"] > tool["settings.depth"] + 0.1


def played(ppo, stream, episodes=20):
    return np.mean([ended.total_reward for ended in run_episodes(ppo.policy, stream, episodes, 200, seed=99)])


@pytest.mark.parametrize(
    ("env", "changes", "steps", "target"),
    [
        (partial(gymnasium.make, "CartPole-v1"), {}, 12, 100),
        (Workshop, HEADS | {"algorithm.gamma": 0.0}, 16, 8),  # C3. With any one head blind, it gets at most 7.
        (Glance, {"optim.lr": 1e-3}, 4, 0.9),
        (Relay, {}, 4, 1),
        (Relay, {"model.policies": "separate"}, 4, 1),
    ],
    ids=["cartpole", "composite", "pictures", "shared", "separate"],
)
def test_it_learns(env, changes, steps, target):
    ppo, stream = build(
        env, 8, 32, algorithm={"update_epochs": 4, "minibatch_size": 64}, **{"optim.lr": 3e-3} | changes
    )
    for _ in range(steps):
        ppo.step()
    assert played(ppo, stream, 16) >= target


def test_only_a_central_critic_explains_what_another_agent_sees():
    def explained(central):
        ppo, _ = build(partial(Relay, bonus=10.0), 8, 16, optim={"lr": 0.01}, model={"central_critic": central})
        return [ppo.step() for _ in range(4)][-1]["critic/explained_variance"]

    assert explained(False) < 0.2 and explained(True) > 0.9


class Motley(SingleEnv):
    """Two alike, with another between them."""

    agents = ("left", "keeper", "right")
    runner = spaces.Dict(
        view=spaces.Box(0, 255, (6, 6, 3), np.uint8), action_mask=spaces.Dict(go=spaces.MultiBinary(3))
    )
    moves = spaces.Dict(go=spaces.Discrete(3, start=1), speed=spaces.Box(0, 2, (2,)))
    observation_space = spaces.Dict(left=runner, keeper=NUMBER, right=runner)
    action_space = spaces.Dict(left=moves, keeper=spaces.Tuple([spaces.MultiDiscrete([2, 3])]), right=moves)

    def reset(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.seen = {"keeper": number(self.random.random())}
        for agent in ("left", "right"):
            mask = np.eye(3, dtype=np.int8)[self.random.integers(3)]
            self.seen[agent] = {"view": self.random.integers(256, size=(6, 6, 3), dtype=np.uint8)}
            self.seen[agent]["action_mask"] = {"go": mask}
        return self.seen, [True] * 3

    def step(self, action):
        assert map_leaves(np.asarray, action) in self.action_space
        assert all(self.seen[agent]["action_mask"]["go"][action[agent]["go"] - 1] for agent in ("left", "right"))
        return SingleStep(self.seen, self.random.random(3), [False] * 3, [True] * 3, [False] * 3)


def test_agents_of_different_kinds_train_and_export_for_any_batch(tmp_path):
    ppo, stream = build(Motley, 3, 4, model={"central_critic": True, "heads.speed.when.go": 2})
    metrics = ppo.step()
    assert [team.members for team in ppo.policy.all] == [["left", "right"], ["keeper"]]
    assert all(metrics[f"entropy/{name}"] is not None for name in ("go", "speed", "0")) and metrics["grad_norm"] > 0
    export.export(ppo.policy, ppo.observation_space, ppo.action_space, tmp_path / "model")
    exported, _ = export.load(tmp_path / "model")
    for count in (1, 3):
        seen = map_leaves(lambda leaf, count=count: leaf[:count], stream.current.observation)
        torch.testing.assert_close(exported(seen), ppo.policy(seen))
    stream.step(exported(seen))


def test_statistics_come_back_on_resume_and_with_the_exported_policy(tmp_path):
    """C7."""
    settings = {"env": {"id": "gymnasium:Pendulum-v1", "num_envs": 2}, "rollout.steps_per_env": 16, "eval.episodes": 0}
    for total in (32, 64):
        run = rltrain.train({**settings, "trainer.total_env_steps": total, "run.dir": tmp_path / "run"})
    state = load_file(run / "checkpoints/step_2/policy/state.safetensors")
    moments = "networks.0.team.policy.encoder.vectors.0.moments."
    assert state[f"{moments}count"] == state["networks.0.returns.count"] == 64 and state["optimizers.0.step"] == 20

    def layer(name, values):
        return values @ state[f"networks.0.team.policy.{name}.weight"].T + state[f"networks.0.team.policy.{name}.bias"]

    seen = torch.tensor([[-0.9, 0.3, 1.0], [-0.5, -0.8, -2.0]])
    scaled = ((seen - state[f"{moments}mean"]) / state[f"{moments}variance"].sqrt()).float()
    expected = 2 * layer("heads.0.0", layer("trunk.2", layer("trunk.0", scaled).tanh()).tanh())
    assert (scaled - seen).abs().max() > 0.5
    torch.testing.assert_close(export.load(run / "model")[0](seen), expected)
