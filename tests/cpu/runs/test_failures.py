"""What a failure costs: a response answers for the errors that it causes, and for no outage."""

import json
import textwrap
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import tiny

from rltrain import RunStoppedError


@pytest.fixture
def run(train, tmp_path):
    """One step and an evaluation on 20 rows, whose column `n` counts from 0, with `source` as reward.py."""
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"a{n}?", "answer": n, "n": n} for n in range(20)])

    def run(source, **settings):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        given = {"data.train": rows, "eval.datasets": [{"name": "e", "path": rows}], "data.shuffle": False}
        given |= {"reward.function": "reward.py:score", "trainer.steps": 1, "rollout.save": True}
        folder = train(**given | settings)
        before, step = tiny.read_metrics(folder)
        evaluated = {key.removeprefix("eval/e/"): value for key, value in before.items()}
        return evaluated, step, pq.read_table(folder / "rollouts/step_1.parquet").to_pylist()

    return run


def said(row):
    ids = [token for token, sampled in zip(row["token_ids"], row["loss_mask"], strict=True) if sampled]
    return tiny.make_tokenizer().decode(ids).removesuffix("<end>")


@pytest.mark.parametrize(
    ("source", "reward", "part"),
    [
        ("def score(n): return {'score': 1, 'right': int('1' if n < 2 else 'one')}", 0.1, 0.1),
        ("def score(n): return {'score': 1, 'right': 1} if n < 2 else None", 0.1, 0.1),
        ("def score(n): return {'score': [-1, -3][n], 'right': [1, -1][n]}", -2.9, -0.9),
    ],
    ids=["raises", "none", "negative"],
)
def test_an_evaluation_divides_by_every_answer_and_no_failure_raises_it(run, source, reward, part):
    evaluated, _, _ = run(source)
    assert (evaluated["reward"], evaluated["right"], evaluated["unscored"]) == pytest.approx((reward, part, 18))


@pytest.mark.parametrize(
    ("source", "offset"),
    [
        ("def score(response): return int(response[:1]) + 1", 1),
        ("def score(response): return int(response[:1]) - 20", -20),
        ("def score(completions): return [int(text[:1]) + 1 for text in completions]", 1),
    ],
    ids=["positive", "negative", "whole group"],
)
def test_a_reward_that_raises_on_most_responses_trains_against_those(run, source, offset):
    _, step, rows = run(source, **{"rollout.group_size": 16})
    own = [int(text[0]) + offset if (text := said(row))[:1].isdigit() else None for row in rows]
    assert len(rows) / 2 < own.count(None) == step["reward/errors"] < len(rows)
    for row, expected in zip(rows, own, strict=True):
        group = [score for other, score in zip(rows, own, strict=True) if other["group"] == row["group"] and score]
        assert row["reward"] == (min(0, *group) if expected is None else expected)
        assert expected is not None or row["advantage"] < 0
    assert step["reward/mean"] == pytest.approx(fmean(row["reward"] for row in rows)) and step["grad_norm"] > 0


FAULTS = """
    import os, sys, urllib.request, httpx, rlgym

    def wrapped(url):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
        except OSError as error:
            raise RuntimeError("no verdict") from error

    def unavailable():
        raise rlgym.OutageError("the grader is down")

    def score(n, url):
        ways = [lambda: httpx.get(url, trust_env=False), lambda: wrapped(url), lambda: os._exit(1), unavailable]
        ways += [lambda: misspelt, lambda: eval("unknown"), sys.exit, lambda: float("nan")]
        return ways[n]() if n < len(ways) else 1
"""


def test_an_outage_is_left_out_and_counted_whatever_an_error_earns(run, closed_port):
    settings = {"reward.args.url": closed_port, "rollout.prompts_per_step": 20, "rollout.group_size": 2}
    evaluated, step, rows = run(FAULTS, **settings, **{"reward.on_error": -1})
    assert [row["reward"] for row in rows[::2]] == [None] * 5 + [-1] * 3 + [1] * 12
    assert (step["reward/errors"], step["reward/dropped"], evaluated["dropped"]) == (16, 10, 5)
    assert evaluated["reward"] == pytest.approx((12 - 8) / 20)


RESPONSES_FAULTS = """
    import importlib.util, pathlib

    WRITTEN = "def solve(): return unknown"

    def compiled():
        exec(compile(WRITTEN, "<solution>", "exec"), names := {})
        return names["solve"]()

    def imported():
        pathlib.Path("solution.py").write_text(WRITTEN)
        spec = importlib.util.spec_from_file_location("solution", "solution.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.solve()

    def without_an_optional_package():
        try:
            import no_such_parser
        except ImportError:
            return int("one")

    def with_a_broken_helper():
        import broken_helper

    def score(n):
        ways = [compiled, imported, without_an_optional_package, lambda: exec("raise KeyboardInterrupt")]
        ways += [with_a_broken_helper]
        return ways[n]() if n < len(ways) else 1
"""


def test_an_error_in_a_responses_code_is_no_outage_however_the_reward_runs_it(run, tmp_path):
    (tmp_path / "broken_helper.py").write_text("import no_such_package")
    settings = {"rollout.prompts_per_step": 6, "rollout.group_size": 2, "reward.on_error": -1, "reward.workers": 1}
    _, step, rows = run(RESPONSES_FAULTS, **settings)
    assert [row["reward"] for row in rows[::2]] == [-1] * 4 + [None, 1] and step["reward/dropped"] == 2


def test_a_term_that_only_logs_costs_an_answer_nothing_when_it_fails(run, capsys):
    terms = [{"name": "task", "function": "reward.py:score"}, {"name": "log", "function": "reward.py:odd", "weight": 0}]
    source = "def score(n): return 1\ndef odd(n): return 1 / (n % 2)"
    evaluated, step, _ = run(source, **{"reward.function": None, "reward.terms": terms})
    assert (evaluated["reward"], step["reward/mean"], step["reward/errors"]) == (1, 1, 0)
    assert 'the term "log": ZeroDivisionError' in capsys.readouterr().err


def test_a_judge_that_fails_trains_against_nothing_and_stops_the_run(run, closed_port, tmp_path):
    terms = [{"name": "judge", "judge": {"base_url": closed_port, "model": "m"}}]
    with pytest.raises(RunStoppedError, match="12 timed out or raised"):
        run("", **{"reward.function": None, "reward.terms": terms, "reward.timeout_s": 0.2, "reward.on_timeout": -1})
    answers = [json.loads(line) for line in (tmp_path / "run/answers/step_0.jsonl").read_text().splitlines()]
    assert [answer["reward"] for answer in answers] == [None] * 20


def test_a_reward_with_a_typo_in_its_usual_branch_stops_the_run(run):
    with pytest.raises(RunStoppedError, match="The reward has failed"):
        run("def score(n): return 0 if n == 0 else misspelt")
