"""What the Megatron backend refuses before it starts a worker, and what it would choose on each kind of GPU."""

import pytest
import tiny
import torch

from rltrain import InputError
from rltrain.backends.megatron import kernels
from rltrain.backends.megatron.plan import Plan, check_run
from rltrain.config.load import load_config
from rltrain.config.schema.trainer import MegatronConfig, TrainerConfig

pytestmark = pytest.mark.megatron

TWO = {"trainer.workers": 2}
SELECTIVE = {"recompute_granularity": "selective"}
MOE = {"family": "qwen3_moe"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "gemma2"}, "does not know gemma2 .* deepseek_v3, glm4, llama, mimo, qwen2, qwen3, qwen3_moe"),
        ({"critic.path": "gpt2", "algorithm.advantage": "gae"}, "does not know gpt2"),
        ({"shape": {"hidden_act": "gelu"}}, "hidden_act=gelu"),
        ({"family": "qwen2", "shape": {"use_sliding_window": True, "max_window_layers": 1}}, "sliding-window"),
        ({"family": "deepseek_v3", "shape": {"rope_interleave": False}}, "rope_interleave=false"),
        ({"trainer.parallel.tp": 2}, "tp x cp x pp is 2, which should divide trainer.workers=1"),
        ({**TWO, **MOE, "trainer.parallel": {"pp": 2, "ep": 2}}, "expert_tp is 4"),
        ({"trainer": {"workers": 3, "parallel.tp": 3}}, "should divide the policy's 4 attention heads"),
        ({**MOE, "trainer": {"workers": 3, "parallel.ep": 3}}, "should divide the policy's 4 experts"),
        ({"trainer": {"workers": 3, "parallel.pp": 3}}, "2 layers, too few for 3 stages"),
        ({**TWO, "trainer.parallel.ep": 2}, "ep has no effect: the policy has no experts"),
        ({**TWO, "trainer.parallel.pp": 2, "trainer.megatron.stage_layers": [1, 2]}, "add up to the policy's 2"),
        ({**TWO, "trainer.parallel.pp": 2, "trainer.megatron.stage_layers": [2]}, "should have 2 entries"),
        ({**TWO, **MOE, "trainer.parallel.tp": 2, "trainer.megatron.sequence_parallel": False}, "they need it"),
        ({"trainer.megatron.virtual_stages": 2}, "no effect without trainer.parallel.pp"),
        ({"trainer.megatron.offload": True}, "no effect with one model"),
        ({"trainer.megatron.train_mtp": True}, "has no multi-token prediction layers"),
        ({"trainer.megatron.train_mtp": True, "model.lora.rank": 2}, "rules out LoRA"),
        ({"trainer.megatron.cpu_adam": True, "trainer.backend": "fsdp"}, "no effect without trainer.backend=megatron"),
        ({"model.forward": "plain"}, "no effect with trainer.backend=megatron"),
        ({"model.flash_attn": True}, "needs a CUDA GPU"),
        ({"trainer.megatron.fp8": True}, r"fp8 cannot be had here: .* capability 8\.9"),
        ({**TWO, **MOE, "trainer.parallel.ep": 2, "trainer.megatron.deepep": True}, r"deepep .* capability 9\.0"),
        ({"trainer.megatron.args.recompute_granularty": "full"}, "Did you mean recompute_granularity"),
        ({"trainer.megatron.args.hidden_dropout": 0.1}, "not a setting that can be passed"),
        ({"trainer.megatron.args.attention_backend": "fused"}, "set model.flash_attn instead"),
        ({"trainer.megatron.args.recompute_num_layers": 2}, "no effect without recompute_granularity=full"),
        ({"trainer.megatron.args": {"recompute_granularity": "full", "recompute_num_layers": 0}}, "at least 1"),
        ({"trainer.megatron.args": {**SELECTIVE, "recompute_modules": ["moe"]}}, "moe has no effect without"),
        ({"trainer.megatron.args": {**SELECTIVE, "recompute_modules": "mlp"}}, "should be a list of core_attn"),
        ({"trainer.megatron.args.moe_router_dtype": "fp64"}, "no effect without a model with experts"),
        ({"trainer.megatron.args.apply_rope_fusion": True}, "no effect without TransformerEngine"),
        (
            {"trainer.megatron.args.recompute_granularity": "selective", "model.gradient_checkpointing": True},
            "rules out model.gradient_checkpointing",
        ),
    ],
    ids=str,
)
def test_a_run_that_cannot_work_is_refused_before_anything_starts(train, models, tmp_path, settings, message):
    settings = {"trainer.backend": "megatron", **settings}
    settings["model.path"] = models(settings.pop("family", "llama"), **settings.pop("shape", {}))
    if "critic.path" in settings:
        settings["critic.path"] = models(settings["critic.path"])
    with pytest.raises(InputError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "args", "message"),
    [
        ("llama", {"cp_comm_type": "all_gather"}, "should be p2p or a2a"),
        ("llama", {"cp_comm_type": "a2a"}, "each worker's 1 key-value heads"),
        ("moonlight", {"apply_rope_fusion": True}, "latent attention has no such kernel"),
    ],
)
def test_settings_that_transformer_engine_would_get_wrong_are_refused(base, models, family, args, message):
    trainer = {"backend": "megatron", "workers": 4, "parallel": {"tp": 2, "cp": 2}, "megatron.args": args}
    with pytest.raises(InputError, match=message):
        check_run(load_config({**base, "model.path": models(family), "trainer": trainer}), on_gpus=True)


