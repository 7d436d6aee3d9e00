"""A stage of training in words: its method, data, reward and results."""

from collections.abc import Iterator
from typing import Any

from rltrain.runs.model_card.markdown import as_json, block, code, listed, one_line, table
from rltrain.runs.model_card.stage import Point, Stage

_ADVANTAGES = {
    "grpo": "GRPO",
    "dr_grpo": "Dr. GRPO",
    "rloo": "RLOO",
    "maxrl": "MaxRL",
    "reinforce_pp": "REINFORCE++",
    "gae": "PPO",
}
_LOSSES = {"gspo": "GSPO", "cispo": "CISPO"}
_CONTROL = {"ppo": "PPO", "dqn": "DQN", "sac": "SAC", "bc": "behaviour cloning"}
_IN_WORDS = ("model.path", "data.train", "eval.datasets", "reward.function", "reward.terms")
"""The other settings are listed as they are."""
_OF_A_SET = ("subset", "limit", "samples", "temperature", "top_k", "top_p", "min_p", "max_new_tokens")


def algorithm(stage: Stage) -> str | None:
    """Its usual name, where it has one."""
    advantage, loss = str(stage.get("algorithm.advantage")), str(stage.get("algorithm.loss"))
    match stage.kind:
        case "sft":
            return "SFT"
        case "dpo":
            return "IPO" if loss == "ipo" else "DPO"
        case "control":
            return _CONTROL.get(str(stage.get("algorithm.name")))
        case "language" if stage.get("critic.only"):
            return None
        case "language" if stage.get("distill.only"):
            return "on-policy distillation"
        case "language":
            return (_ADVANTAGES.get(advantage) if loss == "ppo" else _LOSSES.get(loss)) or "RL"
    return None


def named(stage: Stage, name: Any, section: str = "") -> str:
    """A model or, under the section `datasets/`, data. What is on the Hub is a link."""
    if not isinstance(name, str) or name not in stage.hub:
        return code(name)
    at = f" at {code(revision[:12])}" if (revision := stage.hub[name]) else ""
    return f"[{code(name)}](https://huggingface.co/{section}{name}){at}"


def describe(stage: Stage) -> Iterator[str]:
    """Its paragraphs."""
    yield "\n".join(f"- **{label}:** {text}" for label, text in _facts(stage) if text)
    if stage.results:
        rows = ([code(one.metric), _figure(one.first), _figure(one.last)] for one in stage.results)
        yield table(["Metric", "First", "Last"], rows)
        intervals = " Ranges are 95% intervals." * any(one.last.interval for one in stage.results)
        yield f"The run measured these itself. Those that do not begin with `eval/` are from training.{intervals}"
    settings = {key: value for key, value in stage.settings.items() if key not in _IN_WORDS}
    if settings and stage.kind != "unknown":
        if stage.kind == "session":
            yield "The session's main settings. Its loop may have passed other learning rates."
        else:
            yield "The main settings, and the others that differ from their defaults:"
        yield block((f"{one_line(key)}: {as_json(value)}" for key, value in settings.items()), "yaml")


def _facts(stage: Stage) -> Iterator[tuple[str, str | None]]:
    yield "Method", _method(stage)
    if base := stage.get("model.path"):
        yield "Base", named(stage, base)
        yield "Trained weights", _weights(stage)
    if stage.kind == "unknown":
        return
    if stage.kind == "control":
        yield "Environment", stage.get("env.id") and code(stage.get("env.id"))
    yield "Data", _data(stage)
    if stage.kind == "language" and not stage.get("distill.only"):
        yield "Reward", _reward(stage)
    elif stage.kind != "control" and any(map(stage.get, ("reward.function", "reward.terms", "env.id"))):
        yield "Reward, only measured", _reward(stage)
    yield "Teacher", stage.get("distill.teacher") and named(stage, stage.get("distill.teacher"))
    for one in stage.each("eval.datasets"):
        if isinstance(one, dict) and not one.get("engine_group"):
            yield f"Evaluation set {code(one.get('name'))}", _evaluation_set(stage, one)
    steps = f"{stage.step:,}" + f", with {stage.env_steps or 0:,} of the environment" * bool(stage.env_steps)
    yield "Steps", steps + f". The first {stage.forked_at:,} came with an earlier checkpoint." * bool(stage.forked_at)
    yield "Changed on a resume", ", ".join(f"{code(what)} after step {step}" for what, step in stage.changed.items())
    yield "Versions", ", ".join(code(f"{name} {version}") for name, version in stage.versions.items())


