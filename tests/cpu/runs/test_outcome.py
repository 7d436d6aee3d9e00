"""What a run tells its user about itself: the responses that it saves, and its closing lines."""

import json
import random
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import tiny
from reports import control_run, report, shown, stored_run

from rltrain.runs import answers, rollout_files


def verdict(rows, name="run", **settings):
    return report(stored_run(name, rows, **settings))[0]["verdict"]


def curve(rewards, **more):
    return [{"step": step, "reward/mean": reward, "samples": 64, **more} for step, reward in enumerate(rewards, 1)]


def evaluated(rows, **sets):
    """Each set has a reward before and after, with an interval of 0.1 to either side."""
    rows = [{"step": 0}, *rows]
    for name, rewards in sets.items():
        for row, reward in zip((rows[0], rows[-1]), rewards, strict=True):
            row |= {f"eval/{name}/reward{end}": reward + to for end, to in [("", 0), ("_low", -0.1), ("_high", 0.1)]}
    return rows


def test_a_default_run_saves_responses_of_each_step_and_its_report_shows_them(train):
    default, oracle = train(), train("oracle", **{"rollout.save": True})
    [run] = report(default)
    for step in (1, 2, 3):
        expected = sorted(
            (one.reward, "".join(tiny.TOKENS[token] for token in one.sampled_ids))
            for one in rollout_files.read(oracle / f"rollouts/step_{step}.parquet")
        )
        groups = json.loads((default / f"samples/step_{step}.json").read_text())["groups"]
        assert sorted((one["reward"], one["response"]) for group in groups for one in group["episodes"]) == expected
        assert sorted((one["reward"], one["turns"][1][1]) for one in shown(run, step=step - 1)) == expected


def test_the_few_groups_that_a_large_step_saves_have_its_worst_and_best(train):
    large = {"rollout.prompts_per_step": 12, "rollout.group_size": 16, "trainer.steps": 1, "rollout.save": True}
    folder = train(**large, **{"reward.function": f"{tiny.REWARDS}:noisy"})
    rewards = [one.reward for one in rollout_files.read(folder / "rollouts/step_1.parquet")]
    content = json.loads((folder / "samples/step_1.json").read_text())
    saved = [one["reward"] for group in content["groups"] for one in group["episodes"]]
    assert len(saved) == 24 and (min(saved), max(saved)) == (min(rewards), max(rewards))
    assert fmean(saved) <= fmean(rewards) == pytest.approx(content["whole_step"]["mean_reward"])


def test_a_run_that_earns_nothing_ends_by_saying_so_and_what_to_try(train, base, capsys):
    nothing = {"reward.function": f"{tiny.REWARDS}:constant", "reward.args": {"value": 0.0}}
    folder = train(**nothing, **{"eval.datasets": [{"name": "own", "path": base["data.train"]}]})
    *_, figure, closing, _ = capsys.readouterr().out.splitlines()
    assert figure == "own: reward 0.000 before training, 0.000 after."
    assert closing.startswith("Nothing improved. ") and "100% of the groups tied" in closing
    assert closing.endswith(str(folder / "samples/step_3.json")) and (folder / "samples/step_3.json").is_file()


def test_a_run_whose_corrections_left_it_nothing_to_learn_from_names_them():
    assert "algorithm.mask left 90%" in verdict(curve([0.5] * 6, **{"correction/masked": 0.9}), "masked")
    assert "weights averaged 0.01" in verdict(curve([0.5] * 6, **{"correction/weight": 0.01}), "weighted")


def test_a_run_that_learns_ends_with_its_gain_and_no_advice(train, tmp_path, capsys):
    train(**{"reward.function": f"{tiny.REWARDS}:digits", "optim.lr": 5e-3, "trainer.steps": 12})
    output = capsys.readouterr().out
    assert output.splitlines()[-2].startswith("Training: reward ") and "Nothing improved" not in output


