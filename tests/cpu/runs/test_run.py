"""What a run writes, shows and catches."""

import asyncio
import errno
import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from rltrain import InputError, RunStoppedError
from rltrain.engines.torch import TorchEngine
from rltrain.runs import rollout_files
from rltrain.runs.display import excerpt

NOISY = {"reward.function": f"{tiny.REWARDS}:noisy"}


def test_the_folder_holds_the_documented_metrics_rollouts_and_model(base, train, models, capsys):
    sets = [{"name": "all", "path": base["data.train"]}, {"name": "few", "path": base["data.train"], "limit": 2}]
    folder = train(**{"eval.datasets": sets, "eval.every": 2, "rollout.save": True, "rollout.stop": "a"})
    rows = tiny.read_metrics(folder, times=True)
    assert [(row["step"], "eval/few/reward" in row) for row in rows] == [(0, True), (1, False), (2, True), (3, True)]
    for name in ("reward/mean", "loss/policy", "grad_norm", "lr", "logprob_gap", "tokens/response"):
        assert all(isinstance(row[name], float) for row in rows[1:])
    assert all(0 < row["time/rollout"] + row["time/train"] <= row["time/step"] for row in rows[1:])

    table, oracle = pq.read_table(folder / "rollouts/step_1.parquet"), tiny.load_oracle(models())
    assert table.schema.metadata[b"format_version"] == b"1" and table["trajectory"].to_pylist() == list(range(12))
    assert sum(table["reward"].to_pylist()) / 12 == pytest.approx(rows[1]["reward/mean"])
    for row, trajectory in zip(table.to_pylist(), rollout_files.read(folder / "rollouts/step_1.parquet"), strict=True):
        assert trajectory.sampled_logprobs == pytest.approx(
            tiny.oracle_scores(oracle, trajectory)[0].tolist(), abs=1e-5
        )
        assert all((logprob < 0) == sampled for logprob, sampled in zip(row["logprobs"], row["loss_mask"], strict=True))
        assert tiny.TOKENS.index("a") not in trajectory.sampled_ids[:-1]
    assert set(rollout_files.read(folder / "rollouts/step_3.parquet")[0].sampled_versions) == {2}

    # The exported model, through transformers alone, gives the answers of the last evaluation.
    model, tokenizer = tiny.load_oracle(folder / "model"), AutoTokenizer.from_pretrained(folder / "model")
    answers = [json.loads(line) for line in (folder / "answers/step_3.jsonl").read_text().splitlines()]
    assert [answer["dataset"] for answer in answers] == ["all"] * 12 + ["few"] * 2
    for answer in answers:
        messages = [{"role": "user", "content": answer["question"]}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        text = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]).removesuffix("<end>")
        assert answer["response"] == "".join(text.partition("a")[:2])
    assert rows[3]["eval/all/reward"] == pytest.approx(sum(answer["reward"] for answer in answers[:12]) / 12)
    output = capsys.readouterr().out
    assert all(text in output for text in ("step 2/3  reward", "left", "Before (reward)", "all: reward"))


def test_evaluating_does_not_change_what_is_trained(base, train):
    evaluation = {"eval.datasets": [{"name": "e", "path": base["data.train"]}], "eval.every": 1, "eval.temperature": 1}
    rows = tiny.read_metrics(train("evaluated", **evaluation))[1:]
    assert [{k: v for k, v in row.items() if "eval/" not in k} for row in rows] == tiny.read_metrics(train())


@pytest.mark.parametrize("settings", [{}, {"algorithm.advantage": "gae", "algorithm.minibatch_size": 2}], ids=str)
def test_a_runs_own_rollouts_reproduce_it_with_no_data_or_reward(train, settings):
    live = train("live", **NOISY, **settings, **{"rollout.save": True, "rollout.temperature": 0.7})
    replay = {**settings, "rollout.load": live / "rollouts", "data.train": None, "reward.function": None}
    tiny.assert_same_run(live, train("replay", **replay, **{"rollout.temperature": 0.7, "trainer.steps": None}))
    with pytest.raises(InputError, match=r"sampled at temperature 0\.7"):
        train("hot", **replay)
    with pytest.raises(InputError, match="ends at step 3"):
        train("long", **replay, **{"rollout.temperature": 0.7, "trainer.steps": 4})


def test_saved_rollouts_serve_other_settings_but_not_another_model(train, models, capsys):
    replay = {"rollout.load": train("live", **NOISY, **{"rollout.save": True, "trainer.steps": 5}) / "rollouts"}
    assert len(tiny.read_metrics(train("fast", **replay, **{"optim.lr": 0.05, "trainer.steps": 5}))) == 5
    assert "logprob_gap is" in capsys.readouterr().err
    with pytest.raises(RunStoppedError, match="Other weights sampled"):
        train("other", **replay, **{"model.path": models("qwen3")})
    with pytest.raises(InputError, match="outside the model's 20"):
        train("small", **replay, **{"model.path": models(vocab_size=20)})


