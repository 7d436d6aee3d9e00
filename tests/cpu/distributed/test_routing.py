"""Routing replay with the torch engine and the FSDP backend, against transformers with its routers written out."""

import copy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import warm
from routing_oracle import biased, own_experts, replayed_scores, routed_trajectories, routers, save
from torch_engine import generate, requests
from transformers import AutoConfig, AutoModelForCausalLM

from rltrain import InputError
from rltrain.backends.fsdp import Compute, FsdpBackend, FsdpScorer
from rltrain.config.schema.algorithm import OptimConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.engines.torch import TorchEngine
from rltrain.models.decoding.batch_decoder import CachedDecoder, UncachedDecoder
from rltrain.models.routing import inspect_routing
from rltrain.runs import rollout_files
from rltrain.types import Routing, Sampling, Trajectory

REPLAY = Compute(torch.device("cpu"), torch.float32, micro_batch_tokens=60, routing_replay=True)
ON = {"rollout.routing_replay": True}
SMALL = {**tiny.FAMILIES["qwen3_moe"], "vocab_size": len(tiny.TOKENS), "initializer_range": 0.1, "pad_token_id": None}
OTHERS = {
    "mixtral": {**SMALL, "num_local_experts": 4},
    "deepseek_v2": {**SMALL, **tiny.FAMILIES["moonlight"], "head_dim": 4, "num_experts": 8}
    | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"},
    "phimoe": {**SMALL, "num_local_experts": 4},
    "jetmoe": {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2, "kv_channels": 8},
}


def make_backend(path, role="policy", compute=REPLAY, **model):
    return FsdpBackend(role, path, ModelConfig(**model), OptimConfig(max_grad_norm=None), compute, seed=0)


class Total:
    needs_entropy = False

    def take(self, rows):
        return self

    def __call__(self, outputs):
        return outputs.scores.sum(), {}


@pytest.fixture(scope="module")
def paths(models, tmp_path_factory):
    class Paths(dict):
        def __missing__(self, family):
            folder = tmp_path_factory.mktemp(family)
            if family in OTHERS:
                torch.manual_seed(0)
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **OTHERS[family]))
                return self.setdefault(family, save(model, folder))
            return self.setdefault(family, biased(models(family), folder))

    return Paths()