def _method(stage: Stage) -> str:
    name = algorithm(stage)
    match stage.kind:
        case "unknown":
            return "Not known: this adapter has no record of its training."
        case "session":
            return "A custom loop on `rltrain.Session`, which chose the data, the rewards and the loss"
        case "sft":
            return "Supervised fine-tuning (SFT)"
        case "dpo":
            term = ", plus an SFT term" * bool(stage.get("algorithm.sft_coef"))
            return f"Preference optimisation with the {name} loss{term}"
        case "control":
            return "Behaviour cloning" if stage.get("algorithm.name") == "bc" else f"Reinforcement learning ({name})"
    if stage.get("critic.only"):
        return "Only a critic was trained. The policy is as it started."
    if stage.get("distill.only"):
        return "On-policy distillation"
    parts = f"the advantage {code(stage.get('algorithm.advantage'))} and the loss {code(stage.get('algorithm.loss'))}"
    taught = ", with on-policy distillation" * bool(stage.get("distill.teacher") or stage.get("distill.engine_group"))
    return f"Reinforcement learning{f' ({name})' * (name != 'RL')}: {parts}{taught}"


def _weights(stage: Stage) -> str:
    rank, initial = stage.get("model.lora.rank"), stage.get("model.lora.init")
    if stage.kind == "unknown":
        return f"The adapter {named(stage, initial)}"
    if not rank:
        return "All but the embeddings" if stage.get("model.freeze_embeddings") else "All"
    continued = f", continued from {named(stage, initial)}" if initial else ""
    quantised = ", over the base in 4-bit NF4 (QLoRA)" * (stage.get("model.quantization") == "nf4")
    return f"A LoRA adapter of rank {code(rank)}{continued}{quantised}"


def _data(stage: Stage) -> str | None:
    if saved := stage.get("rollout.load"):
        return f"The saved rollouts {code(saved)}"
    if sources := stage.each("data.train"):
        return listed([named(stage, source, "datasets/") for source in sources])
    return "The environment's own tasks" if stage.kind == "language" else None


def _reward(stage: Stage) -> str:
    own = f"the score of the environment {code(stage.get('env.id'))}"
    if not stage.get("env.id") or stage.get("data.env_key"):
        own = "the score of each row's environment"
    if stage.get("rollout.load"):
        return "As saved with the rollouts"
    if terms := [term for term in stage.each("reward.terms") if isinstance(term, dict)]:
        text = "the sum of " + listed([f"{code(one.get('weight'))} times {_term(stage, one) or own}" for one in terms])
    else:
        text = f"the function {code(function)}" if (function := stage.get("reward.function")) else own
    penalty = ", less a length penalty" * (stage.get("reward.length_penalty.free_tokens") is not None)
    return text[0].upper() + text[1:] + penalty


def _term(stage: Stage, term: dict[str, Any]) -> str | None:
    if isinstance(judge := term.get("judge"), dict):
        return f"the mark of the judge {code(judge.get('model'))}"
    if term.get("model"):
        return f"the reward model {named(stage, term['model'])}"
    return f"the function {code(term['function'])}" if term.get("function") else None


def _evaluation_set(stage: Stage, dataset: dict[str, Any]) -> str:
    sources = paths if isinstance(paths := dataset.get("path"), list) else []
    text = listed([named(stage, source, "datasets/") for source in sources]) or "The environment's own tasks"
    given = {"split": dataset.get("split")} if any(str(source) in stage.hub for source in sources) else {}
    if any(one.metric == f"eval/{dataset.get('name')}/reward" for one in stage.results):
        given |= {"temperature": stage.get("eval.temperature") or 0}
        if dataset.get("temperature") != 0 and (dataset.get("temperature") or given["temperature"]):
            given |= {key: value for key in ("top_k", "top_p", "min_p") if (value := stage.get(f"eval.{key}"))}
    given |= {key: dataset[key] for key in _OF_A_SET if dataset.get(key) is not None}
    if given.get("samples") == 1:
        del given["samples"]
    if isinstance(env := dataset.get("env"), dict):
        given["env"] = env.get("id")
    return ", ".join([text, *(code(f"{key}={value}") for key, value in given.items())])


def _figure(point: Point | None) -> str:
    if point is None:
        return ""
    first, last = point.steps
    interval = f" ({point.interval[0]:.3g} to {point.interval[1]:.3g})" if point.interval else ""
    when = f"over steps {first:,} to {last:,}" if first < last else f"at step {last:,}" if last else "before training"
    return f"{point.value:.4g}{interval} {when}"