def test_layers_that_do_not_divide_evenly_leave_the_last_stage_the_lightest(tmp_path):
    path = tiny.make_model(tmp_path, num_hidden_layers=7)
    trainer = TrainerConfig(parallel={"pp": 2}, megatron={"virtual_stages": 2})
    stages = Plan.of(path, trainer, "policy").settings["pipeline_model_parallel_layout"]
    assert [stage.count("decoder") for stage in stages] == [2, 2, 2, 1]


@pytest.fixture
def choose(monkeypatch):
    """On a GPU that is not there. `missing` names what is not installed."""

    def on(capability, flash_attn="auto", dtype=torch.bfloat16, missing=(), **own):
        def engine(device):
            return "TransformerEngine is missing" if "engine" in missing else None

        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(kernels, "_engine_obstacle", engine)
        monkeypatch.setattr(kernels, "_version_obstacle", lambda: None)
        monkeypatch.setattr("rltrain.models.flash.find_spec", lambda name: name not in missing)
        return kernels.choose_kernels(flash_attn, MegatronConfig(**own), torch.device("cuda"), dtype)

    return on


def test_attention_is_flash_wherever_it_can_be_and_never_when_it_is_turned_off(choose):
    assert choose((9, 0)).attention == choose((8, 0), True).attention == "flash"
    assert choose((9, 0), False).attention == choose((9, 0), missing=["flash_attn"]).attention == "fused"
    assert choose((8, 0), False).attention == choose((9, 0), dtype=torch.float32).attention == "local"
    assert not choose((9, 0), dtype=torch.float32).engine
    assert str(choose((9, 0), missing=["engine"])).startswith("local layers and PyTorch's attention")
    assert [choose(gpu, fp8=True).fp8_recipe for gpu in [(8, 9), (9, 0), (10, 0)]] == [
        "tensorwise",
        "blockwise",
        "mxfp8",
    ]


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        ((9, 0), {"flash_attn": True, "missing": ["flash_attn"]}, "--extra flash-attn"),
        ((9, 0), {"flash_attn": True, "missing": ["engine"]}, "TransformerEngine is missing"),
        ((7, 5), {"flash_attn": True}, r"capability 8\.0"),
        ((8, 0), {"fp8": True}, r"capability 8\.9"),
        ((9, 0), {"fp8": True, "dtype": torch.float32}, "model.dtype=bfloat16"),
        ((8, 9), {"deepep": True}, r"capability 9\.0"),
        ((9, 0), {"fp8": True, "args": {"fp8_recipe": "mxfp8"}}, "use blockwise or tensorwise"),
        ((9, 0), {"args": {"moe_grouped_gemm": True}, "missing": ["engine"]}, "TransformerEngine is missing"),
    ],
)
def test_what_a_gpu_or_its_packages_lack_is_named(choose, gpu, settings, message):
    with pytest.raises(InputError, match=message):
        choose(gpu, **settings)