@pytest.mark.parametrize("decoder", [None, CachedDecoder, UncachedDecoder])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_torch_engine_records_the_models_own_experts(paths, family, decoder, monkeypatch):
    monkeypatch.setattr("rltrain.engines.torch.choose_decoder", lambda _: decoder)
    network = make_backend(paths[family], forward="plain" if decoder else "tuned").network
    engine, oracle = TorchEngine(network, str), tiny.load_oracle(paths[family])
    batch = requests(Sampling(6, 0.5, frozenset({1, 6, 7, 8}), record_experts=True), samples=4)
    batch.append(replace(batch[0], begun=2))
    completions = generate(engine, batch)
    assert len({len(completion.token_ids) for completion in completions}) > 1
    for request, completion in zip(batch, completions, strict=True):
        expected = own_experts(oracle, request.token_ids + completion.token_ids[:-1])
        first = len(request.token_ids) - 1 if request.begun else 0
        np.testing.assert_array_equal(np.sort(completion.experts), np.sort(expected[first:]))
    assert generate(engine, requests(Sampling(2)))[0].experts is None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"forward": "tuned"}),
        ("deepseek_v3", {"forward": "tuned", "gradient_checkpointing": True}),
        ("deepseek_v3", {"forward": "plain"}),
        ("moonlight", {"forward": "plain", "gradient_checkpointing": True}),
        ("mixtral", {}),
        ("deepseek_v2", {}),
    ],
)
def test_scores_and_gradients_are_those_of_the_recorded_experts(paths, tmp_path, family, settings):
    backend, oracle = make_backend(paths[family], **settings), tiny.load_oracle(paths[family])
    trajectories = routed_trajectories(inspect_routing(paths[family], False))
    expected = [replayed_scores(oracle, trajectory) for trajectory in trajectories]
    torch.cat(expected).sum().backward()
    padded = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True)
    torch.testing.assert_close(backend.score(trajectories), padded, atol=1e-5, rtol=0)
    gradients = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Total(), 0.0), tmp_path)
    assert all(router.weight.grad.any() for router in routers(oracle))
    tiny.assert_same_tensors(gradients, {name: parameter.grad for name, parameter in oracle.named_parameters()})


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_after_the_router_has_moved_only_replay_keeps_the_samplers_experts(paths, tmp_path, family):
    batch = requests(Sampling(8, record_experts=True), samples=2)
    completions = generate(TorchEngine(make_backend(paths[family]).network, str), batch)
    trajectories = [
        Trajectory([completion.segment(request.token_ids)], 0.0, completion.stop_reason, request.group, 0)
        for request, completion in zip(batch, completions, strict=True)
    ]
    moved = tiny.load_oracle(paths[family])
    for router in routers(moved):
        router.weight.data += 0.05 * torch.randn(router.weight.shape, generator=torch.Generator().manual_seed(1))
    path = save(moved, tmp_path)
    replayed = torch.stack([replayed_scores(moved, trajectory) for trajectory in trajectories])
    own = torch.stack([tiny.oracle_scores(moved, trajectory)[0] for trajectory in trajectories])
    assert (replayed - own).abs().max() > 1e-2

    policy = make_backend(path, lora={"rank": 2, "alpha": 2, "target_modules": ["o_proj"]})
    torch.testing.assert_close(policy.score(trajectories), replayed, atol=1e-5, rtol=0)
    reference = FsdpScorer.frozen("reference", path, ModelConfig(), REPLAY)
    for scorer in (tiny.make_backend(path), reference, policy.without_adapter()):
        torch.testing.assert_close(scorer.score(trajectories), own, atol=1e-5, rtol=0)
    critic, bare = make_backend(path, "critic"), copy.deepcopy(trajectories)
    for trajectory in bare:
        trajectory.segments[0].experts = None
    tiny.step(critic, bare, Total(), 0.1)
    assert critic.score(bare).any() and critic.score(trajectories).equal(critic.score(bare))


def test_a_prefix_is_computed_once_as_far_as_its_experts_agree_too(paths):
    backend = make_backend(paths["qwen3_moe"])
    segment = routed_trajectories(backend.network.routers.routing)[0].segments[0]
    other, length = copy.deepcopy(segment), len(segment.context)
    other.experts[2] = (other.experts[2] + 1) % 4
    assert segment == copy.deepcopy(segment) != other
    assert [tiny.computed_tokens(backend, segment, second) for second in (segment, other)] == [length, 2 * length - 2]
    assert tiny.computed_tokens(tiny.make_backend(paths["qwen3_moe"]), segment, other) == length


def test_a_run_saves_its_experts_and_its_rollouts_reproduce_it(paths, train):
    settings = {"model.path": paths["deepseek_v3"], "algorithm.update_epochs": 2, "optim.lr": 0.01, "trainer.steps": 2}
    live = train("live", **settings, **ON, **{"rollout.save": True})
    assert all(row["logprob_gap"] < 1e-5 for row in tiny.read_metrics(live))
    oracle = tiny.load_oracle(paths["deepseek_v3"])
    for row in pq.read_table(live / "rollouts/step_1.parquet").to_pylist():
        np.testing.assert_array_equal(np.sort(row["experts"][:-1]), np.sort(own_experts(oracle, row["token_ids"][:-1])))
        assert row["experts"][-1] == [[-1] * 3] * 2
    settings["rollout.load"] = live / "rollouts"
    torch.testing.assert_close(
        tiny.read_weights(train("again", **settings, **ON)), tiny.read_weights(live), rtol=0, atol=0
    )
    assert tiny.read_metrics(train("without", **settings))[0]["grad_norm"] != tiny.read_metrics(live)[0]["grad_norm"]


def test_the_gap_leaves_out_an_answer_whose_record_is_from_two_versions(paths, train):
    settings = {"model.path": paths["qwen3_moe"], "trainer.steps": 2, "check.on_breach": "warn", **ON}
    folder = train("live", **settings, **{"rollout.save": True}) / "rollouts"
    trajectories = rollout_files.read(folder / "step_2.parquet", Routing(2, 2, 4))
    for segment in (trajectory.segments[0] for trajectory in trajectories[::2] if trajectory.sampled_count > 1):
        first = segment.sampled_positions[0]
        segment.versions[first], segment.experts[:first] = 0, (segment.experts[:first] + 1) % 4
    rollout_files.write(folder / "step_2.parquet", trajectories, None, 1.0)
    assert tiny.read_metrics(train("again", **settings, **{"rollout.load": folder}))[1]["logprob_gap"] < 1e-5


