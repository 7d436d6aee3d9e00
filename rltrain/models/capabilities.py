"""Finds out whether a model supports packed attention, faster kernels, a KV cache and routing replay.

Each is tried on a few tokens, against the model's own forward pass.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import nn

from rltrain.errors import InputError, describe
from rltrain.models.attention import IMPLEMENTATION, UnsupportedAttentionError, set_window
from rltrain.models.attention_trace import trace_attention
from rltrain.models.cpu import layers as cpu_layers
from rltrain.models.decoding.batch_decoder import BatchDecoder, CachedDecoder, UncachedDecoder
from rltrain.models.decoding.cpu_kernels import cpu_kernels, suits_cpu_kernels
from rltrain.models.decoding.paged_attention import PagedKernels
from rltrain.models.decoding.paged_decoder import PagedDecoder
from rltrain.models.downloads import quiet_transformers
from rltrain.models.flash import flash_obstacle, has_flash_kernel
from rltrain.models.fusion import fused_forwards
from rltrain.models.head_trace import trace_head
from rltrain.models.kernels.cpu.library import kernels_load
from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.linear_attention.delta_rule import fla_kernel
from rltrain.models.linear_attention.layer import accept_recurrence, linear_attention_layers
from rltrain.models.network import Network
from rltrain.models.probe import ProbeBatch, agree
from rltrain.models.routing import Routers, UnsupportedRouterError, unsupported
from rltrain.models.shared_prefix import SharedPrefix
from rltrain.types import Segment

if TYPE_CHECKING:
    from rltrain.config.schema.model import ModelConfig

log = logging.getLogger(__name__)


@torch.no_grad()
def choose_forward(network: Network, config: ModelConfig, role: str) -> None:
    """Turns packed attention on if it gives the model's own results, and logs the choice."""
    with quiet_transformers():
        _check_causal(network, role)
        _adopt_head(network)
        untraced = _attempt(lambda: _adopt_attention(network), "it fails with another attention function: ")
        obstacle = "model.forward=plain" if config.forward == "plain" else _try_packed(network, untraced)
    if obstacle and config.forward == "tuned":
        raise InputError(f"model.forward=tuned, but the {role} cannot use packed attention: {obstacle}.")
    if linear_attention_layers(network.model):
        fla_kernel(network.device)  # For its warning, on either path: the trials have used up transformers' own.
    if not obstacle:
        _choose_kernels(network, role)
    if config.flash_attn and (no_flash := obstacle or _try_flash(network)) and config.flash_attn is True:
        raise InputError(f"model.flash_attn=true, but the {role} cannot use flash-attn: {no_flash}.")
    if obstacle:
        log.info(f"Packed attention: off for the {role} ({obstacle}).")
    else:
        kernels = ["flash-attn"] if network.flash else ["PyTorch's flash attention"] * network.varlen
        kernels += ["fused layers"] * network.fused
        log.info(f"Packed attention: on for the {role}{', with ' * bool(kernels)}{' and '.join(kernels)}.")


@torch.no_grad()
def choose_decoder(network: Network) -> Callable[[Network], BatchDecoder]:
    """For a model without packed attention."""
    with quiet_transformers():
        probe = ProbeBatch(network)
        expected, wrong = probe.decode(UncachedDecoder(network)), "it gives other logits in a padded batch"
        obstacle = _attempt(lambda: None if agree(probe.decode(CachedDecoder(network)), expected, network) else wrong)
    if not obstacle:
        return CachedDecoder
    log.warning(f"Sampling without the model's cache, which is slow: {obstacle}.")
    return UncachedDecoder


@torch.no_grad()
def choose_cpu_kernels(network: Network) -> PagedKernels | None:
    """The kernels for decoding on a CPU, if they suit the model and give its own logits."""
    if not (network.packed and suits_cpu_kernels(network) and kernels_load()):
        return None
    probe, kernels, wrong = ProbeBatch(network), cpu_kernels(network), "they give other logits"
    with quiet_transformers():
        expected, decoder = probe.decode(PagedDecoder(network)), PagedDecoder(network, kernels=kernels)
        obstacle = _attempt(lambda: None if agree(probe.decode(decoder), expected, network) else wrong)
    if obstacle:
        log.warning(f"Sampling without the CPU's kernels, which is slower: {obstacle.rstrip('.')}.")
    return None if obstacle else kernels


@torch.no_grad()
def watch_routers(network: Network) -> None:
    """Lets the network record and replay its experts, or refuses a model on which that does not work."""
    network.routers = routers = Routers(network.model)
    with quiet_transformers():
        if obstacle := _attempt(lambda: _replay_obstacle(network, routers)):
            raise unsupported(network.model, obstacle)


@torch.no_grad()
def try_shared_prefix(network: Network) -> None:
    """Lets the network hold a prefix across forward passes, if that gives the same results."""
    if not network.packed:
        return
    with quiet_transformers():
        obstacle = _attempt(lambda: _prefix_obstacle(network))
    network.holds_prefixes = not obstacle
    if obstacle:
        log.info(f"Each micro-batch computes its own prompts: {obstacle}.")


