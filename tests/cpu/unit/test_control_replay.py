import copy
import json
import math
import pickle
import random
import sys
import zlib

import gymnasium
import pytest
import torch
from replay_oracle import History, held, numbered, rows_of
from torch._dynamo.testing import CompileCounter

from rlgym.trees import map_leaves
from rltrain import InputError, PrioritizedReplayBuffer, ReplayBuffer

both = pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
either_tree = pytest.mark.usefixtures("_either_tree")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "tensors"])
def _either_tree(request, monkeypatch):
    """Tensor operations are what runs on a GPU, in compiled code and without Numba."""
    if request.param == "tensors":
        monkeypatch.setitem(sys.modules, "rltrain.control.replay.sum_loops", None)


def filled(kind, capacity, rows, **settings):
    buffer = kind(capacity, **settings)
    buffer.extend(numbered(0, rows))
    return buffer


def draws(buffer):
    torch.manual_seed(1)
    return map_leaves(torch.Tensor.tolist, buffer.sample(50))


def assert_frequencies(ids, shares):
    counts, total = ids.bincount(minlength=len(shares)).tolist(), sum(shares)
    for count, share in zip(counts, shares, strict=True):
        expected = len(ids) * share / total
        assert abs(count - expected) <= 5 * math.sqrt(expected)


@both
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_newest_rows_are_held_whole(kind, on_disk, tmp_path):
    buffer, count = kind(10, folder=tmp_path / "rows" if on_disk else None), 0
    for rows in [0, 1, 3, 4, 5, 10, 0, 7, 25, 2]:
        buffer.extend(numbered(count, count + rows))
        count += rows
        assert len(buffer) == min(count, 10)
        if count:
            batch = rows_of(buffer.sample(300))
            assert set(batch["id"].tolist()) == set(range(count)[-10:])
            torch.testing.assert_close(batch, map_leaves(lambda leaf: leaf[batch["id"]], numbered(0, count)))  # noqa: B023


def test_rows_are_drawn_equally_often():
    assert_frequencies(filled(ReplayBuffer, 50, 30).sample(30_000)["id"], [1] * 30)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8", "uint16", "bool", "complex64", "float8_e5m2"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_every_type_comes_back_as_it_went_in(dtype, on_disk, tmp_path):
    rows = (torch.arange(24.0).view(3, 2, 4) % 7).to(getattr(torch, dtype)).permute(2, 0, 1)
    buffer = ReplayBuffer(4, folder=tmp_path if on_disk else None)
    for half in (slice(0, 2), slice(2, 4)):
        buffer.extend((torch.arange(4)[half], rows[half], torch.zeros(2, 0)))
    buffer.save(tmp_path / "save")
    ids, values, nothing = ReplayBuffer.load(tmp_path / "save").sample(40)
    assert (values.dtype, nothing.shape) == (rows.dtype, (40, 0))
    assert values.tolist() == [rows[i].tolist() for i in ids]


@both
def test_rows_are_copies_without_gradients(kind):
    buffer, source = kind(8), torch.ones(2, 3, requires_grad=True)
    with torch.inference_mode():
        buffer.extend(torch.full((2, 3), 2.0))
    for valid in (None, torch.tensor([True, False])):
        buffer.extend(batch := source * 2, valid=valid)
        batch.detach().zero_()
    rows_of(buffer.sample(50)).zero_()
    sample = rows_of(buffer.sample(50))
    assert not sample.requires_grad and (sample == 2).all()


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_goes_its_own_way(kind, duplicate):
    first = filled(kind, 6, 3)
    second = duplicate(first)
    second.extend(numbered(3, 8))
    assert (held(first), held(second)) == ({0, 1, 2}, set(range(2, 8)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"id": batch["id"]}, "nested.pair.0 is missing"),
        (lambda batch: batch | {"more": batch["id"]}, "more is not in the buffer's rows"),
        (lambda batch: batch | {"id": batch["id"][:, None]}, r"id has rows of int64 \[1\], .* are int64 \[\]"),
        (lambda batch: batch | {"id": batch["id"].float()}, "id has rows of float32"),
        (lambda batch: batch | {"id": batch["id"][:1]}, "has 2 rows, but batch.id has 1"),
        (lambda batch: batch | {"id": batch["id"][0]}, "batch.id is a single number"),
        (lambda batch: batch | {"id": batch["id"].numpy()}, "batch.id is of type ndarray"),
        (lambda batch: batch | {"nested": {"pair": dict(enumerate(batch["nested"]["pair"]))}}, "nested in another way"),
        (lambda batch: [batch], "batch is of type list"),
        (lambda batch: {}, "holds no tensor"),
        (lambda batch: numbered(0, 3), "3 rows, which is not a multiple of num_envs=2"),
    ],
)
def test_a_wrong_batch_is_refused_and_changes_nothing(change, message):
    buffer = filled(PrioritizedReplayBuffer, 4, 4, num_envs=2)
    buffer.extend(numbered(4, 6))
    before = draws(buffer)
    with pytest.raises(InputError, match=message):
        buffer.extend(change(numbered(10, 12)))
    assert draws(buffer) == before


