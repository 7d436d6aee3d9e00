import csv
import json
from pathlib import Path

import datasets
import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.config.schema.data import ChatConfig
from rltrain.data.order import Order
from rltrain.data.rows import read_rows
from rltrain.data.tasks import to_tasks
from rltrain.launch.inputs import read_inputs
from rltrain.models.chat import Chat

ROWS = [{"question": 'a, "b"\nc?', "answer": "007"}, {"question": "[é]", "answer": "NA"}]


def user(text):
    return [{"role": "user", "content": text}]


def read(path, prompt_key=None, answer_key=None, split="train"):
    return [(t.messages, t.answer) for t in to_tasks(read_rows(str(path), split, None), prompt_key, answer_key)]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        tiny.write_jsonl(path, rows)
    return path


@pytest.mark.parametrize("as_messages", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv", "tsv"])
def test_every_format_gives_the_same_tasks_from_text_or_messages(tmp_path, suffix, as_messages):
    rows = [{**row, "question": user(row["question"])} for row in ROWS] if as_messages else ROWS
    assert read(write(tmp_path / f"data.{suffix}", rows)) == [(user(row["question"]), row["answer"]) for row in ROWS]


def test_a_folder_gives_the_files_of_its_split(tmp_path):
    for name, row in [("train-00000-of-00002", 0), ("train-00001-of-00002", 1), ("validation", 1), ("train_old", 0)]:
        write(tmp_path / f"{name}.parquet", [ROWS[row]])
    assert [answer for _, answer in read(tmp_path)] == ["007", "NA"]
    assert [answer for _, answer in read(tmp_path, split="test")] == ["NA"]


def test_a_hub_name_loads_its_subset_and_split(monkeypatch, tmp_path):
    """Only the download is replaced: the name is pointed at a data set repository on disk."""
    (tmp_path / "repository").mkdir()
    for split, row in zip(("train", "test"), ROWS, strict=True):
        write(tmp_path / f"repository/{split}.parquet", [row])
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": name, "data_files": files} for name in ("main", "other")]})
    (tmp_path / "repository/README.md").write_text(f"---\n{card}\n---\n")
    places, real = {"some/set": "repository"}, datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: real(places[name], *a, **k, cache_dir="cache"))
    assert [row.values for row in read_rows("some/set", "test", "main")] == ROWS[1:]
    with pytest.raises(InputError, match="Set `subset`"):
        read_rows("some/set", "train", None)
    (tmp_path / "repository/test.parquet").write_bytes((tmp_path / "repository/test.parquet").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"magic bytes.*If its copy is damaged, delete"):
        read_rows("some/set", "test", "other")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (httpx.RemoteProtocolError("peer closed connection"), "peer closed connection.*run the same command again"),
        (OSError(28, "No space left on device"), "No space left on device.*HF_HOME chooses another place"),
    ],
)
def test_a_failed_download_says_what_to_do(monkeypatch, error, advice):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(InputError, match=f"some/set is not on disk.*{advice}"):
        read_rows("some/set", "train", None)


def posed(rows, **settings):
    config = load_config({"model.path": "m", "data.train": write(Path("a.parquet"), rows), **settings})
    return read_inputs(config, Path("run")).train


def test_skyrls_env_class_chooses_the_environment_or_is_refused_by_name():
    row = {"data_source": "openai/gsm8k", "prompt": user("a"), "reward_spec": {"method": "rule", "ground_truth": "4"}}
    rows = [row | {"env_class": name} for name in ("gsm8k", "aime", "text2sql")]
    assert [(item.env, item.task.answer) for item in posed(rows[:2])] == [("gsm8k", "4"), ("math", "4")]
    with pytest.raises(InputError, match='row 3: no environment here is the same as env_class "text2sql"'):
        posed(rows)
    own = posed(rows, **{"data.env_key": "env_class", "env.named": {"aime": "math", "text2sql": "compare"}})
    assert [item.env for item in own] == ["gsm8k", "aime", "text2sql"]


@pytest.mark.parametrize("column", ["label", "solution"])
def test_slimes_and_trls_answers_keep_their_type_and_may_be_missing(column, caplog):
    rows = [{"prompt": "a", column: answer, "metadata": {"level": 2}} for answer in (4, None)]
    tasks = [item.task for item in posed(rows, **{"reward.function": f"{tiny.REWARDS}:digits"})]
    assert [task.answer for task in tasks] == [4, None] and [task.row for task in tasks] == rows
    assert f'a.parquet row 2: column "{column}" is empty, as in 1 of 2' in caplog.text and "as numbers" in caplog.text
    assert posed(rows[:1], **{"env.id": "gsm8k"})[0].task.answer == 4
    with pytest.raises(InputError, match="row 2: the answer should be a number"):
        posed(rows, **{"env.id": "gsm8k"})


def test_a_prompt_may_hold_an_earlier_tool_call_without_text():
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    chat = [*user("a"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "f", "content": "2"}]
    assert read(write(Path("a.parquet"), [{"prompt": chat}]))[0][0] == [chat[0], chat[1] | {"content": ""}, chat[2]]


