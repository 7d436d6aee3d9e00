"""Whole runs against a loop written from the papers' formulas, on transformers and torch alone."""

import statistics
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from safetensors.torch import load_file

from rltrain.backends.fsdp import FsdpBackend
from rltrain.runs import rollout_files
from rltrain.types import Segment

LENGTH, LR, EPS = 6, 0.02, 1e-2


def oracle_advantages(settings, trajectories, penalties):
    name = settings.get("algorithm.advantage", "grpo")
    rewards = [-penalty for penalty in penalties]
    for trajectory, reward in zip(trajectories, rewards, strict=True):
        reward[-1] += trajectory.reward
    totals = [float(reward.sum()) for reward in rewards]
    if name == "reinforce_pp":
        gamma = settings.get("algorithm.gamma", 1)
        returns = [
            torch.stack([(r[t:] * gamma ** torch.arange(len(r) - t)).sum() for t in range(len(r))]) for r in rewards
        ]
        return [(values - torch.cat(returns).mean()) / torch.cat(returns).std() for values in returns]
    result = []
    for trajectory, total in zip(trajectories, totals, strict=True):
        group = [other for t, other in zip(trajectories, totals, strict=True) if t.group == trajectory.group]
        baselines = {
            "rloo": (sum(group) - total) / (len(group) - 1),
            f"{tiny.REWARDS}:centred": statistics.mean(totals),
        }
        divides = settings.get("algorithm.normalize", name == "grpo")
        value = (total - baselines.get(name, statistics.mean(group))) / (
            statistics.stdev(group) + 1e-6 if divides else 1
        )
        result.append(torch.tensor(value / statistics.mean(group) if name == "maxrl" else value))
    return result


def oracle_loss(settings, trajectory, new, entropy, old, reference, advantage):
    low, name = settings.get("algorithm.clip", 0.2), settings.get("algorithm.loss", "ppo")
    ratio = (new - old).mean().exp().expand_as(new) if name == "gspo" else (new - old).exp()
    clipped = ratio.clamp(1 - low, 1 + settings.get("algorithm.clip_high", low))
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    if dual := settings.get("algorithm.dual_clip"):
        gain = torch.where(advantage < 0, torch.maximum(gain, dual * advantage), gain)
    gain = {"cispo": clipped.detach() * advantage * new, f"{tiny.REWARDS}:reinforce": advantage * new}.get(name, gain)
    rho = (old - torch.tensor(trajectory.sampled_logprobs)).exp()
    if cap := settings.get("algorithm.tis_cap", 2):
        gain = gain * (rho.prod() if settings.get("algorithm.tis_level") == "sequence" else rho).clamp(max=cap)
    for level, value in {"token": rho, "sequence": rho.prod(), "geometric": rho.prod() ** (1 / len(rho))}.items():
        least, most = settings.get(f"algorithm.mask.{level}", (0, torch.inf))
        gain = gain * (least <= value) * (value <= most)
    return -gain - settings.get("algorithm.entropy_coef", 0) * entropy + penalty(settings, "loss", new, reference)


def penalty(settings, where, logprobs, reference):
    x = logprobs - reference
    estimate = {"k1": x, "k2": x * x / 2, "k3": (-x).exp() - 1 + x}[settings.get("algorithm.kl.estimator", "k3")]
    return estimate * settings.get("algorithm.kl.coef", 0) * (settings.get("algorithm.kl.in", "loss") == where)


def oracle_run(path, settings, steps):
    """`steps` holds each step's trajectories, and the groups of each of its mini-batches."""
    model, frozen, temperature = tiny.load_oracle(path), tiny.load_oracle(path), settings.get("rollout.temperature", 1)
    adam = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=0)
    for everything, minibatches in steps:
        trajectories = [trajectory for trajectory in everything if trajectory.reward is not None]
        with torch.no_grad():
            old, reference = ([tiny.oracle_scores(m, t, temperature)[0] for t in trajectories] for m in (model, frozen))
        penalties = [penalty(settings, "reward", *pair) for pair in zip(old, reference, strict=True)]
        rows = list(
            zip(trajectories, old, reference, oracle_advantages(settings, trajectories, penalties), strict=True)
        )
        for groups in minibatches:
            losses = [
                oracle_loss(settings, t, *tiny.oracle_scores(model, t, temperature), *rest)
                for t, *rest in rows
                if t.group in groups
            ]
            adam.zero_grad()
            {
                "token_mean": torch.cat(losses).mean(),
                "sequence_mean": torch.stack([loss.mean() for loss in losses]).mean(),
                "fixed_length": torch.cat(losses).sum() / (len(losses) * LENGTH),
            }[settings.get("algorithm.aggregation", "token_mean")].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            adam.step()
    return model.state_dict()


