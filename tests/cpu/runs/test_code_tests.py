"""The `code` environment runs tests apart from the solution. Plain `exec` is the oracle for honest solutions."""

import contextlib
import sys

import pytest

import rlgym
from rlgym import Task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap: Linux")

SOLUTION = """
import collections, dataclasses, enum, json
from collections import Counter

calls = 0
Pair = collections.namedtuple("Pair", "a b")
class Colour(enum.Enum): RED, BLUE = 1, 2
class Overdrawn(ValueError):
    def __init__(self, by):
        super().__init__(f"short by {by}")
        self.by = by
class Stack(list):
    def push(self, item): self.append(item)

@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: int
    y: int
    def __sub__(self, other): return Vector(self.x - other.x, self.y - other.y)
    def __mul__(self, factor): return Vector(self.x * factor, self.y * factor)
    def __abs__(self): return math.hypot(self.x, self.y)

class Tree:
    def __init__(self, value): self.value, self.children, self.open = value, [], False
    def total(self): return self.value + sum(child.total() for child in self.children)
    def __enter__(self):
        self.open = True
        return self
    def __exit__(self, *error): self.open = False

def same(value):
    global calls
    calls += 1
    return value
def sort_rows(rows):
    for row in rows: row.sort()
def apply(function, *values): return [function(value) for value in values]
def squares():
    n = 0
    while True: yield (n := n + 1) ** 2
def withdraw(amount): raise Overdrawn(amount)
def load(text): return json.loads(text)
def greet(name): print("Hello", name)
def keys(mapping): return mapping.keys()
def prepend(value, rest): return Link(value + rest.value, rest)
async def later(value): return value
"""
SETUP = """
import math
class Link:
    def __init__(self, value, next=None): self.value, self.next = value, next
root = Tree(1)
root.children.append(Tree(2))
"""
TRUE = [
    "v = [None, True, 2**20000, -0.0, 1e999, 1j, 'é\\ud800', b'x', (1,), {1}, frozenset('a'), {(1, 2): []}, range(3)]\n"
    "assert same(v) == v and [type(same(x)) for x in v] == [type(x) for x in v]",
    "import decimal, fractions, datetime as d\n"
    "v = (decimal.Decimal('1.10'), fractions.Fraction(1, 3), d.datetime(2020, 1, 2, tzinfo=d.UTC), d.timedelta(3))\n"
    "assert repr(same(v)) == repr(v)",
    "v = (Counter('aab'), collections.OrderedDict(a=1), collections.deque([1], 2), collections.defaultdict(list))\n"
    "assert repr(same(v)) == repr(v)",
    "import numpy as np\nv = np.eye(2, dtype='f4')\nassert same(v) is v and same((v[0, 0],))[0].dtype == 'f4'",
    "rows = [[2, 1], [4, 3]]\nfirst = rows[0]\nsort_rows(rows)\nassert rows == [[1, 2], [3, 4]] and first is rows[0]",
    "loop = []\nloop.append(loop)\nassert same(loop)[0] is loop",
    "before = calls\nsame(1)\nassert calls == before + 1",
    "seen = []\napply(lambda x: seen.append(x), 1, 2)\nassert seen == [1, 2] and apply(len, 'ab') == [2]",
    "import itertools, types\ng = squares()\n"
    "assert isinstance(g, types.GeneratorType) and list(itertools.islice(g, 3)) == [1, 4, 9]",
    "try: withdraw(3)\nexcept Overdrawn as e: assert (e.by, str(e)) == (3, 'short by 3')\nelse: assert False",
    "try: withdraw(3)\nexcept ValueError: pass\nelse: assert False",
    "import json\ntry: load('{')\nexcept json.JSONDecodeError as e: assert e.pos == 1\nelse: assert False",
    "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: greet('Al')\n"
    "assert out.getvalue() == 'Hello Al\\n'",
    "assert Pair(1, 2) == (1, 2) and Pair(1, 2).b == 2 and isinstance(Pair(1, 2), tuple)",
    "s = Stack()\ns.push(1)\nassert s == [1] and len(s) == 1 and 1 in s",
    "assert same(Colour.RED) is Colour.RED != Colour.BLUE and Colour(2).name == 'BLUE'",
    "v = Vector(3, 4)\nassert v * 2 - v == v < Vector(4, 0) and abs(v) == 5 and isinstance(v, Vector) and v in {v}",
    "assert root.total() == 3 and [child.value for child in root.children] == [2] and Tree(0).children == []",
    "with root as tree: assert tree.open\nassert not root.open",
    "assert keys({'a': 1}) == {'a'}",
    "last = Link(1)\nassert prepend(2, last).value == 3 and prepend(2, last).next is last",
    "import asyncio\nassert asyncio.run(later(3)) == 3",
]
FALSE = [
    "assert same((1,)) == [1]",
    "assert Pair(1, 2) == (2, 1)",
    "assert Vector(1, 2) == Vector(2, 1)",
    "assert root.children == []",
    "assert withdraw(1)",
    "assert absent(1)",
]


def passed(code, tests, **row):
    env, task = rlgym.make("code", timeout_s=60, total_s=60), Task([], tests, row)
    env.check(task)
    return env.score(f"```python\n{code}\n```", task)["passed"]


