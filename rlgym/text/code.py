"""Python that has to pass tests, as in MBPP (Austin et al., 2021), HumanEval (Chen et al., 2021) and APPS."""

import dataclasses
import json
import math
import re
import textwrap
import time
from collections.abc import Sequence
from typing import Any

from rlgym.scoring.reasoning import after_reasoning
from rlgym.text.code_tests import Tests, read_tests
from rlgym.text.env import Message, OutageError, Task, TextEnv, with_instruction
from rlgym.text.sandbox import Sandbox
from rlgym.text.sandbox.script import as_script
from rlgym.text.tools.python import Python

_ASSERTS = as_script("values", "proxy", "connection", "asserts")
_LONG_DECIMAL = re.compile(r"-?\d+\.(\d{5,})")


class Code(TextEnv):
    """Scores 1 when the response's last fenced block passes every test. docs/sandbox.md has the arguments."""

    def __init__(
        self,
        python_tool: bool = False,
        partial_credit: bool = False,
        show_tests: int = 1,
        total_s: float = 20.0,
        timeout_s: float = Sandbox.timeout_s,
        memory_mb: int = Sandbox.memory_mb,
        processes: int = Sandbox.processes,
        output_kb: int = Sandbox.output_kb,
        files_mb: int = Sandbox.files_mb,
        unsafe_no_sandbox: bool = False,
    ) -> None:
        for name, value in (("python_tool", python_tool), ("partial_credit", partial_credit)):
            if not isinstance(value, bool):
                raise ValueError(f"{name} should be true or false, not {value!r}.")
        if type(show_tests) is not int or show_tests < 0:
            raise ValueError(f"show_tests should be a whole number, 0 or more, not {show_tests!r}.")
        self.sandbox = Sandbox(timeout_s, memory_mb, processes, output_kb, files_mb, unsafe_no_sandbox)
        if type(total_s) not in (int, float) or not total_s >= timeout_s:
            raise ValueError(
                f"total_s should be at least timeout_s ({timeout_s:g}), not {total_s!r}. "
                "Keep reward.timeout_s 10 s above it."
            )
        self.python_tool, self.partial_credit = python_tool, partial_credit
        self.show_tests, self.total_s = show_tests, total_s

    def prompt(self, task: Task) -> list[Message]:
        tests, messages = read_tests(task), task.messages
        # MBPP's descriptions do not name the function.
        if task.row.get("test_list") and self.show_tests:
            examples = "\n".join(test.source for test in tests.asserts[: self.show_tests])
            messages = with_instruction(messages, f"Your code should pass:\n{examples}", unless=["assert "])
        what = "a program that reads stdin and writes stdout" if tests.cases else "the complete code"
        return with_instruction(messages, f"End with {what}, in a ```python block.", unless=["```python block"])

    def tools(self, task: Task) -> Sequence[Any]:
        return [Python(**dataclasses.asdict(self.sandbox))] if self.python_tool else []

    def check(self, task: Task) -> None:
        read_tests(task)

    def score(self, response: str, task: Task) -> dict[str, float]:
        tests, code = read_tests(task), last_block(after_reasoning(response))
        share, limited = 0.0, False
        if code:
            share, limited = self._run_cases(code, tests.cases) if tests.cases else self._run_asserts(code, tests)
        score = share if self.partial_credit else float(share == 1)
        return {"score": score, "passed": share, "has_code": float(bool(code)), "hit_limit": float(limited)}

    def _run_asserts(self, code: str, tests: Tests) -> tuple[float, bool]:
        sandbox = dataclasses.replace(self.sandbox, processes=self.sandbox.processes + 1)  # One is the tests'.
        result = sandbox.run(_ASSERTS, json.dumps({**vars(tests), "solution": code}))
        return result.stdout.count(".") / len(tests.asserts), bool(result.limits)

    def _run_cases(self, code: str, cases: list[tuple[str, str]]) -> tuple[float, bool]:
        """The expected output never enters the sandbox."""
        deadline, passed, limited = time.monotonic() + self.total_s, 0, False
        for done, (stdin, expected) in enumerate(cases):
            allowed = min(self.sandbox.timeout_s, deadline - time.monotonic()) if done else self.sandbox.timeout_s
            result = self.sandbox.run(code, stdin, allowed) if allowed > 0 else None
            if result is None or ("time" in result.limits and allowed < self.sandbox.timeout_s):
                if passed == done:  # It may well be right.
                    raise OutageError(
                        f"total_s ({self.total_s:g}) ran out after {done} of {len(cases)} cases, all passed. "
                        "Raise it and reward.timeout_s, or keep fewer cases."
                    )
                return passed / len(cases), True
            limited |= bool(result.limits)
            if result.exit_code == 0 and _same_output(result.stdout, expected):
                passed += 1
            elif not self.partial_credit:
                break
        return passed / len(cases), limited


def last_block(response: str) -> str:
    """The content of the last fenced block that is closed and not marked as another language, or nothing."""
    block, fence, is_python, lines = "", "", False, list[str]()
    for line in re.split(r"\r?\n", response):
        if not fence:
            if opening := re.search(r"(?<!`)(`{3,})([\w+-]*)\s*$", line):
                fence, is_python, lines = opening[1], not opening[2] or "py" in opening[2].lower(), []
        elif line.strip().startswith(fence):
            block, fence = textwrap.dedent("\n".join(lines)).strip() if is_python else block, ""
        else:
            lines.append(line)
    return block


def _same_output(printed: str, expected: str) -> bool:
    given, wanted = (re.split(r"(\s)", "\n".join(map(str.rstrip, t.rstrip().split("\n")))) for t in (printed, expected))
    return len(given) == len(wanted) and all(map(_same_word, given, wanted))


def _same_word(given: str, wanted: str) -> bool:
    """A short decimal is text, since a problem that expects one says how to round it."""
    if given == wanted or not (decimal := _LONG_DECIMAL.fullmatch(wanted)):
        return given == wanted
    try:
        return math.isclose(float(given), float(wanted), rel_tol=1e-6, abs_tol=10 ** -len(decimal[1]) / 2)
    except ValueError:
        return False
