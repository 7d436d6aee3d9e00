import collections
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny

import rlgym
from rlgym import registry

RIGHT = [
    *["#### 42", "#### 42.", "#### 42.0", "#### $42", "####42", "\\boxed{42}", "#### 41\n#### 42", "#### 42\n"],
    *[
        "#### 42 apples",
        "#### **42**",
        "#### 42%",
        "#### 84/2",
        "#### +42",
        "#### 42 ####",
        "####\n42",
        "#### \\$42.00",
    ],
    *[
        "So $\\boxed{42}$.",
        "\\boxed{\\text{42}}",
        "\\boxed{42\\text{ eggs}}",
        "\\boxed{41}, no: #### 42",
        "**#### 42**",
    ],
    *["#### The answer is 42.", "#### 42\nThat took 3 steps.", "\\boxed{\\frac{84}{2}}"],
]
WRONG = [
    *["#### 42\n#### 41", "#### 420", "#### -42", "#### 42/5", "#### 41 or 42", "#### 42 or 41", "#### 142", "42"],
    *["#### 4.2", "#### 4,2", "#### 4 2", "#### 42.5", "#### 42e3", "#### 42 million", "#### 42, 43", "#### 42-1"],
    *["#### 42/0", "#### 4*2", "#### 42^2", "#### not 42", "#### 42 or so", "#### \N{MINUS SIGN}42", "#### -$42", ""],
    *["####", "\\boxed{42", "\\boxed{}", "\\boxed{42} then \\boxed{41}", "#### 42\n\\boxed{7}", "#### " + "9" * 9000],
]


RIGHT += ["#### 42 (dollars)", "#### 42km", "\\boxed{42}\n\n#### Check 1\nIt holds."]
WRONG += [
    "#### 42 millions",
    "#### 42 dozen",
    "#### 42 and a half",
    "#### 42 is wrong",
    "#### 42k",
    "#### 42\n#### none",
]


def test_math_reads_plain_numbers_as_gsm8k_does():
    right = [*RIGHT[:7], "\\boxed{42.}", "#### The answer is 42", "#### Final Answer\nThe answer is $42$", RIGHT[-1]]
    assert [response for response in right if rlgym.score("math", response, 42) != 1] == []
    assert [response for response in WRONG[:7] if rlgym.score("math", response, 42) != 0] == []
    assert rlgym.score("math", "\\boxed{0.00001}", 1e-5) == rlgym.score("gsm8k", "#### 0.00001", 1e-5) == 1


@pytest.mark.parametrize("answer", ["42", 42, 42.0, "6 * 7 = <<6*7=42>>42\n#### 42"])
def test_gsm8k_takes_the_last_marked_number_in_any_spelling_and_nothing_near_it(answer):
    assert [response for response in RIGHT if rlgym.score("gsm8k", response, answer) != 1] == []
    assert [response for response in WRONG if rlgym.score("gsm8k", response, answer) != 0] == []


@pytest.mark.parametrize(
    ("response", "answer"),
    [("#### 1,000", "1000"), ("#### 1000", "1,000"), ("\\boxed{1{,}000}", 1000), ("#### -3", -3), ("#### .5", "1/2")],
)
def test_gsm8k_compares_values_not_spellings(response, answer):
    assert rlgym.score("gsm8k", response, answer) == 1


def test_gsm8k_refuses_a_reference_that_is_no_number():
    with pytest.raises(ValueError, match="should be a number"):
        rlgym.score("gsm8k", "#### 42", "forty-two")


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It is \\boxed{\\frac{1}{2}}", "0.5", 1),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", 1),
        ("\\boxed{(x+1)^2}", "Expanding gives $\\boxed{x^2+2x+1}$.", 1),
        ("The answer is $3\\pi$.", "$3\\pi$", 1),
        ("#### 1,000", "1000", 1),
        ("\\boxed{7}, or rather \\boxed{8}", "8", 1),
        ("\\boxed{8}, or rather \\boxed{7}", "8", 0),
        ("\\boxed{\\frac{1}{3}}", "0.5", 0),
        ("I do not know.", "2", 0),
    ],
)
def test_math_compares_meaning_on_any_thread(response, answer, expected):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rlgym.score, "math", response, answer).result() == expected
    assert rlgym.score("math", response, answer) == expected


@pytest.mark.parametrize(
    ("question", "answer", "response", "expected"),
    [
        ("Compute 2 + 3.", "5", "Compute 2 + 3.", 0),
        ("Compute $5 \\times 1$.", "5", "\\boxed{5\\times1}", 0),
        ("Expand $(x+1)^2$.", "x^2+2x+1", "\\boxed{(x + 1)^{2}}", 0),
        ("Simplify $\\frac{6}{8}$.", "3/4", "\\boxed{6/8}", 0),
        ("Compute 2 + 3.", "5", "2 + 3 = 5", 1),
        ("Compute 2 + 3.", "5", "\\boxed{2 + 3 = 5}", 1),
        ("Expand $(x+1)^2$.", "x^2+2x+1", "\\boxed{1+2x+x^2}", 1),
        ("Which is larger, $2^{10}$ or $10^3$?", "2^{10}", "\\boxed{2^{10}}", 1),
        ("A coin shows heads with chance 1/2. And tails?", "0.5", "\\boxed{\\frac12}", 1),
        ("What is (2 + 3)?", "5", "\\boxed{(2+3)}", 0),
        ("Pick one. $\\textbf{(A)}\\ 1/4 \\qquad \\textbf{(B)}\\ 3/4$", "B", "\\boxed{\\textbf{(B)}\\ 3/4}", 1),
        ("Solve x + 2 = 0.\nA. 2\nB. -2\nC. 2^2", "B", "\\boxed{B. -2}", 1),
        ("How many subsets? (A) $2^9$ (B) $2^{10}$", "1024", "\\boxed{2^{10}}", 1),
        ("Ann drives at 60 km/h, and Bo keeps up. How fast is he?", "60", "\\boxed{60 \\text{ km/h}}", 1),
        ("Divide 12 cm^2 by 6.", "2", "\\boxed{2 \\text{ cm}^2}", 1),
        ("Compute $12^{10} / 6^{10}$.", "1024", "\\boxed{2^{10}}", 1),
        ("Compute $2^{100} / 2^{90}$.", "1024", "\\boxed{2^{10}}", 1),
        ("Find the remainder of $x^3 + 2x + 2$ by $x^3$.", "2(x+1)", "\\boxed{2x+2}", 1),
        ("If $\\sin x = 1/\\sqrt{2}$, find $\\cos x$.", "\\frac{\\sqrt{2}}{2}", "\\boxed{1/\\sqrt{2}}", 1),
    ],
)
def test_math_pays_nothing_for_an_expression_that_is_copied_from_the_question(question, answer, response, expected):
    assert rlgym.make("math").score(response, rlgym.Task([{"role": "user", "content": question}], answer)) == expected


