"""pass@k and confidence intervals, against enumeration and simulation."""

import json
from dataclasses import replace
from itertools import combinations, product
from math import comb, prod, sqrt
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from scripted_rollouts import ROOT, Scripted, make_prompts, quoted_code, run_example

from rltrain.evaluation.estimates import mean_interval, pass_at_k, share_interval
from rltrain.evaluation.evaluator import EvalSet, Evaluator
from rltrain.runs import display
from rltrain.types import Failure, Sampling


def evaluate(table, prompts=None, **settings):
    """`table` has a list of rewards for each prompt."""
    runner = Scripted(lambda row, sample: table[row][sample])
    runner.chat = SimpleNamespace(decode=str)
    given = EvalSet(runner, prompts or make_prompts(len(table)), Sampling(4, 1.0, (), ()), len(table[0]), **settings)
    metrics, answers = Evaluator({"e": given}, seed=0).evaluate(0, lambda: None)
    return {key.removeprefix("eval/e/"): value for key, value in metrics.items()}, metrics, answers


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass():
    for n in range(1, 8):
        for passed, k in product(range(n + 1), range(1, n + 1)):
            subsets = combinations([True] * passed + [False] * (n - passed), k)
            assert pass_at_k(n, passed, k) == pytest.approx(fmean(map(any, subsets)))
    assert pass_at_k(4096, 1, 2048) == 0.5


@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_unbiased(k):
    outcomes = product([0, 1], repeat=6)
    expected = sum(prod(0.2 if hit else 0.8 for hit in hits) * pass_at_k(6, sum(hits), k) for hits in outcomes)
    assert expected == pytest.approx(1 - 0.8**k)


@pytest.mark.parametrize("prompts", [1, 3, 10, 30, 200])
@pytest.mark.parametrize(("a", "b"), [(0.02, 1), (0.3, 0.3), (1, 4), (20, 20), (1, 0.05)])
def test_intervals_cover_the_truth_where_prompts_differ_in_difficulty(prompts, a, b):
    draw = np.random.default_rng(0)
    for samples, k in [(1, 1), (8, 1), (8, 4)]:
        truth = 1 - prod((b + i) / (a + b + i) for i in range(k))  # Each prompt's chance is drawn from Beta(a, b).
        chances = np.array([pass_at_k(samples, passed, k) for passed in range(samples + 1)])
        sets = chances[draw.binomial(samples, draw.beta(a, b, (600, prompts)))].tolist()
        coverage = fmean(low <= truth <= high for low, high in map(share_interval, sets))
        assert coverage > 0.92
        if prompts == 200 and 0.1 < truth < 0.9:
            assert coverage < 0.99


@pytest.mark.parametrize("prompts", [1, 2, 3, 5, 10, 30, 100])
def test_intervals_for_zeros_and_ones_cover_every_true_share(prompts):
    intervals = [share_interval([1] * right + [0] * (prompts - right)) for right in range(prompts + 1)]
    for share in np.linspace(0, 1, 201):
        covering = [right for right, (low, high) in enumerate(intervals) if low <= share <= high]
        assert sum(comb(prompts, c) * share**c * (1 - share) ** (prompts - c) for c in covering) > 0.94


def test_intervals_keep_a_width_at_zero_and_at_one():
    assert share_interval([0] * 30) == pytest.approx((0, 0.141), abs=5e-4)
    assert share_interval([1] * 30) == pytest.approx((0.859, 1), abs=5e-4)


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (5, 2.776), (7, 2.447), (11, 2.228), (121, 1.980)])
def test_the_interval_for_other_rewards_is_students(count, quantile):
    sets = np.random.default_rng(0).normal(40, 7, (1000, count)).tolist()
    intervals = [mean_interval(values) for values in sets]
    assert (intervals[0][1] - fmean(sets[0])) * sqrt(count) / stdev(sets[0]) == pytest.approx(quantile, abs=0.002)
    assert 0.93 < fmean(low <= 40 <= high for low, high in intervals) < 0.97


