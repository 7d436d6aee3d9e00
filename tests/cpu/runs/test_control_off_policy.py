"""DQN and SAC: what they store, their targets and updates against plain loops, their settings, and resuming."""

import functools
import math
from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch
from gymnasium import spaces
from off_policy_code import advance, build, settings
from safetensors.torch import load_file
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rltrain
from rlgym.trees import map_leaves
from rltrain import InputError, ReplayBuffer, RunStoppedError
from rltrain.config.control.defaults import algorithm_defaults
from rltrain.config.load import load_config
from rltrain.control.dqn import Dqn

BOTH = pytest.mark.parametrize("name", ["dqn", "sac"])
NO_UPDATES = {"algorithm.warmup_env_steps": 5000}
EXAMPLES = Path(__file__).parents[3] / "examples/control"


def rows_of(batch):
    return [map_leaves(lambda leaf, i=i: leaf[i : i + 1], batch) for i in range(len(batch["reward"]))]


def weights_of(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def gradient_of(loss, module):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])


def trained(name, env, **changes):
    """With a target network that has fallen behind, and a batch of its transitions."""
    optim = {"lr": 0.03, "max_grad_norm": None, "betas": [0, 0.9]}
    algorithm = build(name, env, **{"optim": optim, "model.normalize_observations": False, **changes})
    advance(algorithm, 2)
    return algorithm, algorithm.replay.sample(24, n_step=1, gamma=0.9)


@BOTH
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_buffer_holds_the_same_raw_transitions_under_each_autoreset_mode(name, mode):
    action = "discrete" if name == "dqn" else "box"
    changes = {"env.args.mode": mode, "env.args.action": action, "model.normalize_observations": True}
    algorithm = build(name, "counters", **changes, **NO_UPDATES)
    advance(algorithm)
    batch = algorithm.replay.sample(500)
    columns = ("observation", "next_observation", "reward", "terminated", "truncated")
    assert set(zip(*(batch[key].flatten().tolist() for key in columns), strict=True)) == {
        (0, 1, 10, False, False),
        (1, 2, 20, False, False),
        (2, 3, 30, False, True),
        (2, 3, 30, True, False),
    }
    assert len(algorithm.replay) == algorithm.stream.env_steps == (18 if mode == "NextStep" else 24)
    moments = algorithm.encoder.vectors[0].moments
    assert (moments.count, moments.mean.item()) == (len(algorithm.replay), pytest.approx(1.0))


@BOTH
def test_an_n_step_target_bootstraps_at_a_time_limit_and_not_at_an_end(name, monkeypatch):
    changes = {"algorithm.n_step": 2, "algorithm.gamma": 0.5, "algorithm.minibatch_size": 200}
    algorithm = build(name, **changes, **{"algorithm.warmup_env_steps": 20})
    update, batches = algorithm.update, []
    monkeypatch.setattr(algorithm, "update", lambda batch, weights: batches.append(batch) or update(batch, weights))
    advance(algorithm)
    columns = (batches[-1][key].flatten().tolist() for key in ("observation", "reward", "discount", "next_observation"))
    assert set(zip(*columns, strict=True)) == {
        (0, 10 + 20 / 2, 0.25, 2),
        (1, 20 + 30 / 2, 0.25, 3),
        (2, 30, 0.5, 3),
        (1, 20 + 30 / 2, 0, 3),
        (2, 30, 0, 3),
    }


def test_dqn_s_update_is_double_q_learning_over_the_allowed_actions():
    dqn, batch = trained("dqn", "Doors", **{"algorithm.tau": 0.1})
    with torch.no_grad():  # The two networks must disagree about the best action.
        dqn.target.network.layers[-1].bias += torch.tensor([5.0, 0, -5])
    online, target, weights = deepcopy(dqn.policy.values.layers), deepcopy(dqn.target.network.layers), torch.rand(24)
    errors, masked, doubled = [], 0, 0
    for row in rows_of(batch):
        wanted, following = row["reward"].item(), row["next_observation"]
        if not row["terminated"]:
            own, lagged = online(following["view"])[0].tolist(), target(following["view"])[0].tolist()
            allowed = [action for action in range(3) if following["action_mask"][0, action]]
            best = max(allowed, key=own.__getitem__)
            wanted += 0.9 * lagged[best]
            masked, doubled = masked + (own[best] < max(own)), doubled + (best != max(allowed, key=lagged.__getitem__))
        errors.append(online(row["observation"]["view"])[0, row["action"].item()] - wanted)
    loss = sum(weight * error**2 for weight, error in zip(weights, errors, strict=True)) / 24
    assert masked and doubled

    metrics, priorities = dqn.update(batch, weights)
    torch.testing.assert_close(metrics["loss/value"], loss)
    torch.testing.assert_close(priorities, torch.stack(errors).abs())
    # With a first beta of 0, Adam's average is the last gradient.
    torch.testing.assert_close(dqn.optimizers["critic"].state["exp_avg"], gradient_of(loss, online))
    torch.testing.assert_close(weights_of(dqn.target), 0.9 * weights_of(target) + 0.1 * weights_of(dqn.policy))


