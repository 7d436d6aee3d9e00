"""Filters and oversampling, and what a step reports of all that it sampled."""

import json
import re
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from scripted_rollouts import ROOT, Scripted, make_prompts, quoted_code, run_example

from rlgym import names
from rltrain import InputError, RunStoppedError
from rltrain.config.schema.reward import RewardConfig
from rltrain.data.order import Order
from rltrain.rollout.filters import load_filter, varied
from rltrain.rollout.sources import AheadSource, LiveSource
from rltrain.rollout.summary import summarize
from rltrain.runs import rollout_files
from rltrain.runs.display import Display
from rltrain.runs.health import Health
from rltrain.types import Failure, Sampling, Segment, StopReason, Trajectory


def source(score, rows=200, batch=8, keep=varied, bound=10.0, noise=0.0):
    order = Order(rows, batch, seed=1, shuffle=True, wraps=True)
    return LiveSource(Scripted(score), make_prompts(rows), order, 2, Sampling(4, 1.0, (), ()), noise, keep, bound)


def every_third(row, sample):
    """Those rows' answers differ. The others are all right."""
    return float(sample or row % 3 > 0)


def collect(live, step=1):
    return live.collect(step, lambda: None)


def health(steps=10, **reward):
    return Health(RewardConfig(**reward), steps, compares_groups=True)


def user_file(code):
    Path("mine.py").write_text(code)
    return "mine.py:keep"


def test_rejected_groups_are_replaced_by_the_first_new_prompts_that_pass():
    live = source(every_third)
    collected = collect(live)
    asked = [row for rows in live.runner.rounds for row in rows]
    passing = [row for row in asked if row % 3 == 0]
    assert live.runner.rounds[0] == live.order.batch(1) and len(set(asked)) == len(asked) > 8
    assert [(t.group, t.row) for t in collected.kept] == [pair for pair in enumerate(passing[:8]) for _ in range(2)]
    assert {key: value for key, value in collected.metrics.items() if key.startswith("filter/")} == {
        "filter/kept": len(passing) / len(asked),
        "filter/prompts": len(asked),
        "filter/rounds": len(live.runner.rounds),
        "filter/groups": 8,
        "filter/missing": 0,
    }
    assert collected.metrics["samples"] == 2 * len(asked)


def test_a_filter_does_not_move_the_curve_and_one_that_keeps_all_changes_nothing():
    plain, filtered = collect(source(every_third, keep=None)), collect(source(every_third))
    for key in ("reward/mean", "reward/std", "reward/tied_groups"):
        assert filtered.metrics[key] == plain.metrics[key]
    assert fmean(t.reward for t in filtered.kept) == 0.5 < plain.metrics["reward/mean"]
    assert collect(source(every_third, keep=lambda group: True)).kept == plain.kept


def test_a_batch_fills_in_few_rounds_and_with_little_waste():
    live = source(every_third, rows=3000, batch=32)
    steps = [collect(live, step).metrics for step in range(1, 41)]
    assert fmean(metrics["filter/rounds"] for metrics in steps) < 2.6
    assert fmean(metrics["filter/prompts"] for metrics in steps) < 1.3 * 3 * 32


@pytest.mark.parametrize(("bound", "most"), [(1, 100), (1.15, 115), (1.999, 199)])
def test_at_the_bound_a_step_trains_on_what_it_kept_and_warns(caplog, bound, most):
    live = source(every_third, rows=900, batch=100, bound=bound)
    collected = collect(live)
    asked = [row for rows in live.runner.rounds for row in rows]
    kept = sum(row % 3 == 0 for row in asked)
    assert len(asked) == most and len(collected.kept) == 2 * kept
    health().observe(1, collected.metrics)
    assert f"kept {kept} of {most} groups, so the batch is {100 - kept} short" in caplog.text


@pytest.mark.parametrize("shuffle", [True, False])
def test_no_prompt_repeats_in_a_step_until_all_have_been_used(shuffle):
    order = Order(10, 4, seed=3, shuffle=shuffle, wraps=False)
    for step in (1, 2, 3, 4):
        own = order.batch(step)
        rows = own + list(islice(order.spares(step), 20 - len(own)))
        assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
        assert shuffle or rows[:10] == [(own[0] + i) % 10 for i in range(10)]


def test_a_step_depends_on_no_other_even_when_they_are_sampled_ahead():
    alone = [collect(source(every_third), step) for step in (1, 2, 3, 4)]
    with closing(AheadSource(source(every_third), staleness=2, steps=4)) as ahead:
        assert [collect(ahead, step) for step in (1, 2, 3, 4)] == alone
    assert len({tuple(t.row for t in collected.kept) for collected in alone}) == 4


def test_noise_is_added_before_the_filter_looks():
    assert collect(source(lambda row, sample: 0.0, noise=0.1)).metrics["filter/kept"] == 1
    assert collect(source(lambda row, sample: 0.0)).kept == []


