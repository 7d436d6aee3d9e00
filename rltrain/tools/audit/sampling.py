"""Samples the model's own responses as the run would, but in this process, on one device. Loads torch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from rltrain.config.schema import Config
from rltrain.config.schema.algorithm import AlgorithmConfig, CriticConfig, DistillConfig
from rltrain.config.schema.model import LoraConfig
from rltrain.config.schema.rollout import RolloutConfig
from rltrain.config.schema.trainer import ClusterConfig, TrainerConfig
from rltrain.data.order import derive_seed
from rltrain.distributed.deployment import Deployment
from rltrain.errors import InputError
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.memory.model_shape import ModelShape, count
from rltrain.models.chat import Chat
from rltrain.models.loading import inspect_model
from rltrain.rewards.call import RunProgress
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.single_turn import sampling_of
from rltrain.rollout.summary import summarize
from rltrain.runs.endings import explaining_memory
from rltrain.session import Session
from rltrain.session_setup import SessionSetup
from rltrain.tools.audit.scripted import Scored
from rltrain.tools.audit.trial import RowTrial
from rltrain.types import Metrics

_ENGINE_SETTINGS = ("replicas", "tp", "engine_groups", "fp8", "vllm", "transport", "cache_tokens", "max_staleness")
_TRAINING_SETTINGS = ("on_policy", "routing_replay", "load")
_CPU_PARAMETERS, _CPU_PARAMETER_TOKENS = 2e9, 4e11
"""Past these, a CPU would take more than some minutes: the model's size, and that times the longest response."""
_TOKENS, _FEWEST_ROWS, _JUDGED_RESPONSES = 2**15, 4, 64


def load_chat(config: Config) -> Chat:
    model = inspect_model(str(config.model.path), config.model.trust_remote_code, config.model.lora)
    return Chat(model.tokenizer, config.chat, model.stop_ids, model.vision, config.agent.call_format)


def has_device(name: str) -> bool:
    return not name.startswith("cuda") or int(name.partition(":")[2] or 0) < torch.cuda.device_count()


def refuse_slow(config: Config, max_new_tokens: int) -> None:
    """Before any weights are downloaded."""
    if _device(config) == "cpu":
        parameters = count(ModelShape.of(str(config.model.path), config.model).params)
        if parameters > _CPU_PARAMETERS or parameters * max_new_tokens > _CPU_PARAMETER_TOKENS:
            raise InputError(
                f"{parameters / 1e9:.2g} B parameters and {max_new_tokens} new tokens would be slow on a CPU. "
                "--sample tries all the same"
            )


def choose_rows(config: Config, trials: Sequence[RowTrial], is_costly: bool) -> list[RowTrial]:
    """Of the training data or else the first evaluation set, as many as take about a small step's time."""
    dataset = trials[0].sample.dataset
    own, size = [one for one in trials if one.sample.dataset is dataset], _group_size(config, trials[0])
    tokens = (dataset and dataset.max_new_tokens) or config.rollout.max_new_tokens
    wanted = max(_FEWEST_ROWS, min(_TOKENS // (size * tokens), _JUDGED_RESPONSES // size if is_costly else len(own)))
    return [own[place * len(own) // wanted] for place in range(wanted)] if wanted < len(own) else own


def sample(
    config: Config, inputs: Inputs, agent: Agent, rewards: Rewards, trials: Sequence[RowTrial], scratch: Path
) -> Metrics:
    """Adds the responses to `trials`, and returns their metrics as those of a step."""
    dataset, size, rows = trials[0].sample.dataset, _group_size(config, trials[0]), [one.row for one in trials]
    config = _alone(config)
    config.eval.datasets = [dataset.model_copy(update={"engine_group": None})] if dataset else []
    inputs = replace(
        inputs, train=[] if dataset else rows, evaluation={dataset.name: rows} if dataset else {}, large=None
    )
    with ExitStack() as stack:
        with patch.dict(os.environ, RAY_ADDRESS=""):
            deployment = Deployment(config, stack)
        prompts = Prompts(config, inputs)
        lengths = prompts.max_length, prompts.workload()
        setup = SessionSetup(config, deployment, prompts.model, prompts.chat, *lengths, dict, scratch)
        session = stack.enter_context(Session(setup))
        runners = EpisodeRunners(config, prompts, agent, rewards, RunProgress(config.trainer.steps or 1))
        if dataset and (evaluator := runners.evaluator(session.parts)):
            given = evaluator.sets[dataset.name]
            runner, tokenized, sampling = given.runner, given.prompts, given.sampling
        else:
            assert session.parts.engine
            runner, tokenized = runners.runner(session.parts.engine, prompts.training), prompts.training.prompts
            sampling = sampling_of(config.rollout, prompts.chat)
        with explaining_memory(setup.memory_advice):
            seed = derive_seed(config.seed, "audit")
            trajectories = runner.run(tokenized, size, sampling, seed, session.weight_sync.mend, 0 if dataset else 1)
    for trajectory in trajectories:
        trials[trajectory.row].samples.append(Scored.of_sample(trajectory))
    return summarize(trajectories)


def _group_size(config: Config, trial: RowTrial) -> int:
    return trial.sample.dataset.samples if trial.sample.dataset else config.rollout.group_size


def _device(config: Config) -> str:
    return "cuda" if config.trainer.device != "cpu" and torch.cuda.is_available() else "cpu"


def _alone(config: Config) -> Config:
    """Without the settings of training and of where the run's processes live."""
    config, defaults = config.model_copy(deep=True), RolloutConfig()
    for name in (*_ENGINE_SETTINGS, *_TRAINING_SETTINGS):
        setattr(config.rollout, name, getattr(defaults, name))
    config.rollout.engine, config.rollout.only = "torch", True
    config.trainer = TrainerConfig.model_validate({"device": _device(config), "steps": config.trainer.steps})
    config.cluster, config.algorithm = ClusterConfig(), AlgorithmConfig()
    config.critic, config.distill = CriticConfig(), DistillConfig()
    config.model.flash_attn, config.model.lora = "auto", config.model.lora if config.model.lora.init else LoraConfig()
    if config.trainer.device == "cpu":
        config.model.dtype = "auto"
    return config
