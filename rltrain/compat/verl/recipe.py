"""The keys that decide what is learnt: data, model, reward and algorithm, and the run around them."""

from importlib.util import find_spec
from pathlib import PurePath
from re import sub
from typing import Any

from rltrain.compat.verl.command import ACTOR, MODEL, ROLLOUT, Command
from rltrain.compat.verl.correction import translate_correction

_ADVANTAGES = {
    "gae": "gae",
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
}
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "fixed_length",
}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_ACTOR_DEFAULTS = {"ppo_mini_batch_size": 256, "ppo_epochs": 1, "loss_agg_mode": "token-mean", "grad_clip": 1.0}
_LORA_DEFAULTS = {"lora_rank": 0, "lora_alpha": 16, "target_modules": "all-linear"}
_OPTIM_DEFAULTS = {
    "weight_decay": 0.01,
    "betas": [0.9, 0.999],
    "clip_grad": 1.0,
    "lr_warmup_steps": -1,
    "lr_warmup_steps_ratio": 0.0,
    "lr_scheduler_type": "constant",
    "lr_decay_style": "constant",
    "min_lr_ratio": 0.0,
}
_SHARED_WITH_CRITIC = {
    **{f"critic.{key}": (f"{ACTOR}.{key}", default) for key, default in _ACTOR_DEFAULTS.items()},
    **{f"critic.model.{key}": (f"{MODEL}.{key}", default) for key, default in _LORA_DEFAULTS.items()},
    **{f"critic.optim.{key}": (f"{ACTOR}.optim.{key}", default) for key, default in _OPTIM_DEFAULTS.items()},
}
"""Each with the actor's key that it must equal, and that key's default."""


def translate_recipe(command: Command, has_gpus: bool) -> None:
    for section in (_model, _lora, _data, _advantage, _loss, _kl, _optimizer, _critic, _evaluation, _run, _loggers):
        section(command)
    _reward(command, has_gpus)
    _length_penalty(command)


def _model(command: Command) -> None:
    command.copy(f"{MODEL}.path", None, "model.path", str)
    command.copy(f"{MODEL}.custom_chat_template", None, "chat.template", str)
    if arguments := command.take_all("data.apply_chat_template_kwargs", "chat.template_args"):
        command.settings["chat.template_args"] = arguments
    for owner in (MODEL, "data", "critic.model"):
        if command.take(f"{owner}.trust_remote_code", False, "model.trust_remote_code"):
            command.settings["model.trust_remote_code"] = True


def _lora(command: Command) -> None:
    """verl's Megatron workers have `lora.rank` where its FSDP workers have `lora_rank`."""
    nested = bool(command.unsettled(f"{MODEL}.lora.rank", f"{MODEL}.lora.adapter_path"))
    prefix = f"{MODEL}.lora." if nested else f"{MODEL}.lora_"
    own = (f"{MODEL}.lora[._]*", f"{MODEL}.target_modules")
    if command.copy(f"{prefix}adapter_path", None, "model.lora.init", str):
        return command.skip("the adapter's folder decides them", *own)
    if not (rank := command.take(f"{prefix}rank", 0, "model.lora.rank")):
        return command.skip("all weights are trained", *own, f"{MODEL}.exclude_modules")
    command.settings["model.lora.rank"] = rank
    command.copy(f"{prefix}alpha", 32.0 if nested else 16.0, "model.lora.alpha")
    names = command.take(f"{MODEL}.target_modules", ["all-linear"], "model.lora.target_modules")
    if names != ["all-linear"]:
        command.settings["model.lora.target_modules"] = names
    into = "PEFT's initialisation, which it is"
    command.choose(f"{MODEL}.lora.lora_A_init_method", {"kaiming": None}, "kaiming", into)


def _data(command: Command) -> None:
    command.copy("data.train_files", None, "data.train", list)
    command.copy("data.prompt_key", "prompt", "data.prompt_key")
    command.copy("data.image_key", None, "data.image_key", str)
    command.copy("data.shuffle", True, "data.shuffle")
    command.copy("data.seed", None, "seed", int)
    command.copy("data.max_prompt_length", 512, "data.max_prompt_tokens")
    for key in ("data.filter_overlong_prompts", "data.truncation"):
        command.take(key, None, "longer prompts are always left out and counted, never cut")
    command.copy("data.train_batch_size", 1024, "rollout.prompts_per_step")
    command.copy("data.max_response_length", 512, "rollout.max_new_tokens")
    command.copy(f"{ROLLOUT}.n", 1, "rollout.group_size")
    command.copy(f"{ROLLOUT}.temperature", 1.0, "rollout.temperature")
    if _truncation(command, ROLLOUT, "rollout"):
        command.notices.append("The trainer scores the tokens that top_k and top_p kept, and not the whole vocabulary.")
    if command.copy("trainer.total_training_steps", None, "trainer.steps", int):
        command.skip("trainer.steps decides the length, and the data repeats as needed", "trainer.total_epochs")
    else:
        command.copy("trainer.total_epochs", 30, "data.epochs")