def test_failures_in_rejected_groups_stop_the_run():
    collected = collect(source(lambda row, sample: Failure.TIMEOUT if row % 4 else sample))
    assert len(collected.kept) == 16 and not any(t.failure for t in collected.kept)
    samples, failed = collected.metrics["samples"], collected.metrics["reward/timeouts"]
    assert failed == samples * (1 - collected.metrics["filter/kept"])
    with pytest.raises(RunStoppedError, match=f"Of the last {samples} responses, {failed} timed out"):
        health(patience=1).check_rewards(collected.metrics)


def test_a_users_filter_gets_the_scored_answers_by_name():
    code = "SEEN = []\ndef keep(rewards, /, row, extra=7, **rest):\n    SEEN.append((rewards, row, extra, rest))\n"
    keep = load_filter(user_file(code + "    return True"), 60)
    live = source(lambda row, sample: 0.5 if sample and row else Failure.ERROR, rows=2, batch=2, keep=keep, bound=1)
    assert [t.reward for t in collect(live).kept] == [None, 0.5]
    [(rewards, row, extra, rest)] = names.load("mine.py:SEEN")
    assert (rewards, row, extra) == ([0.5], {"level": 1}, 7)
    assert [t.reward for t in rest.pop("trajectories")] == [0.5]
    messages = [{"role": "user", "content": "q1"}]
    assert rest == {"parts": [{"sample": 1}], "responses": ["1.1"], "messages": messages, "answer": "1"}


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("def keep(reward): ...", InputError, 'nothing supplies its argument "reward". Did you mean rewards?'),
        ("async def keep(rewards): ...", InputError, "should be a plain function"),
        ("keep = 3", InputError, "should be a plain function"),
        ("def other(): ...", InputError, 'has no "keep"'),
        ("import no_such_module", InputError, "ModuleNotFoundError"),
        ("def keep(row):\n    return row['size']", RunStoppedError, r"row \d+: KeyError: 'size' \(.*mine.py line 2"),
        ("def keep(rewards): ...", RunStoppedError, "returned None .* should return True or False"),
        ("def keep(rewards): return [False]", RunStoppedError, r"returned \[False\]"),
    ],
)
def test_a_bad_filter_is_named(code, error, message):
    with pytest.raises(error, match=f"^rollout.filter.*{message}"):
        collect(source(every_third, keep=load_filter(user_file(code), 60)))


def test_a_misspelt_filter_is_named():
    with pytest.raises(InputError, match="Did you mean varied"):
        load_filter("varies", 60)


@pytest.mark.parametrize("text", ["{", "[]", '{"samples": "many"}'])
def test_damaged_metrics_in_saved_rollouts_are_named(tmp_path, text):
    pq.write_table(pa.table({"row": [0]}, metadata={"metrics": text}), path := tmp_path / "step_1.parquet")
    with pytest.raises(InputError, match=r"cannot read .*step_1\.parquet"):
        rollout_files.read_metrics(path)


def test_a_filtered_run_resumes_and_replays_exactly_through_steps_that_keep_nothing(train, capsys):
    keep = user_file("def keep(row):\n    return row['level'] < 3")  # The rejected groups would give a gradient.
    rollout = {"filter": keep, "max_oversampling": 2, "save": True, "prompts_per_step": 2}
    settings = {**{f"rollout.{key}": value for key, value in rollout.items()}, "data.shuffle": False}
    settings["reward.function"] = f"{tiny.REWARDS}:noisy"
    whole = train("whole", **settings, **{"trainer.steps": 6})
    rows, said = tiny.read_metrics(whole), capsys.readouterr()
    assert [row["filter/groups"] for row in rows] == [2, 1, 0, 0, 0, 2]
    assert [bool(row["grad_norm"]) for row in rows] == [True, True, False, False, False, True]
    assert all(row["reward/std"] > 0 and row["reward/unscored"] == 0 for row in rows)
    for warning in ("1 short", "kept none of 4", "no group for 3 steps in a row", "no group in 3 of 6 steps"):
        assert said.err.count(warning) == 1
    assert "kept 25% of 4" in said.out
    saved = [rollout_files.read(whole / f"rollouts/step_{step}.parquet") for step in (3, 6)]
    assert {t.reward for t in saved[0]} == {None}
    assert len(pq.read_table(whole / "rollouts")["reward"].drop_null()) == 5 * 4
    assert Counter((t.group, t.row) for t in saved[1]) == {(0, 0): 4, (1, 1): 4}

    train("resumed", **settings, **{"trainer.steps": 4})
    tiny.assert_same_run(train("resumed", **settings, **{"trainer.steps": 6}), whole)
    tiny.assert_same_run(train("replayed", **{"rollout.load": whole / "rollouts", "trainer.steps": 6}), whole)


def test_a_filter_that_raises_costs_no_trained_step(train):
    keep = user_file("def keep(row):\n    return 1 / (row['level'] - 4) < 9")
    with pytest.raises(RunStoppedError, match=r"row 4: ZeroDivisionError.*last checkpoint is .*step_1"):
        train(**{"rollout.filter": keep, "data.shuffle": False})


