"""Real vLLM on tiny models, against transformers and PEFT. The servers live in one `vllm_host`."""

import asyncio
import inspect
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from routing_oracle import biased, own_experts
from safetensors.torch import load_file, save_file
from truncation_oracle import assert_drawn_as_by_transformers
from vllm_host import LORA, Inline, Sabotage, generate, hosting, spec_for, start, stop, update

from rltrain.config.schema.model import LoraConfig
from rltrain.errors import InputError, RunStoppedError
from rltrain.truncation import Truncation
from rltrain.types import Request, Sampling, StopReason
from rltrain.weight_sync.checksums import checksum

pytestmark = pytest.mark.vllm

PROMPT = [6 + i * 7 % 20 for i in range(35)]  # Longer than two blocks of the prefix cache.


def ask(tokens=8, seed=0, **sampling):
    return Request(PROMPT, Sampling(tokens, **sampling), group=0, seed=seed)


# In the host.


async def under_way(server, request):
    """Returns the task for a long request, once that has some tokens."""
    task = asyncio.create_task(server.generate(request))
    await server.generate(ask(4))
    return task


async def interrupt(server, request):
    running = await under_way(server, request)
    fresh = asyncio.create_task(server.generate(request))
    await server.pause()
    return await running, await fresh


async def cancel(server):
    task = await under_way(server, ask(900))
    task.cancel()
    await asyncio.wait([task])
    await server.generate(ask(1))
    # The engine core refuses this while any request holds a part of the cache.
    return task.cancelled(), await server._engine.reset_prefix_cache()


async def update_asleep(server, buckets, version, checksums):
    await server.sleep()
    dismissed = asyncio.create_task(server.generate(ask()))
    await server.pause()
    await server.begin_update()
    held = asyncio.create_task(server.generate(ask()))
    for bucket in buckets:
        await server.receive(bucket)
    wrong = await server.commit(version, checksums)
    waited = not held.done()
    await server.wake()
    await server.wake()
    return wrong, waited, await dismissed, await held


async def kill_core(server):
    task = await under_way(server, ask(900))
    await server.check()
    [core] = server._engine.engine_core.resources.engine_manager.processes
    os.kill(core.pid, signal.SIGSTOP)
    call = asyncio.create_task(server.receive(Inline([])))
    await asyncio.sleep(0.05)
    os.kill(core.pid, signal.SIGKILL)
    results = await asyncio.gather(task, call, return_exceptions=True)
    results += await asyncio.gather(server.check(), server.generate(ask()), return_exceptions=True)
    return [type(result).__name__ for result in results]


async def sampler_interfaces(_):
    from vllm.v1.worker.cpu import sampler as cpu
    from vllm.v1.worker.gpu.sample import output, sampler, states

    def interface(sampler, states, masks, output):
        methods = [sampler.add_request, sampler.__call__, sampler._sample_random, states.apply_min_p]
        methods += [masks.to_cpu_nonblocking, masks.tolists]
        return [list(inspect.signature(method).parameters) for method in methods], list(output.__dataclass_fields__)

    on_gpu = interface(sampler.Sampler, states.SamplingStates, output.SamplingMaskTensors, output.SamplerOutput)
    return on_gpu, interface(cpu.CPUSampler, cpu.CPUSamplingStates, cpu.CPUSamplingMaskTensors, cpu.SamplerOutput)


# In pytest.


