import asyncio
import re
import sys
import time
from contextlib import closing, suppress

import psutil
import pyarrow.parquet as pq
import pytest
import tiny

import rlgym
from rlgym import registry
from rltrain import InputError, RunStoppedError
from rltrain.config.schema.reward import RewardConfig
from rltrain.rewards.call import RewardCall
from rltrain.rewards.scoring import EnvSpec, RewardPlan, Rewards

ROW = {"level": 3, "data_source": "four", "extra_info": {"index": 7}}
TASK = rlgym.Task([{"role": "user", "content": "q"}], "42", ROW)


def score(name, *responses, timeout_s=20, workers=1, env=None, args=None):
    config = RewardConfig(function=name and f"{tiny.REWARDS}:{name}", args=args, timeout_s=timeout_s, workers=workers)
    plan = RewardPlan({env: EnvSpec(env, {})} if env else {}, frozenset(ROW), has_answers=True)

    async def score_all(rewards):
        return await asyncio.gather(*(rewards.score(RewardCall(response, TASK, 0, env)) for response in responses))

    with closing(Rewards(plan, config, max_new_tokens=8)) as rewards:
        return asyncio.run(score_all(rewards))


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_function_gets_the_arguments_that_it_names():
    assert score("first_character", "4")[0].score == 0
    assert score("by_row", "")[0].score == 3
    assert [outcome.score for outcome in score("waits", "abc", "de")] == [3, 2]
    assert score("constant", "", args={"value": 5})[0].score == 5
    assert score("everything", "", args={"bonus": 1})[0].score == 1
    [outcome] = score("verl_style", "42")
    assert (outcome.score, outcome.parts) == (1, {"index": 7, "source": 4})


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("odd_arguments", {}, 'nothing supplies its argument "text"'),
        ("odd_arguments", {"text": 1}, "Did you mean answer"),
        ("constant", {"valu": 1}, "reward.args.valu.*Did you mean value"),
        ("absent", {}, 'has no "absent". It defines: digits'),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_once(name, args, message):
    with pytest.raises(InputError, match=message):
        score(name, args=args)


def test_a_correct_maths_answer_scores_in_a_worker():
    assert [o.score for o in score(None, "\\boxed{6 \\cdot 7}", "\\boxed{41}", env="rlgym.text.math:Math")] == [1, 0]


@pytest.mark.parametrize(
    ("response", "failure", "detail"),
    [
        ("forever()", "timeout", "killed after 1 s"),
        ("9 ** 9 ** 9 ** 9", "timeout", "killed after 1 s"),  # Never lets go of the GIL.
        ("__import__('time').sleep(100)", "timeout", "killed after 1 s"),
        ("1 / 0", "error", r"ZeroDivisionError.*user_code.py line \d+"),
        ("os._exit(3)", "error", "ended with status 3"),
        ("sys.exit(4)", "error", "SystemExit: 4"),
        ("input()", "error", "EOFError"),
        ("float('nan')", "error", "not a finite number"),
        ("'1.0'", "error", "not a finite number"),
        ("[1.0]", "error", "not a finite number"),
        ("{'reward': 1}", "error", 'without "score"'),
    ],
)
def test_a_reward_that_hangs_or_breaks_costs_one_answer_and_is_never_a_zero(response, failure, detail):
    before, broken, after = score("obeys", "print('noise') or True", response, "2", timeout_s=1)
    assert (before.score, broken.score, broken.failure, after.score) == (1, None, failure, 2)
    assert re.search(detail, broken.detail)


