"""The built-in tools, and the environments that offer them."""

import json
import math
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import rlgym
from rlgym import Task
from rlgym.text.env import ToolError
from rlgym.text.tools import find
from rlgym.text.tools.calculator import calculator
from rlgym.text.tools.calls import QWEN
from rlgym.text.tools.search import Search
from rlgym.text.tools.sql import Sql
from rlgym.text.tools.tool import tools_of


def ask(answer, **row):
    return Task([{"role": "user", "content": "Which?"}], answer, row)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("1/3 * 3", "1"),
        ("-2/3", "-0.666666666667 (exactly -2/3)"),
        ("2 * 3^2 =", "18"),
        ("2^100 + 1", str(2**100 + 1)),
        ("$1.5e3 \u00d7 2^-2", "375"),
        ("7 // 2 + 7 % 2 - -1", "5"),
        ("sqrt(10^40 / 4) + 1", "50000000000000000001"),
        ("sqrt(2)", "1.41421356237"),
        ("round(2.5) + round(-0.125, 2)", "2.87"),
        ("comb(5, 2) + factorial(3) + max(1, 200) + floor(pi) + log(8, 2)", "222"),
        ("1^(10^100)", "1"),
    ],
)
def test_the_calculator_is_exact_where_it_can_be(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    ("expressions", "message"),
    [
        (["9**9**9", "2^-(10^9)", "1e999999999", "1e-999999999", "factorial(10^9)", "round(1, 10^9)"], "many digits"),
        (["exp(1000)", "exp(700) * exp(700)", "2^9000 * 2^9000", "comb(10^9, 10^8)"], "many digits"),
        (["1/0", "0^-1", "1 % 0"], "zero"),
        (["sqrt(-1)", "log(0)", "factorial(0.5)", "abs()", "(-8)^0.5"], "not defined|not real"),
        (["__import__('os')", "(1).real", "x", "1,200 + 1", "True", "1j", "", "3 apples", "1 << 9"], "Use only"),
        (["1+" * 600 + "1"], "characters"),
    ],
)
def test_the_calculator_refuses_in_words(expressions, message):
    for expression in expressions:
        with pytest.raises(ToolError, match=message):
            calculator(expression)


def test_gsm8k_with_a_calculator_offers_it_and_scores_the_number():
    env, task = rlgym.make("gsm8k_calculator"), ask("So it is\n#### 42")
    assert tools_of(env.tools(task))["calculator"].function(expression="6*7") == "42"
    assert "calculator" in env.prompt(task)[0]["content"]
    assert [env.score(response, task) for response in ("#### 42", "#### 41")] == [1, 0]


def test_search_ranks_as_the_bm25_formula_does(tmp_path):
    draw = random.Random(0)
    words = [f"w{number}" for number in range(30)]
    documents = [draw.choices(words, range(1, 31), k=draw.randint(1, 40)) for _ in range(60)]
    (tmp_path / "c.jsonl").write_text("".join(json.dumps({"text": " ".join(d)}) + "\n" for d in documents))
    mean = sum(map(len, documents)) / 60

    def weight(word, document):
        holders, count = sum(word in other for other in documents), document.count(word)
        saturation = count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(document) / mean))
        return math.log((60 + 1) / (holders + 0.5)) * saturation

    tool = tools_of([find("search", {"corpus": str(tmp_path / "c.jsonl"), "results": 5})()])["search"]
    for query in (draw.sample(words, 3) for _ in range(10)):
        best = sorted(documents, key=lambda document: -sum(weight(word, document) for word in query))[:5]
        assert tool.function(" ".join(query)).splitlines() == [f"[{n}] {' '.join(d)}" for n, d in enumerate(best, 1)]