@pytest.mark.parametrize(
    "odd",
    [
        torch.arange(8.0)[::2],
        torch.arange(9.0)[5:],
        torch.ones(1).expand(4),
        torch.arange(4.0).to_sparse(),
        torch.nn.Parameter(torch.arange(4.0)),
        torch.tensor([2j]).conj().imag,
    ],
)
def test_a_tensor_is_stored_by_its_values_however_they_lie_in_memory(odd):
    buffer, ids = ReplayBuffer(len(odd)), torch.arange(len(odd))
    for values in (torch.zeros(len(odd)), torch.zeros(len(odd)), odd):
        buffer.extend({"id": ids, "value": values})
    for wrong in ({"id": ids, "other": odd}, {"id": ids, "value": odd, "more": odd}, {"id": ids, "value": ids.int()}):
        with pytest.raises(InputError, match="does not fit"):
            buffer.extend(wrong)
    batch = buffer.sample(50)
    assert torch.equal(batch["value"], odd.to_dense()[batch["id"]])


def test_a_refused_first_batch_does_not_fix_the_rows():
    buffer = ReplayBuffer(4)
    with pytest.raises(InputError, match="has 3 rows"):
        buffer.extend({"a": torch.zeros(2), "b": torch.zeros(3)})
    with pytest.raises(InputError, match=r"valid must be a bool tensor of shape \[2\]"):
        buffer.extend({"a": torch.zeros(2)}, valid=torch.ones(2))
    buffer.extend(numbered(0, 2))
    assert held(buffer) == {0, 1}


@both
def test_an_empty_buffer_says_so(kind):
    buffer = kind(4)
    for _ in range(2):
        with pytest.raises(InputError, match="is empty"):
            buffer.sample(1)
        buffer.extend(numbered(0, 2), valid=torch.zeros(2, dtype=torch.bool))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ReplayBuffer(0), "capacity must be a whole number above 0"),
        (lambda _: ReplayBuffer(4, num_envs=1.5), "num_envs must be"),
        (lambda _: PrioritizedReplayBuffer(4, alpha=-1), "alpha must be"),
        (lambda _: PrioritizedReplayBuffer(4, beta=math.nan), "beta must be"),
        (lambda _: PrioritizedReplayBuffer(4).update_priorities(torch.tensor([0]), torch.ones(1)), "is empty"),
        (lambda buffer: buffer.sample(0), "n must be"),
        (lambda buffer: buffer.sample(1, n_step=3), "n_step needs a gamma"),
        (lambda buffer: buffer.sample(1, n_step=0, gamma=0.9), "n_step must be"),
        (lambda buffer: buffer.sample(1, gamma=0.9, length=2), "not both"),
        (lambda buffer: buffer.sample(1, gamma=0.9), 'a tensor "reward"'),
        (lambda buffer: buffer.sample(1, length=2), 'a tensor "terminated"'),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(filled(ReplayBuffer, 4, 4))


def test_a_folder_that_cannot_hold_the_rows_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file cannot take"):
        filled(ReplayBuffer, 4, 4, folder=tmp_path / "file")


@both
@pytest.mark.parametrize(("capacity", "num_envs"), [(1, 1), (7, 1), (2, 3), (12, 3), (17, 4)])
def test_returns_and_slices_match_a_loop_through_wraps_fillers_and_resumes(kind, capacity, num_envs, tmp_path):
    buffer, history, choose = kind(capacity, num_envs=num_envs), History(capacity, num_envs), random.Random(capacity)
    for step in range(60):
        batch, valid = history.batch(choose.choice([1, 1, 1, 2, 3, 9]), choose.choice([0, 0, 0, 0.3, 0.8]))
        buffer.extend(batch, valid=valid)
        if step % 25 == 24:
            buffer.save(tmp_path / "save")
            buffer.restore(tmp_path / "save")
            history.resumes += 1
        assert len(buffer) == min(len(history.real), capacity)
        if history.real:
            history.check_n_step(buffer.sample(300, n_step=1 + step % 4, gamma=0.9), 1 + step % 4, 0.9)
            history.check_slices(buffer.sample(300, length=5), 5)


