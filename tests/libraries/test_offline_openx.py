"""RLDS records in the layout of TensorFlow Datasets' serialiser, framed by the tfrecord package's writer."""

import io
import json
import zlib

import numpy as np
import pytest
from episode_contract import Balance, EpisodeContract, assert_refused, assert_same, play
from PIL import Image

from rlgym.offline.registry import read_episodes

tfrecord = pytest.importorskip("tfrecord")
pytestmark = pytest.mark.library("openx")


def shape_of(values):
    return {"dimensions": [str(size) for size in values.shape[1:]]} if values.ndim > 1 else {}


def tensor(values, encoding="none"):
    """A field's description, and its values with their kind of list."""
    values = np.asarray(values)
    described = {"tensor": {"shape": shape_of(values), "dtype": values.dtype.name, "encoding": encoding}}
    if encoding != "none":
        return described, ([(zlib.compress if encoding == "zlib" else bytes)(v.tobytes()) for v in values], "byte")
    if values.dtype.kind == "f":
        return described, (values.ravel().tolist(), "float")
    return described, (values.ravel().astype(int).tolist(), "int")


def text(values):
    return {"text": {}}, ([value.encode() for value in values], "byte")


def image(values, encoding="PNG"):
    encoded = []
    for frame in values.view(np.uint8) if values.dtype == np.float32 else values:
        Image.fromarray(frame.squeeze()).save(stream := io.BytesIO(), encoding)
        encoded.append(stream.getvalue())
    return {"image": {"shape": shape_of(values), "dtype": values.dtype.name}}, (encoded, "byte")


def flattened(tree, name, fields):
    if not isinstance(tree, dict):
        fields[name] = tree[1]
        return tree[0]
    parts = {key: flattened(part, f"{name}/{key}".lstrip("/"), fields) for key, part in tree.items()}
    described = {"featuresDict": {"features": parts}}
    return {"sequence": {"feature": described, "length": "-1"}} if name == "steps" else described