def test_sac_s_update_follows_the_paper():
    sac, batch = trained("sac", "Counter", **{"algorithm.tau": 0.1, "algorithm.target_entropy": -1.5})
    actor, twins, targets = map(deepcopy, (sac.policy.layers, sac.critics.twins, sac.target.network.twins))
    temperature, weights = sac.log_temperature.exp().item(), torch.rand(24)
    assert temperature != 1

    def sample(observation, noise):
        mean, log_std = actor(observation)[0].double().chunk(2)
        squash = TanhTransform(cache_size=1)
        choice = squash(mean + noise * log_std.clamp(-20, 2).exp())
        logprob = TransformedDistribution(Normal(mean, log_std.clamp(-20, 2).exp()), [squash]).log_prob(choice)
        return choice.float(), logprob.sum().float()

    def values(critics, observation, choice):
        return [critic(torch.cat([observation[0], choice]))[0] for critic in critics]

    torch.manual_seed(1)
    noises = torch.randn(24, 2), torch.randn(24, 2)
    torch.manual_seed(1)
    metrics, priorities = sac.update(batch, weights)

    value_loss, policy_loss, entropy, errors = 0, 0, 0, []
    for row, weight, first, second in zip(rows_of(batch), weights, *noises, strict=True):
        wanted = row["reward"].item()
        if not row["terminated"]:
            choice, logprob = sample(row["next_observation"], first)
            wanted += 0.9 * (min(values(targets, row["next_observation"], choice)) - temperature * logprob).item()
        one, other = (value - wanted for value in values(twins, row["observation"], row["action"][0]))
        value_loss += weight * (one**2 + other**2) / 2 / 24
        errors.append((abs(one) + abs(other)) / 2)
        choice, logprob = sample(row["observation"], second)
        policy_loss += (temperature * logprob - min(values(sac.critics.twins, row["observation"], choice))) / 24
        entropy -= logprob.item() / 24

    close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
    close(metrics["loss/value"], value_loss)
    close(metrics["loss/policy"], policy_loss)
    close(priorities, torch.stack(errors))
    close(sac.optimizers["critics"].state["exp_avg"], gradient_of(value_loss, twins))
    close(sac.optimizers["actor"].state["exp_avg"], gradient_of(policy_loss, actor))
    close(sac.optimizers["temperature"].state["exp_avg"].item(), entropy + 1.5)
    close(weights_of(sac.target), 0.9 * weights_of(targets) + 0.1 * weights_of(sac.critics))


def test_sac_s_actions_reach_their_bounds_and_never_pass_them():
    sac = build("sac")
    actions = sac.policy.to_env(torch.tensor([[-1.0, 1.0], [1.0, -1.0], [0.0, 0.0]]))
    assert torch.equal(actions, torch.tensor([[[0, -2]], [[0.3, -8]], [[0.15, -5]]]))
    with torch.no_grad():
        sac.policy.layers[-1].bias.copy_(torch.tensor([50.0, -50, 9, 9]))
    assert math.isfinite(advance(sac)["loss/policy"])  # The environment checks each action.


def test_dqn_explores_and_exploits_among_the_allowed_actions():
    dqn = build("dqn", "Doors", **{"optim.lr": 0.03, "algorithm.updates_per_env_step": 1})
    advance(dqn, 4)  # The environment checks each action.
    assert set(dqn.replay.sample(100)["action"].flatten().tolist()) == {0, 1, 2}
    masks = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]], dtype=torch.int8)
    assert dqn.policy({"view": torch.ones(3, 1), "action_mask": masks}).tolist() == [2, 1, 0]
    with pytest.raises(RunStoppedError, match="action_mask allows no action"):
        build("dqn", "Doors", **{"env.args.all_locked": True}).step()


