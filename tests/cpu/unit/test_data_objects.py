"""Data from Python and from `save_to_disk`, against the same data in a file."""

import io
import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import tiny
from PIL import Image

from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.data.columns import ColumnKeys
from rltrain.data.rows import read_object, read_rows
from rltrain.data.tasks import to_tasks
from rltrain.launch.inputs import read_inputs

ROWS = [
    {"prompt": [{"role": "user", "content": f"{n}?"}], "answer": n, "level": level, "note": note, "info": {"ids": [n]}}
    for n, level, note in [(7, 1, "é"), (8, None, None), (9, 3, "007")]
]


def read(data, split="train", **keys):
    return read_object(data, "data.train", split, None, ColumnKeys(**keys))


def typed(rows):
    """JSON tells 1 from 1.0 and from NumPy's 1, and None from NaN."""
    return json.dumps([row.values for row in rows], sort_keys=True)


def dataset():
    return datasets.Dataset.from_list(ROWS)


FORMS = {
    "list": lambda: ROWS,
    "NumPy values": lambda: [r | {"answer": np.int64(r["answer"]), "prompt": np.array(r["prompt"])} for r in ROWS],
    "columns": lambda: {name: [row[name] for row in ROWS] for name in ROWS[0]},
    "DataFrame": lambda: pandas.DataFrame(ROWS),
    "DataFrame with labels": lambda: pandas.DataFrame(ROWS, index=[5, 5, 2]),
    "DataFrame with a named index": lambda: pandas.DataFrame(ROWS).set_index("answer"),
    "DataFrame with nullable types": lambda: pandas.DataFrame(ROWS).convert_dtypes(),
    "DataFrame from Arrow": lambda: dataset().to_pandas(),
    "Dataset": dataset,
    "Dataset in NumPy's format": lambda: dataset().with_format("numpy"),
    "Dataset with hidden columns": lambda: dataset().add_column("x", [1, 2, 3]).with_format(columns=list(ROWS[0])),
    "reordered Dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0]),
    "DatasetDict": lambda: datasets.DatasetDict(test=dataset().take(1), train=dataset()),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_object_gives_the_rows_of_the_same_data_in_a_file(form):
    tiny.write_jsonl(Path("a.jsonl"), ROWS)
    assert typed(read(FORMS[form]())) == typed(read_rows("a.jsonl", "train", None)) == json.dumps(ROWS, sort_keys=True)


MIXED = [
    {"prompt": "a", "answer": 1, "x": {"p": 1}},
    {"prompt": [{"role": "user", "content": "b"}], "answer": 2.0, "x": {"q": None}, "y": [1, "2", 2**70]},
    {"prompt": "\ud800", "answer": "3", "x": float("inf")},
]


def test_rows_of_mixed_shapes_and_types_come_back_as_they_were():
    Path("a.json").write_text(json.dumps(MIXED))
    Path("a.jsonl").write_text("\n".join(map(json.dumps, MIXED)))
    for rows in (read(MIXED), read_rows("a.json", "train", None), read_rows("a.jsonl", "train", None)):
        assert repr([row.values for row in rows]) == repr(MIXED)


def test_bare_prompts_are_rows_of_one_column():
    prompts = ["a", [{"role": "user", "content": "b"}]]
    for data in (prompts, pandas.Series(prompts, index=[3, 1])):
        assert [row.values for row in read(data)] == [{"prompt": prompt} for prompt in prompts]
    assert read(np.array(["a"]), prompt="text")[0].values == {"text": "a"}


def test_a_frames_fractions_and_times_stay_what_they_are():
    day = datetime(2026, 1, 31)
    frame = pandas.DataFrame({"a": [1.0, 2.0], "b": [0.5, np.nan], "c": [day, None], 0: [np.datetime64(day, "ns")] * 2})
    rows = read(frame)
    assert rows[1].values == {"a": 2.0, "b": None, "c": None, "0": day} and type(rows[1].values["a"]) is float
    assert rows[0].values["b"] == 0.5 and read([{"c": np.datetime64(day, "ns")}])[0].values == {"c": day}


def test_a_datasets_transform_is_applied():
    data = dataset().with_transform(lambda batch: {"prompt": [f"Say {answer}" for answer in batch["answer"]]})
    assert [row.values for row in read(data)] == [{"prompt": f"Say {n}"} for n in (7, 8, 9)]


def test_a_row_is_a_copy_of_the_users():
    rows = [{"prompt": "a", "seen": []}]
    read(rows)[0].values["seen"].append(1)
    assert rows == [{"prompt": "a", "seen": []}]


def test_pictures_reach_the_task_from_a_list_a_frame_a_dataset_and_a_saved_one():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    rows = [{"prompt": "<image>?", "image": Image.fromarray(pixels)}]
    data = datasets.Dataset.from_list(rows)
    data.save_to_disk("saved")
    for source in (read(rows), read(pandas.DataFrame(rows)), read(data), read_rows("saved", "train", None)):
        [picture] = to_tasks(source, None, None)[0].messages[0]["images"]
        assert np.array_equal(Image.open(io.BytesIO(picture)), pixels)


def test_a_save_to_disk_folder_is_read_by_its_split():
    dataset().save_to_disk("one", num_shards=2)
    datasets.DatasetDict(train=dataset(), validation=dataset().take(1), hard=dataset().skip(2)).save_to_disk("many")
    cases = [("one", "train", ROWS), ("one", "test", ROWS), ("many", "train", ROWS), ("many/hard", "train", ROWS[2:])]
    for folder, split, rows in [*cases, ("many", "test", ROWS[:1]), ("many", "hard", ROWS[2:])]:
        assert typed(read_rows(folder, split, None)) == json.dumps(rows, sort_keys=True)
    with pytest.raises(InputError, match='many has no split "easy"; it has train, validation, hard'):
        read_rows("many", "easy", None)
    with pytest.raises(InputError, match="split=hard applies to a DatasetDict, but one holds one Dataset"):
        read_rows("one", "hard", None)
    next(Path("one").glob("*.arrow")).unlink()
    with pytest.raises(InputError, match=r"Cannot read one as a saved data set: .*Save or copy it again"):
        read_rows("one", "train", None)


@pytest.mark.parametrize("make", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_large_data_can_tell_the_kinds_of_rows_and_any_change(make):
    rows = [{"prompt": str(n), "data_source": "b" if n == 1500 else "a"} for n in range(2000)]
    source = read(make(rows))
    assert list(source.first_of_kind.values()) == [0, 1500]
    assert source.digest() == read(make(rows)).digest() != read(make([*rows[:-1], rows[0]])).digest()


REFUSED = {
    "is an IterableDataset, .* without streaming=True": lambda: read(dataset().to_iterable_dataset()),
    "not a generator. Make a list": lambda: read(row for row in ROWS),
    "has no rows": lambda: read(pandas.DataFrame({"prompt": []})),
    r"row 2 \(index 1\): expected named columns": lambda: read([ROWS[0], 4]),
    "lists of one length": lambda: read({"prompt": "abc", "answer": "xyz"}),
    'two columns called "a"': lambda: read(pandas.DataFrame([[1, 2]], columns=["a", "a"])),
    "split=hard applies to a DatasetDict": lambda: read(ROWS, "hard"),
    "subset=main applies to a Hub data set": lambda: read_object(ROWS, "data.train", "train", "main"),
    r'row 2 \(index y\): column "answer" is empty': lambda: to_tasks(
        read(pandas.DataFrame({"prompt": ["a", "b"], "answer": [1, np.nan]}, index=["x", "y"])), None, None
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_table_is_refused_with_the_setting_and_the_cause(message):
    with pytest.raises(InputError, match=message) as refusal:
        REFUSED[message]()
    assert "data.train" in str(refusal.value)


def test_files_and_lists_are_read_without_importing_datasets():
    Path("a.csv").write_text("prompt\na\n")
    code = (
        "import sys; from rltrain.data.rows import read_object, read_rows\n"
        "read_rows('a.csv', 'train', None)[0], read_object(['a'], 'data', 'train', None)[0]\n"
        "print('datasets' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("form", ["list", "columns", "DataFrame", "DatasetDict"])
def test_an_object_in_the_settings_becomes_the_runs_prompts(form):
    config = load_config({"model.path": "m", "env.id": "gsm8k", "data.train": FORMS[form]()})
    assert [prompt.task.row for prompt in read_inputs(config, Path("run")).train] == ROWS
