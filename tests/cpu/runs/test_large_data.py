"""Data with too many rows to check at the start."""

import errno
import itertools
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from rltrain import InputError, RunStoppedError
from rltrain.config.load import load_config
from rltrain.data import large, store
from rltrain.data.order import LARGE, Order
from rltrain.data.rows import read_rows
from rltrain.launch.inputs import read_inputs
from rltrain.launch.prompts import Prompts

COUNT = LARGE + 1


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    monkeypatch.setattr(large, "_SAMPLE", 120)  # Of the first nine rows, it then holds only row 0.


def write(changed=(), name="big.jsonl"):
    """Row i asks for i, so that any row shows where it came from."""
    lines = [f'{{"prompt": "{index}?", "answer": "{index}"}}' for index in range(COUNT)]
    for index, row in dict(changed).items():
        lines[index] = row if isinstance(row, str) else json.dumps(row)
    Path(name).write_text("\n".join(lines))
    return name


def prompts_of(base, **settings):
    config = load_config({**base, "data.train": "big.jsonl", **settings})
    return Prompts(config, read_inputs(config, Path("run")))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_any_row_comes_back_from_disk_after_its_file_has_gone(monkeypatch, suffix):
    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", 100)
    rows, path = [{"prompt": f"{index}?", "answer": str(index)} for index in range(3000)], Path(f"a.{suffix}")
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=700)
    else:
        lines = map(json.dumps, rows) if suffix == "jsonl" else ["prompt,answer", *(",".join(r.values()) for r in rows)]
        path.write_text("\n".join(lines))
    stored = read_rows(str(path), "train", None)
    path.unlink()
    for index in [0, 255, 256, 2999, *random.Random(0).sample(range(3000), 50)]:
        assert stored[index][:2] == (f"{path} row {index + 1 + (suffix == 'csv')}", rows[index])
    assert len(stored) == 3000


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(InputError, match=r"packed copy of big\.jsonl in .*No space left.*TMPDIR"):
        read_rows(write(), "train", None)


def test_the_order_of_many_rows_is_an_even_shuffle_that_changes_with_the_epoch():
    order = Order(COUNT, 1000, seed=0, shuffle=True, wraps=False)
    epoch = [row for step in range(1, order.steps_per_epoch + 1) for row in order.batch(step)]
    assert sorted(epoch) == list(range(COUNT))
    tenths = [sum(row * 10 // COUNT == tenth for row in epoch[:1000]) for tenth in range(10)]
    assert min(tenths) > 60 and 450 < sum(a < b for a, b in itertools.pairwise(epoch[:1001])) < 550
    assert len(set(order.batch(order.steps_per_epoch + 1)) & set(epoch[:1000])) < 50
    assert len({*itertools.islice(order.spares(1), 1000), *epoch[:1000]}) == 2000


def test_bad_rows_met_later_are_named_counted_and_replaced_alike_on_resuming(train, capsys):
    bad = {1: {"prompt": "a", "answer": ""}, 4: {"prompt": "a" * 4100, "answer": "1"}}
    bad[7] = {"prompt": "a", "answer": "1", "images": "missing.png"}
    settings = {"data.train": write(bad), "data.shuffle": False, "rollout.save": True}
    whole = train("whole", **settings)
    said = capsys.readouterr().err
    assert 'big.jsonl row 2: column "answer" is empty' in said and "big.jsonl row 8: cannot read image" in said
    assert "big.jsonl row 5: the prompt has 4104 tokens, and an episode has room for 4090" in said
    assert [(row["data/replaced_rows"], row["samples"]) for row in tiny.read_metrics(whole)] == [(1, 12)] * 3
    tokenizer = tiny.make_tokenizer()
    for step in (1, 2, 3):
        saved = pq.read_table(whole / f"rollouts/step_{step}.parquet").to_pylist()[::4]
        first, replacement, last = (row["row"] for row in saved)
        assert (first, last) == (3 * step - 3, 3 * step - 1) and replacement > 8
        assert all(tokenizer.decode(row["token_ids"]).startswith(f"<s><user>{row['row']}?") for row in saved)

    train("resumed", **settings, **{"trainer.steps": 1})
    tiny.assert_same_run(whole, train("resumed", **settings))
    write(bad | {30_001: {"prompt": "30001?", "answer": "0"}})
    with pytest.raises(InputError, match="prompts have changed"):
        train("resumed", **settings, **{"trainer.steps": 4})


def test_the_files_form_and_each_kind_of_row_are_checked_at_the_start(base):
    for row, message in [
        ('{"prompt": "cut', "big.jsonl row 30002: not valid JSON"),
        ({"prompt": "a", "answer": "b", "env": "gsm8k"}, "big.jsonl row 30002: the answer should be a number"),
    ]:
        write({30_001: row})
        with pytest.raises(InputError, match=message):
            prompts_of(base, **{"data.env_key": "env", "env.id": "compare", "reward.function": None})


def test_the_room_for_later_prompts_is_the_users_limit_within_the_models(base, caplog):
    write({1: {"prompt": "a" * 1996, "answer": "1"}, 2: {"prompt": "a" * 1997, "answer": "1"}})
    prompts = prompts_of(base, **{"data.max_prompt_tokens": 2000})
    assert prompts.max_length(None) == 2006 and prompts.train[1].row == 1 and prompts.train[2].row != 2
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert prompts_of(base, **{"data.max_prompt_tokens": 9000}).max_length(None) == 4096


def test_a_long_prompt_that_the_model_can_read_is_trained_as_in_a_small_file(train):
    write({1: {"prompt": "a" * 1100, "answer": "1"}})
    folder = train(**{"data.train": "big.jsonl", "data.shuffle": False, "rollout.save": True, "trainer.steps": 1})
    saved = pq.read_table(folder / "rollouts/step_1.parquet").to_pylist()[::4]
    assert [row["row"] for row in saved] == [0, 1, 2] and tiny.read_metrics(folder)[0]["data/replaced_rows"] == 0
    assert tiny.make_tokenizer().decode(saved[1]["token_ids"][:1104]) == f"<s><user>{'a' * 1100}<end><assistant>"


@pytest.mark.vllm
def test_only_vllm_has_less_room_than_the_model_and_a_prompt_past_it_stops_the_run(base, models):
    write({1: {"prompt": "a" * 20_000, "answer": "1"}})
    settings = {"model.path": models(max_position_embeddings=2**17)}
    assert prompts_of(base, **settings).train[1].row == 1
    settings["rollout.engine"] = "vllm"
    with pytest.raises(RunStoppedError, match=r"row 2: the prompt has 20004 tokens.*16384.*data\.max_prompt_tokens"):
        prompts_of(base, **settings).train[1]
    assert prompts_of(base, **settings, **{"data.max_prompt_tokens": 20_004}).train[1].row == 1


def test_a_run_stops_rather_than_train_on_when_no_row_can_be_posed_any_more(base):
    Path("env.py").write_text(
        "import rlgym\n"
        "class Env(rlgym.TextEnv):\n"
        "    def score(self, response, task): return 0\n"
        "    def check(self, task): open('needed').close()\n"
    )
    Path("needed").touch()
    write()
    prompts = prompts_of(base, **{"env.id": "env.py:Env", "reward.function": None})
    Path("needed").unlink()
    with pytest.raises(RunStoppedError, match=r"None of 1000 rows .* big\.jsonl row \d+: FileNotFoundError"):
        prompts.train[5]