def assert_same_update(folder, path, expected):
    start = load_file(f"{path}/model.safetensors")
    moved = [{name: weights[name] - start[name] for name in start} for weights in (tiny.read_weights(folder), expected)]
    tiny.assert_same_tensors(*moved, tolerance=2e-3)


EPOCHS = {"algorithm.update_epochs": 3}


@pytest.mark.parametrize("micro_batch_tokens", [1, 512])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm.advantage": "maxrl"},
        {"rollout.temperature": 0.6, "algorithm.entropy_coef": 0.3, "algorithm.aggregation": "sequence_mean"},
        {"algorithm.advantage": "dr_grpo", "algorithm.aggregation": "fixed_length", "algorithm.tis_cap": None},
        {"algorithm.advantage": "rloo", "algorithm.kl.coef": 0.5, "algorithm.kl.estimator": "k2"},
        {"algorithm.advantage": "rloo", "algorithm.normalize": True, "algorithm.kl.coef": 0.5, **EPOCHS},
        {
            "algorithm.advantage": "reinforce_pp",
            "algorithm.gamma": 0.9,
            "algorithm.kl.coef": 0.5,
            "algorithm.kl.in": "reward",
            "algorithm.kl.estimator": "k1",
            **EPOCHS,
        },
        {"algorithm.clip": 0.05, "algorithm.clip_high": 0.1, "algorithm.dual_clip": 1.05, **EPOCHS},
        {"algorithm.loss": "gspo", "algorithm.clip": 0.1, "algorithm.tis_cap": None, **EPOCHS},
        {"algorithm.loss": "cispo", "algorithm.tis_cap": 1.0, **EPOCHS},
        {
            "algorithm.mask.token": [0.5, 2.2],
            "algorithm.mask.geometric": [0.8, 1.2],
            "algorithm.kl.coef": 0.5,
            **EPOCHS,
        },
        {
            "algorithm.tis_level": "sequence",
            "algorithm.mask.sequence": [0.3, 3],
            "algorithm.aggregation": "sequence_mean",
        },
        {"algorithm.advantage": f"{tiny.REWARDS}:centred", "algorithm.loss": f"{tiny.REWARDS}:reinforce", **EPOCHS},
    ],
    ids=lambda settings: ",".join(str(value).rpartition(":")[2] for value in settings.values()),
)
def test_a_run_equals_the_oracle(train, models, tmp_path, settings, micro_batch_tokens):
    """On rollouts with a tied group, an unscored answer, several segments, and a sampler that is off."""
    steps, oracle = [], tiny.load_oracle(models())
    for step in (1, 2):
        trajectories = tiny.make_trajectories(step, agents=True)
        for index, trajectory in enumerate(trajectories):
            trajectory.reward = None if index == 5 else 0.35 if trajectory.group == 2 else trajectory.reward
            for segment in trajectory.segments:
                exact = tiny.oracle_scores(oracle, replace(trajectory, segments=[segment]))[0].tolist()
                for position, logprob in zip(segment.sampled_positions, exact, strict=True):
                    segment.logprobs[position] = logprob + 2 * segment.logprobs[position] + 1
        path = rollout_files.path_for(tmp_path / "saved", step)
        rollout_files.write(path, trajectories, [0] * 11, settings.get("rollout.temperature", 1.0))
        steps.append((trajectories, [{0, 1, 2}] * settings.get("algorithm.update_epochs", 1)))
    fixed = {"optim.lr": LR, "optim.eps": EPS, "trainer.steps": 2, "check.on_breach": "warn", "rollout.load": "saved"}
    folder = train(**fixed, **settings, **{"trainer.micro_batch_tokens": micro_batch_tokens})
    assert_same_update(folder, models(), oracle_run(models(), settings, steps))
    masks = [key.replace("algorithm.mask.", "correction/masked_") for key in settings if ".mask." in key]
    assert all(0 < tiny.read_metrics(folder)[0][name] < 1 for name in masks)


