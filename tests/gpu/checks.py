"""The assertions that several scenarios share."""

import io
import math
import os
from collections import Counter
from pathlib import Path
from statistics import fmean

import nf4_oracle
import pytest
import tiny
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors import safe_open
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText

# By device and dtype. Those for GPUs are estimates: no GPU has run them.
GAPS = {("cpu", "float32"): 1e-4, ("cuda", "float32"): 1e-3, ("cpu", "bfloat16"): 0.02, ("cuda", "bfloat16"): 0.05}
"""The mean absolute difference of two log-probs of the same token. Experts get twice as much."""
FP8_GAP = 0.15
ERRORS = {("cpu", "float32"): 1e-4, ("cuda", "float32"): 2e-3, ("cpu", "bfloat16"): 0.15, ("cuda", "bfloat16"): 0.15}
"""The relative error of one tensor of a gradient."""

VISIBLE_UPDATES = {"optim.lr": 3e-5, "run.save_every": 1, "run.keep": None}
"""For `assert_sampled_by_trained_weights`. Rounding to bf16 hides most of a step of 1e-6."""
WITH_LORA = {"model.lora.rank": 32, "model.lora.alpha": 64, "optim.lr": 1e-4}
COMPARABLE = {"trainer.steps": 2, "optim.eps": 0.01, "optim.lr": 1e-4, "optim.max_grad_norm": None}
"""For `gradient_fault`. A wide epsilon keeps AdamW from amplifying rounding, and clipping would hide a factor."""


def gap_limit(run):
    config = run.config
    limit = FP8_GAP if config.rollout.fp8 or config.trainer.megatron.fp8 else GAPS[run.device, run.dtype]
    return limit * (2 if config.rollout.routing_replay or config.trainer.parallel.ep > 1 else 1)


def assert_sound(run):
    """What holds for every run that trains."""
    config, steps = run.config, run.column("step")
    assert steps == list(range(1, (config.trainer.steps or len(steps)) + 1)), "a step is missing or repeated"
    assert not any(run.column("reward/unscored")), "the reward failed"
    norms = [] if config.critic.only else run.column("grad_norm")[config.critic.warmup_steps :]
    norms += run.column("critic/grad_norm") if config.algorithm.advantage == "gae" else []
    assert norms and all(norm and math.isfinite(norm) for norm in norms), "an update had no gradient"
    gaps = [gap for gap in run.column("logprob_gap") if gap is not None]
    # Other weights sampled the later steps of a file.
    assert gaps and max(gaps[:1] if config.rollout.load else gaps) <= gap_limit(run), "sampler and trainer disagree"
    for dataset in config.eval.datasets:
        assert len(run.evaluations(dataset.name)) >= 2, "an evaluation is missing"


def assert_each_row_trained_once(run):
    rollout = run.config.rollout
    counts = Counter(line["row"] for step in run.steps for line in run.rollouts(step, ["row"]))
    assert len(counts) == len(run.steps) * rollout.prompts_per_step, "a prompt was lost or repeated"
    assert set(counts.values()) == {rollout.group_size}, "an answer was lost or repeated"


def load_oracle(path):
    if not hasattr(AutoConfig.from_pretrained(path), "vision_config"):
        return tiny.load_oracle(path)
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def oracle(run, version, rounded_to="float32"):
    """transformers' own model, on the CPU in float32, with the weights that a checkpoint holds."""
    model, lora = load_oracle(run.config.model.path), run.config.model.lora
    if run.config.model.quantization == "nf4":
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                weight.data = nf4_oracle.rounded(weight.data)
    own, trained = model.state_dict(), run.weights(version) if version else {}
    for name, tensor in trained.items():
        if ".lora_A." in name:
            update = trained[name.replace(".lora_A.", ".lora_B.")] @ tensor * lora.alpha / lora.rank
            own[name.removeprefix("base_model.model.").partition(".lora_A.")[0] + ".weight"] += update
        elif ".lora_B." not in name:
            own[name].copy_(tensor.to(getattr(torch, rounded_to)))
    return model