@pytest.mark.parametrize("fault", ["stale weights", "wrong temperature"])
def test_a_sampler_that_is_not_the_policy_stops_the_run_unless_told_to_warn(
    train, models, monkeypatch, tmp_path, fault
):
    stale, real = TorchEngine(tiny.make_backend(models()).network, str), TorchEngine.generate

    def generate(self, request):
        if fault == "stale weights":
            stale.version = self.version
            return real(stale, request)
        return real(self, replace(request, sampling=replace(request.sampling, temperature=0.9)))

    monkeypatch.setattr(TorchEngine, "generate", generate)
    with pytest.raises(RunStoppedError, match=f"sampler check failed at step {4 if fault == 'stale weights' else 3}"):
        train(**{"trainer.steps": 6})
    assert not (tmp_path / "run/model").exists()
    assert len(tiny.read_metrics(train(**{"trainer.steps": 6, "check.on_breach": "warn"}))) == 6
    assert len(tiny.read_metrics(train("wide", **{"trainer.steps": 6, "check.max_logprob_gap": 5}))) == 6


def test_running_the_command_again_does_not_clear_a_failed_sampler_check(train):
    for _ in range(2):
        with pytest.raises(RunStoppedError, match="sampler check failed at step 3"):
            train(**{"check.max_logprob_gap": 1e-12})
    assert (train() / "model").is_dir()


def test_a_save_that_fails_names_the_cause_and_the_last_checkpoint(train, monkeypatch, tmp_path):
    def full(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    train()
    monkeypatch.setattr("rltrain.backends.tensor_files.save_file", full)
    with pytest.raises(RunStoppedError, match=r"No space left.*step_3"):
        train(**{"trainer.steps": 4})
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_3"]


def test_models_that_would_train_wrongly_are_refused(train, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    tiny.make_model(tmp_path / "long", rope_parameters={**rope, "original_max_position_embeddings": 12})
    with pytest.raises(InputError, match="position encoding past 12"):
        train(**{"model.path": "long"})
    tiny.make_model(tmp_path / "both_ways", is_causal=False)
    with pytest.raises(InputError, match="not a causal model"):
        train(**{"model.path": "both_ways"})


def test_bf16_trains_within_its_own_gap_limit(train):
    gaps = [row["logprob_gap"] for row in tiny.read_metrics(train(**{"model.dtype": "bfloat16"}))]
    assert max(gaps) < 0.02


def test_a_non_finite_loss_stops_the_run_and_saves_no_broken_weights(train, tmp_path):
    with pytest.raises(RunStoppedError, match="not finite"):
        train(**{"algorithm.loss": f"{tiny.REWARDS}:infinite"})
    assert not (tmp_path / "run/model").exists() and not list(tmp_path.glob("run/checkpoints/*"))


def test_an_advantage_function_of_the_wrong_shape_is_named(train):
    with pytest.raises(InputError, match=r"algorithm.advantage: .*should return \[12\]"):
        train(**{"algorithm.advantage": f"{tiny.REWARDS}:misshapen"})


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"reward.function": f"{tiny.REWARDS}:constant"}, "all groups tie"),
        ({"rollout.max_new_tokens": 1}, "responses were cut off"),
        (
            {
                "optim.lr": 0.02,
                "trainer.steps": 25,
                "rollout.temperature": 0.5,
                "reward.function": f"{tiny.REWARDS}:sevens",
            },
            "entropy has collapsed",
        ),
        ({"algorithm.kl.coef": 0.1, "algorithm.kl.estimator": "k1"}, "no gradient in expectation"),
    ],
)
def test_a_run_that_is_going_nowhere_warns_once(train, capsys, settings, warning):
    train(**settings)
    assert capsys.readouterr().err.count(warning) == 1


def test_a_healthy_run_does_not_warn(train, capsys):
    train(**NOISY, **{"rollout.max_new_tokens": 100})
    assert "warning" not in capsys.readouterr().err


def test_tensorboard_holds_every_step_once_across_a_resume(train):
    train(**{"log.tensorboard": True, "trainer.steps": 2})
    folder = train(**{"log.tensorboard": True})
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("reward/mean")
    expected = [(row["step"], pytest.approx(row["reward/mean"])) for row in tiny.read_metrics(folder)]
    assert [(event.step, event.value) for event in events] == expected


def test_wandb_gets_the_metrics_under_one_id_across_a_resume(train, monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    monkeypatch.setenv("WANDB_NAME", "named-by-the-job")
    try:
        train(**{"log.wandb": "tests", "trainer.steps": 2})
        folder = train(**{"log.wandb": "tests"})
    finally:
        wandb.teardown()
    files = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    recorded = b"".join(file.read_bytes() for file in files)
    assert repr(tiny.read_metrics(folder)[-1]["grad_norm"]).encode() in recorded
    assert b"named-by-the-job" in recorded


def test_it_trains_from_inside_an_event_loop_as_in_a_notebook(train):
    async def cell():
        return train("notebook")

    tiny.assert_same_run(asyncio.run(cell()), train())


def test_model_output_cannot_steer_the_terminal():
    assert excerpt("a\x1b[2J\nb", 50) == "a\\x1b[2J\\nb"


def test_a_slow_first_step_says_so_once_and_names_its_sizes(train, capsys, monkeypatch):
    train("quick")
    assert "under way" not in capsys.readouterr().out
    monkeypatch.setattr("rltrain.runs.recorder._SILENCE_S", 0)
    train("slow")
    [line] = [line for line in capsys.readouterr().out.splitlines() if "under way" in line]
    assert line.startswith("Step 1 ") and "rollout.prompts_per_step=3, rollout.group_size=4" in line
