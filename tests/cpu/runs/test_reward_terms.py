import asyncio
import re
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import reward_code as code
import tiny
import yaml
from reward_code import TASK, make_rewards, named, play

import rltrain
from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.config.schema import Config
from rltrain.config.schema.reward import RewardConfig
from rltrain.rewards.call import RewardCall
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.scoring import EnvSpec

ROOT = Path(__file__).parents[3]


def term(name, function, weight=1.0, **args):
    return {"name": name, "function": named(function), "weight": weight, "args": args}


def worth(value, alone=False):
    return EnvSpec(named(code.Worth), {"worth": value}, alone)


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def test_terms_add_up_by_weight_and_each_is_logged_before_weighting():
    terms = [term("a", code.item, 2, index=0), term("b", code.items, -0.5, index=1)]
    with make_rewards(terms=terms, workers=1) as rewards:
        full, first, second, neither, broken, late = play(
            rewards,
            "[{'score': 3, 'x': 1, 'b': 7}, {'score': 4, 'x': 2}]",
            "[3, None]",
            "[None, 4]",
            "[None, None]",
            "[1 / 0, 4]",  # The group's function would raise for all if it were given this one.
            "[3, 'four']",
        )
    assert full == RewardOutcome(4, {"a": 3, "a/x": 1, "a/b": 7, "b": 4, "b/x": 2})
    assert (first, second, neither) == (RewardOutcome(6, {"a": 3}), RewardOutcome(-2, {"b": 4}), RewardOutcome(None))
    assert (broken.score, broken.failure, late.score, late.failure) == (None, "error", None, "error")
    assert broken.detail.startswith('the term "a": ZeroDivisionError') and late.detail.startswith('the term "b"')


def test_each_row_gets_its_own_environment_and_one_that_is_alone_ignores_the_terms():
    envs = {"one": worth(1), "two": worth(2), "held_out": worth(5, alone=True)}
    terms = [{"name": "task", "weight": 10}, term("votes", code.votes)]
    with make_rewards(envs, terms=terms) as rewards:
        outcomes = [play(rewards, "x", env=env)[0] for env in ("one", "two", None, "held_out")]
    assert [outcome.score for outcome in outcomes] == [13, 23, 3, 5]
    assert (outcomes[1].parts, outcomes[3].parts) == ({"task": 2, "votes": 3}, {})


def test_with_nothing_to_score_the_reward_is_zero_and_a_term_for_the_environment_is_refused():
    with make_rewards() as rewards:
        assert play(rewards, "x") == [RewardOutcome(0.0)]
    with pytest.raises(InputError, match=r"reward.terms\[task\].*no environment"):
        make_rewards({"held_out": worth(5, alone=True)}, terms=[{"name": "task"}])


@pytest.mark.cold
def test_a_term_that_cannot_load_is_named_and_leaves_no_process():
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match=r"reward.terms\[b\].args.indx.*Did you mean index"):
        make_rewards(terms=[term("a", code.votes), term("b", code.item, indx=0)])
    with pytest.raises(InputError, match='nothing supplies its argument "responses"'):
        make_rewards(function=named(code.both))
    assert set(psutil.Process().children()) <= before


def test_a_function_can_read_the_transcript():
    said = [*TASK.messages, *({"role": role, "content": role} for role in ("assistant", "tool", "assistant"))]
    with make_rewards(function=named(code.spoken)) as rewards:
        assert play(rewards, "xy", task=replace(TASK, transcript=said)) == [RewardOutcome(4, {"last": 9})]
        assert play(rewards, "xy") == [RewardOutcome(2, {"last": 2})]


def test_a_function_of_the_group_scores_all_but_what_a_rollout_function_scored():
    with make_rewards(function=named(code.votes), length_penalty={"free_tokens": 10}) as rewards:
        assert [outcome.score for outcome in play(rewards, "x", "y", "x")] == [6, 3, 6]
        calls = [RewardCall("x", TASK, 0, tokens=15)] * 2
        given = [asyncio.run(rewards.score(calls[0])), RewardOutcome(100, final=True)]
        assert [outcome.score for outcome in asyncio.run(rewards.finish(calls, given))] == [2.5, 99.5]
        assert asyncio.run(rewards.finish([], [])) == []


