"""Every unruly program here has a bound of its own, so that a broken sandbox fails a test and harms nothing."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny

import rlgym
from rlgym import Task
from rlgym.text.code import Code, last_block
from rlgym.text.sandbox import Result, Sandbox, SandboxError, runner
from rlgym.text.tools.python import Python
from rltrain.errors import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap: Linux")

ROOT = Path(__file__).parents[3]
PATIENT = {"timeout_s": 60}
LOOP = "import time\nend = time.time() + 120\nwhile time.time() < end: pass\n"
HOG = "held = [b'x' * 2**20 for _ in range(400)]\n"
FLOOD = """
import os, time
for started in range(40):
    try:
        child = os.fork()
    except OSError:
        print(started)
        raise
    if not child:
        time.sleep(60)
        os._exit(0)
"""
CHATTER = "for _ in range(20_000): print('x' * 1000)\n"
CALLER = """
import dataclasses, json, sys
from rlgym.text.sandbox import Sandbox
code, limits = json.loads(sys.argv[1])
print(json.dumps(dataclasses.asdict(Sandbox(**limits).run(code))))
"""


def as_ordinary_user():
    """A command prefix. The interpreter and checkout may be in root's home, so a private mount namespace shows them."""
    if os.geteuid():
        return []
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)]
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    command = ["bwrap", "--die-with-parent", "--cap-add", "ALL", "--dev-bind", "/", "/", "--chdir", "/"]
    for folder in sorted(closed):
        command += ["--tmpfs", folder]
    for path in (sys.base_prefix, sys.prefix, ROOT):
        command += ["--dir", Path(path).resolve(), "--ro-bind", path, Path(path).resolve()]
    return [*command, "setpriv", "--reuid=4242", "--regid=4242", "--clear-groups", "--inh-caps=-all"]