def test_math_scores_a_table_of_right_and_wrong_responses_as_labelled():
    lines = Path(__file__).with_name("math_pairs.txt").read_text(encoding="utf-8").splitlines()
    pairs = [line.replace("⏎", "\n").split(" :: ") for line in lines if line and not line.startswith("#")]
    assert min(collections.Counter(label for label, _, _ in pairs).values()) > 100
    assert [pair for pair in pairs if rlgym.score("math", pair[2], pair[1]) != int(pair[0])] == []


@pytest.mark.parametrize("env", ["math", "gsm8k", "gsm8k_calculator", "geo3k", "compare"])
def test_only_what_follows_the_reasoning_is_graded(env):
    def is_right(response):
        return rlgym.score(env, response.format(*answers), 4) > 0.5

    answers = ["4", "5"] if env == "compare" else ["\\boxed{4}", "\\boxed{5}"]
    assert all(map(is_right, ["<think>{1}</think>{0}", "{1}\n</think>\n\n{0}", "[THINK]{1}[/THINK]{0}"]))
    assert not any(map(is_right, ["<think>Maybe {0}, let me", "<think>{0}</think>", "{0}</think>{1}", "[THINK]{0}"]))


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("\\boxed{41} or \\boxed{42}", 42, 0),
        ("#### 42\n\n#### 2. Why\nIt is so.", 42, 1),
        ("\\fbox{42}", 42, 1),
        ("\\boxed{3 \\times 10^5}", "3e5", 1),
        ("#### 2 kg", "2 g", 0),
        ("#### 0.333333", "1/3", 1),
        ("#### 1.5 billion", 1_500_000_001, 0),
        pytest.param("\\boxed{42} " * 20_000, 42, 1, id="repeated"),
    ],
)
def test_gsm8k_reads_hedges_headings_and_units_as_math_does(response, answer, expected):
    assert rlgym.score("gsm8k", response, answer) == rlgym.score("math", response, answer) == expected


def test_an_instruction_is_added_only_where_the_prompt_has_none():
    def posed(text):
        return rlgym.make("gsm8k").prompt(rlgym.Task([{"role": "user", "content": text}]))[0]["content"]

    assert posed("2+2?").startswith("2+2?") and "####" in posed("2+2?")
    assert posed('2+2? Answer after "####".') == '2+2? Answer after "####".'


def test_the_quick_start_cannot_be_solved_by_a_constant_a_position_or_memory():
    def problems(split):
        rows = list(rlgym.make("compare").tasks(split))
        return [(row["prompt"][-1]["content"], row["answer"]) for row in rows]

    def numbers(question):
        return re.findall(r"\d+", question)

    train, test = problems("train"), problems("test")
    assert test == problems("test")
    assert all(eval(question) == int(answer) for question, answer in train + test)
    assert not {frozenset(numbers(q)) for q, _ in train} & {frozenset(numbers(q)) for q, _ in test}
    assert collections.Counter(answer for _, answer in test).most_common(1)[0][1] < 0.06 * len(test)
    by_kind_and_position = collections.Counter((q[:3], numbers(q).index(answer)) for q, answer in test)
    assert len(by_kind_and_position) == 6 and max(by_kind_and_position.values()) < 0.18 * len(test)
    assert [rlgym.score("compare", text, "87") for text in ("87", " 87\n", "87 41", "870", "")] == [1, 1, 0, 0, 0]


def test_environments_come_from_code_a_file_or_an_entry_point(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    (tmp_path / "extra-1.0.dist-info").mkdir()
    (tmp_path / "extra-1.0.dist-info/METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (tmp_path / "extra-1.0.dist-info/entry_points.txt").write_text("[rlgym.envs]\noffered = user_code:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    rlgym.register("mine", "user_code:Echo")
    for name in ("mine", "offered", f"{tiny.REWARDS}:Echo"):
        assert rlgym.make(name, worth=3).score("cab", rlgym.Task([], "a")) == 3
    with pytest.raises(ValueError, match="already registered"):
        rlgym.register("gsm8k", "user_code:Echo")
    with pytest.raises(LookupError, match="Did you mean gsm8k"):
        rlgym.make("gsm8")


def test_importing_rlgym_and_scoring_loads_no_torch():
    code = "import sys, rlgym; print(rlgym.score('gsm8k', '#### 1', 1), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1.0", "False"]
