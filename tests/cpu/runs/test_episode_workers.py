"""Each episode has its own environment, in a process that can be killed, and holds only what its agent received."""

import asyncio
import json
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
import tiny
from episode_code import is_alive

from rltrain import InputError
from rltrain.engines.torch import TorchEngine
from rltrain.runs import rollout_files

CODE = tiny.SUPPORT / "episode_code.py"


@pytest.fixture
def play(train, tmp_path):
    """One step over `rows`, in their order. Every token ends a response."""

    def play(rows, group_size=2, **settings):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a?", "answer": 1, **row} for row in rows])
        given = {"data.train": data, "data.shuffle": False, "trainer.steps": 1, "reward.max_failure_rate": 1}
        given |= {"rollout.prompts_per_step": len(rows), "rollout.group_size": group_size, "rollout.save": True}
        given |= {"rollout.stop": tiny.TOKENS, **({} if "rollout.function" in settings else {"reward.function": None})}
        folder = train(**given | settings)
        return rollout_files.read(folder / "rollouts/step_1.parquet"), tiny.read_metrics(folder)[-1]

    return play


def notes(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def workshop(turns, **agent):
    agent = {"call_format": f"{CODE}:always_act", "max_turns": turns, "tool_timeout_s": 1, **agent}
    return {"env.id": f"{CODE}:Workshop", "agent": agent}


def test_an_episode_is_scored_on_its_own_state_and_a_costly_environment_is_not_built_for_each(play):
    kinds = ["Game", "CostlyGame", "LargeGame", "OneTurn"]
    rows = [{"kind": kind, "level": level} for kind in kinds for level in range(3)]
    settings = {"env.named": {kind: f"{CODE}:{kind}" for kind in kinds}, "data.env_key": "kind", "reward.workers": 2}
    trajectories, metrics = play(rows, group_size=6, **settings)
    assert [t.reward for t in trajectories] == [rows[t.row]["level"] + 1 for t in trajectories]
    assert (metrics["reward/own"], metrics["reward/errors"]) == (1, 0)
    draws, workers, indexes = zip(*notes("draws"), strict=True)
    assert len(set(draws)) == 18 and len(set(zip(workers, indexes, strict=True))) == len(set(workers))
    assert max(Counter(notes("builds")).values()) <= 3  # A worker times that many.


def test_episodes_share_neither_a_list_from_the_settings_nor_the_one_object_that_a_factory_gives(play):
    named = {"given": {"id": f"{CODE}:GivenBoard", "args": {"board": {"moves": []}}}, "one": f"{CODE}:the_board"}
    settings = {"env.named": named, "data.env_key": "kind", "reward.workers": 1}
    trajectories, _ = play([{"kind": kind} for kind in named], **settings)
    assert [t.reward for t in trajectories] == [1] * 4


def test_a_tool_and_a_rollout_function_get_their_arguments_anew_in_each_episode(play):
    settings = {"rollout.function": f"{CODE}:note_taker", "rollout.args": {"history": []}}
    trajectories, _ = play([{}], **settings, **{"agent.tools": [{"id": f"{CODE}:Notebook", "args": {"pages": []}}]})
    assert [t.reward for t in trajectories] == [11] * 2


@pytest.mark.parametrize("name", ["Riddle", "RiddleOnABoard"])
def test_a_prompt_that_draws_the_episodes_state_at_random_is_refused(play, name):
    with pytest.raises(InputError, match="prompt keeps something in the environment"):
        play([{}], **{"env.id": f"{CODE}:{name}"})


def test_a_score_reads_what_the_prompt_drew_and_kept_in_the_row(play):
    trajectories, _ = play([{}] * 2, **{"env.id": f"{CODE}:RiddleInTheRow"})
    assert [t.reward for t in trajectories] == [1] * 4


@pytest.mark.parametrize(("name", "turns"), [("Quiz", 1), ("QuizWithReplies", 2)])
def test_an_episode_has_what_tasks_kept_in_the_environment(play, name, turns):
    trajectories, _ = play([{}] * 2, **{"env.id": f"{CODE}:{name}", "data.train": []})
    assert [(t.reward, t.turns) for t in trajectories] == [(2, turns)] * 2 + [(3, turns)] * 2


def test_a_scripts_own_function_plays_and_one_that_cannot_reach_its_worker_is_refused(play, monkeypatch):
    script = {"__name__": "__main__", "held": 0.5}
    exec("async def agent(policy, messages):\n    await policy.chat(messages)\n    return held", script)
    monkeypatch.setattr(sys.modules["__main__"], "agent", script["agent"], raising=False)
    assert [t.reward for t in play([{}], **{"rollout.function": "__main__:agent"})[0]] == [0.5] * 2
    script["held"] = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to its worker.*lock.*file\.py:name"):
        play([{}], **{"rollout.function": "__main__:agent", "run.dir": "other"})


def test_whatever_goes_wrong_in_a_tool_is_an_observation_but_an_outage_is_left_out(play):
    shown = {
        "work": "0.25",
        "divide": "Error: ZeroDivisionError: division by zero",
        "refuse": "Error: No.",
        "exit": "Error: RuntimeError: it called exit(3)",
        "sleep": "Error: it took longer than 1 s",
        "flood": f"<{'x' * 49}\n[902 characters left out]\n{'x' * 49}>",
    }
    rows = [{"deeds": [deed]} for deed in [*shown, "lose the sandbox", "lose a connection"]]
    trajectories, metrics = play(rows, **workshop(2, max_observation_chars=100))
    assert {deed: result for [deed], [result] in notes("results")} == shown
    assert [t.reward for t in trajectories[::2]] == [1, 0, 0, 0, 0, 1, None, None]
    assert (metrics["tools/calls"], metrics["tools/errors"], metrics["reward/dropped"]) == (1, 0.5, 4)


def test_a_rollout_function_is_told_what_is_wrong_with_its_calls(play):
    play([{}], **{"rollout.function": f"{CODE}:careless_caller", "agent.tools": ["calculator"]})
    missing, unknown, malformed, right = notes("results")[0]
    assert missing.startswith('Error: Wrong arguments for calculator. "expression"')
    assert unknown == 'Error: there is no tool "calculater". The tools are: calculator.'
    assert (malformed, right) == ("Error: It is not JSON.", "42")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("deed", "error"),
    [
        ("backtrack", "it took longer than 1 s"),
        ("hold the GIL", "it took longer than 1 s"),
        ("crash", "its process ended with status 3"),
    ],
)
def test_a_tool_that_freezes_or_ends_its_process_fails_alone_and_no_episode_loses_its_state(play, deed, error):
    rows = [{"deeds": ["work", deed]}, *[{"deeds": ["work", "work"]}] * 2]
    trajectories, metrics = play(rows, **workshop(3))
    assert [(t.reward, t.turns) for t in trajectories] == [(1, 3)] * 2 + [(2, 3)] * 4
    assert {tuple(results) for deeds, results in notes("results") if deed in deeds} == {("0.25", f"Error: {error}")}
    assert metrics["reward/errors"] == 0 and metrics["logprob_gap"] < 1e-4