def test_a_return_keeps_the_shapes_of_rewards_and_flags():
    buffer, flags = ReplayBuffer(4), torch.tensor([[0.0], [0.0], [1.0]])
    rewards, ids = torch.tensor([[1, 10], [2, 20], [4, 40]]), torch.arange(3)
    buffer.extend({"id": ids, "reward": rewards, "terminated": flags, "truncated": 0 * flags, "next": {"id": ids + 1}})
    batch = buffer.sample(50, n_step=2, gamma=0.5)
    assert torch.equal(batch["reward"], torch.tensor([[2.0, 20], [4, 40], [4, 40]])[batch["id"]])
    assert torch.equal(batch["discount"], torch.tensor([[0.25], [0], [0]])[batch["id"]])
    assert torch.equal(batch["next"]["id"], torch.tensor([2, 3, 3])[batch["id"]])


@pytest.mark.parametrize(
    ("more", "message"),
    [({"discount": torch.ones(2)}, 'adds "discount"'), ({"truncated": torch.zeros(2, 3)}, "one flag for each row")],
)
def test_rows_that_a_return_would_misread_are_refused(more, message):
    buffer = ReplayBuffer(4)
    buffer.extend(History(4, 1).batch(2)[0] | more)
    with pytest.raises(InputError, match=message):
        buffer.sample(1, gamma=0.9)


def test_the_same_returns_are_drawn_whether_or_not_a_reset_takes_a_step():
    def returns(mode):
        env = gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode}, max_episode_steps=9)
        buffer, (observation, _) = ReplayBuffer(200, num_envs=2), env.reset(seed=0)
        episodes, ended = torch.zeros(2), torch.zeros(2, dtype=torch.bool)
        while episodes.min() < 4:
            after, reward, terminated, truncated, info = env.step([0, 1])
            final = after.copy()
            for i in info["_final_obs"].nonzero()[0] if "final_obs" in info else []:
                final[i] = info["final_obs"][i]
            row = {"observation": observation, "reward": reward, "next_observation": final}
            row = map_leaves(torch.tensor, row | {"terminated": terminated, "truncated": truncated})
            buffer.extend(row, valid=(episodes < 4) & ~(ended & (mode == "NextStep")))
            observation, ended = after, row["terminated"] | row["truncated"]
            episodes += ended
        batch = buffer.sample(2000, n_step=3, gamma=0.5)
        assert batch["terminated"].any() and batch["truncated"].any()
        return len(buffer), torch.cat([leaf.view(2000, -1) for leaf in batch.values()], 1).unique(dim=0).tolist()

    assert returns("NextStep") == returns("SameStep")


@pytest.mark.parametrize("capacity", [40, 70_000])
@either_tree
def test_frequencies_and_weights_follow_the_priorities(capacity):
    buffer = filled(PrioritizedReplayBuffer, capacity, capacity, alpha=0.7, beta=0.3)
    buffer.update_priorities(torch.arange(capacity), torch.zeros(capacity))
    chosen = sorted({*range(20), *random.Random(0).sample(range(capacity), 20), capacity - 1})
    priorities = [0.5 + i % 7 for i in range(len(chosen))]
    buffer.update_priorities(torch.tensor(chosen), torch.tensor(priorities, requires_grad=True))
    buffer.beta = 0.6
    batch, indices, weights = buffer.sample(40_000)

    assert torch.equal(batch["id"], indices) and set(indices.tolist()) == set(chosen)
    chances = [priority**0.7 / sum(other**0.7 for other in priorities) for priority in priorities]
    places = torch.searchsorted(torch.tensor(chosen), indices)
    assert_frequencies(places, chances)
    corrections = [(capacity * chance) ** -0.6 for chance in chances]
    torch.testing.assert_close(weights, torch.tensor([each / max(corrections) for each in corrections])[places])


@pytest.mark.parametrize("alpha", [0, 1])
@either_tree
def test_no_unfilled_or_zero_priority_slot_is_drawn_after_a_million_updates(alpha):
    buffer = filled(PrioritizedReplayBuffer, 100_000, 1000, alpha=alpha)
    for _ in range(250):
        buffer.update_priorities(torch.randint(1000, (4000,)), 10 ** (torch.rand(4000) * 40 - 20))
    buffer.update_priorities(torch.arange(1000), 1e-30 * (torch.arange(1000) % 100 == 7))
    assert held(buffer, 20_000) == set(range(7, 1000, 100))