def test_verls_layout_and_raw_gsm8k_train_as_they_come(train, tmp_path, capsys):
    raw = [{"question": f"{n} a?", "answer": f"{n} = <<{n}={n}>>{n}\n#### {n}"} for n in range(4)]
    verl = [
        {
            "data_source": "openai/gsm8k",
            "prompt": user(f"{n} a? ####"),
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"split": "train", "index": n, **row},
        }
        for n, row in enumerate(raw)
    ]
    assert [answer for _, answer in read(write(tmp_path / "verl.parquet", verl))] == list("0123")
    write(tmp_path / "raw.jsonl", raw)
    for name, env in [("verl.parquet", None), ("raw.jsonl", "gsm8k")]:
        rows = tiny.read_metrics(train(f"{name}_run", **{"data.train": name, "env.id": env, "reward.function": None}))
        assert [row["reward/unscored"] for row in rows] == [0, 0, 0]
    assert "<user>0 a? ####<end><assistant>" in capsys.readouterr().out
    rows = tiny.read_metrics(train(**{"data.train": "verl.parquet", "reward.function": f"{tiny.REWARDS}:verl_style"}))
    assert rows[0]["reward/source"] == len("openai/gsm8k")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl row 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"other": "b"}', 'row 2: column "prompt" is empty'),
        ("a.jsonl", '{"text": "a"}', 'no prompt among the columns "text". Set data.prompt_key'),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "list of messages"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}]}', "ends with an assistant message"),
        ("a.jsonl", '"a"', "expected named columns"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "[{]", "Cannot read"),
        ("a.csv", "prompt,answer\na,1\nb,\n", 'a.csv row 3: column "answer" is empty'),
        ("a.csv", "prompt,answer\na,b,1\n", "row 2: 3 cells under 2 headings"),
        ("a.csv", "prompt,prompt\na,b\n", 'two columns called "prompt"'),
        ("a.parquet", "text", "Cannot read"),
        ("a.docx", "", "should end in .jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_its_row_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="latin-1")
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_named_columns_win_and_a_misspelt_one_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "text": "b", "answer": 1, "meta": {"gold": 0}}])
    assert read(path, "text", "meta.gold") == [(user("b"), 0)]
    with pytest.raises(InputError, match="Did you mean text"):
        read(path, "txt")


def render(messages, has_template=True, **settings):
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE if has_template else None)
    chat = Chat(tokenizer, ChatConfig(**settings), frozenset({tiny.END}))
    return chat.decode(chat.encode(messages))


def test_chat_settings_shape_the_prompt_and_the_start_token_comes_once(tmp_path):
    own_system = [{"role": "system", "content": "c"}, *user("a")]
    (tmp_path / "t.jinja").write_text("b{{ messages[0].content }}")
    assert render(user("a")) == "<s><user>a<end><assistant>"
    assert render(user("a"), system_prompt="b") == "<s><system>b<end><user>a<end><assistant>"
    assert render(own_system, system_prompt="b") == "<s><system>c<end><user>a<end><assistant>"
    assert render(user("a"), template_args={"enable_thinking": False}).endswith("<assistant>.")
    assert render(user("a"), template="t.jinja") == render(user("a"), template="b{{ messages[0].content }}") == "ba"
    assert render(own_system, has_template=False) == "<s>c\n\na"
    with pytest.raises(InputError, match="never reads it"):
        render(user("a"), template_args={"enable_thinkin": False})
    with pytest.raises(ValueError, match=r"leaves chat\.system_prompt out"):
        render(user("a"), system_prompt="b", template="{{ messages[-1].content }}")
    with pytest.raises(InputError, match="neither a file nor"):
        render(user("a"), template="missing.jinja")


def test_a_reward_sees_no_end_token_and_nothing_past_a_stop_string():
    chat = Chat(tiny.make_tokenizer(), ChatConfig(), frozenset({tiny.END, 21}))
    assert chat.response_text([16, 17, 21], ()) == chat.response_text([16, 17, tiny.END], ()) == "ab"
    assert chat.response_text([16, 17, 18, 19], ("d", "bc")) == "abc"


@pytest.mark.parametrize("env", [None, "gsm8k"])
def test_a_question_trains_the_same_as_text_and_as_messages_and_is_shown(train, tmp_path, capsys, env):
    shown = []
    for name, prompt in [("text", "ab?"), ("messages", user("ab?"))]:
        data = write(tmp_path / f"{name}.jsonl", [{"prompt": prompt, "answer": 1}])
        train(name, **{"data.train": data, "env.id": env, "chat.system_prompt": "h"})
        shown.append([line for line in capsys.readouterr().out.splitlines() if line.startswith("  | ")])
    tiny.assert_same_run("text", "messages")
    assert shown[0] == shown[1] and shown[0][0].startswith("  | <s><system>h<end><user>ab?")


def test_the_length_limit_applies_to_the_rendered_prompt_and_rows_keep_their_numbers(train, tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [{"prompt": "a" * length} for length in (5, 4, 9, 1)])
    folder = train(**{"data.train": data, "data.max_prompt_tokens": 8, "rollout.save": True})
    assert set(pq.read_table(folder / "rollouts/step_1.parquet")["row"].to_pylist()) == {1, 3}
    assert "left out 2 of 4 rows" in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "size"), [(10, 4), (3, 8), (6, 3)])
@pytest.mark.parametrize("wraps", [False, True])
def test_each_epoch_takes_every_row_once(rows, size, wraps):
    def taken(seed=0, shuffle=True):
        order = Order(rows, size, seed, shuffle, wraps)
        return [row for step in range(1, 3 * order.steps_per_epoch + 1) for row in order.batch(step)][: 3 * rows]

    epochs = [taken()[start : start + rows] for start in range(0, 3 * rows, rows)]
    assert len(taken()) == 3 * rows and all(sorted(epoch) == list(range(rows)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 1 and taken() != taken(seed=1)
    assert taken(shuffle=False) == list(range(rows)) * 3


def test_epochs_decide_the_length_unless_steps_do(train):
    settings = {"data.epochs": 2, "rollout.prompts_per_step": 10, "rollout.group_size": 2}
    assert [row["samples"] for row in tiny.read_metrics(train("a", **settings, **{"trainer.steps": None}))] == [
        20,
        4,
    ] * 2
    assert [row["samples"] for row in tiny.read_metrics(train("b", **settings, **{"trainer.steps": 4}))] == [20] * 4