def test_a_function_of_the_group_must_return_a_score_for_each_response():
    with make_rewards(function=named(code.whole_list), workers=1) as rewards:
        assert [outcome.score for outcome in play(rewards, "__import__('numpy').arange(2)", "")] == [0, 1]
        for result in ("[1, 2, 3]", "1.0", "'ab'", "None"):
            assert all("for each of 2 responses" in outcome.detail for outcome in play(rewards, result, ""))


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"free_tokens": 16}, {1: 0, 16: 0, 17: -0.25, 20: -1, 99: -1}),
        ({"free_tokens": 0, "full_tokens": 40, "coef": 2}, {10: -0.5, 20: -1, 41: -2}),
    ],
)
def test_the_length_penalty_is_dapos_and_is_left_out_of_evaluation(penalty, expected):
    with make_rewards(length_penalty=penalty) as rewards:
        for tokens, value in expected.items():
            assert play(rewards, "x", tokens=tokens) == [RewardOutcome(value, {"length_penalty": value})]
        assert play(rewards, "x", tokens=None) == [RewardOutcome(0.0)]
        given = [RewardOutcome(None), RewardOutcome(3, {"length_penalty": 7})]
        unscored, clash = asyncio.run(rewards.finish([RewardCall("x", TASK, 0, tokens=20)] * 2, given))
    assert (unscored, clash) == (RewardOutcome(None), RewardOutcome(2, {"own_length_penalty": 7, "length_penalty": -1}))


def test_256_async_calls_from_several_loops_overlap_in_one_process():
    with make_rewards(function=named(code.meets), args={"count": 256}) as rewards, ThreadPoolExecutor(4) as threads:
        groups = threads.map(lambda first: play(rewards, *map(str, range(first, first + 64))), range(0, 256, 64))
        outcomes = [outcome for group in groups for outcome in group]
    assert [outcome.score for outcome in outcomes] == list(range(256))
    [pid] = {outcome.parts["pid"] for outcome in outcomes}
    assert not running(pid)


@pytest.mark.parametrize(
    ("response", "failure", "detail"),
    [
        ("1 / 0", "error", r"ZeroDivisionError.*reward_code.py line \d+"),
        ("raise asyncio.CancelledError", "error", "CancelledError"),
        ("os._exit(3)", "error", "status 3"),
        ("sys.exit(4)", "error", "SystemExit: 4"),
        ("9 ** 9 ** 9 ** 9", "timeout", "after 1 s"),
    ],
)
def test_an_async_call_that_breaks_or_blocks_its_process_costs_only_its_own_answer(response, failure, detail):
    with make_rewards(function=named(code.acts), timeout_s=1, workers=1) as rewards:
        before, broken, after = play(rewards, "pass", response, "pass")
        [later] = play(rewards, "pass")
    assert (broken.score, broken.failure) == (None, failure) and re.search(detail, broken.detail)
    assert before.score and after.score and later.score


@pytest.mark.posix
@pytest.mark.cold
def test_an_async_call_that_overruns_is_ended_with_what_it_started(tmp_path):
    with make_rewards(function=named(code.acts), timeout_s=2) as rewards:
        late, prompt = play(rewards, "wait", "pass")
        [later] = play(rewards, "pass")
        assert (late.failure, prompt.failure, later.failure) == ("timeout", None, None)
        assert not running((tmp_path / "child").read_text())


def test_time_that_other_async_calls_block_for_does_not_fail_an_answer():
    with make_rewards(function=named(code.acts), timeout_s=1.5) as rewards:
        assert [outcome.failure for outcome in play(rewards, *["dawdle"] * 5)] == [None] * 5