def write(folder, shards, split="train"):
    folder.mkdir(exist_ok=True)
    for i, shard in enumerate(shards):
        file = folder / f"cart-{split}.tfrecord-{i:05}-of-{len(shards):05}"
        writer = tfrecord.TFRecordWriter(str(file))
        for episode in shard:
            (folder / "features.json").write_text(json.dumps(flattened(episode, "", fields := {})))
            writer.write(fields)
        writer.close()
    splits = [{"name": split, "shardLengths": [str(len(shard)) for shard in shards]}]
    (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    return file


def record(one, **replaced):
    last = np.r_[False, one.ends()]
    steps = {
        "observation": tensor(one.observations) if one.observations.ndim == 2 else image(one.observations),
        "action": tensor(np.concatenate([one.actions, np.ones_like(one.actions[:1])])),
        "reward": tensor(np.r_[one.rewards, 0].astype(np.float32)),
        "is_first": tensor(last[::-1]),
        "is_last": tensor(last),
        "is_terminal": tensor(last & one.terminated),
        "language_instruction": text(["hold the pole upright ↑"] * len(last)),
    }
    return {"steps": steps | replaced, "episode_metadata": {"episode_id": tensor(np.int32([one.seed]))}}


@pytest.fixture(scope="module")
def one():
    return play(Balance(), 3)


class TestOpenX(EpisodeContract):
    copies = 3

    def make_env(self):
        return Balance(pixels=True)

    def write(self, folder, played):
        records = [record(one) for one in played]
        return f"openx:{folder}", write(folder / "1.0.0", [records[:5], records[5:]])


def test_the_last_rows_reward_goes_to_the_last_step_and_its_action_is_kept(tmp_path, one):
    success = tensor(np.r_[one.rewards, 7].astype(np.float32))
    (episode,) = read_episodes(f"openx:{write(tmp_path, [[record(one, reward=success)]])}")
    np.testing.assert_allclose(episode.rewards, [*one.rewards[:-1], one.rewards[-1] + 7], rtol=1e-6)
    assert episode.info["instruction"] == "hold the pole upright ↑"
    assert episode.info["last_reward"] == 7 and episode.info["last_action"].tolist() == [1, 1]
    assert episode.info["episode_metadata"] == {"episode_id": 3}


def test_a_clipped_episode_is_not_terminated(tmp_path, one):
    never = tensor(np.zeros(len(one.observations), bool))
    (episode,) = read_episodes(f"openx:{write(tmp_path, [[record(one, is_last=never, is_terminal=never)]])}")
    assert not episode.terminated
    np.testing.assert_array_equal(episode.actions, one.actions)


def test_each_kind_of_field_comes_back_as_it_was(tmp_path, one):
    random, rows = np.random.default_rng(0), len(one.observations)
    values = {
        "depth": random.random((rows, 5, 6, 1), np.float32),
        "millimetres": random.integers(0, 2**16, (rows, 5, 6, 1), np.uint16),
        "grey": random.integers(0, 256, (rows, 5, 6, 1), np.uint8),
        "jpeg": np.full((rows, 8, 8, 3), 128, np.uint8),
        "zlib": random.random((rows, 2, 3)),
        "bytes": random.integers(-9, 9, (rows, 4), np.int16),
        "counts": random.integers(-9, 9, (rows, 2, 2), np.int32),
        "natural_language_instruction": np.array(["go"] * rows),
    }
    fields = {name: image(values[name]) for name in ("depth", "millimetres", "grey")}
    fields |= {name: tensor(values[name], name) for name in ("zlib", "bytes")}
    fields |= {"jpeg": image(values["jpeg"], "JPEG"), "counts": tensor(values["counts"])}
    fields |= {"natural_language_instruction": text(["go"] * rows)}
    action = {"arm": {"open": tensor(np.arange(rows) % 2 == 0)}}
    (episode,) = read_episodes(f"openx:{write(tmp_path, [[record(one, observation=fields, action=action)]])}")
    for name, expected in values.items():
        np.testing.assert_array_equal(episode.observations[name], expected, strict=True)
    assert_same(episode.actions, {"arm": {"open": np.arange(rows - 1) % 2 == 0}})
    assert episode.info["instruction"] == "go"


def test_the_split_is_train_unless_another_is_named(tmp_path, one):
    write(tmp_path, [[record(one)] * 2], "val")
    assert_refused(f"openx:{tmp_path}", tmp_path, 'no shard of the split "train".* val')
    shard = write(tmp_path, [[record(one)]])
    assert [len(list(read_episodes(f"openx:{tmp_path}{option}"))) for option in ("", "?split=val")] == [1, 2]
    assert_refused(f"openx:{shard}?split=val", shard, "no split to choose")


def test_a_missing_shard_is_refused_and_the_others_can_be_named(tmp_path, one):
    last = write(tmp_path, [[record(one)]] * 2)
    (tmp_path / "cart-train.tfrecord-00000-of-00002").unlink()
    assert_refused(f"openx:{tmp_path}", tmp_path, "1 of the 2 train shards")
    assert len(list(read_episodes(f"openx:{last}"))) == 1


def test_a_flipped_bit_is_noticed(tmp_path, one):
    content = bytearray((file := write(tmp_path, [[record(one)]])).read_bytes())
    content[content.index(one.observations[2].tobytes())] ^= 1
    file.write_bytes(content)
    assert_refused(f"openx:{file}", file, "checksum")


def test_a_picture_goes_to_no_decoder_but_jpeg_and_png(tmp_path, one):
    pictures = image(np.zeros((len(one.observations), 4, 4, 3), np.uint8), "BMP")
    file = write(tmp_path, [[record(one, observation=pictures)]])
    assert_refused(f"openx:{file}", file, "neither JPEG nor PNG")


def test_a_field_that_cannot_be_decoded_is_named(tmp_path, one):
    sound = {"pythonClassName": "features.Audio", "audio": {}}, ([1], "int")
    file = write(tmp_path, [[record(one, sound=sound)]])
    assert_refused(f"openx:{file}", file, "steps/sound is of the kind Audio")