@pytest.fixture
def calls(monkeypatch):
    """What the run asks of its backends: (method, trajectories)."""
    made = []
    for name, real in [("score", FsdpBackend.score), ("step", FsdpBackend.forward_backward)]:

        def spy(self, trajectories, *rest, name=name, real=real):
            made.append((name, list(trajectories)))
            return real(self, trajectories, *rest)

        monkeypatch.setattr(FsdpBackend, real.__name__, spy)
    return made


def test_a_live_run_with_mini_batches_and_epochs_equals_the_oracle(train, models, calls):
    settings = {"algorithm.minibatch_size": 2, "algorithm.update_epochs": 2, "algorithm.clip": 0.05}
    fixed = {"optim.lr": LR, "optim.eps": EPS, "reward.function": f"{tiny.REWARDS}:noisy", "rollout.save": True}
    folder = train(**fixed, **settings)
    seen = [{trajectory.group for trajectory in trajectories} for name, trajectories in calls if name == "step"]
    assert [len(groups) for groups in seen] == [2, 1] * 6
    assert all(first | second == {0, 1, 2} for first, second in zip(seen[::2], seen[1::2], strict=True))
    steps = [(rollout_files.read(folder / f"rollouts/step_{n + 1}.parquet"), seen[4 * n : 4 * n + 4]) for n in range(3)]
    assert_same_update(folder, models(), oracle_run(models(), settings, steps))
    assert all(row["clip_fraction"] > 0 and row["logprob_gap"] < 1e-5 for row in tiny.read_metrics(folder))


def test_on_policy_data_takes_one_forward_pass(train, calls):
    train()
    assert [name for name, _ in calls] == ["step"] * 3


def test_rows_with_the_same_text_are_separate_groups_and_ties_are_skipped_but_still_checked(train, tmp_path, calls):
    data = tiny.write_jsonl(tmp_path / "same.jsonl", [{"prompt": "a?", "level": level} for level in (0, 1)])
    folder = train(**{"data.train": data, "reward.function": f"{tiny.REWARDS}:by_row", "rollout.save": True})
    table = pq.read_table(folder / "rollouts/step_1.parquet").to_pydict()
    assert set(table["reward"]) == {0, 1} and set(table["advantage"]) == {0}
    # Three prompts from two rows: the row that comes twice is two groups too, with their own samples.
    assert len(set(table["group"])) == 3 and len(set(map(tuple, table["token_ids"]))) == 12
    assert [(name, len(trajectories)) for name, trajectories in calls] == [("score", 4)] * 3
    assert all(row["grad_norm"] == 0 and row["logprob_gap"] < 1e-5 for row in tiny.read_metrics(folder))


def test_a_step_of_ties_is_checked_before_momentum_moves_the_policy(train):
    settings = {"reward.function": f"{tiny.REWARDS}:ties_after_row_two", "data.shuffle": False, "trainer.steps": 4}
    rows = tiny.read_metrics(train(**settings, **{"optim.lr": 0.01}))
    assert [row["grad_norm"] > 0 for row in rows] == [True, False, False, False]
    assert max(row["logprob_gap"] for row in rows) < 1e-5