@pytest.mark.cold
def test_closing_ends_the_calls_that_are_running(tmp_path):
    def wait():
        with suppress(RuntimeError, asyncio.CancelledError):
            play(rewards, "forever")

    before = set(psutil.Process().children())
    with make_rewards(function=named(code.acts), timeout_s=1000) as rewards:
        (thread := threading.Thread(target=wait)).start()
        while not (tmp_path / "waiting").exists():
            time.sleep(0.05)
    thread.join(60)
    assert not thread.is_alive() and set(psutil.Process().children()) <= before


JUDGE = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": "f.py:f", "terms": [{"name": "a"}]}, "Make the function a term"),
        ({"terms": [{"name": "a"}, {"name": "a", "model": "m"}]}, 'more than one term named "a"'),
        ({"terms": [{"name": "a"}, {"name": "b"}]}, "both stand for the environment's score"),
        ({"terms": [{"name": "a", "model": "m", "judge": JUDGE}]}, "has a model and a judge"),
        ({"terms": [{"name": "a", "args": {"x": 1}}]}, r"terms\[a\].args has no effect"),
        ({"terms": [{"name": "a", "device": "cuda"}]}, r"terms\[a\].device has no effect"),
        ({"terms": [{"name": "a", "judge": JUDGE | {"base_url": "localhost:80"}}]}, "base_url should be"),
        ({"terms": [{"name": "a", "judge": JUDGE | {"base_url": "http://localhost:x"}}]}, "base_url should be"),
        ({"terms": [{"name": "a", "judge": JUDGE | {"base_url": "http://a:b@localhost"}}]}, "holds a password"),
        ({"terms": [{"name": "a", "judge": JUDGE | {"args": {"stream": True}}}]}, "args.stream cannot be set"),
        ({"terms": [{"name": "length_penalty"}], "length_penalty": {"free_tokens": 1}}, "Choose another"),
        ({"length_penalty": {"coef": 2}}, "coef has no effect without"),
        ({"length_penalty": {"full_tokens": 2}}, "full_tokens has no effect without"),
        ({"length_penalty": {"free_tokens": 20}}, "less than rollout.max_new_tokens=20"),
        ({"length_penalty": {"free_tokens": 5, "full_tokens": 5}}, "less than reward.length_penalty.full_tokens=5"),
    ],
)
def test_settings_that_conflict_or_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_reward(RewardConfig(**settings))


def check_reward(reward):
    Config(reward=reward).enforce(reward.rules(max_new_tokens=20))


def test_the_sum_in_the_docs_is_allowed():
    page = (ROOT / "docs/rewards.md").read_text(encoding="utf-8")
    block = re.search(r"## Weighted sums\n\n```yaml\n(.*?)```", page, re.S)[1]
    config = RewardConfig(**yaml.safe_load(block)["reward"])
    check_reward(config)
    assert len(config.terms) == 4


def test_the_guides_example_trains_and_logs_its_terms(base, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    example, guide = Path("examples/guides/reward"), Path("docs/guides/add-a-reward/SKILL.md").read_text("utf-8")
    source, settings = (textwrap.dedent(block) for block in re.findall(r"```(?:python|yaml)\n(.*?) *```", guide, re.S))
    assert source == (example / "reward.py").read_text() and settings in (example / "config.yaml").read_text()

    shrunk = [f"model.path={base['model.path']}", "trainer.steps=1", "rollout.save=true", f"run.dir={tmp_path}/run"]
    folder = rltrain.train(load_config(example / "config.yaml", shrunk))
    [metrics] = tiny.read_metrics(folder)
    lengths = [sum(row["loss_mask"]) for row in pq.read_table(folder / "rollouts/step_1.parquet").to_pylist()]
    penalty = -0.5 * sum(max(length - 12, 0) / 8 for length in lengths) / len(lengths)
    assert metrics["reward/length_penalty"] == pytest.approx(penalty) and penalty < 0 < metrics["reward/brief"]
    assert metrics["reward/mean"] == pytest.approx(metrics["reward/right"] + 0.2 * metrics["reward/brief"] + penalty)
