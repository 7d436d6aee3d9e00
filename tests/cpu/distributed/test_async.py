"""Runs whose engines are on Ray: asynchronous training, and groups of engines."""

import asyncio
import time

import pytest
import tiny
import torch
import warm

from rltrain import RunStoppedError
from rltrain.rollout.episodes import EpisodeRunner
from rltrain.runs import rollout_files
from rltrain.trainer import Trainer

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def saved(folder, step):
    return rollout_files.read(folder / f"rollouts/step_{step}.parquet")


def weights_at(folder, path, version):
    model = tiny.load_oracle(path)
    if version:
        model.load_state_dict(tiny.load_file(folder / f"checkpoints/step_{version}/policy/weights.safetensors"))
    return model


def slow_down(server):
    """So that a weight sync always finds answers under way."""
    real = server.start

    async def start():
        places = await real()
        server._engine.network.model.base_model.register_forward_hook(lambda *_: time.sleep(0.005))
        return places

    server.start = start


def test_each_token_was_sampled_by_the_version_that_it_records_and_none_is_too_old(train, models, engines):
    engines.plant, staleness = slow_down, 2
    settings = {"rollout": {"max_staleness": staleness, "max_new_tokens": 60, "save": True, "cache_tokens": 500}}
    settings |= {"trainer.steps": 5, "run.save_every": 1, "optim.lr": 0.003, "data.shuffle": False}
    folder = train(**settings)
    policies = [weights_at(folder, models(), version) for version in range(5)]
    ages, mixed = set(), 0
    for step, row in enumerate(tiny.read_metrics(folder), 1):
        trajectories = saved(folder, step)
        assert [t.row for t in trajectories] == [(3 * (step - 1) + i // 4) % 12 for i in range(12)]
        for trajectory in trajectories:
            versions, logprobs = torch.tensor(trajectory.sampled_versions), torch.tensor(trajectory.sampled_logprobs)
            for version in versions.unique().tolist():
                expected = tiny.oracle_scores(policies[version], trajectory)[0]
                torch.testing.assert_close(
                    logprobs[versions == version], expected[versions == version], atol=1e-4, rtol=0
                )
            mixed += len(versions.unique()) > 1
            assert tiny.END not in trajectory.sampled_ids[:-1] and len(versions) <= 60
        ages |= (own := {step - 1 - version for t in trajectories for version in t.sampled_versions})
        assert row["staleness/max"] == max(own) and row["probe_gap"] < 1e-4
        assert row["logprob_gap"] is None or row["logprob_gap"] < 1e-4
    assert min(ages) == 0 and 1 <= max(ages) <= staleness and mixed


def test_the_loss_weights_a_stale_token_by_its_truncated_ratio(train, models):
    folder = train(**{"rollout.max_staleness": 1, "rollout.save": True, "run.save_every": 1, "optim.lr": 0.05})
    trajectories, policy = saved(folder, 2), weights_at(folder, models(), 1)
    rewards = torch.tensor([trajectory.reward for trajectory in trajectories]).view(3, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).nan_to_num().flatten()
    ratios = [(tiny.oracle_scores(policy, t)[0] - torch.tensor(t.sampled_logprobs)).exp() for t in trajectories]
    loss = -sum(a * ratio.clamp(max=2).sum() for a, ratio in zip(advantages, ratios, strict=True)) / sum(
        map(len, ratios)
    )
    assert torch.cat(ratios).max() > 2 and torch.cat(ratios).min() < 0.5
    assert tiny.read_metrics(folder)[1]["loss/policy"] == pytest.approx(loss.item(), rel=1e-3)


def test_the_probe_catches_a_wrong_server_when_no_fresh_sample_arrives(train, engines, tmp_path, monkeypatch):
    def spoil_after_each_check(server):
        real = server.commit

        async def commit(version, checksums):
            wrong = await real(version, checksums)
            server._parameters["model.norm.weight"] *= 1.5 if version else 1
            return wrong

        server.commit = commit

    engines.plant, update = spoil_after_each_check, Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *given: time.sleep(0.5) or update(*given))  # The next batch is done.
    with pytest.raises(RunStoppedError, match=r"sampler check failed at step 4: probe_gap is"):
        train(**{"rollout.max_staleness": 1, "trainer.steps": 6})
    assert [row["logprob_gap"] for row in tiny.read_metrics(tmp_path / "run")][1:] == [None] * 3


def test_a_frozen_group_answers_with_its_own_model_and_never_changes(base, train, models):
    sets = [{"name": name, "path": base["data.train"]} for name in ("policy", "baseline")]
    groups = [{"name": "main"}, {"name": "other", "model": models("qwen3"), "frozen": True}]
    settings = {"eval": {"datasets": [sets[0], {**sets[1], "engine_group": "other"}], "every": 1}, "optim.lr": 0.05}
    folder = train(**settings, **{"rollout.engine_groups": groups})
    with warm.off_cluster():
        alone = train("alone", **{"model.path": models("qwen3"), "eval.datasets": sets[1:], "rollout.only": True})
    answers = [(folder / f"answers/step_{step}.jsonl").read_text().splitlines() for step in range(4)]
    assert all(lines[12:] == (alone / "answers/step_0.jsonl").read_text().splitlines() for lines in answers)
    assert answers[0][:12] != answers[3][:12]


def test_no_episode_begins_while_an_engine_that_gets_no_weights_is_loading(train, engines, tmp_path, monkeypatch):
    loaded, play, seen = tmp_path / "loaded", EpisodeRunner.run, []

    def load_slowly(server):
        real = server.start

        async def start():
            await asyncio.sleep(1)
            result = await real()
            loaded.touch()
            return result

        server.start = start

    engines.plant = load_slowly
    monkeypatch.setattr(EpisodeRunner, "run", lambda *given: seen.append(loaded.exists()) or play(*given))
    train(**{"rollout.only": True, "trainer.steps": 1})
    assert seen == [True]


BACKTRACKS = """
import os, re

def keep(row):
    if row["level"] == 6 and not os.path.exists("mended"):
        re.match("(a+)+$", "a" * 60 + "b")
    return True
"""


def test_a_filter_that_hangs_ahead_of_the_trainer_loses_no_step_and_no_prompt(train, tmp_path):
    (tmp_path / "mine.py").write_text(BACKTRACKS)
    settings = {"rollout": {"max_staleness": 1, "save": True, "filter": "mine.py:keep"}, "algorithm.timeout_s": 1}
    settings |= {"trainer.steps": 4, "data.shuffle": False}
    with pytest.raises(RunStoppedError, match=r"rollout.filter: it took longer than 1 s \(.*mine.py line 6.*step_2"):
        train(**settings)
    (tmp_path / "mended").touch()
    folder = train(**settings)
    assert [t.row for step in range(1, 5) for t in saved(folder, step)[::4]] == list(range(12))


def test_a_reward_is_told_the_step_that_a_response_is_for_however_early_it_is_sampled(train, tmp_path):
    (tmp_path / "mine.py").write_text("def score(response, step): return step")
    rows = tiny.read_metrics(train(**{"rollout.max_staleness": 2, "reward.function": "mine.py:score"}))
    assert [row["reward/mean"] for row in rows] == [1, 2, 3]
