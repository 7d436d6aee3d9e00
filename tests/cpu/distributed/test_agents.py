"""Episodes of many turns in whole runs: tools, limits, rollout functions and mixed environments."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import tiny
from parity import stored

import rltrain
from rltrain.config.load import load_config
from rltrain.errors import InputError
from rltrain.runs import rollout_files
from rltrain.types import StopReason

ROOT = Path(__file__).parents[3]
CODE = tiny.SUPPORT / "agent_code.py"
VAULT = {
    "data.train": [],
    "reward.function": None,
    "env.id": f"{CODE}:Vault",
    "agent": {"call_format": f"{CODE}:LETTERS", "max_turns": 2},
    "rollout": {"prompts_per_step": 4, "group_size": 32, "max_new_tokens": 1},
    "eval": {"datasets": [{"name": "all"}], "every": 1},
    "run.save_every": 1,
    "optim.lr": 2e-3,
    "trainer.steps": 60,
}
ONE_STEP = {"trainer.steps": 1, "rollout.save": True, "rollout.max_new_tokens": 4}


@pytest.fixture(scope="session")
def brief(tmp_path_factory):
    """A model for which every token ends the answer, though it still counts as said."""
    folder = tmp_path_factory.mktemp("brief")
    return {"model.path": tiny.make_model(folder), "rollout.stop": tiny.TOKENS}


def saved(folder):
    return rollout_files.read(folder / "rollouts/step_1.parquet")


def has_learnt(metrics):
    """Calling the tool and ignoring what it says would earn a quarter."""
    return metrics["eval/all/reward"] == 1 and metrics["episode/turns"] > 1.9


@pytest.fixture(scope="module")
def vault(base, brief, tmp_path_factory):
    """A run on the torch engine, with a checkpoint of each step."""
    return rltrain.train({**base, **VAULT, **brief, "run.dir": tmp_path_factory.mktemp("vault")}, callbacks=has_learnt)


def test_a_tiny_model_learns_a_task_that_only_a_tool_call_solves(vault):
    before, *steps = tiny.read_metrics(vault)
    assert before["eval/all/reward"] <= 0.25 and steps[0]["reward/mean"] < 0.1
    assert has_learnt(steps[-1]) and max(row["logprob_gap"] for row in steps) < 1e-4


@pytest.mark.vllm
def test_it_learns_to_read_the_tools_result_with_vllm_too(train, brief, vault):
    unread = max(row["step"] for row in tiny.read_metrics(vault) if row["eval/all/reward"] <= 0.25)
    fork = {"run.resume": vault / f"checkpoints/step_{unread}", "rollout.engine": "vllm"}
    steps = tiny.read_metrics(train(callbacks=has_learnt, **VAULT, **brief, **fork))
    assert steps[0]["reward/mean"] < 0.3
    assert has_learnt(steps[-1]) and max(row["logprob_gap"] for row in steps) < 1e-4


def test_an_agent_on_the_openai_client_makes_the_updates_of_the_built_in_one(train, brief, vault):
    folder = train(**VAULT | {"trainer.steps": 4}, **brief, **{"rollout.function": f"{CODE}:vault_agent"})
    steps, expected = tiny.read_metrics(folder)[1:], tiny.read_metrics(vault)[1:5]
    for name in ("reward/mean", "episode/turns", "eval/all/reward"):
        assert [row[name] for row in steps] == [row[name] for row in expected]
    assert any(row["grad_norm"] for row in steps) and max(row["logprob_gap"] for row in steps) < 1e-4
    moments = (stored(run / "checkpoints/step_4/policy", "optimizer") for run in (folder, vault))
    tiny.assert_same_tensors(*moments, 1e-3)


def journal(tmp_path, wait_s=0.0, **agent):
    tool = {"id": f"{CODE}:Journal", "args": {"path": str(tmp_path / "journal"), "wait_s": wait_s}}
    return {"agent": {"tools": [tool], "call_format": f"{CODE}:ALWAYS", "max_turns": 3, **agent}, **ONE_STEP}


def events(tmp_path):
    return [json.loads(line) for line in (tmp_path / "journal").read_text().splitlines()]


def test_each_episode_has_its_own_tool_which_is_torn_down_and_calls_keep_to_the_cap(train, brief, tmp_path):
    folder = train(**brief, **journal(tmp_path, wait_s=0.05, tool_concurrency=3))
    running = peak = 0
    for event, _, _ in events(tmp_path):
        running += {"begin": 1, "end": -1}.get(event, 0)
        peak = max(peak, running)
    assert peak == 3
    assert [calls for event, _, calls in events(tmp_path) if event == "open"] == [0] * 12
    assert [calls for event, _, calls in events(tmp_path) if event == "close"] == [2] * 12
    assert {(t.turns, t.stop_reason) for t in saved(folder)} == {(3, StopReason.TURNS)}
    [metrics] = tiny.read_metrics(folder)
    assert (metrics["tools/calls"], metrics["tools/errors"], metrics["reward/truncated"]) == (2, 0, 12)


def test_an_episode_that_runs_out_of_time_keeps_its_turns_and_closes_its_tools(train, brief, tmp_path):
    folder = train(**brief, **journal(tmp_path, wait_s=600, timeout_s=3))
    assert {(t.turns, t.stop_reason, t.reward is None) for t in saved(folder)} == {(1, StopReason.TIME, False)}
    assert sum(event == "close" for event, _, _ in events(tmp_path)) == 12


def test_no_context_grows_past_the_limit_on_tokens(train, brief, tmp_path):
    trajectories = saved(train(**brief, **journal(tmp_path, max_turns=50, max_tokens=30)))
    assert {trajectory.stop_reason for trajectory in trajectories} == {StopReason.LENGTH}
    assert 24 < max(len(segment.token_ids) for t in trajectories for segment in t.segments) <= 30


def test_an_episode_does_not_wait_for_the_tools_of_another(train, brief, tmp_path):
    (tmp_path / "env.py").write_text(
        "import asyncio\nfrom rlgym import TextEnv\n"
        "class Env(TextEnv):\n"
        "    done = asyncio.Event()\n"
        "    async def reply(self, transcript, task):\n"
        "        if task.row['level'] == 0: await self.done.wait()\n"
        "        if len(transcript) < 10: return 'a'\n"
        "        self.done.set()\n"
        "    def score(self, response, task): return len(response)\n"
    )
    settings = {"env.id": "env.py:Env", "data.shuffle": False, "agent.timeout_s": 120}
    assert {(t.turns, t.stop_reason) for t in saved(train(**brief, **ONE_STEP, **settings))} == {(5, StopReason.STOP)}


def test_an_environment_that_raises_costs_its_episodes_and_is_named(train, brief, capsys):
    env = {"id": f"{CODE}:Chatty", "args": {"fail_on": 1}}
    folder = train(**brief, **ONE_STEP, **{"env": env, "reward.function": None, "data.shuffle": False})
    assert {(t.row, t.failure) for t in saved(folder)} == {(0, None), (1, "error"), (2, None)}
    assert {t.reward for t in saved(folder) if t.failure} == {0}
    assert re.search("The episode failed on 4 of 12.*the simulator broke", capsys.readouterr().err)


def test_a_rollout_function_may_rewrite_its_context_and_give_the_reward(train):
    folder = train(**ONE_STEP, **{"rollout.function": f"{CODE}:forgetful"})
    tokenizer, [metrics] = tiny.make_tokenizer(), tiny.read_metrics(folder)
    for trajectory in saved(folder):
        _, second = trajectory.segments
        text = tokenizer.decode([second.token_ids[i] for i in second.sampled_positions]).removesuffix("<end>")
        assert trajectory.reward == pytest.approx(len(text) / 10)
    assert metrics["reward/first"] > 0 and metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-5


def test_a_rollout_function_that_fails_before_asking_is_counted_and_never_trained(train, capsys):
    settings = {"rollout.function": f"{CODE}:flaky", "data.shuffle": False, "reward.on_error": 0.5}
    folder = train(**ONE_STEP, **settings)
    assert {(t.row, t.reward is None) for t in saved(folder)} == {(0, True), (1, False), (2, False)}
    assert tiny.read_metrics(folder)[0]["reward/errors"] == 4 and "no database" in capsys.readouterr().err


def test_a_limit_hides_no_other_error_and_is_named_if_it_leaves_no_answer(train, tmp_path, capsys):
    (tmp_path / "play.py").write_text(
        "import asyncio, contextlib, rltrain\n"
        "async def play(policy, messages, level):\n"
        "    if level == 0: await policy.chat([{'role': 'user', 'content': 'a' * 99}])\n"
        "    await policy.chat(messages)\n"
        "    if level == 1:\n"
        "        async with asyncio.TaskGroup() as group: group.create_task(policy.chat(messages))\n"
        "    with contextlib.suppress(rltrain.LimitError): await policy.chat(messages)\n"
        "    return 1 / 0\n"
    )
    settings = {"rollout.function": "play.py:play", "agent": {"max_turns": 1, "max_tokens": 50}, "data.shuffle": False}
    folder = train(**ONE_STEP, **settings, **{"reward.max_failure_rate": 1})
    assert {(t.row, t.failure) for t in saved(folder)} == {(0, "error"), (1, None), (2, "error")}
    assert "agent.max_tokens=50" in capsys.readouterr().err


def mixed(tmp_path, names):
    rows = [{"prompt": "ab", "answer": 1, "kind": name} for name in names]
    named = {"high": {"id": f"{CODE}:Constant", "args": {"value": 7}}, "talk": f"{CODE}:Chatty"}
    env = {"id": f"{CODE}:Constant", "args": {"value": 2}, "named": named}
    data = {"train": tiny.write_jsonl(tmp_path / "mixed.jsonl", rows), "env_key": "kind"}
    return {"env": env, "reward.function": None, "rollout.prompts_per_step": len(rows), **ONE_STEP} | {
        f"data.{key}": value for key, value in data.items()
    }


def test_one_run_mixes_environments_and_logs_each(train, brief, tmp_path):
    folder = train(**brief, **mixed(tmp_path, ["high", "", "talk", "gsm8k"]))
    [metrics], tokenizer = tiny.read_metrics(folder), tiny.make_tokenizer()
    assert (metrics["reward/env/high"], metrics["reward/env/default"], metrics["reward/env/gsm8k"]) == (7, 2, 0)
    assert {(t.row, t.turns) for t in saved(folder)} == {(0, 1), (1, 1), (2, 3), (3, 1)}
    assert {tokenizer.decode(t.segments[0].token_ids[2]) for t in saved(folder) if t.row == 0} == {"7"}


@pytest.mark.parametrize(
    ("name", "message"), [("hihg", "row 2.*Did you mean high"), (f"{CODE}:Chatty", "Give that a name in env.named")]
)
def test_a_row_that_names_no_known_environment_is_refused(train, tmp_path, name, message):
    with pytest.raises(InputError, match=message.replace("row", "(row|line)")):
        train(**mixed(tmp_path, ["high", name]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent.max_turns": 3}, "agent.max_turns has no effect where every episode has one turn"),
        ({"agent.tool_timeout_s": 3}, "no effect without tools"),
        ({"agent.tools": ["calculater"]}, "Did you mean calculator"),
        ({"agent.tools": ["calculator"] * 2}, "agent.tools: .*calculator"),
        ({"agent.tools": ["calculator"], "agent.call_format": "hermes"}, "agent.call_format: no call format"),
        ({"agent.tools": ["calculator"], "agent.max_tokens": 5}, "leaves none of agent.max_tokens=5"),
        ({"agent.tools": ["calculator"], "agent.max_tokens": 5000}, "reads 4096"),
        ({"agent.tools": ["calculator"], "rollout.function": f"{CODE}:flaky"}, 'takes the argument "tools"'),
        ({"rollout.function": f"{CODE}:never_asks"}, 'should take "policy" or "base_url"'),
        ({"rollout.function": f"{CODE}:misspelt"}, "Did you mean messages"),
        ({"rollout.function": f"{CODE}:blocking"}, "should be async"),
        ({"rollout.function": f"{CODE}:flaky", "rollout.args": {"levl": 1}}, "Did you mean level"),
        ({"rollout.function": f"{CODE}:forgetful", "reward.function": None}, "rollout.function is cut off"),
        ({"data.env_key": "levl"}, "Did you mean level"),
        ({"env.named": {"a": "gsm8k"}}, "no effect without data.env_key"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(**settings)


@pytest.mark.parametrize(("example", "turns"), [("agent", 2), ("guides/rollout", 3)])
def test_the_examples_of_rollout_functions_train(base, tmp_path, monkeypatch, example, turns):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    shrunk = [f"model.path={base['model.path']}", "trainer.steps=1", "rollout.max_new_tokens=4", "reward.noise=1"]
    shrunk += [f"run.dir={tmp_path / 'run'}", "rollout.group_size=2", "eval.datasets=[]"]
    [metrics] = tiny.read_metrics(rltrain.train(load_config(f"examples/{example}/config.yaml", shrunk)))
    assert metrics["episode/turns"] == pytest.approx(turns, abs=0.5) and metrics["episode/segments"] == 1
    assert metrics["reward/errors"] == 0 and metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-5


def test_the_guide_shows_the_example():
    code = (ROOT / "examples/guides/rollout/retry.py").read_text().partition("\n\n\n")[2]
    assert textwrap.indent(code, "   ") in (ROOT / "docs/guides/add-a-rollout-function/SKILL.md").read_text("utf-8")