def _truncation(command: Command, theirs: str, ours: str) -> bool:
    """Whether top-k or top-p is on."""
    top_k = command.copy(f"{theirs}.top_k", None, f"{ours}.top_k", int)
    top_p = command.copy(f"{theirs}.top_p", None, f"{ours}.top_p", float)
    return top_k not in (None, -1, 0) or top_p not in (None, 1)


def _advantage(command: Command) -> None:
    settings, advice = command.settings, "For another, write a function and name it as algorithm.advantage."
    name = command.choose("algorithm.adv_estimator", _ADVANTAGES, "gae", "algorithm.advantage", advice)
    if name == "grpo" and not command.take("algorithm.norm_adv_by_std_in_grpo", True, "algorithm.advantage"):
        name = "dr_grpo"
    if name in ("gae", "reinforce_pp"):
        command.copy("algorithm.gamma", 1.0, "algorithm.gamma")
    elif settings["rollout.group_size"] == 1:
        command.notices.append("With one response for each prompt, the baseline is 0, as in verl: this is REINFORCE.")
        name, settings["algorithm.normalize"] = "reinforce_pp", False
    if name == "gae":
        command.copy("algorithm.lam", 1.0, "algorithm.gae_lambda")
    settings["algorithm.advantage"] = name
    unused = ("algorithm.gamma", "algorithm.lam", "algorithm.norm_adv_by_std_in_grpo")
    command.skip("this advantage estimator does not read them", *unused)


def _loss(command: Command) -> None:
    settings, advice = command.settings, "For another, write a function and name it as algorithm.loss."
    loss = command.choose(f"{ACTOR}.policy_loss.loss_mode", _LOSSES, "vanilla", "algorithm.loss", advice)
    settings["algorithm.loss"] = loss
    for side, setting in [("low", "algorithm.clip"), ("high", "algorithm.clip_high")]:
        key = f"{ACTOR}.clip_ratio_{side}"
        command.copy(key, command.take(f"{ACTOR}.clip_ratio", 0.2, setting) if command.is_null(key) else 0.2, setting)
    reason = "verl too reads clip_ratio_low and clip_ratio_high instead, which default to 0.2"
    command.skip(reason, f"{ACTOR}.clip_ratio")
    if loss == "ppo":
        command.copy(f"{ACTOR}.clip_ratio_c", 3.0, "algorithm.dual_clip")
    if loss == "gspo":
        settings["algorithm.aggregation"] = "sequence_mean"
    else:
        mode = command.choose(f"{ACTOR}.loss_agg_mode", _AGGREGATIONS, "token-mean", "algorithm.aggregation")
        settings["algorithm.aggregation"] = mode
    command.skip("this loss does not read them", f"{ACTOR}.clip_ratio_c", f"{ACTOR}.loss_agg_mode")
    command.copy(f"{ACTOR}.entropy_coeff", 0.0, "algorithm.entropy_coef")
    command.copy(f"{ACTOR}.ppo_mini_batch_size", 256, "algorithm.minibatch_size")
    command.copy(f"{ACTOR}.ppo_epochs", 1, "algorithm.update_epochs")
    translate_correction(command)


