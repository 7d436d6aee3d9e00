"""Python objects in settings: their names, what is refused, their state, and the frames of their errors."""

import dataclasses
import functools
import linecache
import os
import pickle
import random
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import ModuleType

import datasets
import gymnasium
import pandas as pd
import pytest
import torch
import yaml
from transformers import GenerationConfig

import rlgym
import rltrain
from rlgym import names, pinning
from rlgym.control.registry import make
from rlgym.text import tools
from rlgym.text.tools.tool import tools_of
from rltrain import InputError
from rltrain.config.load import dump_config, load_config
from rltrain.launch.user_code import pinned_code, watch_objects
from rltrain.redaction import redact
from rltrain.user_code.env_instances import EnvInstances, EnvSpec
from rltrain.user_code.errors import locate
from rltrain.user_code.function import UserFunction
from rltrain.user_code.objects import PythonObject

ROWS = [{"prompt": "a b", "answer": "1"}, {"prompt": "c d", "answer": "2"}]


def load(**settings):
    return load_config({"model.path": "org/model", "data.train": "rows.jsonl", **settings})


def name(value):
    return str(PythonObject.for_workers(value))


def in_process(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def cell(monkeypatch):
    """Runs text as a notebook does: in `__main__`, from no file, with its lines in `linecache`."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))

    def run(text):
        file = f"/no/such/folder/{hash(text)}.py"
        monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(keepends=True), file))
        exec(compile(text, file, "exec"), vars(main))
        return main

    return run


def scaled(factor):
    return lambda response: factor * len(response)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, response):
        return self.factor * len(response)

    def other(self, response):
        return self.factor


def test_objects_that_compute_differently_have_different_names_and_equal_ones_the_same():
    def objects():
        tensors = [torch.zeros(2), torch.ones(2), torch.zeros(2, dtype=torch.bfloat16)]
        return [
            *(lambda response: 1, lambda response: 2, lambda response: 1.0, lambda answer: 1, lambda response, k=1: 1),
            *(lambda response: response.upper(), lambda response: response.lower()),
            *map(scaled, [1, 2, "1", [1], (1,), {1}, {1: 2}, {"1": 2}, scaled(1), scaled(2), *tensors]),
            *(Scaled(1), Scaled(2), Scaled(1).other, Scaled(2).other, Scaled(1).__call__),
            *(functools.partial(scaled, 1), functools.partial(scaled, 2), functools.partial(scaled, factor=1)),
        ]

    first = list(map(name, objects()))
    assert len(set(first)) == len(first) and first == list(map(name, objects()))


STABLE = """
import dataclasses, enum, functools, re, sys
from random import choice
from pydantic import BaseModel
from rltrain.user_code.objects import PythonObject

class Unit(enum.Enum):
    FEET = "feet"

class Options(BaseModel):
    unit: Unit = Unit.FEET

@dataclasses.dataclass
class Grader:
    words: frozenset = frozenset("abcdefgh")
    pick: object = lambda: choice("ab")

    def __call__(self, response):
        return response in {"x", "y", "z"} or Options() and cached(response)

@functools.cache
def cached(text):
    return re.compile("a+").match(text) or cached

grader = Grader()
print(PythonObject.for_workers(grader), PythonObject.for_workers(grader))
"""


def test_a_name_is_the_same_in_another_process_and_on_another_line():
    found = [in_process("\n" * seed + STABLE, PYTHONHASHSEED=str(seed)).split() for seed in (1, 2)]
    assert len({*found[0], *found[1]}) == 1 and found[0][0].startswith("python:Grader#")


def test_a_models_generation_config_counts_by_its_values():
    here, elsewhere = GenerationConfig(top_k=3), GenerationConfig(top_k=3)
    elsewhere._original_object_hash = 1  # transformers takes it from `hash`, which each process salts.
    named = [PythonObject.of(config) for config in (here, elsewhere, GenerationConfig(top_k=4))]
    assert named[0] == named[1] != named[2]


def test_a_config_object_takes_up_a_cell_that_was_run_again(cell):
    main = cell("def helper(): return 1\ndef reward(response): return helper()\n")
    config = rltrain.Config(model={"path": "org/model"}, data={"train": ROWS}, reward={"function": main.reward})
    before = load_config(config).reward.function
    cell("def helper(): return 2\n")
    after = load_config(config).reward.function
    assert before != after and names.load(after)("") == 2


def test_every_setting_that_names_code_takes_an_object_and_the_stored_file_names_each():
    keys = ["env.id", "agent.call_format", "rollout.function", "rollout.filter", "algorithm.loss"]
    keys += ["algorithm.advantage", "reward.function", "agent.tools", "env.named.other", "env.args.grader"]
    sets = [{"name": "held", "path": ROWS, "env": scaled(0)}]
    given = {key: scaled(number) for number, key in enumerate(keys)}
    config = load(**given, **{"data.env_key": "env", "eval.datasets": sets})
    assert names.load(config.rollout.filter) is given["rollout.filter"]
    assert names.load(config.agent.tools[0].id) is given["agent.tools"]
    Path("config.yaml").write_text(text := dump_config(config))
    listed = [line.split()[1] for line in text.splitlines()[1:] if line.startswith("#")]
    assert len(listed) == len(keys) + 2 and {"env.args", "eval.datasets.0.path", "env.named.other.id"} < set(listed)
    with (
        pytest.raises(InputError, match=r"env.id and .* algorithm.loss .*were Python objects, which stored settings"),
        pinned_code(load_config("config.yaml")),
    ):
        pass


def test_a_list_of_rewards_is_a_sum_of_terms_that_are_named_after_them():
    for key in ("reward.function", "reward.terms"):
        terms = load(**{key: [scaled(1), Scaled(2), scaled(3)]}).reward.terms
        assert [(term.name, names.load(term.function)("ab")) for term in terms] == [
            ("lambda", 2),
            ("Scaled", 4),
            ("lambda_2", 6),
        ]


def test_what_cannot_be_pickled_is_refused_by_the_name_of_its_variable():
    @dataclasses.dataclass
    class Client:
        guard: object = dataclasses.field(default_factory=lambda: threading.Lock())

    client = Client()

    def reward(response):
        return client

    with pytest.raises(InputError, match=r"reward.function: reward cannot .* uses client > guard, which is a _thread"):
        load(**{"reward.function": reward})


def test_only_a_key_that_an_object_holds_is_redacted():
    api_key, password = "".join(reversed("7-tsuj-eno-siht")), "swordfish"

    def check_password(password: "list[bytes]"):
        return "wrong-guess-1"

    load(**{"reward.function": lambda response: (api_key, check_password(password))})
    assert redact(f"{api_key} swordfish wrong-guess-1 list[bytes]") == "REDACTED swordfish wrong-guess-1 list[bytes]"


def test_data_is_named_by_its_rows_alone():
    def kinds(rows):
        table = datasets.Dataset.from_list(rows)
        unhashable = table.map(lambda row: row, new_fingerprint=os.urandom(8).hex())
        return [
            rows,
            [row["prompt"] for row in rows],
            unhashable,
            datasets.DatasetDict(train=table),
            pd.DataFrame(rows),
        ]

    def named(rows):
        sources = [load(**{"data.train": data, "env.id": "math"}).data.train for data in kinds(rows)]
        return [str(source) for [source] in sources]

    first, other = named(ROWS), named([ROWS[0], {"prompt": "c e", "answer": "2"}])
    assert first == named([dict(row) for row in ROWS]) and len({*first, *other}) == 10
    assert all(map(names.is_object_name, first))


def test_rows_are_not_read_as_settings():
    rows = [{"prompt": "a", "args": {"api_key": "env:HOME"}, "a.b": 1}]
    assert load(data={"train": rows}).data.train[0].value is rows


@pytest.mark.parametrize("names", [["a.jsonl", "my rows.csv"], ["openai/gsm8k"], ["/data/my set"], ["gsm8k"]])
def test_a_list_of_paths_or_hub_names_stays_one(names):
    assert load(**{"data.train": names}).data.train == names


def test_strings_that_could_be_paths_or_prompts_are_refused():
    with pytest.raises(InputError, match=r"data.train: 'a.jsonl' reads as a path, and 'What is 1\?' as a prompt"):
        load(**{"data.train": ["a.jsonl", "What is 1?"]})
    Path("run.yaml").write_text(yaml.dump({"model.path": "org/model", "data.train": ["my set"]}))
    assert load_config("run.yaml").data.train == ["my set"]


def test_a_function_that_keeps_state_is_warned_of_and_one_that_only_reads_is_not(caplog):
    seen, counts, calls, table = [], Counter(), 0, {"a": 1}

    def keeps(response):
        nonlocal calls
        calls += 1
        seen.append(response)
        counts[response] += 1

    def reads(response):
        own = []
        own.append(table[response])
        return own[0]

    class Counting:
        def __call__(self, response):
            self.last = response

    with pinned_code(load(**{"reward.function": [keeps, reads, Counting()]})):
        first, second = (record.message for record in caplog.records)
    assert first.startswith("reward.terms.0.function changes calls, seen, counts. Each worker")
    assert second.startswith("reward.terms.2.function changes self.last.")


def test_a_change_that_the_workers_cannot_see_is_warned_of_once(caplog):
    level = {"now": 1}
    watch = watch_objects(load(**{"reward.function": lambda response: level["now"]}))
    watch.check()
    assert not caplog.records
    level["now"] = 2
    watch.check()
    watch.check()
    [record] = caplog.records
    assert record.message.startswith("Something that reward.function uses has changed")


def test_each_episode_gets_a_copy_of_an_instance_with_random_numbers_of_its_own():
    class Game(rlgym.TextEnv):
        def __init__(self):
            self.generator, self.moves = random.Random(), []

        def prompt(self, task):
            self.moves.append(self.generator.random())
            return []

        def score(self, response, task):
            return 0

    game = Game()
    instances = EnvInstances(EnvSpec(PythonObject.for_workers(game), {}))
    first, second = (instances.make(rlgym.Task([]), seed).env.moves for seed in (0, 100))
    assert len(first) == len(second) == 1 and first != second and not game.moves
    with pytest.raises(TypeError, match="args have no effect on a Game that is already built"):
        EnvInstances(EnvSpec(PythonObject.for_workers(game), {"size": 1}))


def test_a_callable_instance_is_a_tool_of_which_each_episode_has_a_copy():
    class Add:
        """Adds to the total."""

        total = 0

        def __call__(self, amount: int):
            self.total += amount
            return self.total

    maker = tools.find(PythonObject.for_workers(Add()), {})
    first, second = (tools_of([maker()])["Add"] for _ in range(2))
    assert [first.function(2), first.function(2), second.function(1)] == [2, 4, 1]
    assert first.schema["function"]["description"] == "Adds to the total."


def test_control_takes_a_class_an_instance_and_wrappers():
    def first_reward(env_id, **args):
        env = load_config({"kind": "control", "env": {"id": env_id, "args": args}}).env
        batched = make(env.id, 2, args=env.args)
        batched.reset(0)
        return batched.step(torch.zeros(2, dtype=torch.int64).numpy()).reward.tolist()

    def tripled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 3 * reward)

    assert first_reward(tripled(gymnasium.make("CartPole-v1"))) == [3, 3]
    assert first_reward(lambda wrap: wrap(gymnasium.make("CartPole-v1")), wrap=tripled) == [3, 3]
    wrappers = [tripled, {gymnasium.wrappers.TransformReward: {"func": lambda reward: reward + 1}}]
    assert first_reward("gymnasium:CartPole-v1", wrappers=wrappers) == [4, 4]


CALLER = """
import pickle, sys
from rltrain.user_code.function import RaisedError
for function in pickle.load(open(sys.argv[1], "rb")):
    try:
        print(function({"rewards": 4}))
    except RaisedError as error:
        print(error)
"""


def test_a_function_travels_with_its_code_its_file_and_its_lines(cell):
    def sent(target):
        return UserFunction("algorithm.loss", target, ["rewards"], None)

    functions = [sent(lambda rewards, k=k: k * rewards) for k in (2, 3)]
    for version in (5, 6):
        Path("loss.py").write_text(f"def loss(rewards):\n    return {version} * rewards\n")
        functions.append(sent(f"{Path('loss.py').resolve()}:loss"))
    Path("loss.py").unlink()
    main = cell("def inner(x):\n    return x / 0\nouter = lambda rewards: inner(rewards)\n")
    Path("sent").write_bytes(pickle.dumps([*functions, sent(main.outer)]))
    *results, error, outer, inner, _ = in_process(CALLER, "sent").splitlines()
    assert results == ["8", "12", "20", "24"] and error == "ZeroDivisionError: division by zero ("
    assert outer.endswith("line 3, in <lambda>: outer = lambda rewards: inner(rewards)")
    assert inner.endswith("line 2, in inner: return x / 0")


def test_a_loss_that_keeps_state_is_warned_of_only_when_it_is_sent(caplog):
    losses_seen = []
    function = UserFunction("algorithm.loss", lambda rewards: losses_seen.append(rewards), ["rewards"], None)
    function({"rewards": 1})
    assert losses_seen == [1] and not caplog.records
    pickle.dumps(function)
    assert "algorithm.loss changes losses_seen, but the workers get a new copy" in caplog.text


def test_the_end_of_one_run_leaves_anothers_files_held():
    (file := Path("held.py").resolve()).write_text("VALUE = 1")
    with pinning.holding(pinning.read_sources([f"{file}:VALUE"])):
        with pinning.holding({}):
            file.write_text("VALUE = 2")
        assert names.load(f"{file}:VALUE") == 1
    assert names.load(f"{file}:VALUE") == 2


def test_an_error_shows_the_users_frames_behind_it_and_no_librarys_and_no_key(cell):
    main = cell(
        "import json\n"
        "def read(text):\n"
        "    return json.loads(text, api_key='sk-abcdefghijklmnop1234')\n"
        "def reward():\n"
        "    try:\n"
        "        read('{')\n"
        "    except TypeError as error:\n"
        "        raise KeyError('unread') from error\n"
    )
    with pytest.raises(KeyError) as raised:
        main.reward()
    lines = [line.partition(".py ")[2] or line.strip()[:14] for line in locate(raised.value).splitlines()]
    assert lines[2:] == [
        "line 8, in reward: raise KeyError('unread') from error",
        "from TypeError",
        "line 6, in reward: read('{')",
        "line 3, in read: return json.loads(text, api_key='REDACTED')",
        ")",
    ]
