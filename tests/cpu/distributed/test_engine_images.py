"""Images on the torch engine, on its server and on vLLM, against transformers and PEFT."""

import asyncio
import functools
from dataclasses import replace

import pytest
import tiny_vision
import torch
from tiny_vision import FAMILIES, Oracle, picture
from torch_engine import generate as generate_here
from torch_engine import make_engine
from vllm_host import LORA, Inline, Sabotage, generate, hosting, spec_for, start, stop, update

from rltrain.config.schema.model import LoraConfig
from rltrain.engines.torch_server import TorchServer
from rltrain.errors import InputError, RunStoppedError
from rltrain.models.loading import inspect_model
from rltrain.types import Request, Sampling
from rltrain.weight_sync.checksums import checksum

TEXT = "abcdefgh" * 4  # So that an image's tokens fill blocks of vLLM's prefix cache.
SCENES = [
    (f"@{TEXT}", (picture(1),)),
    (f"@{TEXT}", (picture(2),)),
    ("a@b@@c", (picture(3, 40, 24), picture(1), picture(4, 13, 37))),
    ("a", ()),
]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda family: tiny_vision.make_model(tmp_path_factory.mktemp(family), family))


def requests(path, oracle, tokens=6, **settings):
    sampling = Sampling(tokens, stop_ids=inspect_model(path, False).vision.reserved_ids, **settings)
    return [
        Request(oracle.prompt(text, images), sampling, 0, seed, images=images)
        for text, images in SCENES
        for seed in range(2)
    ]


@torch.no_grad()
def errors(oracle, batch, completions):
    found = []
    for request, completion in zip(batch, completions, strict=True):
        ids, given = request.token_ids + completion.token_ids, (completion.prompt_logprobs or [])[1:]
        expected = oracle.logits(ids[:-1], request.images).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        first = 0 if request.sampling.score_prompt else len(request.token_ids) - 1
        found.append(float((expected[first:] - torch.tensor(given + completion.logprobs)).abs().max()))
    return found


@pytest.mark.parametrize("forward", ["tuned", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_request_sees_its_own_images_among_equal_token_ids(seeing, family, forward):
    path = seeing(family)
    (engine, _), oracle = make_engine(path, forward=forward), Oracle(path)
    batch = requests(path, oracle) + requests(path, oracle, 1, score_prompt=True)
    assert batch[0].token_ids == batch[2].token_ids
    completions = generate_here(engine, batch)
    assert max(errors(oracle, batch, completions)) < 1e-4
    assert errors(oracle, batch[2:3], completions[:1])[0] > 1e-3


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with hosting(tmp_path_factory.mktemp("vllm"), cold=False) as run:
        yield run


@pytest.fixture
def serve(request):
    """`serve(spec)` returns a function that runs one of `vllm_host`'s on the new server."""

    def torch_server(spec):
        server = TorchServer(spec)
        asyncio.run(server.start())
        return lambda function, *arguments: asyncio.run(function(server, *arguments))

    def vllm_server(spec):
        in_host = request.getfixturevalue("host")
        in_host(start, "seeing", spec)
        request.addfinalizer(lambda: in_host(stop, "seeing"))
        return lambda function, *arguments: in_host(function, "seeing", *arguments)

    return {"torch": torch_server, "vllm": vllm_server}[request.param]


async def enlarge_images(server):
    """Leaves vLLM's processor to its own settings, under which a small picture has more tokens."""
    server._model.vision.processor_args = {}


def sync(run, weights, version, then=()):
    tensors = [(name, tensor.clone()) for name, tensor in weights.items()]
    buckets = [Inline(tensors[i : i + 4]) for i in range(0, len(tensors), 4)]
    return run(update, [*buckets, *then], version, {name: checksum(tensor) for name, tensor in weights.items()})


def trained(oracle, only=""):
    random, weights = torch.Generator().manual_seed(0), {}
    for name, parameter in oracle.model.named_parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=random) * (only in name)
            weights[name] = parameter.detach().clone()
    return weights


@pytest.mark.parametrize("lora", [LoraConfig(), LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("serve", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_a_server_sees_images_with_the_weights_that_it_was_last_sent(serve, seeing, family, lora, request):
    path, on_vllm = seeing(family), request.node.get_closest_marker("vllm")
    run, oracle = serve(spec_for(path, lora, cache_tokens=2048)), Oracle(path)
    if lora.rank:
        import peft

        text_layers = r".*(language|text)_model.*_proj"
        peft.get_peft_model(oracle.model, peft.LoraConfig(r=LORA.rank, lora_alpha=7, target_modules=text_layers))
    batch = requests(path, oracle) + requests(path, oracle, 1, score_prompt=True)
    # A change to the image encoder alone shows whether its old outputs were kept.
    for version, only in enumerate([""] if lora.rank else ["", ".vis"], 1):
        before = run(generate, *batch)
        assert max(errors(oracle, batch, before)) < 1e-4
        assert sync(run, weights := trained(oracle, only), version) == []
        assert min(errors(oracle, batch, before)[:6]) > 1e-3
    assert max(errors(oracle, batch, run(generate, *batch))) < 1e-4
    # An answer may end with a placeholder, and a teacher must score that too.
    ids, images = [*batch[0].token_ids, oracle.model.config.image_token_id], batch[0].images
    [ended] = run(generate, replace(batch[-1], token_ids=ids, images=images))
    expected = oracle.logits(ids[:-1], images)[-1].log_softmax(-1)[ids[-1]].item()
    assert ended.prompt_logprobs[-1] == pytest.approx(expected, abs=1e-4)
    if on_vllm:
        assert run(generate, batch[0])[0].cached >= 32
        with pytest.raises(RunStoppedError, match="does not fit its images"):
            run(generate, replace(batch[0], images=(picture(1, 48, 48),)))
        run(enlarge_images)
        with pytest.raises(RunStoppedError, match="vLLM writes other tokens for an image"):
            run(generate, replace(batch[0], images=(picture(9),)))
    if on_vllm and not lora.rank:
        name = "model.visual.pos_embed.weight" if oracle.qwen else "model.vision_model.post_layernorm.bias"
        assert sync(run, weights, 3, [Sabotage(0, name.replace("model.visual", "visual"))]) == [name]


@pytest.mark.vllm
def test_vllm_is_refused_image_settings_of_its_own(host, seeing):
    with pytest.raises(InputError, match=r"rollout\.vllm\.mm_processor_kwargs cannot be set"):
        host(start, "refused", spec_for(seeing("qwen3_vl"), arguments={"mm_processor_kwargs": {"max_pixels": 64}}))