class Served:
    """A server in the host, and the transformers model that it should match."""

    def __init__(self, host, name, spec, targets="all-linear"):
        self.host, self.name, self.version = host, name, 0
        self.places = self.run(start, spec)
        self.oracle = tiny.load_oracle(spec.model.path)
        if spec.model.lora.rank:
            import peft

            peft.get_peft_model(self.oracle, peft.LoraConfig(r=LORA.rank, lora_alpha=7, target_modules=targets))
        self.first = self.checked(ask())

    def run(self, function, *arguments):
        return self.host(function, self.name, *arguments)

    def trained(self, leave_out=()):
        """Moves the oracle's weights a long way, and returns them."""
        self.version += 1
        random, weights = torch.Generator().manual_seed(self.version), {}
        for name, parameter in self.oracle.named_parameters():
            if parameter.requires_grad and name not in leave_out:
                parameter.data += 0.05 * torch.randn(parameter.shape, generator=random)
                weights[name] = parameter.detach().clone()
        return weights

    def sync(self, weights, sent=None, then=(), by=update):
        tensors = list((weights if sent is None else sent).items())
        buckets = [Inline(tensors[i : i + 4]) for i in range(0, len(tensors), 4)]  # This divides fused layers.
        return self.run(by, [*buckets, *then], self.version, {name: checksum(t) for name, t in weights.items()})

    @torch.no_grad()
    def distribution(self, tokens, temperature=1.0):
        logits = self.oracle.eval()(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
        return (logits / temperature).log_softmax(-1)

    def error(self, completion, temperature=1.0):
        tokens = completion.token_ids
        expected = self.distribution(tokens, temperature)[range(len(tokens)), tokens]
        return float((expected - torch.tensor(completion.logprobs)).abs().max())

    def checked(self, request):
        [completion] = self.run(generate, request)
        assert self.error(completion, request.sampling.temperature or 1.0) < 1e-4
        assert completion.versions == [self.version] * len(completion.token_ids)
        return completion


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """It imports vLLM itself, so that whatever the import prints is seen."""
    with hosting(tmp_path_factory.mktemp("vllm"), cold=True) as run:
        yield run


@pytest.fixture(scope="module")
def dense(host, tmp_path_factory):
    """On two ranks, with one key-value head for both, a padded vocabulary, biases and a tied head."""
    path = tiny.make_model(tmp_path_factory.mktemp("dense"), "qwen2", num_key_value_heads=1)
    leaks = {"do_sample": True, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2.0, "eos_token_id": list(range(20))}
    Path(path, "generation_config.json").write_text(json.dumps(leaks))
    return Served(host, "dense", spec_for(path, tp=2, shares_device=True, sampling_masks=True))


@pytest.fixture(scope="module")
def lora(host, models):
    return Served(host, "lora", spec_for(models(), LORA, on_policy=True))


@pytest.fixture(scope="module")
def moe(host, models):
    return Served(host, "moe", spec_for(models("qwen3_moe"), cache_tokens=2048, arguments={"max_num_seqs": 8}))


@pytest.fixture(scope="module")
def latent(host, models, tmp_path_factory):
    """DeepSeek-V3 on two ranks, with a dense first layer and a router's bias that no update brings."""
    path = biased(models("deepseek_v3"), tmp_path_factory.mktemp("latent"))
    chunked = {"max_num_batched_tokens": 24, "max_num_seqs": 8}
    return Served(host, "latent", spec_for(path, tp=2, shares_device=True, routing_replay=True, arguments=chunked))


@pytest.fixture
def served(request):
    """The named server, holding its oracle's weights whatever an earlier test did to it."""
    server = request.getfixturevalue(getattr(request, "param", "dense"))
    assert server.sync(server.trained()) == []
    return server


every_kind = pytest.mark.parametrize("served", ["dense", "lora", "moe", "latent"], indirect=True)
recording = pytest.mark.parametrize("served", ["latent"], indirect=True)


def test_servers_start_quietly_and_name_each_rank(host, dense, lora, moe, latent):
    assert [len(server.places) for server in (dense, lora, moe, latent)] == [2, 1, 1, 2]
    assert host.output.read_text() == ""


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_only_the_request_decides_the_distribution(served, temperature):
    completion = served.checked(ask(40, temperature=temperature))
    assert (len(completion.token_ids), completion.stop_reason) == (40, StopReason.LENGTH)
    assert served.error(completion, temperature + 0.4) > 0.01


def test_filters_and_masks_are_transformers_own_for_each_request_of_a_batch(served):
    """vLLM by itself applies min-p first, and refuses greedy requests once it records masks."""
    filters = [
        Truncation(4),
        Truncation(top_p=0.7),
        Truncation(min_p=0.9),
        Truncation(20, 0.6, 0.4),
        Truncation(10**30),
    ]
    batch = [ask(12, seed, temperature=0.6, truncation=own, record_masks=True) for seed, own in enumerate(filters)]
    batch += [ask(12, temperature=0.6, truncation=filters[3]), ask(12, temperature=0.6, record_masks=True)]
    greedy, *completions = served.run(generate, ask(temperature=0, truncation=filters[0], record_masks=True), *batch)
    assert greedy.sampling_masks is None and served.error(greedy) < 1e-4
    for number, (request, completion) in enumerate(zip(batch, completions, strict=True)):
        segment, truncation = completion.segment(PROMPT), request.sampling.truncation
        assert_drawn_as_by_transformers(served.oracle, segment, 0.6, truncation, recorded=number < len(filters))

    stop = "".join(tiny.TOKENS[token] for token in completions[1].token_ids[3:5])
    [stopped] = served.run(generate, replace(batch[1], sampling=replace(batch[1].sampling, stop_strings=(stop,))))
    paused, _ = served.run(interrupt, replace(batch[1], sampling=replace(batch[1].sampling, max_new_tokens=900)))
    assert (stopped.stop_reason, paused.stop_reason) == (StopReason.STOP, None)
    for completion in (stopped, paused):
        assert_drawn_as_by_transformers(served.oracle, completion.segment(PROMPT), 0.6, filters[1])


def test_an_engine_that_was_not_started_for_masks_truncates_and_says_if_they_are_asked_for(moe):
    [completion] = moe.run(generate, ask(truncation=(truncation := Truncation(20, 0.6, 0.4))))
    assert_drawn_as_by_transformers(moe.oracle, completion.segment(PROMPT), 1, truncation, recorded=False)
    with pytest.raises(RunStoppedError, match="did not record which tokens"):
        moe.run(generate, ask(truncation=truncation, record_masks=True))


def test_the_gpu_sampler_has_what_is_changed_in_the_cpus(host):
    on_gpu, on_cpu = host(sampler_interfaces, None)
    assert on_gpu == on_cpu


def test_temperature_0_is_greedy_with_unscaled_logprobs(served):
    tokens = served.checked(ask(temperature=0)).token_ids
    assert tokens == served.distribution(tokens).argmax(-1).tolist()


@pytest.mark.parametrize("served", ["lora", "latent"], indirect=True)
def test_a_prompt_is_scored_whole_at_temperature_one_even_if_cached_or_chunked(served):
    served.checked(ask())
    scoring = [ask(1, temperature=0.5, score_prompt=True), ask(4, stop_strings=("never",), score_prompt=True)]
    plain, single, *scored = served.run(generate, ask(), replace(scoring[0], token_ids=PROMPT[:1]), *scoring)
    expected = served.oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    for completion in scored:
        assert completion.prompt_logprobs == pytest.approx([0.0, *expected.tolist()], abs=1e-4)
    assert (plain.prompt_logprobs, plain.cached, single.prompt_logprobs) == (None, 32, [0.0])


def test_the_seed_decides_the_sample(dense):
    first, again, other = dense.run(generate, ask(seed=2**64 - 1), ask(seed=2**64 - 1), ask(seed=2))
    assert first.token_ids == again.token_ids != other.token_ids


def test_an_answer_ends_with_the_token_that_stops_it(served):
    tokens = served.checked(ask(20)).token_ids
    pieces = [tiny.TOKENS[token] for token in tokens]
    text = "".join(pieces[5:8])
    by_text = next(n for n in range(1, 9) if text in "".join(pieces[:n]))
    for request, length in [
        (ask(20, stop_ids=frozenset({tokens[6], 10**6})), tokens.index(tokens[6]) + 1),
        (ask(20, stop_strings=("never", text)), by_text),
        (ask(by_text, stop_strings=(text,)), by_text),
    ]:
        completion = served.checked(request)
        assert (completion.token_ids, completion.stop_reason) == (tokens[:length], StopReason.STOP)


def test_what_was_begun_counts_towards_the_limit_and_stop_strings_but_the_prompt_does_not(dense):
    [whole] = dense.run(generate, ask(temperature=0))
    begun, rest = whole.token_ids[:3], whole.token_ids[3:]
    stop = "".join(tiny.TOKENS[token] for token in [PROMPT[-1], *whole.token_ids[:4]])
    stopping = Sampling(8, 0, stop_strings=(stop,))
    limited, stopped, unstopped = dense.run(
        generate,
        Request(PROMPT + begun, Sampling(8, 0), 0, 0, begun=3),
        Request(PROMPT + begun, stopping, 0, 0, begun=4),
        Request(PROMPT + begun, stopping, 0, 0, begun=3),
    )
    assert (limited.token_ids, limited.stop_reason) == (rest, StopReason.LENGTH)
    assert (stopped.token_ids, stopped.stop_reason) == (rest[:1], StopReason.STOP)
    assert unstopped.token_ids[:2] == rest[:2]


@pytest.mark.parametrize("stop_strings", [(), ("never",)])
def test_pause_returns_what_has_been_sampled(served, stop_strings):
    running, fresh = served.run(interrupt, ask(900, stop_strings=stop_strings))
    assert running.stop_reason is fresh.stop_reason is None
    assert len(fresh.token_ids) < len(running.token_ids) < 900
    assert served.error(running) < 1e-4
    assert served.checked(ask()).stop_reason is StopReason.LENGTH


def test_cancelling_aborts_the_request(dense):
    assert dense.run(cancel) == (True, True)


@every_kind
def test_an_update_is_served_with_nothing_cached_from_before(served):
    assert served.error(served.first) > 0.01
    for _ in range(2):
        before = served.checked(ask())
        assert served.checked(ask()).cached == 32
        assert served.sync(served.trained()) == []
        assert served.error(before) > 0.01
        assert served.checked(ask()).cached == 0


@every_kind
def test_a_version_can_be_synced_again_with_other_weights(served):
    served.checked(ask())
    weights = served.trained()
    served.version -= 1
    assert served.sync(weights) == []
    assert served.checked(ask()).cached == 0


@pytest.mark.parametrize("family", ["glm4", "moonlight", "mimo"])
def test_other_families_take_updates_under_transformers_names(host, models, tmp_path, family):
    path = biased(models(family), tmp_path)
    if family == "mimo":  # As it is released: with layers that the policy lacks, and code that is not to be run.
        weights, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
        weights["model.mtp_layers.0.input_proj.weight"] = torch.ones(32, 64)
        save_file(weights, tmp_path / "model.safetensors")
        code = {"AutoConfig": "configuration_mimo.MiMoConfig", "AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}
        (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": code, "num_nextn_predict_layers": 1}))
    served = Served(host, family, spec_for(path, cache_tokens=1024))
    assert served.sync(served.trained()) == []
    assert served.error(served.first) > 0.01
    served.checked(ask())
    served.run(stop)


def serve_hybrid(host, folder, family, targets=None):
    """On two ranks, with prompts read in chunks and the smallest cache that is allowed."""
    path = tiny_vision.make_hybrid(folder, family, linear_num_key_heads=2, linear_num_value_heads=4)
    lora = LoraConfig(rank=LORA.rank, alpha=LORA.alpha, target_modules=targets) if targets else None
    chunked = {"max_num_batched_tokens": 24, "max_num_seqs": 8}
    spec = replace(spec_for(path, lora, tp=2, cache_tokens=128, arguments=chunked), max_length=128)
    return Served(host, family, spec, targets)


def assert_takes_updates(served, damages):
    """`damages` are the places in vLLM's first layer that are sabotaged, and the tensors that must then be named."""
    assert served.sync(served.trained()) == []
    assert served.error(served.first) > 0.01
    assert served.checked(ask(20)).cached == 0
    together = served.run(generate, ask(12, seed=1), ask(5, seed=2))
    assert all(served.error(completion) < 1e-4 and completion.cached == 32 for completion in together)
    first = "model.layers.0" if served.name == "qwen3_next" else "language_model.model.layers.0"
    wrong = served.sync(served.trained(), then=[Sabotage(1, f"{first}.{target}") for target in damages])
    assert set(wrong) == {f"model.layers.0.{name}" for name in damages.values()}
    served.run(stop)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_every_weight_of_a_hybrid_reaches_its_place_and_is_checked_there(host, tmp_path, family):
    last = {"qkvz": "qkvz", "ba": "ba"} if family == "qwen3_next" else {"qkvz": "z", "ba": "a"}
    damages = {f"linear_attn.in_proj_{ours}.weight": f"linear_attn.in_proj_{own}.weight" for ours, own in last.items()}
    damages |= {f"linear_attn.{name}": f"linear_attn.{name}" for name in ("conv1d.weight", "A_log", "dt_bias")}
    damages["mlp.experts.routed_experts.w13_weight"] = "mlp.experts.gate_up_proj"
    assert_takes_updates(serve_hybrid(host, tmp_path, family), damages)


@pytest.mark.parametrize(("family", "parts"), [("qwen3_5", ["qkv", "b", "a", "z"]), ("qwen3_next", ["ba", "qkvz"])])
def test_an_adapter_on_linear_attention_reaches_its_fused_layers_and_is_checked_there(host, tmp_path, family, parts):
    targets = [*(f"in_proj_{part}" for part in parts), "out_proj", "q_proj"]
    damages = {"linear_attn.in_proj_qkvz": f"linear_attn.in_proj_{parts[-1]}.lora_B.default.weight"}
    assert_takes_updates(serve_hybrid(host, tmp_path, family, targets), damages)


def assert_recorded(served, request, completion):
    expected = own_experts(served.oracle, request.token_ids + completion.token_ids[:-1])[request.recorded :]
    assert completion.experts.dtype == np.int16
    np.testing.assert_array_equal(np.sort(completion.experts), np.sort(expected))


@recording
def test_the_recorded_experts_are_the_models_own_whether_cached_updated_or_woken(served):
    requests = [ask(20, seed, record_experts=True) for seed in range(3)]
    for by in (update_asleep, update):
        together, [cached] = served.run(generate, *requests), served.run(generate, requests[0])
        assert cached.cached == 32
        for request, completion in zip([*requests, requests[0]], [*together, cached], strict=True):
            assert_recorded(served, request, completion)
        served.sync(served.trained(), by=by)
    assert served.checked(ask()).experts is None


@recording
def test_experts_are_recorded_up_to_a_stop_string_or_a_pause_and_then_from_there(served):
    text = "".join(tiny.TOKENS[token] for token in served.checked(ask(20)).token_ids[5:8])
    stopping = ask(900, stop_strings=(text,), record_experts=True)
    stopped = served.checked(stopping)
    assert stopped.stop_reason is StopReason.STOP
    assert_recorded(served, stopping, stopped)

    request = ask(900, record_experts=True)
    begun, _ = served.run(interrupt, request)
    assert_recorded(served, request, begun)
    count = len(begun.token_ids)
    rest = Request(PROMPT + begun.token_ids, Sampling(count + 5, record_experts=True), 0, 0, begun=count)
    assert_recorded(served, request, begun.followed_by(*served.run(generate, rest)))


def test_frozen_embeddings_survive_sleep_and_an_update_during_it(served):
    weights = served.trained(leave_out={"model.embed_tokens.weight"})
    wrong, waited, dismissed, held = served.sync(weights, by=update_asleep)
    assert (wrong, waited, dismissed.token_ids, dismissed.stop_reason) == ([], True, [], None)
    assert held.versions == [served.version] * 8
    assert served.error(held) < 1e-4


@every_kind
def test_tensors_that_were_dropped_or_damaged_in_transit_are_named(served):
    weights = served.trained()
    assert served.sync(weights, sent={}) == list(weights)
    assert served.run(generate, ask(1))[0].versions == [served.version - 1]
    dropped, damaged = list(weights)[2], list(weights)[-3]
    sent = {name: tensor.clone() for name, tensor in weights.items() if name != dropped}
    sent[damaged].view(torch.int32).view(-1)[-1] ^= 1
    assert served.sync(weights, sent) == [dropped, damaged]


@pytest.mark.parametrize(
    ("served", "rank", "target", "name"),
    [
        ("dense", 1, "self_attn.qkv_proj.weight", "self_attn.v_proj.weight"),
        ("dense", 0, "mlp.gate_up_proj.weight", "mlp.up_proj.weight"),
        ("dense", 1, "input_layernorm.weight", "input_layernorm.weight"),
        ("moe", 0, "mlp.experts.routed_experts.w13_weight", "mlp.experts.gate_up_proj"),
        ("latent", 1, "mlp.experts.routed_experts.w2_weight", "mlp.experts.down_proj"),
        ("lora", 0, "self_attn.qkv_proj", "self_attn.v_proj.lora_B.default.weight"),
        ("lora", 0, "mlp.down_proj", "mlp.down_proj.lora_B.default.weight"),
    ],
    indirect=["served"],
)
def test_a_tensor_damaged_in_the_engine_is_named(served, rank, target, name):
    wrong = served.sync(served.trained(), then=[Sabotage(rank, f"model.layers.1.{target}")])
    assert wrong == [f"model.layers.1.{name}"]


@pytest.mark.parametrize("served", ["lora"], indirect=True)
@pytest.mark.parametrize("layer", ["lm_head", "model.layers.2.self_attn.q_proj"])
def test_an_adapter_that_vllm_would_partly_ignore_is_refused(served, layer):
    extra = {f"{layer}.lora_A.default.weight": torch.ones(3, 32), f"{layer}.lora_B.default.weight": torch.ones(32, 3)}
    with pytest.raises(InputError, match=rf"model\.lora\.target_modules.*{layer}"):
        served.sync(served.trained() | extra)


def test_weights_that_are_not_finite_stop_the_run(served):
    served.sync(served.trained() | {"model.norm.weight": torch.full([32], torch.nan)})
    with pytest.raises(RunStoppedError, match="not finite"):
        served.run(generate, ask())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arguments": {"max_num_seq": 4}}, r"rollout\.vllm\.max_num_seq is not.*Did you mean max_num_seqs"),
        ({"arguments": {"max_num_seqs": "many"}}, r"rollout\.vllm\.max_num_seqs: .*integer"),
        ({"arguments": {"max_num_seqs": True}}, r"rollout\.vllm\.max_num_seqs: .*integer"),
        ({"arguments": {"scheduling_policy": "last"}}, r"rollout\.vllm\.scheduling_policy: .*fcfs"),
        ({"arguments": {"gpu_memory_utilization": 1.5}}, r"rollout\.vllm\.gpu_memory_utilization.*less than"),
        ({"arguments": {"compilation_config": {"nothing": 1}}}, r"rollout\.vllm\.compilation_config.*nothing"),
        ({"arguments": {"dtype": "float16"}}, r"rollout\.vllm\.dtype.*model\.dtype"),
        ({"arguments": {"logprobs_mode": "raw_logprobs"}}, "changes the log-probs"),
        ({"arguments": {"enable_return_routed_experts": True}}, r"Set rollout\.routing_replay"),
        ({"cache_tokens": 100}, r"rollout\.cache_tokens=100"),
        ({"fp8": True}, r"rollout\.fp8 needs a GPU"),
        ({"tp": 3}, r"rollout\.tp=3.*divisible"),
        ({"lora": LoraConfig(rank=513)}, r"model\.lora\.rank"),
        ({"lora": LORA, "family": "gpt2"}, r"no LoRA for GPT2.*rollout\.engine=torch"),
        ({"lora": LORA, "family": "qwen3_moe"}, r"model\.lora\.target_modules.*experts"),
    ],
)
def test_bad_settings_are_refused_by_name(host, models, changes, message):
    changes = dict(changes)
    spec = replace(spec_for(models(changes.pop("family", "llama")), **changes), max_length=512)
    with pytest.raises(InputError, match=message):
        host(start, "refused", spec)


def test_an_architecture_that_vllm_lacks_points_to_the_torch_engine(host, tmp_path):
    from transformers import OpenAIGPTConfig

    OpenAIGPTConfig(architectures=["OpenAIGPTLMHeadModel"], n_positions=1024).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"rollout\.engine=torch") as caught:
        host(start, "refused", spec_for(str(tmp_path)))
    assert len(str(caught.value)) < 500


def test_nothing_waits_for_an_engine_core_that_has_died(moe):
    """Last, as it uses the server up."""
    assert moe.run(kill_core) == ["LostError"] * 4