@pytest.mark.posix
@pytest.mark.cold
def test_a_timeout_also_ends_what_the_reward_started(tmp_path):
    child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']).pid"
    score("obeys", f"__import__('pathlib').Path('pid').write_text(str({child})) and forever()", timeout_s=1)
    time.sleep(0.2)
    assert not running(int((tmp_path / "pid").read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")
@pytest.mark.cold
def test_a_timeout_also_ends_a_daemon_that_the_reward_started(tmp_path):
    score("obeys", "os.system('(setsid sleep 60 & echo $! > pid)') or forever()", timeout_s=1)
    time.sleep(0.2)
    assert not running(int((tmp_path / "pid").read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")
@pytest.mark.cold
def test_a_worker_that_has_lost_its_run_ends_its_daemons_too(tmp_path):
    end = "__import__('rltrain.rpc.processes').rpc.processes.end_self()"
    score("obeys", f"os.system('(setsid sleep 60 >/dev/null & echo $! > pid); sleep 0.3') or {end}")
    time.sleep(0.2)
    assert not running(int((tmp_path / "pid").read_text()))


@pytest.mark.posix
def test_a_reward_can_end_its_own_subprocesses():
    assert score("uses_a_pool", "", timeout_s=5)[0].score == 1


@pytest.mark.posix
@pytest.mark.cold
def test_a_killed_run_leaves_no_reward_process_behind(base, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import subprocess, sys\n"
        "def reward(): subprocess.run([sys.executable, '-c', 'open(\"started\", \"w\"); import time; time.sleep(99)'])"
    )
    code = f"import rltrain; rltrain.train({base | {'reward.function': 'slow.py:reward'}})"
    run = psutil.Popen([sys.executable, "-c", code])
    while not (tmp_path / "started").exists():
        assert run.poll() is None
        time.sleep(0.1)
    children = [child.pid for child in run.children(recursive=True)]
    run.kill()
    run.wait()
    deadline = time.monotonic() + 20
    while any(map(running, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(children) == 2 + (sys.platform == "linux") and not any(map(running, children))


def test_quick_calls_start_no_second_worker(monkeypatch):
    monkeypatch.setattr("rltrain.rewards.pool._WAIT_S", 20)  # Even on a busy machine.
    assert len({outcome.score for outcome in score("obeys", *["os.getpid()"] * 8, workers=4)}) == 1


def test_waiting_for_a_worker_does_not_count_against_the_deadline():
    outcomes = score("obeys", *["__import__('time').sleep(0.4) or os.getpid()"] * 8, timeout_s=1, workers=2)
    pids = {outcome.score for outcome in outcomes}
    assert len(pids) == 2 and not any(running(int(pid)) for pid in pids)


@pytest.mark.parametrize(("setting", "expected"), [("worst", 0), ("drop", None), (-1, -1)])
@pytest.mark.parametrize("kind", ["timeout", "error"])
def test_failures_are_counted_and_dropped_or_given_a_fixed_score(train, capsys, kind, setting, expected):
    faults = {
        "timeout": ({"reward.function": f"{tiny.REWARDS}:hangs_on_row_zero", "reward.timeout_s": 0.5}, 0),
        "error": ({"reward.function": f"{tiny.REWARDS}:fails_from_row", "reward.args.first": 2}, 2),
    }
    settings, bad_row = faults[kind]
    fixed = {"data.shuffle": False, "rollout.group_size": 2, "rollout.save": True, "trainer.steps": 1}
    folder = train(**settings, **fixed, **{f"reward.on_{kind}": setting})
    rows = pq.read_table(folder / "rollouts/step_1.parquet").to_pylist()
    assert [(row["row"], row["reward"]) for row in rows if row["failure"] == kind] == [(bad_row, expected)] * 2
    [metrics] = tiny.read_metrics(folder)
    assert (metrics[f"reward/{kind}s"], metrics["reward/unscored"]) == (2, 2 if expected is None else 0)
    assert f"on 2 of 6 responses. The first was for row {bad_row}" in capsys.readouterr().err


@pytest.mark.parametrize(("setting", "expected"), [("score", 1), ("drop", None), (-2, -2)])
def test_cut_answers_are_counted_and_treated_as_configured(train, setting, expected):
    settings = {"reward.function": f"{tiny.REWARDS}:constant", "reward.on_truncated": setting, "rollout.save": True}
    folder = train(
        **settings,
        **{"rollout.max_new_tokens": 20, "reward.max_failure_rate": 1, "env.id": f"{tiny.REWARDS}:Echo"},
        **{"eval.datasets": [{"name": "e"}]},
    )
    rows = pq.read_table(folder / "rollouts/step_1.parquet").to_pylist()
    assert {(row["stop_reason"], row["reward"]) for row in rows} == {("stop", 1), ("length", expected)}
    before, first, *_ = tiny.read_metrics(folder)
    assert first["reward/truncated"] == sum(row["stop_reason"] == "length" for row in rows)
    assert before["eval/e/truncated"] > 0 == before["eval/e/unscored"]


def test_failures_that_persist_save_and_stop_and_the_mended_run_goes_on(train, tmp_path):
    settings = {
        "reward.function": f"{tiny.REWARDS}:fails_from_row",
        "reward.args": {"first": 3, "flag": str(tmp_path / "mended")},
        "reward.patience": 2,
        "data.shuffle": False,
        "trainer.steps": 4,
    }
    with pytest.raises(RunStoppedError, match=r"failed for 2 steps.*12 timed out or raised.*step_2"):
        train(**settings)
    assert not (tmp_path / "run/model").exists()
    (tmp_path / "mended").touch()
    assert [row["reward/errors"] for row in tiny.read_metrics(train(**settings))] == [0, 12, 0, 0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward.on_truncated": "drop", "rollout.max_new_tokens": 1}, "cut off"),
        ({"reward.function": f"{tiny.REWARDS}:constant", "reward.args": {"value": None}}, "got None"),
        ({"reward.function": f"{tiny.REWARDS}:fails_from_row", "reward.args.first": 0, "reward.on_error": 0}, "raised"),
    ],
)
def test_a_run_that_never_gets_a_real_score_does_not_end_as_a_success(train, settings, cause):
    with pytest.raises(RunStoppedError, match=cause):
        train(**settings, **{"trainer.steps": 2})


def test_an_environment_defined_in_the_calling_program_poses_and_scores(train, monkeypatch, capsys):
    class Local(rlgym.TextEnv):
        def __init__(self, worth):
            self.worth = worth

        def prompt(self, task):
            return [{"role": "user", "content": "hhh"}]

        def score(self, response, task):
            return {"score": self.worth, "level": task.row["level"]}

    monkeypatch.setattr(registry, "_REGISTRY", {})
    rlgym.register("local", Local)
    folder = train(**{"env.id": "local", "env.args.worth": 7, "reward.function": None, "data.shuffle": False})
    assert [(row["reward/mean"], row["reward/level"]) for row in tiny.read_metrics(folder)] == [(7, 1), (7, 4), (7, 7)]
    assert "<user>hhh<end>" in capsys.readouterr().out