@pytest.mark.ray
def test_workers_that_divide_each_sequence_replay_as_one_worker_does(cluster, paths, train, tmp_path):
    settings = {"model.path": paths["deepseek_v3"], **ON, **saved(tmp_path / "saved", Routing(2, 3, 8))}
    settings |= {"optim.eps": 0.01, "optim.lr": 0.02, "model.gradient_checkpointing": True, "check.on_breach": "warn"}
    start = tiny.load_oracle(paths["deepseek_v3"]).state_dict()

    def update(folder):
        return {name: value - start[name] for name, value in tiny.load_oracle(folder / "model").state_dict().items()}

    with warm.off_cluster():
        alone = update(train("alone", **settings))
    divided = update(train("divided", **settings, **{"trainer.workers": 2, "trainer.parallel.cp": 2}))
    tiny.assert_same_tensors(divided, alone, 1e-3)


def test_experts_survive_a_file_and_a_rewrite_of_it_as_plain_lists(tmp_path):
    routing, path = Routing(3, 2, 300), tmp_path / "step_1.parquet"
    trajectories = [t for seed in range(4) for t in routed_trajectories(routing, seed, gaps=False)]
    rollout_files.write(path, trajectories, None, 1.0)
    expected = [trajectory.segments for trajectory in trajectories]
    assert [trajectory.segments for trajectory in rollout_files.read(path, routing)] == expected
    assert rollout_files.read(path)[0].segments[0].experts is None
    table = pq.read_table(path)
    pq.write_table(table.drop(["experts"]).append_column("experts", pa.array(table["experts"].to_pylist())), path)
    rollout_files.check_experts(path, routing)
    assert [trajectory.segments for trajectory in rollout_files.read(path, routing)] == expected


def saved(folder, routing, spoil=lambda experts: experts):
    trajectories = routed_trajectories(routing, gaps=False) if routing else tiny.make_trajectories(0)
    trajectories[0].segments[0].experts = spoil(trajectories[0].segments[0].experts)
    folder.mkdir()
    rollout_files.write(folder / "step_1.parquet", trajectories, None, 1.0)
    return {"rollout.load": folder, "trainer.steps": 1}


@pytest.mark.parametrize(
    ("family", "routing", "message"),
    [
        ("llama", None, "needs a mixture of experts, and LlamaForCausalLM is dense"),
        ("jetmoe", None, "cannot record or replay JetMoeForCausalLM's routers"),
        ("qwen3_moe", None, r"step_1\.parquet has no experts"),
        ("qwen3_moe", Routing(3, 2, 4), r"\[3, 2\], but the model has \[2, 2\]"),
        ("qwen3_moe", Routing(2, 3, 4), r"\[2, 3\], but the model has \[2, 2\]"),
        ("qwen3_moe", Routing(2, 2, 5), "names expert 4, but the model has 4"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_weights_are_loaded(
    paths, train, tmp_path, monkeypatch, family, routing, message
):
    settings = {"model.path": paths[family], **ON, **saved(tmp_path / "saved", routing)}
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(InputError, match=message):
        train(**settings)


@pytest.mark.parametrize("spoil", [lambda e: None, lambda e: e[1:], lambda e: e * 0, lambda e: e - 1])
def test_a_record_with_gaps_repeats_or_negative_ids_is_refused(tmp_path, spoil):
    saved(tmp_path / "saved", Routing(2, 2, 4), spoil)
    with pytest.raises(InputError, match=r"step_1\.parquet.*row 0.*experts"):
        rollout_files.read(tmp_path / "saved/step_1.parquet", Routing(2, 2, 4))


def test_a_router_that_chooses_otherwise_than_by_top_k_is_refused(paths):
    with pytest.raises(InputError, match=r"rollout\.routing_replay cannot.*Phimoe.*top-k"):
        make_backend(paths["phimoe"])