def test_a_folder_is_searched_by_passage_and_indexed_once(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/towns.md").write_text("Zürich has\na lake.\n\n東京は大きい", encoding="utf-8")
    (tmp_path / "long.jsonl").write_text(json.dumps({"title": "Hay", "contents": "straw " * 200 + "needle"}))
    (tmp_path / "skipped.bin").write_bytes(b"\xff needle")
    search = Search(str(tmp_path)).search
    assert search("ZURICH?") == "[1] towns: Zürich has a lake."
    assert search("東京") == "[1] towns: 東京は大きい"
    assert search("needle") == "[1] Hay: needle"
    assert search("absent") == search("") == "Nothing found. Try other words."
    assert Search(str(tmp_path))._index is Search(str(tmp_path), results=1)._index


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"text": "a"}\n{', "line 2 is not valid"), (b'{"body": 1}', '"text"'), (b"", "no text"), (b"\xff", "UTF-8")],
)
def test_a_bad_corpus_is_refused_by_line(tmp_path, content, message):
    (tmp_path / "c.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Search(str(tmp_path / "c.jsonl"))


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (["The Netherlands", "Holland"], ["netherlands.", " Holland\n"], ["Holland or Belgium", "", "the"]),
        ({"target": ["São Tomé", "U.S."]}, ["Sao-Tome", "the US"], ["Sao"]),
        (3.5, ["3.5."], ["35", "-3.5", "3 5"]),
        ("1,000", ["1000"], ["1.000"]),
        ("vitamin A", ["Vitamin a"], ["vitamin"]),
        ("C++", ["c++"], ["C", "C#"]),
    ],
)
def test_an_answer_counts_after_normalising_and_only_in_the_last_tags(tmp_path, answer, right, wrong):
    env, task = rlgym.make("search", corpus=str(tmp_path)), ask(answer)
    scores = [env.score(f"<answer>no</answer> In <answer> tags: <answer>{t}</answer>", task) for t in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)
    tagged = f"<answer>{right[0]}</answer>"
    assert not any(env.score(r, task) for r in (right[0], f"{tagged}<answer>no</answer>", f"<think>{tagged}"))
    assert not any(env.score(r, task) for r in (f"<answer>no</answer> or {tagged}", f"[THINK]{tagged}"))


def test_search_and_answer_refuses_what_it_cannot_score(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        rlgym.make("search", corpus=str(tmp_path / "absent"))
    for answer in (None, [], [None], {"text": "a"}, " "):
        with pytest.raises(ValueError, match="should be a text"):
            rlgym.make("search", corpus=str(tmp_path)).check(ask(answer))


SCRIPT = """CREATE TABLE part (name TEXT, bin INTEGER, mass REAL);
INSERT INTO part VALUES ('nut', 1, 0.1), ('bolt', 1, 0.2), ('gear', 2, NULL);"""
TIED = "WITH t(k, v) AS (VALUES (1, 'a'), (1, 'b'), (1, 'c'), (2, 'd')) SELECT v FROM t"
COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "my #1?" / "shop/shop.sqlite"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCRIPT)
    return path


def test_sql_shows_the_first_rows(database):
    sql = tools_of([find("sql", {"database": str(database), "max_rows": 2})()])["sql"].function
    queries = {
        "SELECT name, mass, x'00ff' AS b FROM part WHERE bin = 2;": "name | mass | b\ngear | NULL | <2 bytes>",
        f"{COUNTING} SELECT i FROM n": "i\n1\n2\n(more than 2 rows)",
        "SELECT name FROM part WHERE 0": "name\n(no rows)",
        "SELECT value FROM json_each('[7]')": "value\n7",
        "SELECT name FROM pragma_table_info('part') LIMIT 1": "name\nname",
    }
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(sql, queries)) == list(queries.values())
    with pytest.raises(ToolError, match="no such column: size"):
        sql("SELECT size FROM part")


def test_sql_writes_nothing_anywhere(database, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for query in [
        "DELETE FROM part RETURNING name",
        "CREATE TEMP TABLE t (a)",
        "UPDATE sqlite_master SET sql = ''",
        "SELECT 1; DROP TABLE part",
        "PRAGMA query_only = OFF",
        "PRAGMA journal_mode = WAL",
        f"ATTACH '{tmp_path}/other' AS other",
        f"VACUUM INTO '{tmp_path}/copy'",
        f"SELECT load_extension('{tmp_path}/absent')",
        "",
    ]:
        with pytest.raises(ToolError, match=r"read-only|one statement|not authorized|not be modified|one SELECT"):
            Sql(database).sql(query)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("query", "timeout_s", "message"),
    [
        (f"{COUNTING} SELECT count(*) FROM n", 0.2, "longer than 0.2 s"),
        ("SELECT instr(hex(zeroblob(9000000)), hex(zeroblob(4000000)) || 'x')", 0.2, "longer than 0.2 s"),
        ("SELECT length(randomblob(900000000))", 60, "too much memory"),
        (f"{COUNTING} SELECT zeroblob(100000) || i FROM n ORDER BY -i", 60, "too much memory"),
        (f"{COUNTING} SELECT zeroblob(9000000) FROM n", 60, "too large"),
    ],
    ids=["endless", "one slow function", "one large value", "a large sort", "a large result"],
)
def test_a_costly_query_is_stopped(database, query, timeout_s, message):
    with pytest.raises(ToolError, match=message):
        Sql(database, timeout_s=timeout_s).sql(query)