def test_the_guides_example_trains_on_hard_groups(base, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = Path("examples/guides/filter")
    files = (example / "hard.py").read_text() + (example / "config.yaml").read_text()
    assert [block for block in quoted_code("add-a-sampling-filter") if block not in files] == []
    changes = ["trainer.steps=1", "env.args={largest: 6}", "rollout.save=true"]
    folder = run_example(example / "config.yaml", base, tmp_path / "run", *changes)
    [row], kept = tiny.read_metrics(folder), rollout_files.read(folder / "rollouts/step_1.parquet")
    right = [sum(t.reward for t in kept if t.group == group) for group in range(row["filter/groups"])]
    assert right and all(1 <= count <= 4 for count in right)
    assert row["filter/kept"] < 1 and row["grad_norm"] > 0


def test_the_dapo_recipe_trains_a_tiny_model(base, tmp_path):
    rows = [{"prompt": f"{n}?", "reward_model": {"ground_truth": str(n)}} for n in range(10)]
    data = tiny.write_jsonl(tmp_path / "math.jsonl", rows)
    sets = json.dumps([{"name": "aime24", "path": data, "samples": 2, "limit": 2}])
    changes = [f"data.train={data}", "data.subset=null", f"eval.datasets={sets}", "trainer.workers=1", "rollout.tp=1"]
    changes += ["rollout.prompts_per_step=4", "rollout.group_size=4", "algorithm.minibatch_size=1", "trainer.steps=1"]
    changes += ["rollout.max_new_tokens=8", "reward.length_penalty.free_tokens=4", "rollout.save=true", "optim.lr=0.5"]
    folder = run_example(ROOT / "examples/dapo/config.yaml", base, tmp_path / "run", *changes)
    row, kept = tiny.read_metrics(folder)[-1], rollout_files.read(folder / "rollouts/step_1.parquet")
    assert all(len({t.reward for t in kept if t.group == group}) > 1 for group in range(4))
    assert {t.reward + 0.5 * max(t.sampled_count - 4, 0) / 4 for t in kept} <= {0, 1}
    assert row["filter/prompts"] > 4 and row["clip_fraction"] > 0 and row["logprob_gap"] < 1e-4
    assert "kl" not in row and "eval/aime24/pass@2" in row


def episode(reason, turns=1, segments=1, **parts):
    mask = [False, True, True] * turns
    segment = Segment([0] * len(mask), mask, [-1.0] * len(mask), [0] * len(mask))
    return Trajectory([segment] * segments, 0.0, reason, 0, 0, reward_parts=parts)


def test_episodes_are_counted_by_turn_segment_tool_call_and_limit(caplog):
    metrics = summarize(
        [
            episode(StopReason.STOP, 3, **{"tools/calls": 2, "env/a": 1}),
            episode(StopReason.TURNS, 2, 2, **{"tools/calls": 4, "env/b": 0}),
            episode(StopReason.TIME),
            episode(StopReason.TIME, 2),
        ]
    )
    expected = {"episode/turns": 2.5, "episode/segments": 1.25, "tools/calls": 3, "reward/env/a": 1, "reward/env/b": 0}
    expected |= {"reward/truncated": 3, "cut_off/length": 0, "cut_off/turns": 1, "cut_off/time": 2}
    assert {key: metrics[key] for key in expected} == expected
    Display(steps=1, done=0).language_step(1, metrics | {"time/step": 1.0, "distill/kl": 0.125}, "")
    assert "distill/kl 0.125  turns 2.5" in caplog.text


@pytest.mark.parametrize(
    ("reasons", "turns", "limit"),
    [
        (["length"], 1, "rollout.max_new_tokens"),
        (["length"], 2, "rollout.max_new_tokens or agent.max_tokens"),
        (["turns"], 2, "agent.max_turns"),
        (["turns", "time", "time"], 2, "agent.timeout_s (2), agent.max_turns (1)"),
    ],
)
def test_messages_name_the_limit_that_was_hit(caplog, reasons, turns, limit):
    metrics = summarize([episode(StopReason(reason), turns) for reason in reasons])
    health().observe(1, metrics)
    assert f"were cut off. Raise {limit}{' or set rollout.stop' if 'length' in reasons else ''}." in caplog.text
    with pytest.raises(RunStoppedError, match=re.escape(f"were cut off at {limit} (see")):
        health(on_truncated="drop", patience=1).check_rewards(metrics)


@pytest.mark.parametrize("compares_groups", [True, False])
def test_rewards_of_zero_are_no_fault_where_a_teacher_teaches(caplog, compares_groups):
    metrics = summarize([episode(StopReason.STOP)] * 2)
    watcher = Health(RewardConfig(), 1, compares_groups)
    watcher.check_rewards(metrics)
    watcher.observe(1, metrics)
    assert bool(caplog.text) == compares_groups