@pytest.mark.parametrize("valid", [[True], [False, True]])
@either_tree
def test_alpha_applies_once_to_a_new_rows_priority(valid):
    buffer = filled(PrioritizedReplayBuffer, 8, 2, alpha=0.5, beta=1)
    buffer.update_priorities(torch.tensor([0, 1]), torch.tensor([1.0, 4.0]))
    buffer.extend(numbered(3 - len(valid), 3), valid=torch.tensor(valid))
    batch, _, weights = buffer.sample(10_000)
    assert_frequencies(batch["id"], [1, 2, 2])
    assert set(weights[batch["id"] == 2].tolist()) == {1 / 2}


@either_tree
def test_a_row_does_not_inherit_the_priority_of_the_one_that_it_replaces():
    buffer = filled(PrioritizedReplayBuffer, 40, 40)
    buffer.update_priorities(torch.arange(40), torch.zeros(40))
    with pytest.raises(InputError, match="Every priority is 0"):
        buffer.sample(1)
    buffer.extend(numbered(40, 57))
    assert held(buffer) == set(range(40, 57))


@pytest.mark.parametrize(
    ("indices", "priorities", "message"),
    [
        ([0, 1], [9, math.nan], "A priority is nan"),
        ([0, 1], [9, -2], "A priority is -2"),
        ([0, 1], [9, math.inf], "A priority is inf"),
        ([0, 3], [9, 1], "Index 3 is not one of the buffer's 3 rows"),
        ([0, -1], [9, 1], "Index -1"),
        ([0, 1], [[9], [1]], r"shape \[2, 1\], but indices has \[2\]"),
        ([0.0], [9], "indices must be integers"),
    ],
)
@either_tree
def test_a_wrong_update_is_refused_and_changes_nothing(indices, priorities, message):
    buffer, untouched = (filled(PrioritizedReplayBuffer, 8, 3) for _ in range(2))
    with pytest.raises(InputError, match=message):
        buffer.update_priorities(torch.tensor(indices), torch.tensor(priorities))
    for each in (buffer, untouched):
        each.extend(numbered(3, 4))
    assert draws(buffer) == draws(untouched)


@both
@pytest.mark.parametrize("rows", [5, 13])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_loaded_buffer_goes_on_as_the_saved_one_did(kind, rows, on_disk, tmp_path):
    folder = tmp_path if on_disk else None
    buffer = filled(kind, 8, rows, folder=folder)
    if kind is PrioritizedReplayBuffer:
        buffer.beta = 0.9
        buffer.update_priorities(torch.tensor([1, 2]), torch.tensor([0.0, 30.0]))
    buffer.save(tmp_path / "save")

    def future(buffer):
        before = draws(buffer)
        buffer.extend(numbered(20, 24))
        return before, draws(buffer)

    expected = future(buffer)
    for _ in range(2):
        assert future(kind.load(tmp_path / "save", folder=folder)) == expected
    buffer.restore(tmp_path / "save")
    assert future(buffer) == expected


@both
def test_an_empty_buffer_is_saved_as_one(kind, tmp_path):
    kind(4).save(tmp_path / "save")
    buffer = filled(kind, 4, 4)
    buffer.restore(tmp_path / "save")
    assert len(buffer) == len(kind.load(tmp_path / "save")) == 0
    buffer.extend(numbered(7, 8))
    assert held(buffer) == {7}


def test_the_order_of_keys_does_not_matter(tmp_path):
    first, second, one = ReplayBuffer(4), ReplayBuffer(4), torch.ones(1)
    first.extend({"a": one, "b": 2 * one})
    first.extend({"b": 2 * one, "a": one})
    first.save(tmp_path / "save")
    second.extend({"b": one, "a": one})
    second.restore(tmp_path / "save")
    assert draws(second) == {"a": [1] * 50, "b": [2] * 50}