@pytest.mark.parametrize(
    ("gold", "response", "score"),
    [
        ("SELECT name FROM part", "```sql\nSELECT 1\n``` No: ```sql\nSELECT name FROM part ORDER BY 1;\n```", 1),
        ("SELECT name FROM part ORDER BY name", "SELECT name FROM part", 0),
        ("SELECT name FROM (SELECT * FROM part ORDER BY (1)) WHERE name != 'order by'", "select name from part", 1),
        ("SELECT bin FROM part", "<answer>SELECT DISTINCT bin FROM part</answer>", 0),
        ("SELECT sum(mass), 3 FROM part", "<answer>```SELECT 0.3, 3.0```</answer>", 1),
        ("SELECT 12345678901234", "SELECT 12345678901235.0", 0),
        ("SELECT 1", f"{COUNTING} SELECT i FROM n", 0),
        ("SELECT 1", "<think>```sql\nSELECT 1```</think>1", 0),
        ("SELECT 1", "[THINK]```sql\nSELECT 1```", 0),
        ("SELECT name, bin FROM part WHERE 0", "SELECT 1 WHERE 0", 0),
        (f"{TIED} ORDER BY k -- a tie", f"{TIED} ORDER BY k, v DESC", 1),
        (f"{TIED} ORDER BY k;", f"{TIED} ORDER BY k, v = 'b'", 1),
        (f"{TIED} ORDER BY k", f"{TIED} ORDER BY v DESC", 0),
        (f"{TIED} ORDER BY k, v", f"{TIED} ORDER BY k, v DESC", 0),
        (f"{TIED} ORDER BY k LIMIT 1", f"{TIED} WHERE v = 'c'", 1),
        (f"{TIED} ORDER BY k LIMIT 1", f"{TIED} WHERE v = 'd'", 0),
        ("SELECT name FROM part WHERE 0", "```sql\nSELECT size FROM part```", 0),
        ("SELECT name FROM part WHERE 0", "```sql\n-- nothing\n```", 0),
    ],
)
def test_a_query_is_scored_by_its_rows(database, gold, response, score):
    assert rlgym.make("sql", database=str(database)).score(response, ask(gold)) == score


def test_each_row_can_name_its_database(database):
    folder = database.parents[1]
    (folder / "bare.sql").write_text("CREATE TABLE part (label TEXT); -- No rows.")
    spider, gold = rlgym.make("sql", database=str(folder)), "SELECT count(*) FROM part"
    assert [spider.score("SELECT 3", ask(gold, db_id=name)) for name in ("shop", "bare")] == [1, 0]
    assert spider.prompt(ask(gold, db_id="bare"))[0]["content"].startswith("CREATE TABLE part (label TEXT);\n\nWhich?")
    (tool,) = rlgym.make("sql", database_key="file").tools(ask(gold, file=str(database)))
    assert tool.sql(gold) == "count(*)\n3"


def test_text_to_sql_refuses_what_it_cannot_score(database):
    folder = database.parents[1]
    (folder / "text.db").write_text("Not a database, though it is named like one.")
    env = rlgym.make("sql", database=str(folder))
    env.check(ask("SELECT 1;", db_id="shop"))
    for task, message in [
        (ask("SELECT size FROM part", db_id="shop"), "no such column"),
        (ask("DELETE FROM part", db_id="shop"), "not authorized"),
        (ask(None, db_id="shop"), "data.answer_key"),
        (ask("SELECT 1"), "database_key"),
        (ask("SELECT 1", db_id="mill"), 'no database "mill"'),
        (ask("SELECT 1", db_id="text"), "cannot be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            env.check(task)
    with pytest.raises(ValueError, match="own query failed"):
        env.score("SELECT 1", ask("SELECT json('{')", db_id="shop"))
    for args in ({"database_key": "x"}, {"max_rows": 0}, {"timeout_s": "1"}):
        with pytest.raises(ValueError, match=next(iter(args))):
            rlgym.make("sql", database=str(database), **args)


@pytest.mark.parametrize("name", ["calculator", "sql", "search"])
def test_an_example_shows_what_its_tool_really_returns_and_holds_its_test_rows_out(name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    settings = yaml.safe_load(Path(f"examples/{name}/config.yaml").read_text())["env"]
    env = rlgym.make(settings["id"], **settings.get("args", {}))
    train, test = ([[m["content"] for m in row["prompt"]] for row in env.tasks(split)] for split in ("train", "test"))
    assert test and not {prompt[-1] for prompt in test} & {text for prompt in train for text in prompt}
    tool = tools_of(env.tools(ask(None)))[name]
    calls = [QWEN.parse(text)[1][0] for text in train[0][1::4]]
    assert calls and [QWEN.wrap(tool.function(**call.arguments)) for call in calls] == train[0][2::4]