def _prefix_obstacle(network: Network) -> str | None:
    rope = getattr(network.model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return "a token's position encoding depends on how many tokens follow it"
    probe = ProbeBatch(network)
    with closing(SharedPrefix(Segment.from_turn(probe.prompts[0], probe.tokens[:1], [0.0], [0]))) as prefix:
        network.hidden([prefix.segment], prefix)
        continued = network.hidden(probe.segments, prefix)
    return None if agree(continued, network.hidden(probe.segments), network) else "a held prefix gives other results"


def _attempt(check: Callable[[], str | None], failure: str = "") -> str | None:
    """The obstacle that `check` finds or, after the words `failure`, the error that it raises."""
    try:
        return check()
    except (UnsupportedAttentionError, UnsupportedRouterError) as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return failure + describe(error)


def _replay_obstacle(network: Network, routers: Routers) -> str | None:
    alone, recorded, shifted = [], [], []
    for segment in ProbeBatch(network).segments:
        with routers.recording() as chosen:
            alone.append(network.hidden([segment]))
        recorded.append(replace(segment, experts=chosen()))
        shifted.append(replace(segment, experts=(chosen() + 1) % routers.routing.experts))
    with network.replaying():
        same, other = network.hidden(recorded), network.hidden(shifted)
    if not agree(same, torch.cat(alone), network):
        return "replaying their own choice gives other results"
    # Where every token goes to every expert, there is no other choice.
    if not other.isfinite().all() or (other.equal(same) and routers.routing.top_k < routers.routing.experts):
        return "they do not follow another choice"
    return None


def _check_causal(network: Network, role: str) -> None:
    a, b, c, d, e = ProbeBatch(network).tokens
    try:
        logits = network.model(input_ids=network.tensor([[a, b, c], [a, d, e]]), use_cache=False).logits
    except Exception as error:
        hint = " LoRA may not suit one of its layers: set model.lora.target_modules." if network.adapter else ""
        raise InputError(f"The {role} fails on its first forward pass.{hint} {describe(error)}") from None
    if not logits.isfinite().all():
        raise InputError(f"The {role}'s logits are not finite. Its weights are damaged.")
    if not agree(logits[0, 0], logits[1, 0], network):
        raise InputError(f"The {role} is not a causal model: its predictions depend on later tokens.")


def _adopt_head(network: Network) -> None:
    if transform := trace_head(network, ProbeBatch(network).prompts[0]):
        network.chunked_head, network.logit_transform = True, transform


def _adopt_attention(network: Network) -> str | None:
    """Gives packed attention each layer's window, and the plain path an attention that leaves nothing out."""
    # transformers does not declare Qwen3.5 compatible, only because of its linear attention.
    if not (network.model.is_backend_compatible() or linear_attention_layers(network.model)):
        return "its attention cannot be replaced"
    layers = trace_attention(network, ProbeBatch(network).prompts[0])
    if any(layer.needs_eager for layer in layers.values()):
        network.language.set_attn_implementation("eager")
    for module, layer in layers.items():
        set_window(module, layer.window)
    # A window is longer than the probe, so where no mask shows the config's, a layer has to name it.
    config = network.model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    if window and not any(layer.masked or layer.window == window for layer in layers.values()):
        return "it does not tell its attention of the sliding window"
    return None


def _try_packed(network: Network, untraced: str | None) -> str | None:
    model = network.model
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    recurrent = accept_recurrence(model)
    if others := kinds - {"full_attention", "sliding_attention", *(["linear_attention"] if recurrent else [])}:
        return f"it has {min(others)} layers"
    if untraced:
        return untraced
    original = network.language.config._attn_implementation
    network.recurrent_layers, failure = recurrent, "it fails on packed input with "
    obstacle = _attempt(lambda: _head_obstacle(network) or _attention_obstacle(network), failure)
    if obstacle:
        network.packed, network.recurrent_layers = False, []
        network.language.set_attn_implementation(original)
    return obstacle


def _choose_kernels(network: Network, role: str) -> None:
    """The device's faster kernels, each if it leaves the results as they are."""
    if has_flash_kernel(network.device, network.dtype) and (obstacle := _try_varlen(network)):
        log.warning(f"The {role}'s attention goes by masks, which is slower. PyTorch's flash attention: {obstacle}.")
    if network.device.type == "cuda":
        obstacle = triton_obstacle() or _try_fused(network)
    else:
        obstacle = _try_fused(network, cpu_layers) if suits_cpu_kernels(network) and kernels_load() else None
    if obstacle:
        log.warning(f"The {role}'s layers are not fused, which is slower: {obstacle.rstrip('.')}.")


def _try_switch(network: Network, switch: Callable[[bool], None]) -> str | None:
    segments = ProbeBatch(network).segments
    expected = network.hidden(segments)
    switch(True)
    wrong = "it gives other results"
    if obstacle := _attempt(lambda: None if agree(network.hidden(segments), expected, network) else wrong):
        switch(False)
    return obstacle


def _try_varlen(network: Network) -> str | None:
    return _try_switch(network, partial(setattr, network, "varlen"))


def _try_flash(network: Network) -> str | None:
    return flash_obstacle(network.device, network.dtype) or _try_switch(network, partial(setattr, network, "flash"))


def _try_fused(network: Network, kernels: ModuleType | None = None) -> str | None:
    forwards = fused_forwards(network.language, kernels)

    def switch(on: bool) -> None:
        network.fused = on and bool(forwards)
        for module, forward in forwards.items():
            if on:
                module.forward = forward
            else:
                del module.forward

    return _try_switch(network, switch)


def _head_obstacle(network: Network) -> str | None:
    if type(network.model.get_output_embeddings()) is not nn.Linear:
        return "its output head is not a plain linear layer"
    if not network.chunked_head:
        return "it does more to its logits than scale and cap them"
    segments = ProbeBatch(network).segments
    if not agree(network.head_input(segments), network.hidden(segments), network):
        return "it changes its hidden states before its output head"
    return None


def _attention_obstacle(network: Network) -> str | None:
    probe = ProbeBatch(network)
    hidden, logits = network.hidden(probe.segments), probe.decode(UncachedDecoder(network))
    network.language.set_attn_implementation(IMPLEMENTATION)
    network.packed = True
    if not (
        agree(network.hidden(probe.segments), hidden, network)
        and agree(probe.decode(PagedDecoder(network)), logits, network)
    ):
        return "it gives other results on packed input"
    return None
