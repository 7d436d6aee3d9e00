"""Each function is written as its library's documentation would have it, and checked against the saved rollouts."""

from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest
import tiny
import trl.rewards
from reward_code import make_rewards, play

import rlgym
from rltrain.errors import InputError
from rltrain.rewards.call import RewardCall
from rltrain.rewards.sources import FunctionSource

TRL = """
def text(prompts, completions, completion_ids, level, log_metric, log_extra, **kwargs):
    assert prompts == [f"a {i}?" for i in level] and kwargs["answer"] == [str(i) for i in level]
    assert all(isinstance(completion, str) for completion in completions)
    log_metric("group", len(completions))
    log_extra("level", level)
    return [100 * i + sum(ids) for i, ids in zip(level, completion_ids)]

async def chat(completions, solution, **kwargs):
    return [None if not c[0]["content"] else float(c[0]["content"] == s) for c, s in zip(completions, solution)]

def curriculum(completions, **kwargs):
    state = kwargs["trainer_state"]
    return [state.global_step / state.max_steps] * len(completions)

def unsure(completions, **kwargs):
    return [1.0, 0.0, float("nan")]

def played(completions, environments):
    pass
"""
SLIME = """
from slime.utils.types import Sample

async def one(args, sample: Sample, **kwargs):
    assert sample.prompt == f"a {sample.label}?"
    ids = sample.tokens[-sample.response_length :]
    assert (sample.status == Sample.Status.TRUNCATED) == (ids[-1] != args.end)
    return 100 * sample.metadata["level"] + sum(ids)

async def group(args, samples):
    return [{"acc": len(sample.response) / len(samples), "pred": "x"} for sample in samples]
"""
VERL = """
def batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
    return [scale * (text == truth) + info["n"] for text, truth, info in zip(solution_strs, ground_truths, extra_infos)]

def one(data_source, solution_str, ground_truth, extra_info=None):
    return extra_info["num_turns"] + len(extra_info["rollout_reward_scores"]) + len(solution_str)
"""


def function(code, name):
    Path("peer.py").write_text(code)
    return f"{Path('peer.py').absolute()}:{name}"