@pytest.mark.parametrize("advantage", ["grpo", "dr_grpo", "rloo", "reinforce_pp", "gae"])
def test_an_unscored_answer_is_as_if_it_were_absent_and_is_counted(train, tmp_path, advantage):
    trajectories = tiny.make_trajectories(0, groups=2, size=3)
    for trajectory, reward in zip(trajectories, [1, 1, None, 0, None, 1], strict=True):
        trajectory.reward = reward
    for name, kept in [("with", trajectories), ("without", [t for t in trajectories if t.reward is not None])]:
        rollout_files.write(tmp_path / f"{name}_rollouts/step_1.parquet", kept, [0] * 4, 1.0)
        settings = {"algorithm.advantage": advantage, "check.on_breach": "warn", "rollout.save": True}
        train(name, **settings, **{"rollout.load": f"{name}_rollouts", "trainer.steps": 1})
    torch.testing.assert_close(tiny.read_weights("with"), tiny.read_weights("without"), atol=0, rtol=0)
    [row] = tiny.read_metrics("with")
    assert (row["reward/unscored"], row["reward/mean"]) == (2, 0.75) and row["grad_norm"] > 0
    if advantage == "grpo":
        assert pq.read_table("with/rollouts/step_1.parquet")["advantage"].to_pylist()[:3] == [0, 0, None]


def test_rewards_at_single_tokens_reach_the_returns(train, tmp_path):
    [trajectory] = tiny.make_trajectories(0, groups=1, size=1)
    trajectory.reward = 4.0
    trajectory.segments = [replace(Segment.from_turn([3], [4, 5, 6], [-1.0] * 3, [0] * 3), rewards=[0, 3, 0, 0])]
    rollout_files.write(tmp_path / "saved/step_1.parquet", [trajectory], [0], 1.0)
    settings = {"algorithm.advantage": "gae", "algorithm.gamma": 0.5, "algorithm.gae_lambda": 0.5, "rollout.save": True}
    fixed = {"algorithm.normalize": False, "check.on_breach": "warn", "rollout.load": "saved", "trainer.steps": 1}
    folder = train(**settings, **fixed)
    returns = [3 + 4 / 16, 4 / 4, 4]  # The critic starts at 0.
    assert pq.read_table(folder / "rollouts/step_1.parquet")["advantage"][0].as_py() == pytest.approx(sum(returns) / 3)
    assert tiny.read_metrics(folder)[0]["loss/value"] == pytest.approx(sum(r * r / 2 for r in returns) / 3)


def test_the_policy_waits_for_the_critic_and_then_starts_its_own_warm_up(train):
    settings = {"algorithm.advantage": "gae", "critic.warmup_steps": 2, "optim.warmup_steps": 2, "trainer.steps": 4}
    rows = tiny.read_metrics(train(**settings, **{"critic.lr": 0.01}))
    assert [row["lr"] for row in rows] == [0, 0, 5e-4, 1e-3]
    assert [row["grad_norm"] is None for row in rows] == [True, True, False, False]
    assert [row["critic/lr"] for row in rows] == [0.005, 0.01, 0.01, 0.01]


def test_critic_only_training_leaves_the_policy_and_gives_a_critic_to_start_from(train, models):
    settings = {"algorithm.advantage": "gae", "reward.function": f"{tiny.REWARDS}:constant"}
    first = train("first", **settings, **{"critic.only": True, "critic.lr": 0.003, "trainer.steps": 25})
    torch.testing.assert_close(tiny.read_weights(first), load_file(f"{models()}/model.safetensors"), atol=0, rtol=0)
    second = train("second", **settings, **{"critic.path": first / "critic"})
    assert tiny.read_metrics(first)[0]["critic/value"] == 0
    assert tiny.read_metrics(second)[0]["critic/value"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("where", ["loss", "reward"])
def test_the_reference_is_the_starting_model_and_the_penalty_holds_the_policy_near_it(train, rank, where):
    def divergences(coef):
        settings = {"model.lora.rank": rank, "algorithm.kl.in": where, "algorithm.kl.coef": coef, "optim.lr": 0.003}
        estimator = {"algorithm.kl.estimator": "k2", "trainer.steps": 25}
        return [row["kl"] for row in tiny.read_metrics(train(str(coef), **settings, **estimator))]

    loose, tight = divergences(1e-6), divergences(5)
    assert loose[0] < 1e-10
    assert 0 < sum(tight[-5:]) < sum(loose[-5:]) / 2


def test_frozen_embeddings_do_not_move(train, models):
    start = load_file(f"{models()}/model.safetensors")
    weights = tiny.read_weights(train(**{"model.freeze_embeddings": True}))
    assert {name for name in start if torch.equal(start[name], weights[name])} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }
