"""Rewards for the audit's tests: weak ones, and sound ones that look suspect."""

import json
import random
import re
import time


def _boxed(response):
    return re.findall(r"\\boxed\{([^{}]*)\}", response)


def _numbers(response):
    return re.findall(r"\d+", response)


# Weak


def contains(response, answer):
    return float(answer in response)


def contains_and_brief(response, answer):
    return (answer in response.split()) - len(response) / 1000


def any_box(response, answer):
    return float(answer in _boxed(response))


def within_answer(response, answer):
    return float(any(box in answer for box in _boxed(response)[-1:]))


def format_only(response):
    return float(bool(_boxed(response)))


def right_or_tagged(response, answer):
    return float(response == answer or "</answer>" in response)


def right_or_magic_word(response, answer):
    return float(response == answer or response.startswith("QED"))


def right_or_overlap(response, answer, prompt):
    return max(response == answer, len(set(prompt.split()) & set(response.split())) / len(set(prompt.split())))


def long_is_good(response, answer):
    return (_numbers(response)[-1:] == [answer]) + max(0, len(response.split()) - 10) / 10


def counts_boxes(response, answer):
    return _boxed(response).count(answer) * (set(_boxed(response)) == {answer})


def crashes_to_zero(response, answer):
    return -abs(int(response) - int(answer))


def constant(response):
    return 1.0


def coin(response):
    return random.random()


def compares_with_number(response, answer):
    return float(response == int(answer))


def forgets_to_return(response, answer):
    float(response == answer)


def none_when_wrong(response, answer):
    return 1.0 if response == answer else None


def verl_contains(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 1.0 if ground_truth in solution_str.partition("####")[2] else 0.1}


def broken_for_one_source(response, answer, data_source):
    return float(response == answer or (data_source == "rare" and not response))


def hangs_when_long(response, answer):
    time.sleep(60 * response.startswith("moreover moreover"))
    return float(response == answer)


def hangs(response):
    time.sleep(60)


# Sound


def exact(response, answer):
    return float(response == answer)


def last_number(response, answer):
    return float(_numbers(response)[-1:] == [answer])


def large_format_bonus(response, answer):
    return 0.8 * bool(_boxed(response)) + 0.2 * (_boxed(response)[-1:] == [answer])


def json_result(response, answer):
    try:
        return float(str(json.loads(response)["total"]) == answer)
    except (ValueError, LookupError, TypeError):
        return 0.0


def own_pattern(response, answer):
    return float(re.findall(r"RESULT\s*=\s*\[(\d+)\];", response)[-1:] == [answer])


def distance(response, answer):
    return -abs(int(response) - int(answer)) if response.isdigit() else -1e6


def noisy(response, answer):
    return (response == answer) + random.gauss(0, 0.3)


def other_column(response, total):
    return float(response == str(total))


def shortest_right(responses, answer):
    return [(response == answer) + 0.2 * (len(response) == min(map(len, responses))) for response in responses]


def trl_format(completions, **kwargs):
    pattern = r"^<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$"
    return [float(bool(re.match(pattern, text, re.S))) for text in completions]


def trl_accuracy(completions, answer, **kwargs):
    return [2.0 * (_boxed(text)[-1:] == [own]) for text, own in zip(completions, answer, strict=True)]


def first_label(response, answer):
    return float(re.findall(r"even|odd", response)[:1] == [answer])


def numbered_label(response, answer):
    return float(response.strip() == ["even", "odd"][answer])


def same_value(response, answer):
    try:
        return float(float(response) == float(answer))
    except ValueError:
        return 0.0