@pytest.mark.parametrize(
    ("code", "name", "args"), [(TRL, "text", {}), (SLIME, "one", {"end": tiny.END})], ids=["trl", "slime"]
)
def test_it_is_given_the_sampled_ids_and_the_rows_columns(train, tmp_path, code, name, args):
    rows = [{"prompt": f"a {i}?", "answer": str(i), "level": i, "metadata": {"level": i}} for i in range(3)]
    settings = {"data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "rollout.max_new_tokens": 5}
    settings |= {"reward.function": function(code, name), "reward.args": args, "rollout.save": True, "trainer.steps": 1}
    run = train(**settings)
    saved = pyarrow.parquet.read_table(run / "rollouts/step_1.parquet").to_pylist()
    assert {row["stop_reason"] for row in saved} == {"stop", "length"}
    for row in saved:
        sampled = [token for token, own in zip(row["token_ids"], row["loss_mask"], strict=True) if own]
        assert row["reward"] == 100 * row["row"] + sum(sampled)
    if code is TRL:
        [metrics] = tiny.read_metrics(run)
        assert (metrics["reward/group"], metrics["reward/level"]) == (4, 1)


@pytest.mark.parametrize(
    ("code", "name", "args", "scores"),
    [
        (TRL, "chat", {}, [1, 0, None]),
        (SLIME, "group", {"reward_key": "acc"}, [2 / 3, 1 / 3, 0]),
        (VERL, "batch", {"scale": 5}, [6, 1, 1]),
        (TRL, "unsure", {}, [1, 0, None]),
        (VERL, "one", {}, [4, 3, 2]),
    ],
    ids=["trl", "slime", "verl", "trl with nan", "verl with turns"],
)
def test_a_function_of_many_responses_scores_each(monkeypatch, code, name, args, scores):
    chat = [{"role": "user", "content": "?"}]
    task = rlgym.Task(chat, "42", {"prompt": chat, "Solution": "42", "extra_info": {"n": 1}})
    monkeypatch.setattr("reward_code.TASK", task)
    with make_rewards(function=function(code, name), args=args) as rewards:
        assert [outcome.score for outcome in play(rewards, "42", "7", "", task=task)] == scores


def test_an_argument_that_only_trl_has_is_refused_before_training():
    with pytest.raises(InputError, match='nothing supplies its argument "environments"'):
        make_rewards(function=function(TRL, "played"))


def test_trainer_state_is_what_trl_gives_on_the_same_schedule(train):
    """The values are those that GRPOTrainer of TRL 1.20.0 gave, over 3 steps of 6 prompts from 12 rows."""
    code = "def watch(completions, trainer_state): return [{'score': 0, **vars(trainer_state)}] * len(completions)"
    rows = tiny.read_metrics(train(**{"reward.function": function(code, "watch"), "rollout.prompts_per_step": 6}))
    expected = {"global_step": [0, 1, 2], "epoch": [0, 0.5, 1], "max_steps": [3] * 3, "num_train_epochs": [2] * 3}
    expected |= {"is_world_process_zero": [True] * 3, "is_local_process_zero": [True] * 3}
    assert {name: [row[f"reward/{name}"] for row in rows] for name in expected} == expected


def test_a_reward_is_told_the_step_that_it_is_logged_under(train, base):
    code = TRL + "\ndef own(response, step): return step\ndef many(completions, step): return [step] * len(completions)"
    terms = [{"name": name, "function": function(code, name)} for name in ("curriculum", "own", "many")]
    settings = {"reward.function": None, "reward.terms": terms, "trainer.steps": 4}
    held_out = {"datasets": [{"name": "e", "path": base["data.train"], "limit": 1}], "every": 2}
    rows = tiny.read_metrics(train(**settings, eval=held_out))
    trained = [(row["reward/own"], row["reward/many"], row["reward/curriculum"]) for row in rows[1:]]
    assert trained == [(1, 1, 0), (2, 2, 0.25), (3, 3, 0.5), (4, 4, 0.75)]
    assert [row["eval/e/reward"] for row in rows[::2]] == [0, 2 + 2 + 0.5, 4 + 4 + 1]


TRLS_OWN = {
    "accuracy_reward": {},
    "reasoning_accuracy_reward": {"reasoning_delimiters": ["</think>"]},
    "think_format_reward": {},
    "get_cosine_scaled_reward": {"max_len": 8},
    "get_repetition_penalty_reward": {"ngram_size": 1},
    "get_soft_overlong_punishment": {"max_completion_len": 6, "soft_punish_cache": 4},
}


@pytest.mark.parametrize("name", TRLS_OWN)
def test_trls_own_rewards_score_as_when_trl_calls_them(name):
    args, texts = TRLS_OWN[name], ["<think>Hm.</think> \\boxed{4}", "\\boxed{4}", "\\boxed{5}"]
    ids, own = [[1, 1, 2, 3, 4], [1, 2], [5, 5, 5]], getattr(trl.rewards, name)
    as_in_trl = own(**args) if name.startswith("get_") else partial(own, **args)
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    expected = as_in_trl(prompts=[None] * 3, completions=completions, completion_ids=ids, solution=["$4$"] * 3)

    task = rlgym.Task([{"role": "user", "content": "2+2?"}], "$4$", {"prompt": "2+2?", "solution": "$4$"})
    calls = [RewardCall(text, task, 0, token_ids=[9, *i], response_start=1) for text, i in zip(texts, ids, strict=True)]
    reward = FunctionSource("reward", f"trl.rewards:{name}", args, frozenset(task.row), has_answers=True).load()
    assert [result["score"] for result in reward(calls)] == expected and len(set(expected)) > 1