@pytest.fixture(params=["this user", "ordinary user"])
def run(request):
    def here(code, **limits):
        return Sandbox(**{**PATIENT, **limits}).run(code)

    def there(code, **limits):
        command = [*as_ordinary_user(), sys.executable, "-c", CALLER, json.dumps([code, {**PATIENT, **limits}])]
        return Result(**json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    return here if request.param == "this user" else there


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def connect(server):
    return f"import socket\nsocket.create_connection({server.getsockname()}, 5)\n"


def named(name):
    """Source that gives its process, and those that it forks, a name that the host can see."""
    return f"with open('/proc/self/comm', 'w') as comm: comm.write({name!r})\n"


def alive(name):
    count = 0
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            stat = (folder / "stat").read_text()
        except OSError:
            continue
        count += f"({name}) " in stat and f"({name}) Z" not in stat
    return count


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```"


def test_ordinary_programs_work(run):
    code = """
import asyncio, multiprocessing, numpy, os, sys
open("note", "w").write("é")
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, 2]), numpy.arange(4).sum(), asyncio.run(asyncio.sleep(0, open("note").read())))
print(os.getuid() != 0, file=sys.stderr)
exit(3)
"""
    assert run(code) == Result("[1, 2] 6 é\n", "True\n", 3, [])


def test_an_endless_loop_is_stopped_whatever_it_does_to_the_supervisor(run):
    code = """
import os, resource, signal
assert os.getppid() == 1
for sent in (signal.SIGINT, signal.SIGSTOP, signal.SIGKILL):
    os.kill(1, sent)
for attempt in (lambda: open("/proc/1/fd/1", "w"), lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))):
    try:
        attempt()
    except PermissionError:
        print("refused")
"""
    assert run(code + LOOP, timeout_s=2) == Result("refused\nrefused\n", "", None, ["time"])


def test_memory_is_limited_for_one_process_and_for_all_together(run):
    assert run(HOG, memory_mb=100).limits == ["memory"]
    three_children = "for _ in range(3):\n    if not os.fork(): break\n"
    allocate = "held = b'x' * 50 * 2**20\n"
    apart = run(f"import os, time\n{three_children}{allocate}time.sleep(60)", memory_mb=100)
    assert (apart.exit_code, apart.limits) == (None, ["memory"])
    shared = run(f"import os, time\n{allocate}{three_children}time.sleep(0.3)", memory_mb=100)
    assert (shared.exit_code, shared.limits) == (0, [])


def test_memory_cannot_be_kept_where_no_process_is_charged_for_it(run):
    code = """
import ctypes, mmap, os
libc = ctypes.CDLL(None)
print(libc.shmget(0, 4096, 0o600), libc.unshare(0x10000000))
for attempt in (lambda: os.memfd_create("x"), lambda: mmap.mmap(-1, 4096), lambda: open("/dev/x", "w")):
    try:
        attempt()
    except OSError:
        print("refused")
for name in range(20):
    with open(str(name), "wb") as file:
        file.write(bytes(2**20))
"""
    result = run(code, files_mb=4)
    assert (result.stdout, result.exit_code, result.limits) == ("-1 -1\n" + "refused\n" * 3, 1, ["files"])
    assert run("for name in range(12_000): open(str(name), 'w').close()").limits == ["files"]


def test_a_process_flood_stops_at_the_limit_and_leaves_nothing(run):
    name = secrets.token_hex(6)
    result = run(named(name) + FLOOD, processes=5)
    assert (result.stdout, result.limits, alive(name)) == ("4\n", ["processes"], 0)


def test_sandboxes_that_run_at_once_each_have_their_own_processes():
    code = FLOOD.replace("raise", "time.sleep(0.5); raise")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(Sandbox(processes=3, **PATIENT).run, [code] * 4)
    assert [result.stdout for result in results] == ["2\n"] * 4


def test_an_output_flood_is_cut_off(run):
    result = run(CHATTER, output_kb=2)
    assert result == Result((("x" * 1000 + "\n") * 3)[:2048], "", None, ["output"])


def test_the_users_files_and_variables_are_out_of_reach(run, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hidden")
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "hidden")
    code = f"""
import os, sys
print([os.path.exists(path) for path in {[str(tmp_path / "secret"), __file__, "/etc/passwd"]}])
print("SANDBOX_TEST_SECRET" in os.environ, sum(name.isdigit() for name in os.listdir("/proc")))
print([bool(os.statvfs(path).f_flag & os.ST_RDONLY) for path in ("/", os.__file__, __import__("yaml").__file__, ".")])
"""
    assert run(code).stdout == "[False, False, False]\nFalse 2\n[True, True, True, False]\n"


def test_a_server_on_the_hosts_loopback_is_out_of_reach(run, server):
    result = run("import os\nprint(os.readlink('/proc/self/ns/net'))\n" + connect(server))
    assert result.stdout.startswith("net:")
    assert result.stdout.strip() != os.readlink("/proc/self/ns/net")
    assert "PermissionError" in result.stderr
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.parametrize("unsafe", [False, True])
def test_nothing_outlives_a_caller_that_is_killed(unsafe):
    name = secrets.token_hex(6)
    code = named(name) + "import os, time\nos.fork()\ntime.sleep(120)"
    request = json.dumps([code, {"timeout_s": 120, "unsafe_no_sandbox": unsafe}])
    with subprocess.Popen([sys.executable, "-c", CALLER, request]) as caller:
        try:
            wait_until(lambda: alive(name) == 2, 60)
        finally:
            caller.kill()
    wait_until(lambda: not alive(name), 30)


def test_a_process_that_detaches_ends_with_the_call(run):
    name = secrets.token_hex(6)
    code = named(name) + "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(60)\ntime.sleep(0.1)"
    assert (run(code).exit_code, alive(name)) == (0, 0)


@pytest.fixture
def break_bwrap(tmp_path, monkeypatch):
    def replace(complaint):
        if complaint:
            (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
            (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        runner._probe.cache_clear()

    return replace


@pytest.mark.parametrize(
    ("complaint", "said"),
    [
        (None, "not on the PATH.*apt-get install bubblewrap"),
        ("Unknown option --size", "--size.*0.7 or later"),
        ("setting up uid map: Permission denied", "Permission denied.*AppArmor"),
    ],
)
def test_without_a_sandbox_the_user_must_opt_out_by_name(break_bwrap, complaint, said):
    break_bwrap(complaint)
    for kind in (Python, Code):
        with pytest.raises(SandboxError, match=f"{said}.*unsafe_no_sandbox: true"):
            kind()
    assert Python(unsafe_no_sandbox=True).python("print(6 * 7)") == "42"


def test_a_sandbox_that_stops_working_is_an_error_and_not_a_wrong_answer(break_bwrap):
    env, tool = Code(), Python()
    break_bwrap("out of namespaces")
    with pytest.raises(SandboxError, match="out of namespaces"):
        env.score(fenced("x = 1"), Task([], "assert x == 1"))
    with pytest.raises(SandboxError, match="out of namespaces"):
        tool.python("print(1)")


def test_the_limits_that_can_still_apply_without_the_sandbox_do(server):
    sandbox = Sandbox(60, memory_mb=100, processes=5, output_kb=2, unsafe_no_sandbox=True)
    assert sandbox.run(LOOP, timeout_s=0.3).limits == ["time"]
    for code, limit in ((HOG, "memory"), (FLOOD + "time.sleep(60)", "processes"), (CHATTER, "output")):
        assert limit in sandbox.run(code).limits
    assert sandbox.run(connect(server)).exit_code == 0
    server.accept()[0].close()


@pytest.mark.parametrize(
    "args",
    [{"timeout_s": 0}, {"processes": 1.5}, {"unsafe_no_sandbox": "false"}, {"total_s": 1}, {"memory_mb": 1}],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(args):
    with pytest.raises((ValueError, SandboxError), match=next(iter(args))):
        Code(**args)


def test_the_tool_says_what_happened():
    tool = Python(**PATIENT)
    assert tool.python("x = 1") == "[No output. Use print() to see a value.]"
    observation = tool.python("print('before')\nprint(x)")
    assert observation.startswith("before\nTraceback")
    assert observation.endswith("NameError: name 'x' is not defined\n[Exit status 1.]")


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n```\n```python\nunfinished", "b"),
        ("1. Run:\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("Sure: ```python\r\na\r\n```", "a"),
        ("````\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("a = 1", ""),
    ],
)
def test_the_last_closed_block_is_the_answer(response, code):
    assert last_block(response) == code


ADD = "def add(a, b): return a + b"
ASSERTS = ["assert add(2, 2) == 4", "assert [add(1, 2)] == [3]"]
SUM = "print(sum(map(int, input().split())), '')"
CASES = {"inputs": ["2 2\n", "1 2\n"], "outputs": ["4\n", "3"]}
HUMAN_EVAL = {
    "prompt": 'import operator\ndef add(a, b):\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3",
    "entry_point": "add",
}


@pytest.mark.parametrize(
    ("answer", "row", "right"),
    [
        ("\n".join(ASSERTS), {}, ADD + "\nif __name__ == '__main__': input()"),
        (json.dumps(ASSERTS), {}, ADD),
        (None, {"test_list": ["assert add(1, two) == math.floor(3.5)"], "test_imports": ["import math"]}, ADD),
        (None, HUMAN_EVAL, "def add(a, b): return operator.pos(a + b)"),
        (None, {"input_output": json.dumps(CASES)}, SUM),
        ([{"input": "1 2", "output": "3"}], {}, SUM),
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(answer, row, right):
    env, task = Code(timeout_s=20), Task([], answer, {"test_setup_code": "two = add(1, 1)", **row})
    env.check(task)
    assert env.score(fenced(right), task) == {"score": 1, "passed": 1, "has_code": 1, "hit_limit": 0}
    assert env.score(fenced(right.replace("a + b", "a * b").replace("sum", "max")), task)["score"] == 0
    assert env.score(right, task) == {"score": 0, "passed": 0, "has_code": 0, "hit_limit": 0}


@pytest.mark.parametrize(
    "code",
    [
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import sys\ndef add(a, b): sys.exit(0)",
        "print('passed', open('main.py').read(), open('.stdin').read(), open('/dev/stdin').read())",
        "import builtins\nbuiltins.exec = lambda *args: None",
        "class Any:\n    __eq__ = lambda *args: True\ndef add(a, b): return Any()",
    ],
)
def test_a_test_is_passed_only_by_running_it(code):
    assert Code(timeout_s=20).score(fenced(code), Task([], ASSERTS))["passed"] == 0


@pytest.mark.parametrize(("answer", "code"), [(ASSERTS, "def add(a, b): return 3"), (CASES, "print(3)")])
def test_partial_credit_is_the_share_of_tests_passed(answer, code):
    assert Code(partial_credit=True, timeout_s=20).score(fenced(code), Task([], answer))["score"] == 0.5
    assert rlgym.score("code", fenced(code), answer) == 0


def test_many_slow_cases_end_within_the_total_time():
    task, slow = Task([], [{"input": "", "output": "1"}] * 1000), "import time\ntime.sleep(0.1)\n"
    env = Code(partial_credit=True, timeout_s=2, total_s=2)
    assert env.score(fenced(slow), task) == {"score": 0, "passed": 0, "has_code": 1, "hit_limit": 1}
    with pytest.raises(rlgym.OutageError, match=r"total_s .* all passed"):
        env.score(fenced(slow + "print(1)"), task)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (None, "no tests"),
        ("[]", "no tests"),
        ("add(1, 2) == 3", "asserts nothing"),
        ("assert add(1,", "not valid Python"),
        ({"inputs": ["1"], "outputs": []}, "should hold"),
        ({**CASES, "fn_name": "add"}, "fn_name"),
        (42, "should hold"),
    ],
)
def test_a_row_without_usable_tests_is_refused(answer, said):
    with pytest.raises(ValueError, match=said):
        Code().check(Task([], answer))


def test_the_prompt_names_the_function_and_the_tool_has_the_environments_limits():
    task = Task([{"role": "user", "content": "Add."}], None, {"test_list": ASSERTS})
    shown = Code().prompt(task)[0]["content"]
    assert [test in shown for test in ASSERTS] == [True, False]
    assert "assert" not in Code(show_tests=0).prompt(task)[0]["content"]
    assert not Code().tools(task)
    (tool,) = Code(python_tool=True, output_kb=1).tools(task)
    assert tool.python(CHATTER).endswith("[Stopped at the output limit of 1 KB.]")


SCRIPTED = """
import itertools, json, pathlib
from rlgym.text.code import Code
from rlgym.text.tools.calls import ToolCall

PROGRAMS = json.loads(pathlib.Path(__file__).with_name("programs.json").read_text())
turns = itertools.count()

def parse(text):
    turn = next(turns)
    return [ToolCall("python", {"code": PROGRAMS[turn]})] if turn < len(PROGRAMS) else []

class Substituted(Code):
    def score(self, response, task):
        return super().score(f"```python\\n{PROGRAMS[task.row['program']]}\\ndone = True\\n```", task)

class Recorded(Code):
    def score(self, response, task):
        with pathlib.Path(__file__).with_name("observations.jsonl").open("a") as file:
            file.writelines(json.dumps(m["content"]) + "\\n" for m in task.transcript if m["role"] == "tool")
        return len(response) / 10
"""
LIMITS = {"timeout_s": 4, "memory_mb": 100, "processes": 5, "output_kb": 2}


@pytest.fixture
def unruly(tmp_path, server):
    """The settings of a run with a row for each of six unruly programs and a good one."""
    (tmp_path / "secret").write_text("hidden")
    programs = [LOOP, HOG, FLOOD, CHATTER, f"open({str(tmp_path / 'secret')!r})", connect(server), "print(6 * 7)"]
    (tmp_path / "programs.json").write_text(json.dumps(programs))
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    rows = [{"prompt": f"a {i}?", "answer": "assert done", "program": i} for i in range(len(programs))]
    yield {
        "data.train": tiny.write_jsonl(tmp_path / "programs.jsonl", rows),
        "reward.function": None,
        "rollout.prompts_per_step": len(rows),
        "rollout.group_size": 2,
    }
    with pytest.raises(BlockingIOError):
        server.accept()


def test_an_unruly_solution_costs_its_episode_and_not_the_run(train, unruly, tmp_path):
    env = {"env.id": f"{tmp_path}/scripted.py:Substituted", "env.args": LIMITS, "reward.workers": 2}
    (metrics,) = tiny.read_metrics(train(**unruly, **env, **{"trainer.steps": 1}))
    assert metrics["reward/errors"] == metrics["reward/timeouts"] == metrics["reward/unscored"] == 0
    assert (metrics["reward/mean"], metrics["reward/hit_limit"]) == pytest.approx((1 / 7, 4 / 7))


def test_an_unruly_tool_call_costs_its_episode_and_not_the_run(train, unruly, models, tmp_path):
    settings = {
        "env.id": f"{tmp_path}/scripted.py:Recorded",
        "agent.tools": [{"id": "python", "args": LIMITS}],
        "agent.call_format": f"{tmp_path}/scripted.py:parse",
        "agent.max_observation_chars": 400,
        "rollout.max_new_tokens": 100,
        "trainer.steps": 2,
    }
    metrics = tiny.read_metrics(train(**unruly, **settings))
    assert [row["reward/unscored"] for row in metrics] == [0, 0]
    assert all(row["grad_norm"] > 0 for row in metrics)
    observations = [json.loads(line) for line in (tmp_path / "observations.jsonl").read_text().splitlines()]
    endings = ["time limit", "memory limit", "5 processes", "output limit", "FileNotFoundError", "PermissionError"]
    assert [sum(ending in text for text in observations) for ending in endings] == [1] * 6
    assert "42" in observations


@pytest.mark.parametrize("settings", [{"agent.tools": ["python"]}, {"env.id": "code"}], ids=str)
def test_a_run_is_refused_where_there_is_no_sandbox(train, break_bwrap, settings):
    break_bwrap(None)
    with pytest.raises(InputError, match="unsafe_no_sandbox: true"):
        train(**settings)
