"""Refuses a run that cannot fit, and finds out what would."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

from rltrain.config.schema import Config
from rltrain.errors import InputError
from rltrain.memory.planner import MemoryPlanner
from rltrain.memory.run_models import RunModels
from rltrain.memory.terms import Workload, gib, total

_DOUBT = 0.5
"""Multiplies the terms that are not exact: a run is not refused for what a rough estimate alone says."""
_SHORTEST_RESPONSE, _MOST_WORKERS, _MOST_TP, _LORA_RANK = 16, 1024, 8, 16


def refuse_what_cannot_fit(planner: MemoryPlanner) -> None:
    """Raises `InputError` if even the smallest plan needs more than the hardware could ever give."""
    hardware, workload = planner.hardware, planner.workload
    if workload.certain:
        certain = Workload(min(workload.prompt, workload.certain - 1), workload.certain)
        planner = replace(planner, workload=certain)
    found = [planner.estimate(plan) for plan in planner.smallest()]
    within = [e for e in found if max(e.training_bytes(_DOUBT), e.sampling_bytes(_DOUBT)) <= hardware.memory.limit]
    if within and hardware.host and (host := min(total(each.host) for each in within)) > hardware.host.limit:
        cause = f"{gib(host)} GiB of host memory for each GPU, and there are {gib(hardware.host.total)}"
    elif not within:
        where = "on each GPU, which has" if hardware.device == "cuda" else "of memory, and can have"
        cause = f"about {gib(min(each.peak_bytes for each in found))} GiB {where} {gib(max(0, hardware.memory.total))}"
    else:
        return
    ways = "; or ".join(_what_would_fit(planner))
    advice = f"It would fit with {ways}." if ways else "Choose a smaller model, or more memory."
    raise InputError(f"{planner.config.model.path} does not fit. At the least it needs {cause}. {advice}")


def _what_would_fit(planner: MemoryPlanner) -> Iterator[str]:
    """Each on its own."""
    config, on_gpus = planner.config, planner.hardware.device == "cuda"
    if (held := _settings_in_the_way(config)) and _fits(planner, dict.fromkeys(held)):
        yield f"{' and '.join(held)} unset"
    if way := _shorter(planner):
        yield way
    if on_gpus and (way := _more_gpus(planner)):
        yield way
    if way := _smaller_weights(planner):
        yield way


def _smaller_weights(planner: MemoryPlanner) -> str | None:
    """LoRA or, if that is not enough, QLoRA."""
    config, hardware = planner.config, planner.hardware
    lora = {} if config.model.lora.rank or config.rollout.only else {"model.lora.rank": _LORA_RANK}
    ways: list[dict[str, Any]] = [lora] if lora and not config.trainer.megatron.train_mtp else []
    needs_vllm = config.rollout.tp > 1 or config.rollout.fp8 or config.rollout.vllm or config.rollout.engine_groups
    if config.model.quantization != "nf4" and config.trainer.backend == "fsdp" and not needs_vllm:
        engine = {"rollout.engine": "torch"} if config.rollout.engine == "vllm" else {}
        ways.append(lora | {"model.quantization": "nf4"} | engine)
    for changes in ways:
        changed = _changed(config, changes | ({"model.lora.alpha": 2 * _LORA_RANK} if lora else {}))
        hardware = replace(hardware, with_vllm=False) if "model.quantization" in changes else hardware
        try:
            other = replace(planner, config=changed, hardware=hardware, models=RunModels.of(changed))
        except InputError:  # PEFT finds no layers to adapt.
            return None
        if _fits(other, {}):
            return " and ".join(f"{key}={value}" for key, value in changes.items())
    return None


def _shorter(planner: MemoryPlanner) -> str | None:
    """RL limits the response, and SFT and DPO the whole row."""
    workload, is_supervised = planner.workload, planner.config.is_supervised
    key, given = ("data.max_tokens", 0) if is_supervised else ("rollout.max_new_tokens", workload.prompt)
    limit = workload.length - given
    while (limit := 1 << (limit - 1).bit_length() >> 1) >= _SHORTEST_RESPONSE:
        length = given + limit
        shorter = replace(workload, prompt=min(workload.prompt, length - 1), length=length, longest_request=0)
        if _fits(replace(planner, workload=shorter), {}):
            return f"{key}={limit}"
    return None


def _settings_in_the_way(config: Config) -> list[str]:
    trainer = config.trainer
    is_held = {
        "model.gradient_checkpointing": config.model.gradient_checkpointing not in (None, True),
        "trainer.fsdp.cpu_offload": trainer.backend == "fsdp" and trainer.fsdp.cpu_offload is False,
        "trainer.megatron.cpu_adam": trainer.backend == "megatron" and trainer.megatron.cpu_adam is False,
        "trainer.megatron.offload": trainer.backend == "megatron" and trainer.megatron.offload is False,
        "rollout.cache_tokens": config.rollout.cache_tokens is not None,
    }
    return [key for key, held in is_held.items() if held]


def _more_gpus(planner: MemoryPlanner) -> str | None:
    rollout, workers = planner.config.rollout, planner.config.trainer.workers
    divides_engines = planner.hardware.with_vllm and not rollout.engine_groups
    sizes = [tp for tp in (2, 4, _MOST_TP) if tp > rollout.tp and divides_engines]
    for more in range(1 if rollout.only else ceil(_MOST_WORKERS / workers).bit_length()):
        for tp in (rollout.tp, *(tp for tp in sizes if rollout.only or tp <= workers << more)):
            changes = {"trainer.workers": workers << more} if more else {}
            changes |= {"rollout.tp": tp} if tp != rollout.tp else {}
            if changes and _fits(planner, changes):
                return " and ".join(f"{key}={value}" for key, value in changes.items())
    return None


def _fits(planner: MemoryPlanner, changes: dict[str, Any]) -> bool:
    """With the margin, so that the advice holds."""
    other = replace(planner, config=_changed(planner.config, changes))
    return any(map(other.fits, other.smallest()))


def _changed(section: Any, changes: dict[str, Any]) -> Any:
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        section = section.model_copy(update={name: _changed(getattr(section, name), {rest: value}) if rest else value})
    return section
