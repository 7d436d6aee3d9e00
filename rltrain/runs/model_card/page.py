"""The text of a model card: the Hub's metadata, how to load the model, and each stage of its training."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from rltrain.config.adapter import is_adapter
from rltrain.runs.model_card import usage
from rltrain.runs.model_card.description import algorithm, describe, named
from rltrain.runs.model_card.markdown import block, code, listed
from rltrain.runs.model_card.stage import Stage


def render(folder: Path, stages: Sequence[Stage], auto_class: str | None) -> str:
    adapter = is_adapter(folder)
    metadata = _control_metadata() if auto_class is None else _language_metadata(stages, auto_class, adapter)
    metadata["tags"] = list(dict.fromkeys(["rltrain", *(tag for stage in stages for tag in _tags(stage))]))
    if datasets := [name for stage in stages for name in map(str, stage.each("data.train")) if name in stage.hub]:
        metadata["datasets"] = list(dict.fromkeys(datasets))
    paragraphs = [f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", *_introduction(stages, adapter)]
    lines = usage.policy_code() if auto_class is None else usage.language_code(stages[-1], auto_class, adapter)
    paragraphs += ["## Use", block(lines, "python"), "## How it was made"]
    for number, stage in enumerate(stages, 1):
        if stages[1:]:
            paragraphs.append(f"### Stage {number}" + (f": {name}" if (name := algorithm(stage)) else ""))
        paragraphs += describe(stage)
    return "\n\n".join(paragraphs) + "\n"


def _control_metadata() -> dict[str, Any]:
    return {"library_name": "pytorch", "pipeline_tag": "reinforcement-learning"}


def _language_metadata(stages: Sequence[Stage], auto_class: str, adapter: bool) -> dict[str, Any]:
    task = "text-generation" if auto_class == "AutoModelForCausalLM" else "image-text-to-text"
    metadata = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": task}
    # The Hub refuses a base that it does not have. An adapter fits only its own, and not that one's ancestor.
    for stage in reversed(stages[-1:] if adapter else stages):
        if (base := str(stage.get("model.path"))) in stage.hub:
            return metadata | {"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"}
    return metadata


def _tags(stage: Stage) -> Iterator[str]:
    if stage.kind == "dpo":
        yield "dpo"
    if name := algorithm(stage):
        yield re.sub(r"[. ]+", "-", name.lower())
    if stage.get("model.lora.rank"):
        yield "lora"
    if stage.get("model.quantization") == "nf4":
        yield "qlora"


def _introduction(stages: Sequence[Stage], adapter: bool) -> Iterator[str]:
    first, last = stages[0], stages[-1]
    methods = list(dict.fromkeys(filter(None, map(algorithm, stages))))
    trained = f", trained with {listed(methods)}" if methods else ""
    if last.kind == "control":
        yield f"# A policy{f' for {code(env)}' if (env := last.get('env.id')) else ''}{trained}"
        yield "`policy.json` describes its observations and actions. It was made with rltrain."
        return
    yield f"# {code(first.get('model.path'))}{trained}"
    base = named(last, last.get("model.path"))
    in_nf4 = last.get("model.quantization") == "nf4"
    if adapter:
        what = f"An adapter for {base}{' in 4-bit NF4' * in_nf4}"
    elif last.get("model.lora.rank") or last.kind == "unknown":
        what = f"{base} with an adapter merged in"
    else:
        what = f"A fine-tuned {base}"
    chain = f" It is the result of the {len(stages)} stages below." * (len(stages) > 1)
    yield f"{what}, exported by rltrain.{chain}"
    if adapter and in_nf4:
        yield (
            "Under the base in 16 bits it is another model. `rltrain export --merge` gives one that needs no "
            "bitsandbytes, and is the only exact way to load a mixture of experts."
        )
