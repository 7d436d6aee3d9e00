"""The offline readers' guards and errors that need only NumPy. tests/libraries has each format's contract."""

import collections
import gzip
import io
import os
import pickle
import re
import sys
import tarfile

import numpy as np
import pytest

from rlgym.offline.episode import DataError, Episode
from rlgym.offline.npy import read_arrays
from rlgym.offline.registry import FORMATS, read_episodes, read_spaces


def arrays(steps=3):
    return {
        "observations": np.arange(steps + 1, dtype=np.uint8)[:, None, None, None] * np.ones((3, 2, 2), np.uint8),
        "actions": np.arange(steps)[:, None],
        "rewards": np.arange(steps)[:, None] / 2,
        "dones": np.arange(steps) == steps - 1,
    }


def pickled(value):
    np.save(stream := io.BytesIO(), value)
    return stream.getvalue()


def archived(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def refused(source, message):
    with pytest.raises(DataError, match=message):
        list(read_episodes(source))


class Calls:
    """Unpickling it calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("source", ["data/expert", "csv:data", "minari:", "minari"])
def test_a_source_without_a_format_and_a_path_lists_the_formats(source):
    with pytest.raises(DataError, match=r"should be format:path.*atari_dqn, d4rl"):
        read_episodes(source)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("read", [read_episodes, read_spaces])
def test_a_missing_path_is_named_at_once(tmp_path, name, read):
    with pytest.raises(DataError, match=re.escape(f"{tmp_path / 'absent'} does not exist")):
        read(f"{name}:{tmp_path / 'absent'}")


def test_an_option_that_the_format_lacks_is_refused(tmp_path):
    refused(f"openx:{tmp_path}?spilt=val", 'no option "spilt". It has: split')
    refused(f"minari:{tmp_path}?split=val", 'no option "split". It has: none')


@pytest.mark.parametrize(
    ("name", "module"), [("d4rl", "h5py"), ("roboset", "h5py"), ("vd4rl", "h5py"), ("openx", "tfrecord")]
)
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "features.json").write_text("{}")
    (tmp_path / "data").touch()
    refused(f"{name}:{tmp_path / 'data'}", rf"needs {module}.*uv sync --extra offline")


def test_an_episode_has_one_observation_more_than_it_has_steps():
    with pytest.raises(ValueError, match=r"observations\.arm has 2 rows, but an episode of 2 steps needs 3"):
        Episode({"arm": np.zeros(2)}, np.zeros(2), np.zeros(2, np.float32), False)


def test_files_are_read_in_the_order_of_their_numbers_and_only_when_asked_for(tmp_path):
    for number, steps in (1, 4), (2, 0), (10, 2):
        np.savez(tmp_path / f"episode_{number}.npz", **arrays(steps))
    (tmp_path / "._episode_1.npz").touch()
    (tmp_path / "episode_11.npz").write_text("damaged")
    episodes = read_episodes(f"gen_dgrl:{tmp_path}")
    assert [len(next(episodes)), len(next(episodes))] == [4, 2]
    with pytest.raises(DataError, match=r"episode_11\.npz cannot be read"):
        next(episodes)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (arrays(0), "holds no episode with a step"),
        (arrays() | {"actions": np.zeros(2)}, "actions has 2 rows"),
        (arrays() | {"observations": np.full((4, 3, 2, 2), 0.5)}, "should be pixels"),
        ({"image": np.zeros(3)}, "has no 'observations'"),
    ],
)
def test_arrays_that_make_no_episode_are_refused(tmp_path, saved, message):
    np.savez(tmp_path / "one.npz", **saved)
    refused(f"gen_dgrl:{tmp_path / 'one.npz'}", rf"one\.npz.*{message}")


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)])
def test_a_pickled_dict_is_read_as_numpy_reads_it(kind):
    values = {
        "by_column": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "big_endian": np.arange(3, dtype=">i4"),
        "text": np.array(["left", "up"]),
        "list": [np.ones(2, np.float16), np.zeros(2, np.float16)],
        "scalar": np.bool_(True),
        "seed": 7,
    }
    content = pickled(kind(values))
    ours, theirs = read_arrays(content), np.load(io.BytesIO(content), allow_pickle=True).item()
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        np.testing.assert_array_equal(ours[key], value)
        assert ours[key].dtype.name == np.asarray(value).dtype.name


def test_a_pickle_from_numpy_1_is_read():
    content = pickled({})
    header = content[: content.index(b"\n") + 1]
    old = pickle.dumps(np.array(arrays(), object), protocol=3).replace(b"numpy._core", b"numpy.core")
    np.testing.assert_array_equal(read_arrays(header + old)["rewards"], arrays()["rewards"])


@pytest.mark.parametrize("container", ["npy", "npz", "archive", "gz"])
def test_a_pickle_that_calls_a_function_is_refused_and_runs_nothing(tmp_path, container):
    marker = tmp_path / "ran"
    call = np.array(Calls(os.mkdir, str(marker)), object)
    source = f"gen_dgrl:{tmp_path}"
    if container == "npy":
        np.save(tmp_path / "one.npy", arrays() | {"extra": call})
    elif container == "npz":
        np.savez(tmp_path / "one.npz", **arrays(), extra=call)
    elif container == "archive":
        source = f"gen_dgrl:{archived(tmp_path / 'all.tar.xz', {'one.npy': pickled(call)}, 'w:xz')}"
    else:
        (tmp_path / "$store$_action_ckpt.0.gz").write_bytes(gzip.compress(pickled(call)))
        source = f"atari_dqn:{tmp_path}"
    refused(source, r"its pickle names \w+\.mkdir|Object arrays cannot be loaded")
    assert not marker.exists()
    np.load(io.BytesIO(pickled(call)), allow_pickle=True)
    assert marker.exists()


def test_a_pickle_cannot_call_numpy_either(tmp_path):
    with pytest.raises(ValueError, match=r"names numpy\S*\.save"):
        read_arrays(pickled({"a": Calls(np.save, str(tmp_path / "ran.npy"), 1)}))
    with pytest.raises(ValueError, match="in a way that"):
        read_arrays(pickled({"a": Calls(np.ndarray, (1,), "O", bytes(8))}))
    assert not list(tmp_path.iterdir())


def test_an_archive_is_read_in_place_whatever_its_members_are_called(tmp_path, monkeypatch):
    (inside := tmp_path / "inside").mkdir()
    monkeypatch.chdir(inside)
    members = {"../up.npy": pickled(arrays(2)), "README": b"text", str(tmp_path / "root.npy"): pickled(arrays(3))}
    archive = archived(inside / "all.tar.xz", members, "w:xz")
    assert [(e.info["name"], len(e)) for e in read_episodes(f"gen_dgrl:{archive}")] == [("up", 2), ("root", 3)]
    assert set(tmp_path.rglob("*")) == {inside, archive}


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    np.save(tmp_path / "outside.npy", arrays())
    link = tarfile.TarInfo("one.npy")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside.npy")
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.addfile(link)
    refused(f"gen_dgrl:{tmp_path / 'all.tar'}", r"one\.npy in .*all\.tar.*links are not followed")


def test_an_archive_that_is_cut_between_members_is_refused(tmp_path):
    path = archived(tmp_path / "all.tar", {"a.npy": pickled(arrays()), "b.npy": pickled(arrays())})
    with tarfile.open(path) as archive:
        cut = archive.getmember("b.npy").offset
    os.truncate(path, cut)
    refused(f"gen_dgrl:{path}", r"all\.tar.*cut short")