def test_a_control_run_too_short_to_learn_says_so_in_environment_steps(capsys):
    control_run("cart")
    *_, figure, closing, _ = capsys.readouterr().out.splitlines()
    assert figure.startswith("Training: return ") and figure.endswith("at environment step 384.")
    assert closing.startswith("Nothing improved")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (curve([0.3] * 9, lr=1e-5), ["Nothing improved. ", "9 steps at a rate of 1e-05", "optim.lr to about 5e-05"]),
        (curve([0.9 - n / 10 for n in range(9)], lr=3e-3), ["it got worse", "Lower optim.lr, from 0.003"]),
        (curve([0.3] * 9, **{"reward/truncated": 48, "cut_off/length": 48}), ["75%", "rollout.max_new_tokens"]),
        (curve([0.3] * 9, **{"reward/errors": 32}), ["The reward failed on 50%"]),
        (curve([1.0] * 9, **{"reward/tied_groups": 1}), ["already solved"]),
        (curve([0, 0, 0.9], **{"reward/std": 0.3}), []),
        (evaluated(curve([0.3] * 9), a=(0.2, 0.8), b=(0.5, 0.5)), []),
        (evaluated(curve([0.3] * 9), a=(0.2, 0.3), b=(0.5, 0.5)), ["Nothing improved beyond the noise"]),
        (evaluated(curve([0.3] * 9), a=(0.2, 0.8), b=(0.8, 0.2)), ["got worse on b"]),
        (evaluated(curve([n / 10 for n in range(9)]), a=(0.5, 0.5), b=(0.5, 0.2)), ["though training did", "gamed"]),
    ],
)
def test_the_advice_follows_from_the_metrics(rows, words):
    sets = [{"name": name} for name in "ab" if f"eval/{name}/reward" in rows[0]]
    text = verdict(rows, **{"eval.datasets": sets, "rollout.prompts_per_step": 8})
    assert [word for word in words if word in text] == words and bool(text) == bool(words)


def test_noise_is_seldom_taken_for_a_gain():
    draw, folder, gains = random.Random(0), stored_run("run", [], **{"rollout.prompts_per_step": 8}), 0
    for steps in [2, 3, 6, 12, 40] * 20:
        batches = [[float(draw.random() < 0.4) for _ in range(8)] for _ in range(steps)]
        rows = [{"step": n, "reward/mean": fmean(b), "reward/std": pstdev(b)} for n, b in enumerate(batches, 1)]
        tiny.write_jsonl(folder / "metrics.jsonl", rows)
        gains += not report(folder)[0]["verdict"].startswith("Nothing improved")
    assert gains <= 5


def test_a_score_on_other_questions_is_no_gain():
    folder = stored_run("run", evaluated(curve([0.3] * 9), a=(0.2, 0.8)), **{"eval.datasets": [{"name": "a"}]})
    for step, question in [(0, "hard"), (9, "easy")]:
        answers.write(folder / "answers", step, [answers.EvalResponse("a", 0, question, "", 1.0)])
    [run] = report(folder)
    assert run["verdict"].startswith("Nothing improved") and run["scores"][0]["about"] == "since its questions changed"
    assert [value["when"] for value in run["scores"][0]["values"]] == ["at step 9"]


def test_text_from_a_row_or_an_error_cannot_steer_the_terminal(train, tmp_path, capfd):
    steering = "[red]\x1b]0;title\x07\x9b2J\r\u202e"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{steering}{n}", "answer": n} for n in "abc"])
    Path("reward.py").write_text(
        f"def score(answer, response):\n    if answer == 'a': raise ValueError('no' + {steering!r})\n    return 1"
    )
    own = {"data.train": data, "reward.function": "reward.py:score", "trainer.steps": 1}
    train(**own, **{"eval.datasets": [{"name": "own", "path": data}]})
    output = "".join(capfd.readouterr())
    assert "ValueError: no[red]\\x1b]0;title" in output and "\n[red]\\x1b]0;title" in output
    assert all(character.isprintable() or character == "\n" for character in output)