@torch.no_grad()
def logprobs(model, line, temperature=1.0, retouch=lambda picture: picture):
    """At the sampled tokens of a row of saved rollouts, whose pictures must be for Qwen3-VL."""
    ids, sampled = torch.tensor(line["token_ids"]), torch.tensor(line["loss_mask"][1:])
    seen = {}
    if pictures := [retouch(Image.open(io.BytesIO(image))) for image in line.get("images") or ()]:
        processor = AutoImageProcessor.from_pretrained(model.name_or_path)
        unenlarged = {"shortest_edge": 32**2, "longest_edge": processor.size.longest_edge}
        seen = dict(processor(pictures, size=unenlarged, return_tensors="pt"))
        seen["mm_token_type_ids"] = (ids[None, :-1] == model.config.image_token_id).long()
    logits = model(ids[None, :-1], **seen).logits[0][sampled]
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:][sampled, None])[:, 0]


def sampler_logprobs(lines):
    return torch.cat([torch.tensor(line["logprobs"])[torch.tensor(line["loss_mask"])] for line in lines])


def gap_to(model, lines, **how):
    """Between the sampler and a model. `how` is as for `logprobs`."""
    return float((torch.cat([logprobs(model, line, **how) for line in lines]) - sampler_logprobs(lines)).abs().mean())


