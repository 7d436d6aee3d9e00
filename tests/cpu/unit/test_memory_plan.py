"""Which plan a run gets on GPUs of a given size, and how much memory a machine is found to have."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.config.stored import read_stored
from rltrain.distributed import hardware
from rltrain.distributed.hardware import AvailableMemory
from rltrain.memory.estimate import assumed_gpus, estimate
from rltrain.memory.fitter import Fitter
from rltrain.memory.terms import Workload

GIB, PROMPT = 2**30, 1024
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
SHAPES = {
    "0.6B": {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16},
    "1.7B": {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16},
    "8B": {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
}


@pytest.fixture
def configured(tmp_path):
    def configure(size, length, **changes):
        (folder := tmp_path / size).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(QWEN3 | SHAPES[size] | {"tie_word_embeddings": size != "8B"}))
        return load_config({"model.path": folder, "env.id": "compare", "rollout.max_new_tokens": length, **changes})

    return configure


def fitted(config, gib=80, free=None, host=None, earlier=None):
    gpus = assumed_gpus(config, gib)
    memory = replace(gpus.memory, free=(free or gib - 1.5) * GIB)
    gpus = replace(gpus, memory=memory, host=host and AvailableMemory(*[host * GIB] * 3))
    return Fitter(config, Workload(PROMPT, PROMPT + config.rollout.max_new_tokens), gpus, earlier)


def peak_gib(config, fitter, gib=80):
    return estimate(fitter.plan.applied_to(config), PROMPT, assumed_gpus(config, gib)).peak_bytes / GIB


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(("size", "workers"), [("1.7B", 1), ("8B", 8)])
def test_given_only_a_model_and_16k_tokens_the_plan_fits_80_gb(configured, caplog, size, workers, engine):
    config = configured(size, 16384, **{"trainer.workers": workers, "rollout.engine": engine})
    fitter = fitted(config)
    assert peak_gib(config, fitter) < 0.9 * 80e9 / GIB and not fitter.plan.offloads
    [line] = caplog.messages
    assert re.match(r"Memory plan: trainer.micro_batch_tokens=\d+, model.gradient_checkpointing=\w+, no offload", line)


def test_less_memory_gives_up_speed_in_order_and_each_plan_fits(configured):
    config = configured("1.7B", 2048)
    fitters = {gib: fitted(config, gib) for gib in (80, 48, 40, 24)}
    assert all(peak_gib(config, fitter, gib) < 0.9 * gib for gib, fitter in fitters.items())
    roomy, smaller, recomputing, offloading = (fitter.plan for fitter in fitters.values())
    assert not (roomy.recomputation or smaller.recomputation) and smaller.micro_batch_tokens < roomy.micro_batch_tokens
    assert recomputing.recomputation and not recomputing.offloads
    assert offloading.offloads == ["trainer.fsdp.cpu_offload"]
    assert offloading.gpu_shares["main"] < roomy.gpu_shares["main"]


@pytest.mark.parametrize(("size", "gib"), [("0.6B", 8), ("1.7B", 12), ("8B", 24)])
def test_a_small_gpu_leaves_vllm_room_for_its_weights(configured, size, gib):
    config = configured(size, 512, **{"model.lora.rank": 16})
    assert fitted(config, gib, free=gib - 0.5).plan.gpu_shares == {"main": 0.7}


def test_a_run_that_resumes_on_a_smaller_gpu_leaves_its_worker_as_much_as_a_new_one(configured):
    config = configured("0.6B", 512, **{"model.lora.rank": 16, "model.gradient_checkpointing": True})
    first, new = fitted(config), fitted(config, 32)
    assert first.plan.gpu_shares != new.plan.gpu_shares == fitted(config, 32, earlier=first.record).plan.gpu_shares


@pytest.mark.megatron
def test_megatron_moves_its_optimizer_to_the_host_and_keeps_its_own_recomputation(configured):
    trainer = {"backend": "megatron", "workers": 2}
    plan = fitted(configured("8B", 4096, trainer=trainer)).plan
    assert plan.offloads == ["trainer.megatron.cpu_adam"] and plan.recomputation is True
    own = trainer | {"megatron.args": {"recompute_granularity": "selective"}}
    assert fitted(configured("8B", 4096, trainer=own)).plan.recomputation is False


def test_what_the_user_set_is_kept_and_the_rest_makes_up_for_it(configured):
    given = {"trainer.micro_batch_tokens": 40_000, "rollout.vllm": {"gpu_memory_utilization": 0.3}}
    config = configured("1.7B", 1024, **given)
    applied = fitted(config).plan.applied_to(config)
    assert applied.trainer.micro_batch_tokens == 40_000 and applied.rollout.vllm == given["rollout.vllm"]
    assert applied.model.gradient_checkpointing and config.model.gradient_checkpointing is None
    plan = fitted(configured("1.7B", 1024, **{"model.gradient_checkpointing": False}), 42).plan
    assert plan.recomputation is False and plan.micro_batch_tokens < 8192


def test_a_little_less_free_memory_changes_nothing_and_much_less_does(configured):
    config = configured("1.7B", 4096)
    assert len({repr(fitted(config, free=free).plan) for free in (78.7, 78, 77, 75)}) == 1
    shared = fitted(config, free=45)
    assert peak_gib(config, shared) < 45 and shared.plan.gpu_shares["main"] * 80 < 45
    assert fitted(config, free=45.5).plan == shared.plan


def test_a_resumed_run_keeps_its_plan_unless_the_machine_or_the_settings_rule_it_out(configured):
    config = configured("1.7B", 4096)
    first, small = fitted(config), fitted(config, 44)
    assert first.plan != small.plan == fitted(config, earlier=json.loads(json.dumps(small.record))).plan
    assert peak_gib(config, fitted(config, 44, earlier=first.record), 44) < 40
    assert not fitted(config, earlier=fitted(config, 24).record).plan.offloads
    chosen = configured("1.7B", 4096, **{"trainer.micro_batch_tokens": 9000})
    assert fitted(chosen, earlier=small.record).plan.micro_batch_tokens == 9000


def test_each_way_out_that_a_refusal_names_does_fit(configured, caplog):
    settings = {"model.gradient_checkpointing": False, "trainer.fsdp.cpu_offload": False, "trainer.workers": 2}
    with pytest.raises(InputError, match=r"does not fit.* on each GPU, which has 79\.2") as refusal:
        fitted(configured("8B", 6000, **settings))
    ways = str(refusal.value).partition("It would fit with ")[2].removesuffix(".").split("; or ")
    assert len(ways) >= 2
    for way in ways:
        changes = dict(re.findall(r"([\w.]+)=(\d+)", way)) or dict.fromkeys(re.findall(r"\w+\.[\w.]+", way))
        fitted(configured("8B", 6000, **settings | changes))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_qlora_is_advised_where_lora_is_not_enough(configured, caplog):
    settings = {"trainer.fsdp.cpu_offload": False}
    with pytest.raises(InputError, match=r"model\.lora\.rank=16 and model\.quantization=nf4\.$"):
        fitted(configured("8B", 1024, **settings), 14)
    config = configured("8B", 1024, **settings, **{"model.lora.rank": 16, "model.quantization": "nf4"})
    assert not assumed_gpus(config).with_vllm and 6 < peak_gib(config, fitted(config, 14), 14) < 13
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_offloading_needs_room_on_the_host(configured):
    assert fitted(configured("8B", 1024), host=200).plan.offloads
    with pytest.raises(InputError, match=r"host memory.*model\.lora\.rank"):
        fitted(configured("8B", 1024), host=64)


def test_what_only_the_rough_terms_rule_out_is_tried_with_a_warning(configured, caplog):
    config = configured("1.7B", 28000, **{"model.gradient_checkpointing": False, "trainer.fsdp.cpu_offload": False})
    assert peak_gib(config, fitted(config)) > 80 and "may run out" in caplog.text


@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": 3 * GIB, "memory.stat": f"anon {GIB}\nfile {GIB}"}),
        ("4:memory:/job", "memory/job", {"memory.limit_in_bytes": 3 * GIB, "memory.stat": f"total_rss {GIB}"}),
    ],
)
def test_a_control_groups_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, own, folder, files):
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in {**files, "step/memory.max": "max"}.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=10 * GIB))
    found = hardware.host_memory()
    assert (found.total, found.free) == (3 * GIB - hardware.PROCESS_BYTES, 2 * GIB)


def test_the_switches_that_an_older_run_stored_as_false_are_left_to_the_plan():
    path = Path(__file__).parents[1] / "unfinished/runs/mine/config.yaml"
    assert "gradient_checkpointing: false" in path.read_text()
    stored = read_stored(path)
    assert stored["model"]["gradient_checkpointing"] is stored["trainer"]["fsdp"]["cpu_offload"] is None