def test_repeating_a_prompts_answer_does_not_narrow_the_interval():
    once, often = (evaluate([[row % 2] * samples for row in range(10)])[0] for samples in (1, 16))
    assert once["reward_low"] == often["reward_low"] == often["pass@1_low"] == often["pass@16_low"] < 0.25
    assert not any(key.startswith("pass@") for key in once)


@pytest.mark.parametrize("scale", [1, 10])
def test_listing_a_prompt_again_does_not_narrow_the_interval(scale):
    def listed(problems):
        prompts = [replace(make_prompts(10)[problem], row=row) for row, problem in enumerate(problems)]
        return evaluate([[problem % 2 * scale] * 2 for problem in problems], prompts)[0]

    once, often, uneven = listed(range(10)), listed([*range(10)] * 8), listed([*range(10), *[1] * 10])
    assert often == pytest.approx(once)
    assert uneven["reward_low"] < uneven["reward"] == 0.75 * scale < uneven["reward_high"]
    assert uneven["reward_high"] - uneven["reward_low"] > once["reward_high"] - once["reward_low"]


def test_an_unscored_answer_is_a_miss_and_the_console_says_so(caplog):
    table = [[1, Failure.TIMEOUT, None, None], [0, 0, 0, 0], [None] * 4, [1, 1, 0.5, 0.5]]
    values, metrics, answers = evaluate(table, pass_at=(2, 1))
    assert values["pass@1"] == 3 / 16 and values["pass@2"] == pytest.approx((3 / 6 + 5 / 6) / 4)
    assert values["reward"] == pytest.approx((1 + 0 + 0 + 3) / 16) and (values["unscored"], values["timeouts"]) == (
        7,
        1,
    )
    assert evaluate(table, pass_score=0.5)[0]["pass@1"] == 5 / 16
    assert [(a.question, a.response) for a in answers] == [(f"q{r}", f"{r}.{s}") for r in range(4) for s in range(4)]
    display.show_evaluation(0, ["e"], metrics)
    interval = f"(95%: {values['pass@2_low']:.3f} to {values['pass@2_high']:.3f})"
    assert "before training: e 0.250 (95%: " in caplog.text and f"pass@2 0.333 {interval}, 7 unscored" in caplog.text
    display.show_before_and_after(answers, answers)
    assert [caplog.text.count(f"q{row} ") for row in range(4)] == [1] * 4


def test_an_interval_is_null_where_nothing_tells_the_rewards_scale():
    for table, reward in [([[None], [None]], None), ([[-1], [-1]], -1), ([[5]], 5)]:
        values, metrics, _ = evaluate(table)
        assert (values["reward"], values["reward_low"], values["reward_high"]) == (reward, None, None)
        display.show_evaluation(1, ["e"], metrics)
    values = evaluate([[10], [12], [14]])[0]
    assert (values["reward_low"], values["reward_high"]) == pytest.approx((7.03, 16.97), abs=0.01)


def test_the_guides_example_reports_what_its_answers_show(base, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = Path("examples/guides/evaluation/config.yaml")
    assert [block for block in quoted_code("add-an-evaluation-set") if block not in config.read_text()] == []
    folder = run_example(config, base, tmp_path / "run", "trainer.steps=1")
    row = tiny.read_metrics(folder)[0]
    answers = [json.loads(line) for line in (folder / "answers/step_0.jsonl").read_text().splitlines()]
    stories = [[a["reward"] for a in answers if (a["dataset"], a["row"]) == ("stories", n)] for n in range(6)]
    assert {len(rewards) for rewards in stories} == {8}
    for k in (1, 4):
        expected = fmean(max(subset) for rewards in stories for subset in combinations(rewards, k))
        key = f"eval/stories/pass@{k}"
        assert row[f"{key}_low"] <= row[key] == pytest.approx(expected) and 0 < expected < row[f"{key}_high"]
    assert sum(a["dataset"] == "compare" for a in answers) == 16
    assert row["eval/compare/tokens"] <= 4 < row["eval/stories/tokens"] and "eval/heldout/pass@1" not in row