def _kl(command: Command) -> None:
    places = {
        "loss": (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type", "low_var_kl"),
        "reward": ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty", "kl"),
    }
    for place, (switch, weight, kind, default) in places.items():
        if not (command.take(switch, False, "algorithm.kl") and (coef := command.take(weight, 0.001, "algorithm.kl"))):
            command.skip("that KL penalty is off", weight, kind)
            continue
        if "algorithm.kl" in command.settings:
            command.refuse(switch, "the KL penalty goes in the loss or in the reward, not both. Turn one off.")
        estimator = command.choose(kind, _ESTIMATORS, default, "algorithm.kl")
        cap = {"cap": 10.0} if estimator == "k3" else {}
        command.settings["algorithm.kl"] = {"coef": coef, "in": place, "estimator": estimator, **cap}
        if place == "reward":
            command.choose("algorithm.kl_ctrl.type", {"fixed": None}, "fixed", "algorithm.kl")
    command.skip("no KL weight is adapted", "algorithm.kl_ctrl.*")


def _optimizer(command: Command) -> None:
    optim, settings = f"{ACTOR}.optim", command.settings
    command.choose(f"{optim}.optimizer", {"AdamW": None, "adam": None}, "AdamW", "AdamW")
    lr = command.copy(f"{optim}.lr", 1e-6, "optim.lr")
    command.copy(f"{optim}.weight_decay", 0.01, "optim.weight_decay")
    command.copy(f"{optim}.betas", None, "optim.betas", list)
    clip = command.take(f"{optim}.clip_grad", 1.0, "optim.max_grad_norm")
    command.copy(f"{ACTOR}.grad_clip", clip, "optim.max_grad_norm")
    if (steps := command.take(f"{optim}.lr_warmup_steps", -1, "optim.warmup_steps")) >= 0:
        settings["optim.warmup_steps"] = steps
        command.skip("lr_warmup_steps is set", f"{optim}.lr_warmup_steps_ratio")
    else:
        command.copy(f"{optim}.lr_warmup_steps_ratio", None, "optim.warmup_ratio", float)
    schedule, schedules = "constant", {name: name for name in ("constant", "linear", "cosine")}
    for key in ("lr_scheduler_type", "warmup_style", "lr_decay_style"):
        schedule = command.choose(f"{optim}.{key}", schedules, schedule, "optim.schedule")
    if schedule != "constant":
        floor = command.take(f"{optim}.min_lr", 0.0, "optim.min_lr_ratio")
        command.copy(f"{optim}.min_lr_ratio", floor / lr if lr else 0.0, "optim.min_lr_ratio")
        settings["optim.schedule"] = schedule
    command.skip("the rate does not decay", f"{optim}.min_lr", f"{optim}.min_lr_ratio")


def _critic(command: Command) -> None:
    if command.settings["algorithm.advantage"] != "gae":
        return command.skip("this advantage estimator has no critic", "critic.*", "trainer.critic_warmup")
    command.copy("critic.model.path", None, "critic.path", str)
    command.copy("critic.optim.lr", 1e-5, "critic.lr")
    command.copy("critic.cliprange_value", 0.5, "critic.value_clip")
    first_actor_step = command.take("trainer.critic_warmup", 0, "critic.warmup_steps")
    command.settings["critic.warmup_steps"] = max(0, first_actor_step - 1)
    for key, (actors, default) in _SHARED_WITH_CRITIC.items():
        shared = command.peek(actors, default, object)
        if command.take(key, shared, "the policy's setting, which it equals", object) != shared:
            command.refuse(key, f"the critic shares this setting with the policy. Make it {shared}, as {actors} is.")


def _evaluation(command: Command) -> None:
    every = command.take("trainer.test_freq", -1, "eval.every")
    at_first = command.take("trainer.val_before_train", True, "any evaluation also runs before the first step")
    sampling = f"{ROLLOUT}.val_kwargs"
    if not (command.peek("data.val_files", None, list) and (every > 0 or at_first)):
        return command.skip("nothing is evaluated", "data.val_files", "data.val_max_samples", f"{sampling}.*")
    shared: dict[str, Any] = {}
    if command.take(f"{sampling}.do_sample", False, "eval.temperature"):
        command.copy(f"{sampling}.temperature", 0.0, "eval.temperature")
    if command.settings.get("eval.temperature"):
        _truncation(command, sampling, "eval")
        shared["samples"] = command.take(f"{sampling}.n", 1, "eval.datasets")
    else:
        command.skip("evaluation takes the most likely token", f"{sampling}.*")
    if (limit := command.take("data.val_max_samples", -1, "eval.datasets: each takes its first rows")) > 0:
        shared["limit"] = limit
    paths = [str(path) for path in command.take("data.val_files", None, "eval.datasets", list)]
    sets = [{"name": name, "path": path, **shared} for name, path in zip(_set_names(paths), paths, strict=True)]
    command.settings |= {"eval.every": max(every, 0), "eval.datasets": sets}


def _set_names(paths: list[str]) -> list[str]:
    """gsm8k/test.parquet is gsm8k, and data/aime.parquet is aime."""
    files = map(PurePath, paths)
    names = [file.parent.name if file.stem in ("test", "val", "validation") else file.stem for file in files]
    names = [sub(r"[^\w.-]", "_", name) or "test" for name in names]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


def _run(command: Command) -> None:
    settings = command.settings
    project = command.take("trainer.project_name", "verl_examples", "run.dir, log.wandb, log.mlflow")
    experiment = command.take("trainer.experiment_name", "gsm8k", "run.dir")
    if command.peek("trainer.default_local_dir", None, str):
        command.take("trainer.project_name", None, "log.wandb, log.mlflow")
        command.take("trainer.experiment_name", None, "nothing: a run is named for its folder, or by WANDB_NAME")
    command.copy("trainer.default_local_dir", f"checkpoints/{project}/{experiment}", "run.dir")
    settings["run.save_every"] = max(0, command.take("trainer.save_freq", -1, "run.save_every"))
    command.copy("trainer.max_actor_ckpt_to_keep", None, "run.keep", int)
    command.copy(f"{ACTOR}.checkpoint.async_save", None, "run.save_in_background", bool)
    modes = {"auto": "auto", "disable": "never", "resume_path": None}
    if mode := command.choose("trainer.resume_mode", modes, "auto", "run.resume"):
        settings["run.resume"] = mode
        command.skip("resume_mode is not resume_path", "trainer.resume_from_path")
    elif not command.copy("trainer.resume_from_path", None, "run.resume", str):
        command.refuse("trainer.resume_mode", "it needs trainer.resume_from_path.")
    if command.take("trainer.rollout_data_dir", None, "rollout.save: they go to the run's folder", str):
        settings["rollout.save"] = True


def _loggers(command: Command) -> None:
    project = command.peek("trainer.project_name", "verl_examples")
    values = {"wandb": project, "mlflow": project, "tensorboard": True}
    for name in map(str, command.take("trainer.logger", ["console", "wandb"], "log")):
        if name in values and find_spec(name):
            command.settings[f"log.{name}"] = values[name]
        elif name in values:
            command.notices.append(f"{name} is not installed, so metrics go to metrics.jsonl and not there.")
        elif name not in ("console", "file"):
            command.refuse(
                "trainer.logger", f"there is no {name} here. Use console, file, wandb, mlflow or tensorboard."
            )


def _reward(command: Command, has_gpus: bool) -> None:
    own = "custom_reward_function"
    if path := command.take(f"{own}.path", None, "reward.function", str):
        name = command.take(f"{own}.name", "compute_score", "reward.function")
        command.settings["reward.function"] = f"{path.removeprefix('pkg://').removeprefix('file://')}:{name}"
        command.settings["reward.args"] = command.take_all(f"{own}.reward_kwargs", "reward.args")
    command.skip("no reward function is named", f"{own}.*")
    managers = dict.fromkeys(("naive", "prime", "batch", "dapo"))
    for key in ("reward_model.reward_manager", "reward_manager.name"):
        command.choose(key, managers, "naive", "the reward is called as its arguments ask, in worker processes")
    if not command.take("reward_model.enable", False, "reward.terms"):
        return command.skip("no reward model is enabled", "reward_model.model.*")
    model = command.take("reward_model.model.path", None, "reward.terms", str)
    if path or not model:
        command.refuse("reward_model.enable", "give it a model.path and no function. To add both up, set reward.terms.")
    command.settings["reward.terms"] = [{"name": "model", "model": model, "device": "cuda:0" if has_gpus else "cpu"}]
    command.notices.append("One copy of the reward model scores every response, those of evaluations too.")


def _length_penalty(command: Command) -> None:
    arguments, into = "reward_model.reward_kwargs", "reward.length_penalty"
    buffer = f"{arguments}.overlong_buffer_cfg"
    is_dapo = "dapo" in (command.peek("reward_model.reward_manager", ""), command.peek("reward_manager.name", ""))
    if is_dapo and command.take(f"{buffer}.enable", False, into):
        full = command.take(f"{arguments}.max_resp_len", command.settings["rollout.max_new_tokens"], into)
        free, coef = full - command.take(f"{buffer}.len", 0, into), command.take(f"{buffer}.penalty_factor", 1.0, into)
        command.settings[into] = {"free_tokens": free, "full_tokens": full, "coef": coef}
        command.skip("the penalty is always logged", f"{buffer}.log")
    else:
        command.skip("the length penalty is off", f"{buffer}.*", f"{arguments}.max_resp_len")
