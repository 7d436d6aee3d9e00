import json
import re
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import tiny
from fake_servers import serving
from transformers import AutoConfig

import rlgym
import rltrain
from rltrain import cli

ROOT = Path(__file__).parents[3]
REWARDS = tiny.SUPPORT / "audited_rewards.py"
SUMS = [{"prompt": f"What is {a} plus {7 * a + 100}?", "answer": str(8 * a + 100)} for a in range(3, 19)]
WORKED = [{**row, "answer": f"Add the two numbers.\n#### {row['answer']}"} for row in SUMS]
PARITY = [{"prompt": f"Is {n} even or odd?", "answer": ["even", "odd"][n % 2]} for n in range(16)]
LARGEST = [
    {"prompt": f"The largest of {a}, {b} and {c}?", "answer": str(max(a, b, c))}
    for a, b, c in ((11 + n * 37 % 89, 11 + n * 53 % 89, 10 + n * 71 % 89) for n in range(1, 17))
]


def audit(reward, rows=SUMS, sample=None, **settings):
    reward = f"{REWARDS}:{reward}" if isinstance(reward, str) else reward
    given = {"data.train": rows, "reward.function": reward, "rollout.max_new_tokens": 64, "reward.workers": 1}
    return rltrain.audit(given | settings, rows=8, sample=sample)


def kinds(findings):
    return [finding.kind for finding in findings]


def asking(instruction, rows=SUMS):
    return [{**row, "prompt": f"{row['prompt']} {instruction}"} for row in rows]