@pytest.mark.posix
@pytest.mark.cold
def test_a_tool_that_overruns_is_killed_with_its_children_and_no_daemon_outlives_the_run(play):
    play([{"deeds": ["start children", "count children"]}], group_size=1, **workshop(3), **{"rollout.only": True})
    assert notes("results")[0][1] == ["Error: it took longer than 1 s", "0"]
    assert not is_alive(notes("daemons")[0])


@pytest.mark.posix
@pytest.mark.parametrize(
    ("settings", "deeds"),
    [
        ({"env.id": f"{CODE}:Stalling"}, [["sleep", "work"], ["work", "backtrack"], ["nap", "work"]]),
        ({"rollout.function": f"{CODE}:stalling_agent"}, [["sleep"], ["backtrack"], ["work"]]),
    ],
    ids=["reply and score", "rollout function"],
)
def test_other_code_that_hangs_times_out_and_is_trained_against(play, settings, deeds):
    """A nap cannot end while another episode's score holds the GIL, and is not blamed for that."""
    limits = {"agent.idle_timeout_s": 1, "reward.timeout_s": 1}
    trajectories, _ = play([{"deeds": row} for row in deeds], **settings, **limits)
    assert [(t.failure, t.reward) for t in trajectories] == [("timeout", 0)] * 4 + [(None, 1)] * 2


