"""The page of `rltrain report`, as a reader sees and uses it in Chromium."""

import os
import random
import re
import shlex
import string
from contextlib import closing
from pathlib import Path
from statistics import fmean

import pytest
import tiny
from browser import CHROMIUM, Browser
from reports import CALL, MARKUP, control_run, episode, long_rows, report, stored_run

import rltrain
from rltrain.cli import main
from rltrain.errors import RunInterruptedError
from rltrain.runs import answers
from rltrain.tools.report import page

pytestmark = [
    pytest.mark.posix,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
]
AGENTS = tiny.SUPPORT / "agent_code.py"
REWARD_CHART = '[data-metric="reward/mean"]'


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return control_run(tmp_path_factory.mktemp("control") / "cart")


@pytest.fixture(scope="module")
def five_sets(base, tmp_path_factory):
    """A real run, which saves and evaluates at each of its three steps."""
    sets = [{"name": name, "path": base["data.train"]} for name in "abcde"]
    often = {"eval.datasets": sets, "eval.every": 1, "run.save_every": 1}
    return rltrain.train({**base, **often, "run.dir": tmp_path_factory.mktemp("sets") / "run"})


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with closing(Browser(tmp_path_factory.mktemp("profile"))) as browser:
        yield browser


def assert_quiet(browser):
    """No error, no refusal by the content security policy, and no request but for the page."""
    assert browser.reported("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening") == []
    requests = [event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")]
    assert requests == [Path("page.html").absolute().as_uri()]


def test_markup_from_a_run_stays_text(browser):
    played = episode([MARKUP, MARKUP + CALL, MARKUP, "\x1b[2J"])
    played.reward_parts = {MARKUP: 1.0}
    rows = [{"step": step, MARKUP: step, "tools/calls": 1} for step in (1, 2)]
    folder = stored_run("<i>run", rows, {1: [played]}, **{"chat.system_prompt": MARKUP})
    tiny.write_jsonl(folder / "warnings.jsonl", [{"step": 1, "message": MARKUP, "stopped": b} for b in (False, True)])
    answers.write(folder / "answers", 0, [answers.EvalResponse(MARKUP, 0, "\u202e", f"{MARKUP}\ud800", None)])
    report(folder)
    browser.open("page.html")
    assert browser.texts(".turn pre") == [MARKUP, f"{MARKUP}{CALL}<|end|>", MARKUP, "\\u001b[2J<|end|>"]
    assert browser.texts(".turn .role") == ["Prompt", "Policy", "Tool call", "Tool result", "Policy"]
    assert browser.texts(".call code") == ['add({"a": "<b>2</b>"})']
    for section in ("runs", "warnings", "curves", "settings"):
        assert MARKUP in browser.texts(f"#{section}")[0]
    browser.choose("From", f"Evaluation: {MARKUP}")
    assert browser.texts(".turn pre") == ["\\u202e", f"{MARKUP}\ud800"]
    assert browser.evaluate("[window.ran ?? 0, document.scripts.length, document.images.length]") == [0, 2, 0]
    assert_quiet(browser)

    browser.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert browser.evaluate("window.ran") is None


def test_rollouts_of_a_long_run_are_found_by_step_group_reward_and_text(browser):
    def batch(step):
        return [episode(["?", f"s{step} n{n}"], reward=[0.0, 1.0, None][n % 3], group=n // 3) for n in range(6)]

    folder = stored_run("run", long_rows(), {step: batch(step) for step in range(20, 2001, 20)})
    tiny.write_jsonl(folder / "warnings.jsonl", [{"step": 60, "message": "Step 60: Look here."}])
    report(folder)
    browser.open("page.html")

    def listed():
        return [text.removesuffix("<|end|>") for text in browser.texts(".said")]

    assert listed() == [f"s2000 n{n}" for n in (1, 0, 2, 4, 3, 5)]
    assert "Left out: 50 of 100 saved steps" in browser.texts("#rollouts")[0]
    assert "the mean of up to 4 values" in browser.texts("#curves")[0]
    browser.evaluate("document.querySelector('#warnings button').click()")
    browser.choose("Group", "1")
    assert listed() == ["s60 n4", "s60 n3", "s60 n5"]
    browser.choose("Step", "20")
    browser.choose("Reward", "unscored")
    assert listed() == ["s20 n5"] and browser.texts(".policy pre") == ["s20 n5<|end|>"]
    browser.choose("Group", "all")
    browser.choose("Text", "N2")
    assert listed() == ["s20 n2"]
    assert_quiet(browser)


def test_runs_are_overlaid_and_their_differing_settings_listed(browser, five_sets, control):
    slow, fast = (stored_run(f"{lr}/run", long_rows()[:n], **{"optim.lr": lr}) for lr, n in [(0.1, 600), (0.2, 1)])
    report(slow, fast)
    browser.open("page.html")
    assert browser.texts(".differing th, .differing td") == ["Setting", "0.1/run", "0.2/run", "optim.lr", "0.1", "0.2"]
    lines = "[...document.querySelectorAll('[data-metric=\"reward/mean\"] .line')].map(line => line.points.length)"
    assert browser.evaluate(lines) == [300, 1]
    browser.evaluate("document.querySelector('[type=checkbox]').click()")
    assert browser.evaluate(lines) == [1]
    assert_quiet(browser)

    for runs, axis in [([control], "environment steps"), ([five_sets, control, stored_run("new", [])], "time")]:
        report(*runs)
        browser.open("page.html")
        for name, value in [("Against", axis), ("Smoothing", "60"), ("Metric", "eval/")]:
            browser.choose(name, value)
        assert "eval/return± 1 deviation over episodes" in browser.texts("figcaption")
        assert_quiet(browser)
    assert "eval/a/reward95% interval" in browser.texts("figcaption")


def opened(browser, *arguments, phone=False):
    """The text at the top of the page."""
    report(*arguments)
    browser.open("page.html", phone)
    return browser.evaluate("document.querySelector('#runs').innerText")


def test_every_step_shows_its_lowest_rewards_and_one_can_be_had_in_full(browser, monkeypatch):
    monkeypatch.setattr(page, "SAMPLE_BYTES", 30_000)  # A step's share holds about one of its 16 groups.
    draw = random.Random(0)

    def batch():
        texts = ["".join(draw.choices(string.ascii_letters, k=1600)) for _ in range(128)]
        rewards = [float(n < 8 or draw.random() > 0.43) for n in range(128)]
        return [episode(["?", texts[n]], reward=rewards[n], group=n // 8) for n in range(128)]

    saved = {step: batch() for step in (1, 2, 3)}
    folder = stored_run("run", [{"step": step} for step in saved], saved)
    opened(browser, folder)
    browser.choose("Order", "lowest reward")
    for step, episodes in saved.items():
        browser.choose("Step", str(step))
        listed, mean = [float(text) for text in browser.texts(".list .score")], fmean(one.reward for one in episodes)
        assert (listed[0], listed[-1]) == (0, 1) and len(listed) < 16 and fmean(listed) <= mean
        assert f"The whole step: mean reward {mean:.3g}. For all 128" in browser.texts(".extent")[0]

    opened(browser, folder, "--step", 2)
    written = [bytes(one.segments[0].token_ids[1:121].tolist()).decode() for one in saved[2]]
    assert sorted(browser.texts(".said")) == sorted(written)
    assert_quiet(browser)


def test_a_run_that_a_signal_stopped_says_which_and_its_command_finishes_it(browser, train, tmp_path):
    folder, flag = tmp_path / "it's my run", tmp_path / "sent"
    Path("reward.py").write_text(
        f"import os, pathlib, signal\n"
        f"def score(response):\n"
        f"    if pathlib.Path({str(folder / 'metrics.jsonl')!r}).read_text() and not os.path.exists({str(flag)!r}):\n"
        f"        open({str(flag)!r}, 'w').close()\n"
        f"        os.kill({os.getpid()}, signal.SIGTERM)\n"
        f"    return len(response)\n"
    )
    with pytest.raises(RunInterruptedError):
        train(folder.name, **{"reward.function": "reward.py:score"})
    [checkpoint], step = (folder / "checkpoints").glob("step_*"), tiny.read_metrics(folder)[-1]["step"]
    top = opened(browser, folder)
    assert top.count(f"Stopped after step {step}.") == 1 and "received SIGTERM" in top and str(checkpoint) in top

    program, *arguments = shlex.split(browser.texts(".command")[0])
    assert program == "rltrain" and main(arguments) == 0
    assert "Finished after step 3." in opened(browser, folder) and browser.texts(".command") == []


def test_a_finished_run_whose_model_was_moved_away_is_finished(browser, train):
    folder = train(**{"trainer.steps": 1})
    (folder / "model").rename("shipped")
    top = opened(browser, folder)
    assert browser.texts("h1 .badge") == ["finished"] and "model/ is no longer in the folder" in top


def test_every_set_has_its_scores_and_a_fork_names_their_steps(browser, five_sets):
    def figures(row):
        return pytest.approx([row[name] for name in names], rel=6e-3)

    def on_page(end):
        values = [float(text) for text in browser.texts(f".values > :{end}-child .figure")]
        return values, browser.texts(f".values > :{end}-child .figure + .dim")

    names = [*(f"eval/{name}/reward" for name in "abcde"), "reward/mean"]
    top, rows = opened(browser, five_sets), tiny.read_metrics(five_sets)
    assert [name for name in names if name in top] == names
    assert on_page("first") == (figures(rows[1] | rows[0]), ["before training"] * 5 + ["at step 1"])
    assert on_page("last") == (figures(rows[3]), ["at step 3"] * 6)

    assert main(["train", f"run.resume={five_sets / 'checkpoints/step_1'}", "run.dir=fork"]) == 0
    top, rows = opened(browser, "fork"), tiny.read_metrics("fork")
    assert "before" not in top and f"a fork of {five_sets / 'checkpoints/step_1'}" in top
    assert on_page("first") == (figures(rows[0]), ["at step 2"] * 6)


def test_an_evaluation_with_tools_shows_its_turns(browser, train):
    vault = {"data.train": [], "reward.function": None, "env.id": f"{AGENTS}:Vault", "eval.datasets": [{"name": "all"}]}
    agent = {"agent.call_format": f"{AGENTS}:ALWAYS", "agent.max_turns": 2, "rollout.stop": tiny.TOKENS}
    opened(browser, train(**vault, **agent, **{"trainer.steps": 1, "reward.on_truncated": "score"}))
    browser.choose("From", "Evaluation: all")
    for group, digit in enumerate("3917"):
        browser.choose("Group", str(group))
        turns = browser.texts(".turn pre")
        assert len(turns) == 4 and "?" in turns[0] and digit in turns[2]
    assert len(browser.texts(".turn.policy")) == 2


def test_a_control_run_counts_environment_steps_everywhere(browser, control):
    top, rows = opened(browser, control), tiny.read_metrics(control)
    assert "Finished after 384 environment steps." in top and not re.search(r"step \d", top)
    chart = '[data-metric="episode/return"]'
    assert browser.texts(f"{chart} .title") == ["environment steps", "return"]
    browser.point(f"{chart} svg")
    assert browser.texts(f"{chart} .tip") == [f"cart {rows[1]['episode/return']:.4g} at 256 environment steps"]
    assert len(browser.texts("svg .title")) == 2 * len(browser.texts("svg"))


def with_system_prompt():
    """Nine steps. Only one response of the last speaks of a needle, far down, as every system prompt does."""

    def batch(step):
        texts = [f"s{step} n{n}\n" + "line\n" * 150 for n in range(30)]
        texts[7] += "a Needle, and\n" + "line\n" * 150 + "a needle" if step == 9 else ""
        texts[3] += "haystack" if step == 2 else ""
        prompts = ["Find the needle.\n" * 60 + f"Question {n // 3}?" for n in range(30)]
        return [episode([prompts[n], texts[n]], reward=n % 3 / 2, group=n // 3) for n in range(30)]

    rows = [{"step": step, "reward/mean": step / 10, "time/step": 1.0} for step in range(1, 10)]
    folder = stored_run("run", rows, {step: batch(step) for step in (2, 9)})
    warning = f"The reward failed in /{'folder' * 30}/reward.py. Look there."
    tiny.write_jsonl(folder / "warnings.jsonl", [{"step": 2, "message": warning}])
    return folder


def test_on_a_phone_the_page_is_readable_and_answers_to_taps(browser):
    opened(browser, with_system_prompt(), phone=True)
    assert min(box["height"] for box in browser.boxes("svg text:not([transform])")) >= 11
    assert browser.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
    assert max(box["right"] for box in browser.boxes("nav a, #warnings *, #runs *, #rollouts .card")) <= 390

    browser.tap(f"{REWARD_CHART} svg", across=0.95)
    assert browser.texts(f"{REWARD_CHART} .tip") == ["run 0.9 at step 9"]
    assert browser.evaluate("getComputedStyle(document.querySelector('.tip')).visibility") == "visible"

    browser.tap(".list button:nth-child(2)")
    assert browser.texts(".policy pre")[0].startswith("s9 n1\n") and browser.can_see(".turn.policy .role")
    assert_quiet(browser)


def test_the_keyboard_reads_a_charts_values_and_walks_the_rollouts(browser):
    opened(browser, with_system_prompt())
    for _ in range(20):
        browser.press("Tab")
        if browser.evaluate(f"document.activeElement.matches('{REWARD_CHART} svg')"):
            break
    for keys, step in [((), 9), (["ArrowLeft"] * 2, 7), (["Home", "ArrowLeft"], 1), (["ArrowRight"], 2)]:
        browser.press(*keys)
        assert browser.texts(f"{REWARD_CHART} .tip") == [f"run {step / 10} at step {step}"]

    browser.evaluate("document.querySelector('[name=Text]').focus()")
    browser.press("Tab", "ArrowDown", "ArrowDown")
    assert browser.texts(".policy pre")[0].startswith("s9 n0\n")


@pytest.mark.parametrize("phone", [False, True])
def test_a_search_passes_over_the_shared_prompt_and_marks_and_scrolls_to_its_hits(browser, phone):
    opened(browser, with_system_prompt(), phone=phone)
    browser.evaluate("document.querySelector('[name=Text]').focus()")
    browser.call("Input.insertText", text="needle")
    assert len(browser.texts(".list button")) == 1
    assert browser.texts(".episode mark") == ["Needle", "needle"] and browser.can_see(".episode mark")
    browser.press("Enter", "Enter")
    assert browser.texts("mark.current") == ["needle"] and browser.can_see("mark.current")

    browser.choose("Text", "question 4")
    assert len(browser.texts(".list button")) == 3
    browser.choose("Text", "haystack")
    assert browser.texts(".list button") == [] and browser.texts(".elsewhere button") == ["2"]
    browser.evaluate("document.querySelector('.elsewhere button').click()")
    assert browser.texts(".policy pre")[0].startswith("s2 n3\n")
    assert_quiet(browser)
