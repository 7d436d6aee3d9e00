"""Pictures on their way from a data file to a task, and through saved rollouts."""

import base64
import io
import json
import pickle
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlgym
from rltrain import InputError
from rltrain.data.rows import read_rows
from rltrain.data.source import DataRow
from rltrain.data.tasks import env_of_source, to_tasks
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(seed, height=6, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def tasks(*rows, **settings):
    return to_tasks([DataRow(f"row {number}", row) for number, row in enumerate(rows, 1)], None, None, **settings)


def seen(picture, **settings):
    [content] = tasks({"prompt": "?", "image": picture}, **settings)[0].messages[0]["images"]
    return pixels(content)


A, B = (file_of(Image.fromarray(noise(seed))) for seed in (0, 1))


@pytest.mark.parametrize(
    "cell",
    [
        "a.png",
        Path("a.png"),
        '["a.png"]',
        A,
        [A],
        url(A),
        {"bytes": A, "path": "elsewhere.png"},
        [{"bytes": None, "path": "a.png"}],
        [{"image": "file://a.png"}],
        Image.fromarray(noise(0)),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_every_form_of_a_picture_gives_its_pixels_and_leaves_the_row_light(cell):
    Path("a.png").write_bytes(A)
    [task] = tasks({"prompt": "What is it?", "images": cell, "level": 3})
    [message] = task.messages
    assert message["content"] == "<image>What is it?" and np.array_equal(pixels(*message["images"]), noise(0))
    assert task.row["level"] == 3 and len(pickle.dumps(task.row)) < len(A)


def test_a_path_starts_at_the_data_file_and_else_at_the_working_folder():
    Path("set").mkdir()
    for name, content in {"set/a.png": A, "a.png": B, "b.png": B}.items():
        Path(name).write_bytes(content)
    rows = [{"prompt": "none"}, {"prompt": "<image> or <image>?", "meta": {"files": ["a.png", "b.png"]}}]
    Path("set/train.json").write_text(json.dumps(rows))
    plain, pictured = to_tasks(read_rows("set", "train", None), None, None, "meta.files")
    assert plain.messages == [{"role": "user", "content": "none"}] and pictured.messages[0]["images"] == [A, B]


def test_pictures_go_to_the_messages_that_have_their_marks():
    chat = [{"role": role, "content": text} for role, text in [("system", "s"), ("user", "u"), ("user", "v")]]
    marked = [chat[0] | {"content": "<image>s"}, chat[1], chat[2] | {"content": "v <image>"}]
    first, second, blank = tasks(
        *({"prompt": p, "images": i} for p, i in [(marked, [A, B]), (chat, [A, B]), (chat, "")])
    )
    assert first.messages == [marked[0] | {"images": [A]}, chat[1], marked[2] | {"images": [B]}]
    assert second.messages == [chat[0], {"role": "user", "content": "<image><image>u", "images": [A, B]}, chat[2]]
    assert blank.messages == chat


def test_lists_of_parts_become_text_with_marks():
    parts = [{"type": "image"}, {"type": "text", "text": " or "}, {"type": "image_url", "image_url": {"url": url(B)}}]
    chat = [{"role": "system", "content": [{"type": "text", "text": "s"}]}, {"role": "user", "content": parts}]
    pq.write_table(pa.Table.from_pylist([{"prompt": chat, "images": [A]}]), "a.parquet")  # Fills each part with nulls.
    [task] = to_tasks(read_rows("a.parquet", "train", None), None, None)
    texts = [{"role": "system", "content": "s"}, {"role": "user", "content": "<image> or <image>"}]
    assert task.messages == [texts[0], texts[1] | {"images": [A, B]}]
    assert task.row == {"prompt": texts, "images": None}
    assert tasks({"prompt": task.messages})[0].messages == task.messages


def test_a_picture_is_turned_upright_laid_on_white_and_never_enlarged():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    assert np.array_equal(seen(file_of(Image.fromarray(noise(0)), exif=exif)), np.rot90(noise(0), -1))
    clear = Image.fromarray(np.array([[[0, 0, 0, 0], [9, 8, 7, 255]]], np.uint8))
    assert seen(file_of(clear)).tolist() == [[[255, 255, 255], [9, 8, 7]]]
    assert seen(file_of(Image.new("RGB", (1, 1)), transparency=(0, 0, 0))).tolist() == [[[255, 255, 255]]]
    deep = Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16))
    assert seen(file_of(deep))[0, :, 0].tolist() == [0, 100, 255]
    assert [seen(A, max_image_side=side).shape for side in (4, 100)] == [(3, 4, 3), (6, 8, 3)]


@pytest.mark.parametrize("cell", ["python:3.12", 7, None, [], {"id": 1}, "http://127.0.0.1:9/a.png"])
def test_a_column_that_is_only_called_image_leaves_a_text_run_alone(cell):
    first, second = tasks({"prompt": "Fix it.", "image": cell}, {"prompt": "What is SVG's <image>?"})
    assert first.messages == [{"role": "user", "content": "Fix it."}] and first.row["image"] == cell
    assert second.messages == [{"role": "user", "content": "What is SVG's <image>?"}]


@pytest.mark.parametrize(
    ("prompt", "cell", "message"),
    [
        ("<image><image>", A, "2 <image> marks to fill, but the row has 1 image"),
        ("<image>", [A, B], "1 <image> mark to fill, but the row has 2 images"),
        ("<image>", None, "the row has 0 images"),
        ("?", [A, b"text"], "image 2: it is no image file"),
        ("?", A[:-60], "image 1: OSError"),
        ("?", "absent.png", "there is no file absent.png in"),
        ("?", "data:image/png;base64,A", "not valid base64"),
        ("?", "http://127.0.0.1:9/a.png", "none is fetched"),
        ("?", 7, "not 7"),
        ([{"role": "user", "content": [{"type": "video"}]}], None, "a text or an image, not .*video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_names_its_row(prompt, cell, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        tasks({"prompt": "?", "image": A}, {"prompt": prompt, "image": cell})


def test_an_image_key_that_names_no_column_is_refused():
    with pytest.raises(InputError, match=r'data.image_key is "foto".*Did you mean photo'):
        tasks({"prompt": "?", "photo": A}, image_key="foto")


def test_a_hub_data_sets_pictures_are_not_decoded_or_fetched(monkeypatch):
    cells = [[{"bytes": A, "path": None}], [{"bytes": None, "path": "http://127.0.0.1:9/a.png"}]]
    features = datasets.Features({"images": datasets.List(datasets.Image()), "problem": datasets.Value("string")})
    table = datasets.Dataset.from_dict({"images": cells, "problem": ["a", "b"]}, features)
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: table)
    rows = read_rows("some/name", "train", None)
    assert [row.values for row in rows] == [{"problem": "a", "images": cells[0]}, {"problem": "b", "images": cells[1]}]


def test_verls_data_source_names_the_environment():
    rows = [DataRow("", {"data_source": name}) for name in ("hiyouga/geometry3k", "openai/gsm8k", "mine")]
    assert [env_of_source(row) for row in rows] == ["geo3k", "gsm8k", None]


def test_saved_rollouts_keep_pictures_segments_and_stop_reasons():
    def segment(*images):
        return Segment([1, 2, 3, 4], [False, True, False, True], [0, -1, 0, -2], [-1, 0, -1, 1], images=images)

    large = file_of(Image.fromarray(noise(2, 1024, 1024)))
    saved = [
        Trajectory([segment(large), segment(), segment(B, A)], 1.0, reason, group=0, row=0) for reason in StopReason
    ]
    rollout_files.write(Path("a.parquet"), saved, None, 1.0)
    assert rollout_files.read(Path("a.parquet")) == saved
    assert Path("a.parquet").stat().st_size < 1.5 * len(large)
    rollout_files.write(Path("b.parquet"), [Trajectory([segment()], 1.0, StopReason.STOP, 0, 0)], None, 1.0)
    assert "images" not in pq.read_schema("b.parquet").names


@pytest.mark.parametrize(
    ("response", "score", "accuracy", "form"),
    [
        (r"<think>so</think> It is \boxed{\sqrt{20}}.", 1.0, 1, 1),
        (r"\boxed{2\sqrt{5}}", 0.9, 1, 0),
        (r"<think>\boxed{2\sqrt{5}}</think> That is it.", 0.0, 0, 0),
        (r"<think>\boxed{2\sqrt{5}}</think> No: \boxed{4}", 0.1, 0, 1),
        (r"<think>so</think> #### 2\sqrt{5}", 0.0, 0, 0),
        (r"<think>so</think> \boxed{2\sqrt{5}", 0.0, 0, 0),
    ],
)
def test_geo3k_weighs_the_boxed_answer_and_the_format(response, score, accuracy, form):
    given = rlgym.make("geo3k").score(response, rlgym.Task([], r"2 \sqrt { 5 }"))
    assert given == {"score": score, "accuracy": accuracy, "format": form}