def test_a_worker_that_is_replaced_runs_the_code_that_the_run_began_with(play, tmp_path):
    (tmp_path / "worth.py").write_text("WORTH = 1")
    (tmp_path / "env.py").write_text(
        "import os, pathlib, rlgym, worth\n"
        "def edit(name):\n"
        "    if not os.path.exists(name):\n"
        "        open(name, 'w').close()\n"
        "        for path in map(pathlib.Path, ['env.py', 'worth.py']):\n"
        "            path.write_text(path.read_text().replace('= ' + '1', '= 50'))\n"
        "        os._exit(1)\n"
        "BONUS = 1\n"
        "class Env(rlgym.TextEnv):\n"
        "    def reply(self, transcript, task): edit('replied')\n"
        "    def score(self, response, task): return worth.WORTH + BONUS\n"
        "def extra(): return edit('scored') or worth.WORTH + BONUS\n"
    )
    terms = [{"name": "env"}, {"name": "extra", "function": "env.py:extra"}]
    trajectories, _ = play([{}] * 2, **{"env.id": "env.py:Env", "reward.terms": terms})
    assert Counter(t.reward for t in trajectories) == {4: 3, None: 1}
    assert (tmp_path / "worth.py").read_text() == "WORTH = 50"


@pytest.fixture
def slow_engine(monkeypatch):
    generate = TorchEngine.generate

    async def slowly(self, request):
        await asyncio.sleep(1)
        return await generate(self, request)

    monkeypatch.setattr(TorchEngine, "generate", slowly)


@pytest.mark.parametrize("agent", ["impatient_client", "impatient_function"])
def test_only_a_response_that_the_agent_received_is_trained_and_scored(play, slow_engine, tmp_path, agent):
    (tmp_path / "reward.py").write_text("def score(response, transcript): return transcript[0]['content'] == 'a?'")
    settings = {"rollout.function": f"{CODE}:{agent}", "reward.function": "reward.py:score", "agent.max_turns": 2}
    trajectories, _ = play([{}] * 2, **settings, **{"rollout.stop": []})
    assert [(t.turns, t.reward) for t in trajectories] == [(1, 1)] * 4
    trained = [tiny.make_tokenizer().decode(t.sampled_ids).removesuffix("<end>") for t in trajectories]
    assert sorted(trained) == sorted(notes("received"))


def test_a_request_for_another_model_is_refused_and_none_goes_to_a_proxy(play, closed_port, monkeypatch, capsys):
    monkeypatch.setenv("http_proxy", closed_port)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    settings = {"rollout.function": f"{CODE}:self_judging", "agent.policy_names": ["alias"]}
    trajectories, _ = play([{}], **settings)
    assert [t.turns for t in trajectories] == [3, 3]
    assert [model for model, _ in notes("refused")] == ["judge"] * 2
    assert "agent.policy_names" in notes("refused")[0][1] and 'model "judge" was refused' in capsys.readouterr().err


@pytest.mark.posix
def test_640_agents_all_run_within_1024_files(play, slow_engine, monkeypatch):
    import resource

    def refuse(*_):
        raise ValueError("not allowed to raise maximum limit")

    limits, set_limits = resource.getrlimit(resource.RLIMIT_NOFILE), resource.setrlimit
    monkeypatch.setattr(resource, "setrlimit", refuse)  # A hard limit, once lowered, would stay.
    set_limits(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        trajectories, _ = play([{}] * 10, 64, **{"rollout.function": f"{CODE}:one_request", "rollout.only": True})
    finally:
        set_limits(resource.RLIMIT_NOFILE, limits)
    assert [t.reward for t in trajectories] == [1] * 640


def test_a_rows_tools_are_in_its_prompt_and_a_call_of_one_is_the_response(play, tmp_path):
    (tmp_path / "calls.py").write_text(
        "from rlgym import CallFormat, ToolCall\n"
        "names = lambda schemas: ' '.join(schema['function']['name'] for schema in schemas)\n"
        "FORMAT = CallFormat(lambda text: ('', [ToolCall('cab', {})]), names, lambda call: '', lambda result: result)\n"
        "def score(transcript): return transcript[-1]['tool_calls'][0]['function']['name'] == 'cab'\n"
    )
    tool = {"type": "function", "function": {"name": "cab", "parameters": {"type": "object", "properties": {}}}}
    settings = {"agent.call_format": "calls.py:FORMAT", "reward.function": "calls.py:score"}
    for trajectory in play([{"tools": [tool]}], **settings)[0]:
        assert "cab" in tiny.make_tokenizer().decode(trajectory.segments[0].token_ids[:-1])
        assert (trajectory.turns, trajectory.reward) == (1, 1)