def test_epsilon_is_the_share_of_random_actions_and_falls_in_a_line():
    dqn = build("dqn", **{"env.num_envs": 600, "algorithm.epsilon": {"start": 0.9, "end": 0.3, "env_steps": 100}})
    observation = dqn.stream.current.observation
    for dqn.collected, epsilon in [(0, 0.9), (50, 0.6), (100, 0.3), (900, 0.3)]:
        others = dqn.explore(observation, False)[1] != dqn.policy(observation)
        assert others.float().mean().item() == pytest.approx(epsilon * 2 / 3, abs=0.06)


@BOTH
def test_updates_begin_after_the_warm_up_and_keep_their_rate_across_steps(name):
    algorithm = build(name, **{"algorithm.warmup_env_steps": 30, "algorithm.updates_per_env_step": 0.1})
    steps = [advance(algorithm) for _ in range(4)]
    assert [metrics["updates"] for metrics in steps] == [0, 1, 3, 2]
    assert (steps[0]["grad_norm"], steps[0]["loss/value"]) == (None, None)
    assert all(optimizer.state["step"] == 6 for optimizer in algorithm.optimizers.values())


@BOTH
def test_a_prioritized_buffer_is_given_each_update_s_errors(name, monkeypatch):
    changes = {"algorithm.n_step": 1, "algorithm.minibatch_size": 200}
    algorithm = build(name, **{"buffer": {"prioritized": True, "alpha": 1, "beta": 1}, **changes})
    update = algorithm.update
    monkeypatch.setattr(algorithm, "update", lambda batch, weights: (update(batch, weights)[0], batch["reward"]))
    advance(algorithm)
    batch, _, weights = algorithm.replay.sample(300)
    # A row that no update has drawn keeps the priority that it came with, so these are medians.
    low, high = (weights[batch["reward"] == reward].median() for reward in (10, 30))
    assert (low / high).item() == pytest.approx(3)


CHANGED = {
    "env.num_envs": 3,
    "model.hidden": [8],
    "model.activation": "tanh",
    "model.normalize_observations": False,
    "rollout.steps_per_env": 9,
    "algorithm.gamma": 0.5,
    "algorithm.minibatch_size": 8,
    "algorithm.warmup_env_steps": 4,
    "algorithm.updates_per_env_step": 0.75,
    "algorithm.n_step": 2,
    "algorithm.tau": 0.9,
    "algorithm.epsilon.start": 0.0,
    "algorithm.epsilon.end": 1.0,
    "algorithm.epsilon.env_steps": 2,
    "algorithm.target_entropy": 1.3,
    "buffer.capacity": 6,
    "buffer.prioritized": False,
    "buffer.alpha": 1.0,
    "buffer.beta": 1.0,
    "optim.lr": 0.1,
    "optim.eps": 1.0,
    "optim.max_grad_norm": 1e-9,
}


@BOTH
def test_every_setting_changes_what_is_learnt_but_where_the_buffer_is(name):
    def learnt(**changes):
        base = {"buffer.prioritized": True, "model.normalize_observations": True, "algorithm.updates_per_env_step": 0.4}
        algorithm = build(name, **base | ({"algorithm.epsilon.env_steps": 20} if name == "dqn" else {}) | changes)
        advance(algorithm)
        return weights_of(algorithm.networks)

    usual, keys = learnt(), set(algorithm_defaults()[name]) - {"trainer.total_env_steps", "buffer.on_disk"}
    assert [key for key in keys if torch.equal(learnt(**{key: CHANGED[key]}), usual)] == []
    assert not Path("scratch").exists()
    assert torch.equal(learnt(**{"buffer.on_disk": True}), usual) and Path("scratch").is_dir()


@BOTH
def test_a_target_sees_observations_through_the_current_statistics(name):
    algorithm = build(name, **{"model.normalize_observations": True})
    advance(algorithm)
    batch = algorithm.replay.sample(16, n_step=1, gamma=0.9)
    torch.manual_seed(1)
    before = algorithm.targets(batch)
    algorithm.encoder.vectors[0].moments.shift += 7
    torch.manual_seed(1)
    torch.testing.assert_close(algorithm.targets(batch | {"next_observation": batch["next_observation"] + 7}), before)


