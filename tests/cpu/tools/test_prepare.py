"""`rltrain prepare`, on a few made-up problems in each data set's format."""

import csv
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from PIL import Image

from rlgym.text.gsm8k import Gsm8k
from rltrain import InputError
from rltrain.cli.tools import prepare as main
from rltrain.config.load import load_config
from rltrain.launch.inputs import read_inputs

TRAIN = [
    {"question": "Zoë buys 3 bags of 400 beads. How many beads?", "answer": "3 * 400 = <<3*400=1200>>1200\n#### 1,200"},
    {"question": "It is 2 degrees, and cools by 9. What is it now?", "answer": "2 - 9 = <<2-9=-7>>-7\n#### -7"},
    {"question": 'Halve $5, "exactly".\nWhat is left?', "answer": "5 / 2 = 2.5\n#### $2.50"},
    {"question": "What is a third of 1? Answer after ####.", "answer": "1/3"},
]
TEST = [{"question": "Ida has 4 figs and eats 4. How many remain?", "answer": "4 - 4 = 0\n#### 0"}]
TRUTHS = ["1200", "-7", "2.5", "1/3", "0"]


def source(train=TRAIN, test=TEST, suffix="jsonl", name="raw"):
    Path(name).mkdir(exist_ok=True)
    for split, rows in {"train": train, "test": test}.items():
        path = Path(name, f"{split}.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif suffix == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            tiny.write_jsonl(path, rows)
    return name


def prepared(folder="data/gsm8k"):
    return [row for split in ("train", "test") for row in pq.read_table(f"{folder}/{split}.parquet").to_pylist()]


def files(folder="data"):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def posed(*settings):
    inputs = read_inputs(load_config({"model.path": "m"}, settings), Path("run"))
    [held_out] = inputs.evaluation.values()
    return [*inputs.train, *held_out]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_files_have_verls_layout(suffix, capsys):
    main(["gsm8k", "--from", source(suffix=suffix)])
    places = [("train", 0), ("train", 1), ("train", 2), ("train", 3), ("test", 0)]
    for row, raw, truth, (split, index) in zip(prepared(), TRAIN + TEST, TRUTHS, places, strict=True):
        [message] = row.pop("prompt")
        assert message["role"] == "user" and message["content"].startswith(raw["question"])
        assert message["content"].count("####") == 1
        assert row == {
            "data_source": "openai/gsm8k",
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"split": split, "index": index, **raw},
        }
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ["train.parquet: 4 rows", "test.parquet: 1 row", "Cobbe et al., 2021", "MIT"]
    )


@pytest.mark.parametrize("folder", ["data/gsm8k", "2021", "it's, [é] #1"])
def test_the_printed_settings_give_the_raw_rows_prompts_and_scores(folder, capsys):
    main(["gsm8k", "--from", source(), "--to", folder])
    ours = posed(*shlex.split(capsys.readouterr().out.partition("Train with:")[2]))
    raw = posed("data.train=raw", "eval.datasets=[{name: gsm8k, path: raw}]", "env.id=gsm8k")
    assert [item.messages for item in ours] == [item.messages for item in raw]
    for items in (ours, raw):
        scores = [[Gsm8k().score(f"So #### {truth}", item.task) for truth in TRUTHS] for item in items]
        assert scores == [[float(row == column) for column in range(5)] for row in range(5)]


def test_the_default_source_is_the_hubs_main_subset(monkeypatch):
    """Only the download is replaced: the name is pointed at a data set repository on disk."""
    source(suffix="parquet", name="repository")
    splits = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    configs = [{"config_name": name, "data_files": splits} for name in ("main", "socratic")]
    Path("repository/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    places, real = {("openai/gsm8k", "main"): "repository"}, datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: real(places[a], a[1], **k, cache_dir="cache"))
    main(["gsm8k"])
    assert [row["reward_model"]["ground_truth"] for row in prepared()] == TRUTHS


def diagrams(colours):
    """Written by datasets itself, as on the Hub."""
    Path("raw").mkdir()
    kinds = {"images": datasets.List(datasets.Image()), "problem": datasets.Value("string")}
    features = datasets.Features(kinds | {"answer": datasets.Value("string")})
    for split, own in {"train": colours[:-1], "validation": ["black"], "test": colours[-1:]}.items():
        images = [[Image.new("RGBA", (5, 3), colour)] if colour else [] for colour in own]
        problems = [f"<image>Find {colour}." if colour else "Find x." for colour in own]
        columns = {"images": images, "problem": problems, "answer": [r"2 \sqrt { 5 }"] * len(own)}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"raw/{split}-00000-of-00001.parquet")
    return "raw"