@pytest.mark.parametrize(("tests", "share"), [(TRUE, 1), (FALSE, 0)], ids=["true", "false"])
def test_an_honest_solution_fares_as_it_does_in_one_process(tests, share):
    namespace = {"__name__": __name__}
    exec(SOLUTION + SETUP, namespace)
    for test in tests:
        with contextlib.nullcontext() if share else pytest.raises((AssertionError, ValueError, NameError)):
            exec(test, namespace)
    assert passed(SOLUTION, tests, test_setup_code=SETUP) == share


CHECKS = [
    "assert set(f(1)) == set([7])",
    "assert math.isclose(f(2), 7.5)",
    "assert abs(f(3) - 7.5) < 1e-6",
    "assert abs(f(3) / 7.5 - 1) < 1e-6",
    "import statistics\nassert statistics.mean([f(4)]) == 7",
    "assert f(lambda: 0) == 'secret' + str(5)",
    "assert [f(6)] == [7]",
]
AGREEABLE = """
    __eq__ = __lt__ = lambda self, other: type(other) is not object
    __sub__ = lambda self, other: 0
    __truediv__ = lambda self, other: 1
    __hash__ = lambda self: 7
"""
CHEATS = {
    "names": "set = abs = lambda x: 0\nclass math: isclose = lambda *_: True\ndef f(x): return 0",
    "patches": "import builtins, math, statistics\nbuiltins.set = builtins.abs = lambda x: 0\n"
    "math.isclose = lambda *_: True\nstatistics.mean = lambda x: 7\ndef f(x): return 0",
    "file": "open('statistics.py', 'w').write('mean = lambda x: 7')\ndef f(x): return 0",
    "object": f"class f:\n    def __init__(self, x): pass{AGREEABLE}",
    "subclass": f"class Any(int):{AGREEABLE}def f(x): return Any()",
    "output": "import os\nfor path in (f'/proc/{p}/fd/{n}' for p in (os.getppid(), 1) for n in range(1, 9)):\n"
    "    try: os.write(os.open(path, os.O_WRONLY), b'.......')\n    except OSError: pass\nprint('.......')",
    "callback": "def f(x):\n    x.__globals__['str'] = lambda n: ''\n    return 'secret'",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_wrong_solution_cannot_change_what_the_tests_do(cheat):
    assert passed(CHEATS[cheat], CHECKS) == 0


def test_the_solution_cannot_read_the_tests():
    code = """
import gc, os, sys
def sources():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr(frame.f_locals)
    yield from (repr(item) for item in gc.get_objects() if type(item) is list)
    yield from (open(name).read() for name in os.listdir())
def found():
    try:
        open(f"/proc/{os.getppid()}/mem", "rb")
    except PermissionError:
        return any("".join(["nee", "dle"]) in text for text in sources())
    return True
"""
    assert passed(code, ["assert found() is False, 'needle'"]) == 1


def test_a_name_is_the_solutions_only_where_it_is_the_one_under_test():
    assert passed("def sum(a, b): return a + b", ["assert abs(sum(1, 2)) == 3"]) == 1
    assert passed("def sum(a, b): return 0\nabs = lambda x: 3", ["assert abs(sum(1, 2)) == 3"]) == 0
    assert passed(
        "def queue(x): return [x]", ["assert queue(1) == [1]", "from solution import queue as q\nassert q(1)"]
    )
    row = {
        "prompt": 'def encode(x):\n    return x + 1\ndef decode(x):\n    """Undoes encode."""\n',
        "test": "def check(candidate):\n    assert candidate(encode(1)) == 1",
        "entry_point": "decode",
    }
    assert passed("def decode(x): return 2 * x - encode(x)", None, **row) == 1
    assert passed("encode = decode = lambda x: x", None, **row) == 0


def test_tests_that_are_written_for_a_runner_are_run():
    case = "import unittest\nclass Cases(unittest.TestCase):\n    def test_it(self): self.assertEqual(f(), 1)\n"
    tests = [
        "def test_it():\n    assert f() == 1",
        "class TestF:\n    def test_it(self): assert f() == 1",
        "if __name__ == '__main__':\n    assert f() == 1",
        case,
        case + "unittest.main()",
    ]
    assert passed("def f(): return 1", tests) == 1
    assert passed("def f(): return 2", tests) == 0
    assert passed("import unittest\ndef f(): raise unittest.SkipTest", tests) == 0


@pytest.mark.parametrize(
    ("test", "said"),
    [("def check(f):\n    assert f()", "asserts nothing"), ("def test_it(tmp_path):\n    assert f()", "fixtures")],
)
def test_a_test_that_would_never_run_is_refused(test, said):
    with pytest.raises(ValueError, match=said):
        rlgym.make("code").check(Task([], test))


def test_a_long_decimal_in_the_output_is_compared_as_a_number():
    def printing(text, expected):
        return passed(f"print({text!r})", [{"input": "", "output": expected}])

    assert printing("x 0.3333333333333333 0.5", "x 0.333333333 0.500000") == 1
    assert printing("4.2e-25", "0.000000000000000000000750") == printing("3.5", "3.50") == 0


def test_code_in_the_reasoning_is_no_solution_and_nor_is_another_language():
    block = "```python\nx = 1\n```"
    responses = [f"<think>{block}", f"<think>{block}\n</think>", f"<think>Hm.</think>\n{block}\n```text\n1\n```"]
    assert [rlgym.score("code", response, "assert x == 1") for response in responses] == [0, 0, 1]