def test_a_save_in_format_1_opens(tmp_path):
    """Written by the format's description alone. Never change this test."""
    files = {
        "field_0.bin": "0c00 0a00 0b00",
        "field_1.bin": "00 00 00",
        "field_2.bin": "00 00 00",
        "gaps.bin": "0000000000000000 0200000000000000 0000000000000000",
        "priorities.bin": "000000000000f03f 0000000000000040 0000000000000000",
    }
    flag = ["tensor", "bool", []]
    row = [["id", ["tuple", [["tensor", "int16", [1]]]]], ["terminated", flag], ["truncated", flag]]
    manifest = {"format_version": 1, "layout": ["dict", row], "written": 4, "largest": 4.0, "files": {}}
    manifest["settings"] = {"capacity": 3, "num_envs": 2, "alpha": 0.5, "beta": 1.0}
    for name, text in files.items():
        size = (tmp_path / name).write_bytes(bytes.fromhex(text))
        manifest["files"][name] = {"bytes": size, "crc32": zlib.crc32(bytes.fromhex(text))}
    crc = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (tmp_path / "replay.json").write_text(json.dumps(manifest | {"crc32": crc}))

    def seen():
        batch, _, weights = buffer.sample(200, length=2)
        return set(zip(*batch["id"][0][..., 0].T.tolist(), weights.tolist(), strict=True))

    buffer, no = PrioritizedReplayBuffer.load(tmp_path), torch.zeros(2, dtype=torch.bool)
    assert seen() == {(12, 12, 1.0), (10, 12, 0.5)}
    buffer.extend({"id": (torch.tensor([[13], [14]], dtype=torch.int16),), "terminated": no, "truncated": no})
    assert seen() == {(12, 12, 1.0), (13, 13, 0.25), (14, 14, 0.25)}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("replay.json", None, "save is not a saved replay buffer"),
        ("replay.json", lambda data: data[:30], "save is damaged: replay.json is unreadable"),
        ("replay.json", lambda data: data.replace(b'"written": 3', b'"written": 2'), "replay.json has changed"),
        ("replay.json", lambda data: data.replace(b'version": 1', b'version": 2'), "save has format version 2"),
        ("gaps.bin", None, "gaps.bin is missing"),
        ("field_1.bin", lambda data: data[:-1], "field_1.bin is cut short"),
        ("priorities.bin", lambda data: b"\1" + data[1:], "priorities.bin is cut short or has changed"),
    ],
)
def test_a_damaged_or_newer_save_is_refused_and_changes_nothing(name, change, message, tmp_path):
    filled(PrioritizedReplayBuffer, 4, 3).save(tmp_path / "save")
    path, buffer = tmp_path / "save" / name, filled(PrioritizedReplayBuffer, 4, 7)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    before = draws(buffer)
    with pytest.raises(InputError, match=message):
        buffer.restore(tmp_path / "save")
    assert draws(buffer) == before


def test_a_save_of_another_buffer_is_refused(tmp_path):
    filled(PrioritizedReplayBuffer, 4, 3, alpha=0.5).save(tmp_path / "save")
    other_rows = PrioritizedReplayBuffer(4, alpha=0.5)
    other_rows.extend({"id": torch.zeros(1)})
    for buffer, message in [
        (ReplayBuffer(4), "holds a PrioritizedReplayBuffer"),
        (PrioritizedReplayBuffer(5, alpha=0.5), "capacity 4, but this buffer has 5"),
        (PrioritizedReplayBuffer(4, alpha=1), "alpha 0.5"),
        (other_rows, "id has rows of int64"),
    ]:
        with pytest.raises(InputError, match=message):
            buffer.restore(tmp_path / "save")


def test_saving_replaces_a_save_and_nothing_else(tmp_path):
    for rows in (4, 2):
        filled(ReplayBuffer, 4, rows).save(tmp_path / "save")
    (tmp_path / "save" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds something other than a saved replay buffer"):
        filled(ReplayBuffer, 4, 3).save(tmp_path / "save")
    assert (tmp_path / "save" / "notes.txt").read_text() == "mine"
    assert held(ReplayBuffer.load(tmp_path / "save")) == {0, 1}


@both
def test_extend_and_sample_are_one_graph_each_from_empty_to_wrapped(kind):
    torch.compiler.reset()
    buffer, history, counter = kind(10, num_envs=2), History(10, 2), CompileCounter()
    extend, sample = (torch.compile(call, fullgraph=True, backend=counter) for call in (buffer.extend, buffer.sample))
    for step in range(15):
        batch, valid = history.batch(2, fillers=0.3 * (step % 2))
        (buffer.extend if step % 4 == 2 else extend)(batch, valid=valid)
        history.check_n_step(sample(300, n_step=3, gamma=0.9), 3, 0.9)
    assert counter.frame_count == 2
