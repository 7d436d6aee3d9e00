"""One conversation has the same tokens from every file and through the endpoint, whatever the other rows hold."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from chat_models import make_speaker, real_template, saved_prompts, templated, tokenizer_for

from rltrain import InputError

CODE = """
import json
from openai import OpenAI

def record(prompt, answer=None):
    with open("answers.jsonl", "a") as file:
        print(json.dumps([str(prompt), answer]), file=file)
    return 0

def ask(base_url, sent):
    OpenAI(base_url=base_url, api_key="none").chat.completions.create(model="policy", **json.loads(sent))
    return 0
"""


def conversation(name, arguments, properties):
    """As transformers documents it."""
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    parameters = {"type": "object", "properties": properties}
    return {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Well?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "3", "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}],
    }


ROWS = [
    conversation("add", {"a": 1, "b": [2]}, {"a": {"type": "integer", "default": 0}, "b": {"type": "array"}}),
    conversation("weather", {"a": 0.5, "city": "Zürich"}, {"city": {"type": "string"}}),
    {"messages": [{"role": "user", "content": "Plain?"}]},
]


def as_openai(row):
    """Its client's form, where arguments are JSON text and a call has no content."""
    messages = json.loads(json.dumps(row["messages"]))
    for message in messages:
        message["role"] = message["role"].replace("system", "developer")
        for call in message.get("tool_calls", ()):
            message["content"], call["function"]["arguments"] = None, json.dumps(call["function"]["arguments"])
    return row | {"messages": messages}


def write_every_format():
    tiny.write_jsonl(Path("plain.jsonl"), ROWS)
    Path("openai.json").write_text(json.dumps(list(map(as_openai, ROWS))))
    pq.write_table(pa.Table.from_pylist(ROWS), "padded.parquet")
    tiny.write_jsonl(Path("padded.jsonl"), pq.read_table("padded.parquet").to_pylist())
    pd.read_parquet("padded.parquet").to_csv("arrays.csv", index=False)
    pd.DataFrame(ROWS).to_csv("python.csv", index=False)
    as_json = pd.DataFrame([{key: json.dumps(value) for key, value in row.items()} for row in ROWS])
    as_json.to_csv("json.tsv", sep="\t", index=False)
    as_json.to_excel("json.xlsx", index=False)
    as_json.to_parquet("json.parquet")
    datasets.Dataset.from_list(ROWS).to_parquet("datasets.parquet")
    return [path.name for path in Path().iterdir() if path.suffix != ".py" and path.is_file()]


@pytest.fixture
def sample(train):
    Path("own.py").write_text(CODE)

    def run(name, files, count, **settings):
        given = {"data.train": files, "data.shuffle": False, "reward.function": "own.py:record", "optim.lr": None}
        given |= {"rollout.only": True, "rollout.prompts_per_step": count, "rollout.group_size": 1, "trainer.steps": 1}
        return train(name, **{**given, **settings})

    return run


def test_a_rows_tools_are_in_its_prompt_and_count_towards_its_length(sample):
    tokenizer, asked = tokenizer_for(real_template("qwen3")), ROWS[2]["messages"]
    rows = [{"messages": asked, "tools": tools} for tools in (ROWS[0]["tools"] * 2, ROWS[1]["tools"], ["a name"])]
    expected = [templated(tokenizer, asked, tools=ROWS[1]["tools"]), templated(tokenizer, asked)]
    settings = {"model.path": make_speaker(Path("model"), tokenizer, "!<eos>")}
    settings["data.max_prompt_tokens"] = len(expected[0])
    assert saved_prompts(sample("run", tiny.write_jsonl(Path("a.jsonl"), rows), 2, **settings)) == expected


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2"])
def test_a_conversation_with_tools_has_the_same_tokens_from_every_file_and_through_the_endpoint(sample, name):
    tokenizer, files = tokenizer_for(real_template(name)), write_every_format()
    model = {"model.path": make_speaker(Path("model"), tokenizer, "!<eos>")}
    read = saved_prompts(sample("files", files, len(files) * len(ROWS), **model))
    if name == "smollm2":  # Its template knows no tools, so they are shown as text.
        expected = read[: len(ROWS)]
        assert json.dumps(ROWS[1]["tools"][0]) in tokenizer.decode(expected[1])
        assert '"arguments": {"a": 0.5, "city": "Zürich"}' in tokenizer.decode(expected[1])
    else:
        expected = [templated(tokenizer, row["messages"], tools=row.get("tools")) for row in ROWS]
    for place, file in enumerate(files):
        own = read[place * len(ROWS) : (place + 1) * len(ROWS)]
        assert list(map(tokenizer.decode, own)) == list(map(tokenizer.decode, expected)) and own == expected, file
    sent = tiny.write_jsonl(Path("sent.jsonl"), [{"prompt": "?", "sent": json.dumps(as_openai(row))} for row in ROWS])
    assert saved_prompts(sample("endpoint", sent, len(ROWS), **model, **{"rollout.function": "own.py:ask"})) == expected


@pytest.mark.parametrize(
    ("tools", "message"),
    [('[{"name": "add", "param', "not valid JSON"), ([{"parameters": {}}], 'schema, with a "name"')],
)
def test_tools_that_cannot_be_read_are_refused(sample, tools, message):
    with pytest.raises(InputError, match=f'a.jsonl row 1: column "tools": .*{message}'):
        sample("run", tiny.write_jsonl(Path("a.jsonl"), [{"prompt": "a", "tools": tools}]), 1)


def test_each_row_is_read_by_its_own_columns_in_any_order_and_format(sample):
    rows = [{"question": "a", "label": "1"}, {"Prompt": "b", "solution": "2"}, {"problem": "c", "ground_truth": "3"}]
    pd.DataFrame(rows).to_csv("joined.csv", index=False)
    pd.DataFrame(rows).to_parquet("joined.parquet")
    files = [tiny.write_jsonl(Path(f"{step}.jsonl"), rows[::step]) for step in (1, -1)]
    sample("run", [*files, "joined.csv", "joined.parquet"], 12)
    seen = sorted(map(json.loads, Path("answers.jsonl").read_text().splitlines()))
    assert seen == sorted([["a", "1"], ["b", "2"], ["c", "3"]] * 4)


@pytest.mark.parametrize(
    ("rows", "place"),
    [
        ([{"prompt": "a"}, {"prompt": "b", "answer": "2"}], 1),
        ([{"prompt": "a", "answer": "1", "label": "easy"}, {"prompt": "b", "answer": "", "label": "hard"}], 2),
    ],
)
def test_a_row_that_lacks_its_answer_is_refused_wherever_it_stands(sample, rows, place):
    with pytest.raises(InputError, match=f'row {place}: column "answer" is empty'):
        sample("run", tiny.write_jsonl(Path("a.jsonl"), rows), 2)