@BOTH
def test_a_picture_s_convolutions_are_trained_and_followed_by_the_target(name):
    algorithm = build(name, "Lamp")
    modules = algorithm.encoder, algorithm.target.network.encoder
    before = [weights_of(module) for module in modules]
    advance(algorithm)
    assert not any(torch.equal(weights_of(module), old) for module, old in zip(modules, before, strict=True))


@BOTH
def test_a_resumed_run_goes_on_with_its_buffer_statistics_and_schedule(name, tmp_path):
    changes = {"run.dir": tmp_path / "run", "model.normalize_observations": True, "algorithm.updates_per_env_step": 0.5}
    base = settings(name, "Counter", changes | {"eval.episodes": 1})
    rltrain.train(base | {"trainer.total_env_steps": 24})
    run = rltrain.train(base | {"trainer.total_env_steps": 48, "buffer.on_disk": True})
    first, second = tiny.read_metrics(run)
    assert [(row["buffer/size"], row["updates"]) for row in (first, second)] == [(24, 8), (48, 12)]
    assert name == "sac" or second["epsilon"] == pytest.approx(1 - 0.95 * 48 / 10000)
    assert len(ReplayBuffer.load(run / "checkpoints/step_2/policy/replay")) == 48
    state = load_file(run / "checkpoints/step_2/policy/state.safetensors")
    assert {tensor.item() for key, tensor in state.items() if key.endswith(".step")} == {20}
    exported = load_file(run / "model/policy.safetensors")
    assert [tensor.item() for key, tensor in exported.items() if key.endswith("moments.count")] == [48]
    assert not (run / ".replay").exists()


@BOTH
def test_a_loaded_algorithm_makes_the_update_that_the_saved_one_would(name, tmp_path):
    saved, loaded = (build(name, **{"model.normalize_observations": True}) for _ in range(2))
    advance(saved)
    saved.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    for algorithm in saved, loaded:
        torch.manual_seed(1)
        algorithm.update(algorithm.replay.sample(16, n_step=2, gamma=0.9), 1.0)
    assert torch.equal(weights_of(saved.networks), weights_of(loaded.networks))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dqn", {"env.args.action": "box"}, "needs a Discrete action.*a Box. Use algorithm.name=sac or ppo"),
        ("dqn", {"env.args.action": "pair"}, "a Tuple. Use algorithm.name=ppo"),
        ("sac", {"env.args.action": "discrete"}, "one Box of floats.*Use algorithm.name=dqn or ppo"),
        ("sac", {"env.args.action": "whole"}, "one Box of floats.*Use algorithm.name=ppo"),
        ("sac", {"env.args.action": "unbounded"}, "unbounded. Give its Box bounds"),
        ("sac", {"env.args.action": "huge"}, "unbounded"),
        ("sac", {"algorithm.target_entropy": 2}, "target_entropy=2.0 cannot be reached: uniform actions have 1.39"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_what_to_use(name, changes, message):
    with pytest.raises(InputError, match=message):
        build(name, **changes)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("agents", ("a", "b"), "multi-agent environment. Use algorithm.name=ppo"),
        ("action_space", spaces.Discrete(4), "action_mask needs one entry for each of the 4 choices"),
    ],
)
def test_agents_and_a_mask_of_another_length_are_refused(attribute, value, message):
    stream = build("dqn", "Doors").stream
    setattr(stream.env, attribute, value)
    with pytest.raises(InputError, match=message):
        Dqn(load_config(settings("dqn", "Doors", {})), stream, stream.device, Path("scratch"))


@BOTH
def test_a_nan_stops_the_run_with_its_source(name):
    with pytest.raises(RunStoppedError, match="the environment's reward was NaN"):
        rltrain.train(settings(name, "Counter", {"env.args.poison": True, **NO_UPDATES}))
    with pytest.raises(RunStoppedError, match="the gradient was NaN"):
        rltrain.train(settings(name, "Counter", {"optim.lr": 1e30, "buffer.prioritized": True}))


@pytest.mark.parametrize("example", ["dqn_cartpole", "sac_pendulum"])
def test_an_example_trains_once_it_is_shrunk(example):
    shrunk = ["rollout.steps_per_env=8", "trainer.total_env_steps=8", "algorithm.warmup_env_steps=6", "eval.episodes=1"]
    (row,) = tiny.read_metrics(rltrain.train(load_config(EXAMPLES / f"{example}.yaml", shrunk)))
    assert row["grad_norm"] > 0 and row["eval/count"] == 1