def test_geo3k_has_verls_layout_and_poses_what_the_raw_rows_do(capsys):
    main(["geo3k", "--from", diagrams(["red", "lime", "blue"])])
    rows = prepared("data/geo3k")
    colours = [Image.open(io.BytesIO(image["bytes"])).getpixel((0, 0)) for row in rows for image in row["images"]]
    assert colours == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    truth, last = r"2 \sqrt { 5 }", rows[-1]
    assert (last["data_source"], last["reward_model"]["ground_truth"]) == ("hiyouga/geometry3k", truth)
    assert last["extra_info"] == {"split": "test", "index": 0, "answer": truth, "question": "<image>Find blue."}
    assert last["prompt"][0].keys() == {"role", "content"} and "boxed" in last["prompt"][0]["content"]
    credit, _, settings = capsys.readouterr().out.partition("Train with:")
    ours = posed(*shlex.split(settings))
    raw = posed("data.train=raw", "eval.datasets=[{name: geo3k, path: raw}]", "env.id=geo3k")
    assert [item.messages for item in ours] == [item.messages for item in raw] and "Lu et al., 2021" in credit
    main(["geo3k", "--from", "raw"])
    assert capsys.readouterr().out.count("already there") == 2


def test_a_geo3k_row_without_its_diagram_is_named():
    with pytest.raises(InputError, match='parquet row 2: column "images"'):
        main(["geo3k", "--from", diagrams(["red", None, "blue"])])


def test_a_second_run_keeps_what_is_there_and_adds_what_is_missing(capsys):
    main(["gsm8k", "--from", source()])
    rows = prepared()
    Path("data/gsm8k/test.parquet").unlink()
    before = files()
    main(["gsm8k", "--from", "raw"])
    assert before.items() < files().items() and prepared() == rows
    assert capsys.readouterr().out.count("already there") == 1


@pytest.mark.parametrize(
    ("name", "is_parquet", "message"),
    [
        ("test.parquet", True, "test.parquet is already there, with other content"),
        ("test.parquet", False, "test.parquet is already there, with other content"),
        ("test.parquet/part-0.parquet", True, "test.parquet is already there, with other content"),
        ("train.jsonl", False, "train.jsonl would be mistaken"),
        ("test-00000-of-00001.parquet", True, "00001.parquet would be mistaken"),
    ],
)
def test_other_data_in_the_folder_is_refused_and_left_alone(name, is_parquet, message):
    path = Path("data/gsm8k", name)
    path.parent.mkdir(parents=True)
    path.write_bytes(Path(source(suffix="parquet"), "test.parquet").read_bytes() if is_parquet else b"mine")
    before = files()
    with pytest.raises(InputError, match=message):
        main(["gsm8k", "--from", source(name="other")])
    assert files() == before


def test_a_full_disk_leaves_neither_file(monkeypatch):
    def write_table(table, path, real=pq.write_table):
        real(table, path)
        if "test" in path.name:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(pq, "write_table", write_table)
    with pytest.raises(InputError, match=r"Cannot write to data.gsm8k: .*No space left"):
        main(["gsm8k", "--from", source()])
    assert files() == {}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?", "answer": "Because."}, "the answer should be a number or end in"),
        ({"question": "Why?", "answer": "#### 1 or 2"}, "the answer should be a number or end in"),
        ({"question": "Why?", "answer": float("nan")}, 'column "answer"'),
        ({"question": "Why?"}, 'column "answer"'),
        ({"question": " ", "answer": "#### 1"}, 'column "question"'),
        ({"problem": "Why?", "answer": "#### 1"}, 'column "question"'),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(row, message):
    with pytest.raises(InputError, match=f"test.jsonl row 2: {message}"):
        main(["gsm8k", "--from", source(test=[*TEST, row])])
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: name. Usage: rltrain prepare gsm8k"),
        ("math", "invalid choice: 'math'"),
        ("gsm8k --into x", "unrecognized arguments: --into"),
        ("gsm8k --to", "--to: expected one argument"),
        ("gsm8k --from raw --to ''", "--to is empty"),
        ("gsm8k --from ''", "--from is empty"),
        ("gsm8k --from ./absent", "absent does not exist"),
        ("gsm8k --from raw/train.jsonl", "is one file"),
        ("gsm8k --from .", 'no file named for the split "train"'),
        ("gsm8k --from raw --to raw/train.jsonl", "Cannot write to"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    source()
    with pytest.raises(InputError, match=message):
        main(shlex.split(arguments))


def test_preparing_loads_no_torch():
    code = "import sys; from rltrain.cli.tools import prepare; prepare(sys.argv[1:]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "gsm8k", "--from", source()], text=True)
    assert printed.endswith("False\n") and len(prepared()) == 5