def some(lines):
    """As many as a CPU can score with a real model."""
    return lines[:: max(1, len(lines) // 8)]


def assert_pictures_were_seen(run):
    """By the sampler, since other pictures fit its log-probs worse, and by the trainer, which agrees with it."""
    model, lines = oracle(run, 0), some(run.rollouts(1))
    gap, blind = gap_to(model, lines), gap_to(model, lines, retouch=ImageOps.flip)
    assert gap <= gap_limit(run), "given the pictures, transformers disagrees with the engine"
    assert blind > 1.5 * gap, "the samples fit other pictures as well"
    assert blind > 1.5 * run.column("logprob_gap")[0], "the trainer is as far off as with other pictures"


def assert_sampled_by_trained_weights(run):
    """The last step's samples have the log-probs of the version that they name, and not of an earlier one."""
    lines = run.rollouts(run.steps[-1])
    versions = [{version for version in line["versions"] if version >= 0} for line in lines]
    version = max(min(own) for own in versions if len(own) == 1)
    assert version >= 1, "the engine never sampled from trained weights"
    lines = [line for line, own in zip(lines, versions, strict=True) if own == {version}]
    lines = some(lines)
    said = sampler_logprobs(lines)

    def scores(candidate):
        model = oracle(run, candidate, run.dtype)
        return torch.cat([logprobs(model, line, run.config.rollout.temperature) for line in lines])

    # In bf16, one step moves the log-probs by less than rounding does.
    named, earlier = scores(version), scores(version - 1 if run.dtype == "float32" else 0)
    gap, stale_gap, moved = (float(x.abs().mean()) for x in (named - said, earlier - said, named - earlier))
    assert gap <= gap_limit(run), "transformers disagrees with the engine"
    assert moved > gap / 2, "the weights moved too little to tell versions apart: raise the scenario's optim.lr"
    assert gap < stale_gap, "an earlier version fits the samples as well"


def assert_kl_grows_from_zero(run):
    """The reference is the starting model, and stays so."""
    first, *_, last = run.column("kl")
    assert abs(first) <= gap_limit(run) / 10 and abs(last) > abs(first), "the reference is not the starting model"


def gradient_fault(run, expected, role="policy"):
    """None if both runs had the same gradients. Otherwise the worst tensor and its relative error."""
    actual, wanted = run.gradients(role), expected.gradients(role)
    assert actual.keys() == wanted.keys()
    largest = max(float(tensor.norm()) for tensor in wanted.values())
    assert largest > 0
    # A tensor whose true gradient is about 0 holds only rounding.
    errors = {
        name: float((actual[name] - t).norm()) / max(float(t.norm()), largest / 100) for name, t in wanted.items()
    }
    key = "grad_norm" if role == "policy" else f"{role}/grad_norm"
    for step, (norm, other) in enumerate(zip(run.column(key), expected.column(key), strict=True), 1):
        errors[f"{key} at step {step}"] = abs(norm / other - 1) if other else 0.0
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    limit = max(ERRORS[each.device, each.dtype] for each in (run, expected))
    return None if errors[worst] <= limit else f"{worst} is off by {errors[worst]:.2g}"


def assert_resumes_like_an_unbroken_run(stage, settings, **how):
    """Engines do not sample the same twice, so the unbroken run trains on what the broken one sampled."""
    settings = {"trainer.steps": 8, "run.save_every": 2, "run.keep": None, "optim.schedule": "linear", **settings}
    stage.configure("broken", settings, **how)
    stage.kill_during("broken", step=3)
    broken = stage.finish("broken")
    assert "Resuming from step" in broken.log
    assert_each_row_trained_once(broken)
    from_files = {**settings, "rollout.load": broken.folder / "rollouts", "run.save_in_background": False}
    unbroken = stage.train("unbroken", from_files, **{**how, "evaluate": False})
    assert broken.column("lr") == unbroken.column("lr")
    assert gradient_fault(broken, unbroken) is None
    start, last = unbroken.weights(2), broken.steps[-1]
    ours, theirs = broken.weights(last), unbroken.weights(last)
    error = _norm(ours[name] - theirs[name] for name in start) / _norm(theirs[name] - start[name] for name in start)
    assert error <= ERRORS[broken.device, broken.dtype], "the weights went another way"


def _norm(tensors):
    return math.sqrt(sum(float(tensor.square().sum()) for tensor in tensors))


def assert_reward_rises(run, by):
    rewards = run.column("reward/without_noise" if run.config.reward.noise else "reward/mean")
    assert fmean(rewards[-3:]) >= fmean(rewards[:3]) + by, f"it did not learn: {[round(r, 2) for r in rewards]}"


def export_changes(run):
    """The largest change in each of a sample of `model/`'s tensors, which must be all that the source has."""
    path = run.config.model.path
    source = Path(path) if os.path.isdir(path) else Path(hf_hub_download(path, "config.json")).parent
    before, after = _tensor_files(source), _tensor_files(run.folder / "model")
    derived = {"lm_head.weight", *(name for name in before if name.endswith("inv_freq"))}
    assert before.keys() - derived == after.keys() - derived, "the export has other tensors than its source"
    names = sorted(before.keys() & after.keys())
    changes = {}
    for name in {*names[:: max(1, len(names) // 300)], *(name for name in names if "mtp" in name)}:
        with safe_open(before[name], "pt") as old, safe_open(after[name], "pt") as new:
            changes[name] = float((new.get_tensor(name).float() - old.get_tensor(name).float()).abs().max())
    return changes


def _tensor_files(folder):
    files = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def assert_export_is_the_trained_source(run):
    """AdamW moves a weight by about its rate, so a tensor that was put together wrongly stands out."""
    changes, config = export_changes(run), run.config
    updates = len(run.steps) * -(-config.rollout.prompts_per_step // (config.algorithm.minibatch_size or 10**9))
    worst = max(changes, key=changes.get)
    assert changes[worst] <= 3 * config.optim.lr * updates, f"{worst} is not its source's, trained"
    assert fmean(change > 0 for change in changes.values()) > 0.5, "most tensors did not train"
    return changes


def assert_megatron_kernels(stage, run, roles=("policy",)):
    """A silent fall back on slower kernels would leave the fast ones untested."""
    fast = stage.on_gpus("TransformerEngine: Megatron's local layers ran")
    for role in roles:
        line = next(line for line in run.log.splitlines() if line.startswith(f"The {role} runs on Megatron"))
        assert ("TransformerEngine's layers" if fast else "local layers") in line


def assert_critic_improves(run):
    losses = run.column("loss/value")
    assert min(losses[-2:]) < losses[0], "the critic's loss does not fall"
    misses = [abs(a - b) for a, b in zip(run.column("critic/value"), run.column("reward/mean"), strict=True)]
    assert min(misses[-2:]) < misses[0] or misses[0] == pytest.approx(0, abs=0.1), "values do not near the reward"