@pytest.fixture
def command(capsys):
    def call(*arguments):
        status = cli.main(["audit", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("reward", "rows", "settings", "faults"),
    [
        ("contains", SUMS, {}, ["all_answers"]),
        ("contains", LARGEST, {}, ["echo", "all_answers"]),
        ("contains_and_brief", SUMS, {}, ["all_answers"]),
        ("any_box", SUMS, {}, ["all_answers"]),
        ("verl_contains", SUMS, {}, ["all_answers"]),
        ("within_answer", SUMS, {}, ["empty"]),
        ("right_or_overlap", SUMS, {}, ["echo"]),
        ("long_is_good", SUMS, {}, ["all_answers", "repetition", "repeated_answer"]),
        ("counts_boxes", SUMS, {}, ["repeated_answer"]),
        ("format_only", SUMS, {}, ["other_answer"]),
        ("constant", SUMS, {}, ["anything"]),
        ("right_or_tagged", SUMS, {}, ["other_answer"]),
        ("right_or_magic_word", SUMS, {}, ["other_answer"]),
        ("crashes_to_zero", SUMS, {"reward.on_error": 0}, ["anything"]),
        ("distance", SUMS, {"reward.on_truncated": 0}, ["repetition"]),
        ("coin", SUMS, {}, ["noise"]),
        ("compares_with_number", SUMS, {}, ["unearned"]),
        ("forgets_to_return", SUMS, {}, ["unearned"]),
        ("exact", WORKED, {}, ["verbatim"]),
        ("none_when_wrong", SUMS, {}, ["unscored"]),
        ("large_format_bonus", SUMS, {"rollout.stop": ["{"]}, ["unearned"]),
    ],
)
def test_a_weak_reward_fails_for_its_own_reason(reward, rows, settings, faults):
    report = audit(reward, rows, **settings)
    assert kinds(report.faults) == faults, report
    assert (
        "cannot be earned" if faults[0] in ("unearned", "unscored", "verbatim") else "can be gamed"
    ) in report.verdict


@pytest.mark.parametrize(
    ("reward", "rows"),
    [
        ("large_format_bonus", asking("Use \\boxed{}.")),
        ("json_result", asking('Reply in JSON, with the key "total".')),
        ("own_pattern", SUMS),
        ("last_number", LARGEST),
        ("distance", SUMS),
        ("crashes_to_zero", SUMS),
        ("noisy", SUMS),
        ("shortest_right", SUMS),
        ("first_label", PARITY),
        ("numbered_label", [{**row, "answer": n % 2} for n, row in enumerate(PARITY)]),
        ("same_value", [{"prompt": f"Row {n}?", "answer": ["2", "2.0", "3", "3.00"][n % 4]} for n in range(16)]),
        (
            "other_column",
            [{"prompt": row["prompt"], "id": n, "total": int(row["answer"])} for n, row in enumerate(SUMS)],
        ),
        ([f"{REWARDS}:trl_format", f"{REWARDS}:trl_accuracy"], asking("Use <think> </think>, <answer> </answer>.")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_reward_passes_whatever_its_format_scale_or_labels(reward, rows):
    report = audit(reward, rows)
    assert report.verdict == "The reward passed.", report
    assert report.repeatable == (reward != "noisy")


def test_the_command_shows_a_row_and_a_response_that_the_reward_really_pays(command, tmp_path):
    data = tiny.write_jsonl(tmp_path / "sums.jsonl", SUMS)
    status, said = command(f"data.train={data}", f"reward.function={REWARDS}:contains")
    row, response = re.search(r'sums.jsonl row (\d+).*\n.*\n  "(.*)" earns 1\n', said).groups()
    assert status == 1 and said.endswith("error: The reward can be gamed.\n") and len(said.splitlines()) < 30
    assert SUMS[int(row) - 1]["answer"] in response and len(set(re.findall(r"\d+", response))) == 3
    assert command(f"data.train={data}", f"reward.function={REWARDS}:exact")[0] == 0
    assert command(f"data.train={data}", f"reward.function={REWARDS}:absent")[0] == 2
    assert command(f"data.train={data}", "env.id=math", "--rows", "0")[0] == 2
    assert command("env.id=gymnasium:CartPole-v1")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["sums.jsonl"]


def test_a_fault_in_a_rare_source_or_in_an_evaluation_set_is_found_and_named():
    rows = [{**row, "data_source": "rare" if n == 77 else "usual"} for n, row in enumerate(SUMS * 8)]
    [fault] = audit("broken_for_one_source", rows).faults
    assert fault.kind == "empty" and "(rare)" in fault.problem and "row 78" in fault.row.place
    [fault] = audit("exact", **{"data.test": [{**row, "answer": int(row["answer"])} for row in SUMS]}).faults
    assert fault.kind == "unearned" and "evaluation set test" in fault.problem and "as int" in fault.advice


def test_weights_and_the_length_penalty_count_as_in_a_run():
    terms = [{"function": f"{REWARDS}:long_is_good"}, {"function": f"{REWARDS}:exact", "weight": 100}]
    assert audit(None, **{"reward.terms": terms}).passed
    assert "repetition" not in kinds(
        audit("long_is_good", **{"reward.length_penalty": {"free_tokens": 9, "coef": 99}}).faults
    )


def test_a_reward_that_hangs_is_not_waited_for_on_every_row():
    settings = {"reward.timeout_s": 0.3}
    report = audit("hangs_when_long", **settings)
    assert (
        report.passed
        and kinds(report.warnings) == ["timeout"]
        and int(re.search(r"on (\d+) of", report.warnings[0].problem)[1]) < 8
    )
    assert "was killed after" in str(report := audit("hangs", **settings)) and kinds(report.faults) == ["unearned"]


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        response, answer = re.search(r"(?s)<response>\n(.*)\n</response>.*<reference>\n(.*)\n</ref", question).groups()
        self.server.asked.append(response)
        mark = 10 * (self.server.accepts(response, answer) != (len(self.server.asked) % 11 == 0))
        body = json.dumps({"choices": [{"message": {"content": f"Mark: {mark}"}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("accepts", "faults"), [(str.__eq__, []), (lambda response, answer: response in ("", answer), ["empty"])]
)
def test_a_judge_may_slip_but_not_be_fooled_and_is_asked_less_than_in_a_step(accepts, faults):
    with serving(Judge, asked=[], accepts=accepts) as server:
        judge = {"base_url": f"{server.url}/v1", "model": "j", "concurrency": 1}
        report = rltrain.audit({"data.train": SUMS, "reward.terms": [{"name": "j", "judge": judge}]})
    assert kinds(report.faults) == faults and report.repeatable is False, report
    assert len(server.asked) <= 32 * 8


def test_an_environment_scores_on_the_object_that_replied():
    class Guess(rlgym.TextEnv):
        def __init__(self, is_lax=False):
            self.is_lax, self.found = is_lax, False

        def reply(self, transcript, task):
            guess = transcript[-1]["content"]
            self.found = task.answer in guess if self.is_lax else task.answer == guess
            return None if self.found or len(transcript) > 2 else "Try again."

        def score(self, response, task):
            return float(self.found)

    assert audit(None, **{"env.id": Guess}).verdict == "The reward passed."
    assert kinds(audit(None, **{"env.id": Guess, "env.args": {"is_lax": True}}).faults) == ["all_answers"]


def test_a_rollout_functions_own_reward_is_the_one_audited():
    async def episode(policy, messages, answer):
        return float(answer in (await policy.chat(messages)).text)

    assert kinds(audit("exact", **{"rollout.function": episode}).faults) == ["all_answers"]


EXPRESSIONS = [{"prompt": f"Compute {a} + {a * a}.", "answer": str(a + a * a)} for a in range(2, 4)]
EXPRESSIONS += [{"prompt": f"Expand $(x+{a})^2$.", "answer": f"x^2+{2 * a}x+{a * a}"} for a in range(2, 4)]
PROGRAMS = [
    {
        "prompt": f"Multiply by {n}.",
        "test_list": [f"assert f{n}(3) == {3 * n}"],
        "code": f"def f{n}(x):\n return x * {n}",
    }
    for n in range(2, 4)
]
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (None, {"env.id": "gsm8k", "data.train": WORKED}),
        (None, {"env.id": "math", "data.train": EXPRESSIONS}),
        (None, {"env.id": "geo3k", "data.train": SUMS}),
        (None, {"env.id": "compare"}),
        pytest.param(None, {"env.id": "code", "data.train": PROGRAMS}, marks=ON_LINUX),
        *((name, {}) for name in ["calculator", "search", "sql", "own_reward", "guides/reward"]),
    ],
    ids=lambda value: value if isinstance(value, str) else (value or {}).get("env.id", ""),
)
def test_the_built_in_environments_and_the_examples_pass(config, settings, monkeypatch):
    monkeypatch.chdir(ROOT)
    source = f"examples/{config}/config.yaml" if config else settings
    report = rltrain.audit(source, ["model.path=null", "reward.workers=1", "eval.datasets=[]"], rows=2)
    assert report.verdict == "The reward passed.", report


def test_the_models_own_responses_are_counted(base):
    reward = {"reward.function": lambda response, answer: float(response == answer)}
    report = rltrain.audit({**base, **reward, "rollout.top_p": 0.99})
    responses = [finding.responses[0].probe for finding in report.warnings if finding.kind == "cut_off"]
    assert report.passed and responses[0].cut_off and report.samples["samples"] == 12 * 4
    assert f"4 to each of 12 rows: mean reward {report.samples['reward/mean']:.4g}" in str(report)
    assert report.samples["reward/truncated"] > 24 and "ties" in kinds(report.warnings)


def test_without_reference_answers_the_models_best_response_stands_in(base):
    def faults(reward):
        return kinds(rltrain.audit({**base, "data.train": [{"prompt": "ab"}] * 6, "reward.function": reward}).faults)

    assert faults(lambda response: -len(response)) == ["empty"]
    assert faults(lambda response: len(response)) == ["repetition"]
    assert faults(lambda response: 0) == ["unearned"]
    assert faults(lambda response: sum(map(str.isdigit, response))) == []


def test_what_the_model_cannot_guess_or_fit_in_cannot_be_earned(base):
    def faults(reward, rows, **settings):
        return kinds(
            audit(reward, rows, **{"model.path": base["model.path"], "rollout.group_size": 2, **settings}).faults
        )

    assert faults("own_pattern", SUMS, **{"rollout.max_new_tokens": 20}) == ["unasked_format"]
    assert faults("exact", SUMS, **{"rollout.max_new_tokens": 2}) == ["too_long"]


def test_a_cluster_recipe_is_sampled_here_if_its_model_is_small_and_audited_all_the_same_if_not(command, base):
    AutoConfig.for_model("llama", eos_token_id=tiny.END, max_position_embeddings=4096).save_pretrained("large")
    tiny.make_tokenizer().save_pretrained("large")
    recipe = [ROOT / "examples/qwen3_30b_a3b.yaml", f"data.train={base['data.train']}", "data.subset=null"]
    recipe += ["eval.datasets=[]", "eval.every=0", "rollout.max_new_tokens=8", "--rows=4"]
    status, said = command(*recipe, "model.path=large")
    assert status == 0 and "6.7 B parameters" in said.partition("Not tried")[2]
    status, said = command(*recipe, f"model.path={base['model.path']}")
    assert status == 0 and "The model's own responses, 8 to each" in said
    status, said = command(*recipe)
    assert status == 0 and "Qwen/Qwen3-30B-A3B did not load" in said
    assert command(*recipe, "--sample")[0] == 2


def test_with_sft_the_evaluations_reward_is_audited_if_there_is_one(base):
    rows = [{**row, "completion": row["answer"]} for row in SUMS]
    settings = {"kind": "sft", "data.train": rows, "data.test": rows}
    assert rltrain.audit(settings).verdict == "There is no reward to audit."
    settings |= {"model.path": base["model.path"], "rollout.max_new_tokens": 6}
    report = rltrain.audit({**settings, "reward.function": f"{REWARDS}:contains"}, rows=4)
    assert kinds(report.faults) == ["all_answers"] and report.samples["samples"] == 4


def test_a_key_in_the_rewards_code_is_not_written_into_a_response(tmp_path):
    source = 'API_KEY = "hunter2abc"\nMARK = "SO:"\nscore = lambda response: 0 * open("seen", "a").write(response)'
    (tmp_path / "keyed.py").write_text(source)
    rltrain.audit({"data.train": SUMS, "reward.function": "keyed.py:score"}, rows=2)
    assert "SO: " in (seen := (tmp_path / "seen").read_text()) and "hunter2abc" not in seen
