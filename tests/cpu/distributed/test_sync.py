"""Whole runs on real vLLM, without Ray: that the engine serves the trainer's weights, and what happens if not."""

from functools import partial

import peft
import pytest
import tiny
import tiny_vision
import torch

from rltrain import InputError, RunStoppedError
from rltrain.runs import rollout_files
from rltrain.weight_sync.sync import WeightSync

pytestmark = pytest.mark.vllm

VLLM = {"rollout.engine": "vllm"}
LORA = {"model.lora.rank": 4}


def gaps(folder):
    return [row[name] for row in tiny.read_metrics(folder) for name in ("logprob_gap", "probe_gap")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rollout.temperature": 0.6, "rollout.top_k": 12, "rollout.transport": "cpu", "model.freeze_embeddings": True},
        {"rollout.temperature": 0.6, **LORA},
    ],
    ids=str,
)
def test_in_fp32_the_gap_stays_under_1e_4_at_every_step_while_the_policy_moves(train, settings):
    moving = {"optim.lr": 0.02, "trainer.steps": 5, "algorithm.kl.coef": 1e-6}
    folder = train(**VLLM, **moving, **settings, **{"rollout.on_policy": True})
    assert max(gaps(folder)) < 1e-4
    assert {row.get("sampling_mask/size") for row in tiny.read_metrics(folder)} == {settings.get("rollout.top_k")}
    assert tiny.read_metrics(folder)[-1]["kl"] > 0.01


@pytest.mark.parametrize("settings", [{}, LORA, {"rollout.on_policy": True}], ids=str)
def test_in_bf16_the_checksums_hold_and_the_gap_is_small(train, settings):
    assert 0 < max(gaps(train(**VLLM, **settings, **{"model.dtype": "bfloat16"}))) < 0.02


def test_qwen3_5_s_language_model_reaches_its_place_in_vllm_s_multimodal_one(train, tmp_path):
    path = tiny_vision.make_hybrid(tmp_path / "base", "qwen3_5")
    folder = train(**VLLM, **{"model.path": path, "optim.lr": 0.02, "algorithm.kl.coef": 1e-6})
    assert max(gaps(folder)) < 1e-4
    assert tiny.read_metrics(folder)[-1]["kl"] > 0.01


def test_mistral_3_s_weights_reach_vllm_which_scales_far_queries_as_transformers_does(train, tmp_path):
    path = tiny_vision.make_text_only(tmp_path / "base", "mistral3")
    folder = train(**VLLM, **{"model.path": path, "optim.lr": 0.02, "algorithm.kl.coef": 1e-6})
    assert max(gaps(folder)) < 1e-4
    assert tiny.read_metrics(folder)[-1]["kl"] > 0.01


@pytest.mark.parametrize("only", [False, True])
def test_a_large_adapter_is_what_samples_and_not_its_base(train, models, tmp_path, only):
    torch.manual_seed(0)
    shape = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(tiny.load_oracle(models()), shape).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    folder = train(**VLLM, **{"model.path": tmp_path / "adapter", "rollout.save": True, "rollout.only": only})
    sampled = rollout_files.read(folder / "rollouts/step_1.parquet")
    logprobs = torch.tensor([logprob for trajectory in sampled for logprob in trajectory.sampled_logprobs])
    expected, base = (
        torch.cat([tiny.oracle_scores(model, trajectory)[0] for trajectory in sampled])
        for model in (adapted, tiny.load_oracle(models()))
    )
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert (logprobs - base).abs().mean() > 0.1
    assert only or max(gaps(folder)) < 1e-4


def from_the_third_sync(method, faulty):
    """Has `faulty(real, *arguments)` stand in for a method of the server."""

    def plant(server):
        real, begin, syncs = getattr(server, method), server.begin_update, []

        async def count():
            syncs.append(None)
            await begin()

        async def stand_in(*given):
            return await (faulty(real, *given) if len(syncs) >= 3 else real(*given))

        server.begin_update = count
        setattr(server, method, stand_in)

    return plant


async def do_nothing(real, *given):
    pass


class Corrupted:
    def __init__(self, bucket):
        self.bucket = bucket

    def open(self, rank, device):
        tensors = [(name, tensor.clone()) for name, tensor in self.bucket.open(rank, device)]
        next(tensor for name, tensor in tensors if "1.mlp.up_proj" in name).view(torch.int32)[3, 1] ^= 1
        return tensors


async def corrupt_one_bit(real, bucket):
    await real(Corrupted(bucket))


async def keep_the_old_adapter_and_report_success(real, method, *given):
    if method == "rltrain_commit":
        return [{"wrong": [], "unused": [], "adapter": False, "refusal": None}]
    return await real(method, *given)


def keep_the_prefix_cache(server):
    from_the_third_sync("_clear_cache", do_nothing)(server)
    server.sleep = partial(do_nothing, None)  # It would clear the cache too.


@pytest.mark.parametrize(
    ("plant", "settings", "named"),
    [
        (from_the_third_sync("receive", do_nothing), {}, "stale weights: the sync was dropped"),
        (from_the_third_sync("receive", do_nothing), LORA, "stale adapter: the sync was dropped"),
        (from_the_third_sync("_workers", keep_the_old_adapter_and_report_success), LORA, "stale adapter: its probe"),
        (keep_the_prefix_cache, {}, "stale prefix cache"),
        (from_the_third_sync("receive", corrupt_one_bit), {}, r"corrupted tensor: \S+1\.mlp\.up_proj\.weight did"),
        (from_the_third_sync("receive", corrupt_one_bit), LORA, r"corrupted tensor: \S+up_proj\.lora_A"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_stops_the_run_at_once_and_is_named(train, engines, tmp_path, plant, settings, named):
    """With the limit on the gap out of the way, since a real step can move the policy by less than any such limit."""
    engines.plant, slow = plant, {"optim.lr": 1e-4, "trainer.steps": 6, "check.max_logprob_gap": 1.0}
    with pytest.raises(RunStoppedError, match=rf"failed at version 2\. Engine main/0 .*{named}.*step_2"):
        train(**VLLM, **slow, **settings)
    assert [row["step"] for row in tiny.read_metrics(tmp_path / "run")] == [1, 2]


def test_in_bf16_a_stale_adapter_is_caught_though_it_hides_within_the_gap(train, engines):
    engines.plant = from_the_third_sync("_workers", keep_the_old_adapter_and_report_success)
    with pytest.raises(RunStoppedError, match=r"version 6\. .*stale adapter: its probe"):
        train(**VLLM, **LORA, **{"model.dtype": "bfloat16", "optim.lr": 1e-5, "trainer.steps": 8})


def test_a_sync_that_never_happens_stops_the_run(train, monkeypatch):
    real = WeightSync.sync
    monkeypatch.setattr(WeightSync, "sync", lambda self, version: version == 2 or real(self, version))
    with pytest.raises(RunStoppedError, match=r"step 3: a sync was dropped\. Version 1 sampled"):
        train(**VLLM)


def test_vllms_own_arguments_reach_it_and_are_checked(train, engines, tmp_path):
    def report(server):
        real = server.start

        async def start():
            places = await real()
            (tmp_path / "limit").write_text(str(server._engine.vllm_config.scheduler_config.max_num_seqs))
            return places

        server.start = start

    engines.plant = report
    train(**VLLM, **{"rollout.vllm": {"max_num_seqs": 5}, "trainer.steps": 1})
    assert (tmp_path / "limit").read_text() == "5"
    with pytest.raises(InputError, match="Did you mean max_num_seqs"):
        train("misspelt", **VLLM, **{"rollout.vllm": {"max_num_seq": 5}})
